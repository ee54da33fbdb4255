"""Runs a quantized model: groups windows into jobs, and shares the cores among the jobs."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from colplug.encoding.int8.arrays import LINEAR_MAPS, Linear, Weights, new_scratch, new_workspace
from colplug.encoding.int8.kernels import forward
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.encoding.windows import Window
from colplug.simd.float_tiles import multiply
from colplug.simd.team import Member, run_team
from colplug.utils.arrays import Array, TokenVectors, aligned, aligned_zeros, offsets_of
from colplug.utils.cores import cores
from colplug.utils.parallel import spread

_MAX_JOB_TOKENS = 384  # A job is full at this size, by which reading the weights has paid off.
_MIN_JOB_TOKENS = 32  # Less than this is not worth a thread.
_JOBS_A_THREAD = 2  # At least, out of the work that remains.
_USUAL_TOKENS = _MAX_JOB_TOKENS + DEFAULT_WINDOW
_MEMBER_PRODUCTS = 30_000_000  # Multiplications that are worth waking a thread for.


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
        linears = [_linear(arrays, name) for name in LINEAR_MAPS]
        qkv, attention_output, up, down = linears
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
        self._workspaces = _Spares(lambda tokens, _: new_workspace(self._weights, tokens))
        self._scratches = _Spares(functools.partial(new_scratch, self._weights))
        self._token_products = sum(linear.panels.size for linear in linears)
        self._most_panels = max(linear.panels.shape[1] for linear in linears)

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Each window's vectors, not yet normalized. Windows are packed, never padded."""
        threads = min(self._threads or cores(), cores())
        jobs = _jobs([len(window.ids) for window in windows], threads)

        def run_job(job: list[int]) -> list[TokenVectors]:
            return self.forward([windows[i] for i in job], threads // len(jobs))

        found: dict[int, TokenVectors] = {}
        for job, outputs in zip(jobs, spread(run_job, jobs, threads), strict=True):
            found.update(zip(job, outputs, strict=True))
        return [found[i] for i in range(len(windows))]

    def forward(self, windows: Sequence[Window], threads: int) -> list[TokenVectors]:
        """Run one job on this thread, and on up to `threads` in all while cores are idle."""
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
        sizes = len(states), max(lengths)

        def take_part(member: Member) -> None:
            with self._scratches.lend(*sizes) as scratch:
                forward(states, offsets, attended, self._weights, workspace, scratch, member)

        useful_members = len(states) * self._token_products // _MEMBER_PRODUCTS
        most_tasks = max(len(states), self._most_panels)
        with self._workspaces.lend(*sizes) as workspace:
            run_team(take_part, most_tasks, min(useful_members, threads))
        if self._head is not None and self._head_bias is not None:
            states = multiply(states, self._head)[:, : len(self._head_bias)] + self._head_bias
        return [states[own] for own in rows]


def _jobs(lengths: list[int], threads: int) -> list[list[int]]:
    """Group windows by their indices, in ever smaller jobs, so that all cores finish together."""
    jobs: list[list[int]] = []
    remaining = sum(lengths)
    room = 0
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if room <= 0:
            jobs.append([])
            share = remaining // (_JOBS_A_THREAD * threads) if threads > 1 else remaining
            room = min(_MAX_JOB_TOKENS, max(_MIN_JOB_TOKENS, share))
        jobs[-1].append(i)
        room -= lengths[i]
        remaining -= lengths[i]
    return jobs


class _Spares[Space]:
    """Lends scratch arrays. Those of the usual size are kept, as new pages are slow to touch."""

    def __init__(self, make: Callable[[int, int], Space]) -> None:
        self._make = make
        self._idle: collections.deque[Space] = collections.deque(maxlen=cores())

    @contextlib.contextmanager
    def lend(self, tokens: int, longest_window: int) -> Iterator[Space]:
        if tokens > _USUAL_TOKENS or longest_window > DEFAULT_WINDOW:
            yield self._make(tokens, longest_window)
            return
        try:
            space = self._idle.pop()
        except IndexError:
            space = self._make(_USUAL_TOKENS, DEFAULT_WINDOW)
        yield space
        self._idle.append(space)


def _linear(arrays: Mapping[str, Array], name: str) -> Linear:
    return Linear(*(aligned(arrays[f"{name}.{field}"]) for field in Linear._fields))
