"""Runs a quantized model: groups windows into jobs, and gives each job to a core."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from colplug.encoding.int8.arrays import LINEAR_MAPS, Linear, Weights, Workspace, new_workspace
from colplug.encoding.int8.kernels import forward
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.encoding.windows import Window
from colplug.simd.tiles import multiply
from colplug.utils.arrays import Array, TokenVectors, aligned, aligned_zeros, offsets_of
from colplug.utils.parallel import cores, spread

_MAX_JOB_TOKENS = 384  # A job is full at this size, by which reading the weights has paid off.
_MIN_JOB_TOKENS = 32  # Less than this is not worth a thread.


class Int8Network:
    """A model on the int8 kernels, built from the arrays that `quantize` returns."""

    device = "cpu"
    precision = "int8"

    def __init__(self, arrays: Mapping[str, Array], threads: int | None) -> None:
        self._threads = threads
        self._word_vectors = arrays["words"]
        self._position_vectors = arrays["positions"]  # Empty where positions are rotary.
        self._head = arrays.get("head")
        self._head_bias = arrays.get("head_bias")
        qkv, attention_output, up, down = (_linear(arrays, name) for name in LINEAR_MAPS)
        self._weights = Weights(
            qkv,
            attention_output,
            up,
            down,
            norms=arrays["norms"],
            rotary=arrays["rotary"],
            rotary_kinds=arrays["rotary_kinds"],
            attention_windows=arrays["attention_windows"],
            heads=int(arrays["heads"]),
            epsilon=float(arrays["epsilon"]),
            modern=bool(arrays["rotary"].size),
        )
        self._idle_workspaces: collections.deque[Workspace] = collections.deque(maxlen=cores())

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Each window's vectors, not yet normalized. Windows are packed, never padded."""

        def run_job(job: list[int]) -> list[TokenVectors]:
            return self.forward([windows[i] for i in job])

        jobs = self._jobs([len(window.ids) for window in windows])
        found: dict[int, TokenVectors] = {}
        for job, outputs in zip(jobs, spread(run_job, jobs, self._threads), strict=True):
            found.update(zip(job, outputs, strict=True))
        return [found[i] for i in range(len(windows))]

    def forward(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Run one job, on this thread."""
        lengths = [len(window.ids) for window in windows]
        offsets = offsets_of(lengths)
        bounds = offsets.tolist()
        rows = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        states = aligned_zeros((bounds[-1], self._word_vectors.shape[1]), np.float32)
        for window, own in zip(windows, rows, strict=True):
            states[own] = self._word_vectors[window.ids]
            if len(self._position_vectors):
                states[own] += self._position_vectors[: len(window.ids)]

        attended = np.array([window.attended for window in windows], np.int64)
        with self._workspace(len(states), max(lengths)) as workspace:
            forward(states, offsets, attended, self._weights, workspace)
        if self._head is not None and self._head_bias is not None:
            states = multiply(states, self._head)[:, : len(self._head_bias)] + self._head_bias
        return [states[own] for own in rows]

    def _jobs(self, lengths: list[int]) -> list[list[int]]:
        """Group windows by their indices, the longest first, so that all cores finish together."""
        even_share = sum(lengths) / (self._threads or cores())
        capacity = min(_MAX_JOB_TOKENS, max(_MIN_JOB_TOKENS, even_share))
        jobs: list[list[int]] = []
        filled = capacity
        for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            if filled >= capacity:
                jobs.append([])
                filled = 0
            jobs[-1].append(i)
            filled += lengths[i]
        return jobs

    @contextlib.contextmanager
    def _workspace(self, tokens: int, longest_window: int) -> Iterator[Workspace]:
        """Lend a workspace. Those of the usual size are kept, as new pages are slow to touch."""
        usual_tokens = _MAX_JOB_TOKENS + DEFAULT_WINDOW
        if tokens > usual_tokens or longest_window > DEFAULT_WINDOW:
            yield new_workspace(self._weights, tokens, longest_window)
            return
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = new_workspace(self._weights, usual_tokens, DEFAULT_WINDOW)
        yield workspace
        self._idle_workspaces.append(workspace)


def _linear(arrays: Mapping[str, Array], name: str) -> Linear:
    return Linear(*(aligned(arrays[f"{name}.{field}"]) for field in Linear._fields))
