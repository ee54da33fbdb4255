"""Runs a model in torch: in float32 anywhere, and in float16 on a GPU."""

import contextlib
import logging
from collections.abc import Sequence

import numpy as np
import torch

from colplug.encoding.reference import ReferenceModel
from colplug.encoding.windows import Window
from colplug.utils.arrays import TokenVectors
from colplug.utils.locks import RLock

logger = logging.getLogger(__name__)

SERIAL_DEVICES = {"mps"}
"""Apple's backend crashes when two threads use it at once, even for different models."""

_CPU_BATCH_TOKENS = 1_024
_GPU_BATCH_TOKENS = 32_768
_serial_lock = RLock()


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def device_turn(device: str) -> contextlib.AbstractContextManager[object]:
    """Held around each use of a device, so that threads take turns where they must."""
    is_serial = device.partition(":")[0] in SERIAL_DEVICES
    return _serial_lock if is_serial else contextlib.nullcontext()


class TorchNetwork:
    """Passes windows through a model's backbone and head, in padded batches."""

    def __init__(self, model: ReferenceModel) -> None:
        self.model = model
        self.device = model.device
        self.precision = "float32"
        self.batch_tokens = _CPU_BATCH_TOKENS if self.device == "cpu" else _GPU_BATCH_TOKENS

    def use_float16(self) -> None:
        """Round the model's weights, which cannot be undone."""
        self.model.pipeline.to(torch.float16)
        self.precision = "float16"

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Each window's vectors, not yet normalized. Batches hold windows of similar length."""
        longest_first = sorted(range(len(windows)), key=lambda i: -len(windows[i].ids))
        found: dict[int, TokenVectors] = {}
        while len(found) < len(windows):
            done = len(found)
            longest = len(windows[longest_first[done]].ids)
            batch = longest_first[done : done + max(1, self.batch_tokens // longest)]
            try:
                outputs = self.forward([windows[i] for i in batch])
            except RuntimeError as error:
                # CUDA has an error class for this, but Apple's backend has only the message.
                if "out of memory" not in str(error) or len(batch) == 1:
                    raise
                self.batch_tokens = len(batch) // 2 * longest
                logger.info("Out of memory: batches now hold %d tokens.", self.batch_tokens)
            else:
                found.update(zip(batch, outputs, strict=True))
        return [found[i] for i in range(len(windows))]

    def forward(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Run one batch, whose longest window comes first."""
        ids = np.zeros((len(windows), len(windows[0].ids)), np.int64)
        attended = np.zeros_like(ids)
        for row, window in enumerate(windows):
            ids[row, : len(window.ids)] = window.ids
            attended[row, : window.attended] = 1
        with device_turn(self.device), torch.inference_mode():
            outputs = self.model.backbone(
                input_ids=torch.from_numpy(ids).to(self.device),
                attention_mask=torch.from_numpy(attended).to(self.device),
            )
            vectors = self.model.project(outputs[0]).float().cpu().numpy()
        return [vectors[row, : len(window.ids)] for row, window in enumerate(windows)]
