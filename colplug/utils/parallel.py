"""Spreading kernels, which release the GIL, over the cores that this process may use."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def spread(
    work: Callable[[Job], Result], jobs: Sequence[Job], threads: int | None = None
) -> list[Result]:
    """`work` applied to each job, in order. No caller queues behind another: each has a pool."""
    if len(jobs) <= 1 or (threads := min(threads or cores(), len(jobs))) == 1:
        return [work(job) for job in jobs]
    with ThreadPoolExecutor(threads, thread_name_prefix="colplug") as pool:
        return list(pool.map(work, jobs))


def in_background(work: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """Start some brief work. What is returned waits for it, or does it if no core was free."""
    started = _spare_threads(os.getpid()).submit(work, *arguments)
    return lambda: work(*arguments) if started.cancel() else started.result()


def in_parts(work: Callable[[int], Result], parts: int) -> list[Result]:
    """`spread` over `range(parts)`, for work too brief to start threads for."""
    others = [in_background(work, part) for part in range(1, parts)]
    return [work(0), *(wait() for wait in others)]


@functools.cache
def _spare_threads(_process: int) -> ThreadPoolExecutor:
    """Reusing a thread saves half a millisecond. A forked process has none of its parent's."""
    return ThreadPoolExecutor(64, thread_name_prefix="colplug")
