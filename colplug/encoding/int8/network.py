"""Runs a quantized model: groups windows into jobs, and gives each job to a core."""

from collections.abc import Mapping, Sequence

import numpy as np

from colplug.encoding.int8.kernels import BLOCK, QUERIES, Linear, Weights, Workspace, forward
from colplug.encoding.windows import Window
from colplug.simd.tiles import GROUP, multiply, round_up
from colplug.utils.arrays import Array, TokenVectors, aligned, aligned_zeros, offsets_of
from colplug.utils.parallel import cores, spread

LINEAR_MAPS = ("qkv", "attention_output", "up", "down")
_JOB_TOKENS = 384


class Int8Network:
    """Built from the arrays that `quantize` returns."""

    device = "cpu"
    precision = "int8"

    def __init__(self, arrays: Mapping[str, Array], threads: int | None) -> None:
        self._threads = threads
        self._words, self._positions = arrays["words"], arrays["positions"]
        self._head, self._head_bias = arrays.get("head"), arrays.get("head_bias")
        qkv, mix, up, down = (
            Linear(*(aligned(arrays[f"{name}.{part}"]) for part in Linear._fields))
            for name in LINEAR_MAPS
        )
        self._weights = Weights(
            qkv,
            mix,
            up,
            down,
            norms=arrays["norms"],
            rotary=arrays["rotary"],
            kinds=arrays["rotary_kinds"],
            reach=arrays["attention_windows"],
            heads=int(arrays["heads"]),
            epsilon=float(arrays["epsilon"]),
            modern=bool(arrays["rotary"].size),
        )

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Each window's vectors, not yet normalized. Windows are packed, never padded."""
        lengths = [len(window.ids) for window in windows]
        budget = min(_JOB_TOKENS, max(32, sum(lengths) / (self._threads or cores())))
        jobs: list[list[int]] = []
        filled = budget
        for i in sorted(range(len(windows)), key=lambda i: -lengths[i]):
            if filled >= budget:
                jobs.append([])
                filled = 0
            jobs[-1].append(i)
            filled += lengths[i]
        results = spread(lambda job: self._forward([windows[i] for i in job]), jobs, self._threads)
        found = {
            i: v
            for job, result in zip(jobs, results, strict=True)
            for i, v in zip(job, result, strict=True)
        }
        return [found[i] for i in range(len(windows))]

    def _forward(self, windows: Sequence[Window]) -> list[TokenVectors]:
        lengths = [len(window.ids) for window in windows]
        offsets = offsets_of(lengths)
        states = aligned_zeros((int(offsets[-1]), self._words.shape[1]), np.float32)
        for window, start, length in zip(windows, offsets, lengths, strict=False):
            states[start : start + length] = self._words[window.ids]
            if len(self._positions):
                states[start : start + length] += self._positions[:length]
        seen = np.array([window.attended for window in windows], np.int64)
        forward(states, offsets, seen, self._weights, self._workspace(len(states), max(lengths)))
        if self._head is not None and self._head_bias is not None:
            states = multiply(states, self._head)[:, : len(self._head_bias)] + self._head_bias
        return np.split(states, offsets[1:-1])

    def _workspace(self, tokens: int, longest: int) -> Workspace:
        weights, hidden = self._weights, self._words.shape[1]
        widest = round_up(max(hidden, weights.down.shift.shape[1]), GROUP)
        longest, size = round_up(longest, 16), hidden // weights.heads
        return Workspace(
            qkv=aligned_zeros((tokens, 3 * hidden), np.float32),
            context=aligned_zeros((tokens, hidden), np.float32),
            wide=aligned_zeros((min(BLOCK, tokens), weights.up.bias.shape[1]), np.float32),
            rows=aligned_zeros((BLOCK, widest), np.uint8),
            row_steps=aligned_zeros((BLOCK,), np.float32),
            line=aligned_zeros((widest,), np.float32),
            keys=aligned_zeros((longest // 16, size, 16), np.float32),
            values=aligned_zeros((size // 16, longest, 16), np.float32),
            scores=aligned_zeros((QUERIES, longest + 16), np.float32),
        )
