"""Loads a model, and chooses how it runs on this machine.

torch takes seconds to import, so the modules that need it are imported only where they are used.
A model that has been prepared for int8 loads without them.
"""

import ctypes
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from colplug.encoding import gate
from colplug.encoding.checkpoint import Checkpoint
from colplug.encoding.int8.network import Int8Network
from colplug.encoding.prepared import Arrays, PreparedFile, background_file
from colplug.encoding.protocol import Precision
from colplug.encoding.spec import ModelSpec
from colplug.encoding.text_model import Network, TextModel
from colplug.encoding.windows import Splitter
from colplug.errors import has_torch, require_extra, require_torch
from colplug.utils.cache_folders import cache_folder
from colplug.utils.locks import Lock

if TYPE_CHECKING:
    from colplug.encoding.torch_network import TorchNetwork
    from colplug.encoding.visual import VisualModel

type LoadedModel = TextModel | VisualModel

logger = logging.getLogger(__name__)

_GPU_TRIAL_COPIES = 16  # A GPU shows its speed only on a full batch.
_WON: Arrays = {"won": np.array(True)}  # The verdict that int8 is quicker than float32.

_loaded: dict[tuple[object, ...], LoadedModel] = {}
_loading = Lock()


def load(
    checkpoint: Checkpoint, device: str | None, precision: Precision, threads: int | None
) -> LoadedModel:
    """The model, ready to run. It is loaded once a process."""
    key = (checkpoint.fingerprint(), device, precision, threads)
    with _loading:
        if key not in _loaded:
            _loaded[key] = _load(checkpoint, device or _find_device(), precision, threads)
        return _loaded[key]


def _load(
    checkpoint: Checkpoint, device: str, precision: Precision, threads: int | None
) -> LoadedModel:
    if checkpoint.kind == "visual":
        require_torch("A visual model")
        for module in ("PIL", "torchvision"):
            require_extra(module, "images")
        from colplug.encoding.visual import VisualModel

        return VisualModel(checkpoint.with_files(), device, precision)
    loader = Loader(checkpoint, device)
    if precision == "float32":
        require_torch('precision="float32"')
        network: Network = loader.float32()
    elif device == "cpu":
        network = loader.int8_or_float32(threads)
    else:
        require_torch(f"device={device!r}")
        network = loader.float16_or_float32()
    return TextModel(loader.spec, loader.splitter, network, checkpoint.fingerprint())


def forget_models() -> None:
    """Make the next encoder load its model afresh, as in a new process."""
    with _loading:
        _loaded.clear()


class Loader:
    """Builds a checkpoint's networks for one device. A fast one must first pass the `gate`."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.device = device
        self._checkpoint = checkpoint
        self._fingerprint = checkpoint.fingerprint()
        self._float32: TorchNetwork | None = None
        self._spec_file = PreparedFile("spec", self._fingerprint)
        self._int8_file = PreparedFile("int8", self._fingerprint)
        arrays = self._spec_file.read_or_make(self._inspect)
        self.spec = ModelSpec.model_validate_json(arrays["json"].tobytes())
        self.splitter = Splitter(self.spec)

    def float32(self) -> TorchNetwork:
        require_torch(f"{self._checkpoint.name} does not run on the int8 kernels, so it")
        from colplug.encoding.reference import ReferenceModel
        from colplug.encoding.torch_network import TorchNetwork, device_turn

        if self._float32 is None:
            checkpoint = self._checkpoint.with_files()
            with device_turn(self.device):
                self._float32 = TorchNetwork(ReferenceModel(checkpoint, self.device))
        return self._float32

    def float16_or_float32(self) -> Network:
        from colplug.encoding.torch_network import device_turn

        trial = gate.Trial(self.splitter)
        network = self.float32()
        reference = trial.samples(network)
        reference_seconds = trial.seconds(network, _GPU_TRIAL_COPIES)
        with device_turn(self.device):
            network.use_float16()
        self._float32 = None  # Its weights are rounded now, so going back means loading again.
        if gate.is_faithful(trial.samples(network), reference, "float16"):
            seconds = trial.seconds(network, _GPU_TRIAL_COPIES)
            if gate.is_quicker(seconds, reference_seconds, "float16"):
                return network
        return self.float32()

    def int8_or_float32(self, threads: int | None) -> Network:
        """Faithfulness is judged once. A race that int8 lost is run again by the next process."""
        arrays = self._int8_file.read_or_make(self._quantize)
        if not arrays:
            return self.float32()
        network = Int8Network(arrays, threads)
        race = PreparedFile("race", self._fingerprint)
        if not has_torch() or race.read_or_make(lambda: self._race(arrays)):
            return network
        race.delete()
        return self.float32()

    def export(self, folder: Path) -> TextModel | None:
        """Put in a cache folder all that the model needs to run on int8, and return it so loaded.

        It will run so whether or not that wins the race. `None` means that it cannot.
        """
        arrays = self._int8_file.read_or_make(self._quantize)
        self._spec_file.copy_to(folder)
        self._int8_file.copy_to(folder)
        if not arrays:
            return None
        network = Int8Network(arrays, threads=None)
        model = TextModel(self.spec, self.splitter, network, self._fingerprint)
        model.background()
        background_file(self._fingerprint, network.precision).copy_to(folder)
        PreparedFile("race", self._fingerprint, folder=folder).write(_WON)
        return model

    def _check_can_prepare(self) -> None:
        name = self._checkpoint.name
        require_torch(
            f"This colplug has not prepared {name} in {cache_folder()}, and preparing it",
            f"Or run `colplug prepare FOLDER --model {name}` where they are installed, and set "
            "COLPLUG_CACHE to that folder here.",
        )

    def _inspect(self) -> Arrays:
        self._check_can_prepare()
        from colplug.encoding.inspection import inspect_model
        from colplug.encoding.torch_network import device_turn

        with device_turn(self.device):
            spec = inspect_model(self.float32().model)
        return {"json": np.frombuffer(spec.model_dump_json().encode(), np.uint8)}

    def _quantize(self) -> Arrays:
        """The quantized model. It is empty if the kernels do not cover it or it is not faithful."""
        self._check_can_prepare()
        from colplug.encoding.int8.quantize import quantize

        logger.info("Preparing the model. This happens once.")
        arrays = quantize(self.float32(), self.splitter, self.spec.positions)
        if arrays is None:
            return {}
        trial = gate.Trial(self.splitter)
        samples = trial.samples(Int8Network(arrays, threads=None))
        return arrays if gate.is_faithful(samples, trial.samples(self.float32()), "int8") else {}

    def _race(self, arrays: Arrays) -> Arrays:
        """`_WON` if the quantized model is quicker than float32, and otherwise nothing."""
        trial = gate.Trial(self.splitter)
        seconds = trial.seconds(Int8Network(arrays, threads=None))
        return _WON if gate.is_quicker(seconds, trial.seconds(self.float32()), "int8") else {}


def _find_device() -> str:
    """A GPU if there is one. torch is asked only where a GPU's driver is installed."""
    if sys.platform != "darwin" and not Path("/dev/kfd").exists():  # That is AMD's driver.
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return "cpu"
    if not has_torch():
        return "cpu"
    from colplug.encoding.torch_network import best_device

    return best_device()
