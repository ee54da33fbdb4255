"""Timing and reporting that every benchmark shares."""

import argparse
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from colplug import Collection
from colplug.utils.cores import cores

type Searcher = Callable[[Any], list[str]]
"""A query to the ids of the best passages."""


class Run(NamedTuple):
    """What one system returned for each query, and how long it took."""

    found: list[Any]
    times: list[float]  # In milliseconds.

    @property
    def median(self) -> float:
        return self.percentile(50)

    def percentile(self, rank: float) -> float:
        return float(np.percentile(self.times, rank))


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds taken."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def run(work: Callable[[Any], Any], queries: Iterable[Any], warm_up: Iterable[Any] = ()) -> Run:
    for query in warm_up:
        work(query)
    pairs = [timed(lambda query=query: work(query)) for query in queries]
    return Run([found for found, _ in pairs], [1e3 * seconds for _, seconds in pairs])


def race(systems: Mapping[str, Callable[[Any], Any]], queries: Sequence[Any]) -> dict[str, Run]:
    """Run each system on each query. They take turns, so that a slow spell hits all alike."""
    runs = {name: Run([], []) for name in systems}
    for start in range(0, len(queries), 50):
        for name, work in systems.items():
            time.sleep(0.05)  # The last system's threads stop spinning.
            part = run(work, queries[start : start + 50])
            runs[name].found.extend(part.found)
            runs[name].times.extend(part.times)
    return runs


def searcher(kb: Collection, k: int = 10, **options: Any) -> Searcher:
    return lambda query: [hit.id for hit in kb.search(query, k, **options)]


def warm(kb: Collection, queries: Sequence[Any]) -> Collection:
    """Load a collection's caches, and bring the CPU's caches and clock up with some searches."""
    kb.warm()
    for i in range(25):
        kb.search(queries[-1 - i % 10])
    return kb


@contextmanager
def one_core(other_process: int) -> Iterator[None]:
    """Hold every thread of this process and of another to one core. Linux only."""

    def allow(chosen: set[int]) -> None:
        for process in (os.getpid(), other_process):
            for task in Path(f"/proc/{process}/task").iterdir():
                os.sched_setaffinity(int(task.name), chosen)

    before = os.sched_getaffinity(0)
    allow({min(before)})
    try:
        yield
    finally:
        allow(before)


def memory(field: str) -> float:
    """This process's `VmRSS`, `VmHWM` or `RssAnon`, or `MemAvailable`, in MB. Linux only."""
    status = Path("/proc/self/status").read_text() + Path("/proc/meminfo").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def folder_bytes(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def report(label: str, **figures: Any) -> None:
    shown = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
    print(f"{label}: {', '.join(shown)}".replace("_", " "), flush=True)


def chosen_parts(about: str, *parts: Callable[..., None]) -> tuple[Path, list[Callable[..., None]]]:
    """The folder that the command line gives, and the parts that it names, or else all."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(by_name))
    options = parser.parse_args()
    report_machine()
    return options.folder, [by_name[name] for name in options.parts]


def report_machine() -> None:
    from colplug.simd.features import FEATURES

    wide = [name for name in ("avx2", "avx512vnni", "neon") if f"+{name}" in FEATURES]
    report("machine", kind=platform.machine(), cores=cores(), instructions=" ".join(wide))
