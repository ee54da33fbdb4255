"""Several processes that serve one table: python -m benchmarks.workers FOLDER WORK_FOLDER

It uses a table of `benchmarks.scale`, and first removes its segments. Each worker is a new process
that warms the collection, answers queries, and loads the model to answer questions. Linux only.

Workers import this file, so the heavier benchmarks are imported only where they are used.
"""

import argparse
import contextlib
import multiprocessing
import shutil
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.measure import folder_bytes, report, report_machine, run, searcher, timed
from colplug import Collection
from colplug.utils.arrays import Array

WORKERS = 4
FIRST_SEARCHES = 15
LATER_SEARCHES = 100


def work(folder: Path, pipe: Connection) -> None:
    """Start, and then time each list of queries that is sent."""
    kb, opening = timed(lambda: Collection(folder, create=False))
    pipe.send({"opening_s": opening, "warming_s": timed(kb.warm)[1]})
    while queries := pipe.recv():
        pipe.send(run(searcher(kb), queries).median)


class Worker:
    """A process, from the parent's side. The times include Python's start and all imports."""

    def __init__(self, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=[folder, theirs])
        self._started = time.perf_counter()
        self._process.start()
        theirs.close()

    def wait_until_warm(self) -> dict[str, float]:
        parts: dict[str, float] = self._pipe.recv()
        return {"new_process_to_warm_s": time.perf_counter() - self._started, **parts}

    def median_ms(self, queries: list[Any]) -> float:
        self._pipe.send(queries)
        return float(self._pipe.recv())

    def megabytes(self, field: str) -> float:
        """`Pss` counts a shared page in equal parts to those that share it."""
        from benchmarks.deployment import megabytes

        return megabytes(self._process.pid or 0, field)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send([])
        self._process.join()


def build(folder: Path, segments: Path) -> None:
    """The first start on a machine, by all workers at once."""
    shutil.rmtree(segments, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(folder))) for _ in range(WORKERS)]
        times = [worker.wait_until_warm()["new_process_to_warm_s"] for worker in workers]
        report(f"{WORKERS} workers at once, with no segments", all_warm_s=max(times))


def serve(folder: Path, segments: Path, queries: list[Array], questions: list[str]) -> None:
    """Add one worker after another."""
    workers: list[Worker] = []
    sizes = []
    with contextlib.ExitStack() as stack:
        for number in range(1, WORKERS + 1):
            workers.append(worker := stack.enter_context(contextlib.closing(Worker(folder))))
            start = worker.wait_until_warm()
            first = worker.median_ms(queries[:FIRST_SEARCHES])
            worker.median_ms(queries[-LATER_SEARCHES:])
            again = worker.median_ms(queries[:FIRST_SEARCHES])
            worker.median_ms(questions[:FIRST_SEARCHES])  # This loads the model.
            report(f"worker {number}", **start, first_searches_ms=first, the_same_later_ms=again)
            memory = sum(each.megabytes("Pss") for each in workers)
            disk = folder_bytes(segments) / 1e6
            own = worker.megabytes("Anonymous")
            report(f"{number} at once", pss_MB=memory, segments_MB=disk, newest_private_MB=own)
            sizes.append((memory, disk))
    (one_memory, one_disk), (memory, disk) = sizes[0], sizes[-1]
    report(f"{WORKERS} workers over one", memory=memory / one_memory, disk=disk / one_disk)


def main() -> None:
    from benchmarks.scale import segments_of, table_of
    from benchmarks.simulation import Simulation

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder of at least 10,000 passages")
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--keep", action="store_true", help="use the segments that are there")
    options = parser.parse_args()
    report_machine()
    folder = table_of(options.folder, options.work, options.size)
    segments = segments_of(folder)
    if not options.keep:
        build(folder, segments)
    simulation = Simulation(options.folder)
    serve(folder, segments, simulation.queries, simulation.questions)


if __name__ == "__main__":
    main()
