"""Chooses how a model runs on this machine. A fast path must first prove itself against float32."""

import contextlib
import ctypes
import hashlib
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import filelock
import llvmlite.binding
import numba
import numpy as np

from colplug.encoding import calibration_texts
from colplug.encoding.checkpoint import Checkpoint
from colplug.encoding.int8.network import Int8Network
from colplug.encoding.windows import ModelSpec, Splitter, Window
from colplug.utils.array_files import cache_folder, read_arrays, write_arrays
from colplug.utils.arrays import Array, TokenVectors

logger = logging.getLogger(__name__)

MIN_COSINE = 0.997
_PREPARED_FORMAT = 1


class Network(Protocol):
    device: str
    precision: str

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]: ...


class Runtime(NamedTuple):
    recipe: ModelSpec
    network: Network


_loaded: dict[tuple[object, ...], Runtime] = {}
_loading = threading.Lock()


def load(
    checkpoint: Checkpoint, device: str | None, precision: str, threads: int | None
) -> Runtime:
    """The model, ready to run. It is loaded once a process."""
    key = checkpoint.fingerprint(), checkpoint.trust_remote_code, device, precision, threads
    with _loading:
        if key not in _loaded:
            device = device or _find_device()
            if precision == "float32":
                _loaded[key] = _load_float32(checkpoint, device)
            elif device == "cpu":
                _loaded[key] = _load_int8(checkpoint, threads)
            else:
                _loaded[key] = load_half(checkpoint, device)
        return _loaded[key]


def _find_device() -> str:
    """Importing torch takes seconds, so it is asked only where there is a GPU driver."""
    if sys.platform != "darwin" and not Path("/dev/kfd").exists():
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return "cpu"
    from colplug.encoding.torch_network import best_device

    return best_device()


def _load_float32(checkpoint: Checkpoint, device: str) -> Runtime:
    from colplug.encoding.torch_network import TorchNetwork

    network = TorchNetwork(checkpoint, device)
    return Runtime(network.recipe(), network)


def load_half(checkpoint: Checkpoint, device: str) -> Runtime:
    """The model in float16 where that is faithful and faster, and otherwise in float32."""
    from colplug.encoding.torch_network import TorchNetwork

    network = TorchNetwork(checkpoint, device)
    recipe = network.recipe()
    reference = _try(network, recipe, copies=16)
    network.set_precision("float16")
    if _is_better(_try(network, recipe, copies=16), reference, "float16"):
        return Runtime(recipe, network)
    return _load_float32(checkpoint, device)


def _load_int8(checkpoint: Checkpoint, threads: int | None) -> Runtime:
    cpu = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    owner = f"model {_PREPARED_FORMAT} {checkpoint.fingerprint()} {cpu}"
    path = cache_folder() / f"{hashlib.sha256(owner.encode()).hexdigest()[:32]}.npz"
    reference = None
    if (arrays := _read(path, owner)) is None:
        with _exclusive(path):
            if (arrays := _read(path, owner)) is None:
                reference = _load_float32(checkpoint, "cpu")
                arrays = _prepare(reference)
                _write(path, owner, arrays)
    if not arrays:
        return reference or _load_float32(checkpoint, "cpu")
    recipe = ModelSpec.model_validate_json(arrays["recipe"].tobytes())
    return Runtime(recipe, Int8Network(arrays, threads))


def _prepare(reference: Runtime) -> dict[str, Array]:
    """The quantized model, or no arrays where float32 is the better choice."""
    from colplug.encoding.int8.quantize import quantize
    from colplug.encoding.torch_network import TorchNetwork

    recipe, network = reference
    assert isinstance(network, TorchNetwork)
    logger.info("Preparing the model for this CPU. This happens once.")
    windows = _windows(
        recipe, calibration_texts.CALIBRATION_QUERIES, calibration_texts.CALIBRATION_PASSAGES
    )
    arrays = quantize(network, windows[0] + windows[1], recipe.positions)
    if arrays and _is_better(
        _try(Int8Network(arrays, None), recipe), _try(network, recipe), "int8"
    ):
        return arrays | {"recipe": np.frombuffer(recipe.model_dump_json().encode(), np.uint8)}
    return {}


class _Trial(NamedTuple):
    vectors: list[TokenVectors]  # Those of the queries, then those of the passages.
    seconds: float


def _windows(
    recipe: ModelSpec, queries: Sequence[str], passages: Sequence[str]
) -> list[list[Window]]:
    splitter = Splitter(recipe, window=512, overlap=0)
    return [
        [window for text in texts for window in splitter.split(text, frame)]
        for texts, frame in ((queries, recipe.query), (passages, recipe.passage))
    ]


def _try(network: Network, recipe: ModelSpec, copies: int = 2) -> _Trial:
    """Encode the check texts. The time is the best of three, as the first run warms up."""
    queries, passages = _windows(
        recipe, calibration_texts.CHECK_QUERIES, calibration_texts.CHECK_PASSAGES * copies
    )
    times = []
    for _ in range(3):
        start = time.perf_counter()
        vectors = [np.concatenate(network.run(windows)) for windows in (queries, passages)]
        times.append(time.perf_counter() - start)
    return _Trial(vectors, min(times))


def _is_better(trial: _Trial, reference: _Trial, name: str) -> bool:
    with np.errstate(all="ignore"):
        cosine = np.min([
            np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
            for a, b in zip(trial.vectors, reference.vectors, strict=True)
        ])  # fmt: skip
    speed = reference.seconds / trial.seconds
    logger.info("%s: cosine %.4f to float32, and %.1f times its speed.", name, cosine, speed)
    return bool(cosine >= MIN_COSINE and speed > 1)


def _read(path: Path, owner: str) -> dict[str, Array] | None:
    try:
        with path.open("rb") as file:
            return read_arrays(file, owner)
    except OSError:
        return None


def _write(path: Path, owner: str, arrays: dict[str, Array]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            write_arrays(file, owner, arrays)
        partial.replace(path)
    except OSError as error:
        logger.warning("The prepared model could not be cached (%s). Set COLPLUG_CACHE.", error)


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Let one process prepare a model while the others wait, unless the cache is read-only."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        yield
