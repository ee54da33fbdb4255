"""A server's size, start and memory, and the command line's start, on a BEIR folder.

command   `colplug search` in this environment, from a new process to its exit
server    the image of the example's Dockerfile: see container.py for how it is built and run
"""

import compileall
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import colplug
from benchmarks import container
from benchmarks.measure import chosen_parts, report, run, timed
from benchmarks.vector_cache import CachingEncoder
from colplug import Collection
from colplug.evaluation.beir import read_beir

STARTS = 7
QUERIES = 400
WORKERS = 4
_FIRST_ANSWER = """
import os, sys
from colplug import Collection
kb = Collection(os.environ["KB"], create=False)
kb.warm()
print(kb.search(sys.argv[1])[0].id, flush=True)
"""


@contextlib.contextmanager
def indexed(folder: Path, place: str) -> Iterator[tuple[Path, list[str]]]:
    """A temporary root with the passages in a table at `place`, and some queries."""
    data = read_beir(folder, sample=QUERIES)
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        with Collection(Path(root, place), model=CachingEncoder()) as kb:
            kb.add(data.passages.values(), ids=data.passages.keys())
            kb.optimize()
        yield Path(root), list(data.queries.values())


def command(folder: Path) -> None:
    compileall.compile_dir(Path(colplug.__file__).parent, quiet=1)  # As pip does on installing.

    def execute(arguments: list) -> None:
        subprocess.run(
            [sys.executable, "-m", "colplug", *arguments], check=True, capture_output=True
        )

    with indexed(folder, "kb") as (root, queries):
        commands = {
            "--help": [["--help"]] * STARTS,
            "info": [["info", root / "kb"]] * STARTS,
            "search": [["search", root / "kb", query] for query in queries[:STARTS]],
        }
        for name, lines in commands.items():
            report(f"colplug {name}", seconds=run(execute, lines, lines[:1]).median / 1e3)


def server(folder: Path) -> None:
    with indexed(folder, "data/kb") as (root, queries):
        image = container.build(root, reuse_install=True)
        image.seal()
        measure_server(image, queries)


def measure_server(image: container.Image, queries: list[str]) -> None:
    app = image.root / "app"
    parts = {"environment": app / "venv", "prepared": app / "cache", "all": app}
    report("MB on disk", **{name: disk_megabytes(path) for name, path in parts.items()})

    def first_answer(query: str) -> float:
        line = [str(image.programs / "python"), "-c", _FIRST_ANSWER, query]

        def start() -> tuple[subprocess.Popen, str]:
            process = image.start(line, {}, stdout=subprocess.PIPE)
            return process, process.stdout.readline()

        (process, answer), seconds = timed(start)
        process.communicate()
        assert answer and not process.returncode
        return seconds

    def first_response(query: str) -> float:
        with contextlib.ExitStack() as stack:
            return timed(lambda: stack.enter_context(container.serving(image, 1)).search(query))[1]

    for name, work in (("library", first_answer), ("FastAPI", first_response)):
        seconds = sorted(map(work, queries[:STARTS]))
        report(f"seconds to a first answer, {name}", median=seconds[STARTS // 2], most=seconds[-1])

    totals = {}
    for workers in (1, WORKERS):
        with container.serving(image, workers) as running, ThreadPoolExecutor(workers) as pool:
            list(pool.map(running.search, queries))
            totals[workers] = sum(megabytes(worker, "Pss") for worker in running.workers())
            own = [megabytes(worker, "Private_(?:Clean|Dirty)") for worker in running.workers()]
        report(f"MB of {workers} workers", all=totals[workers], most_not_shared=max(own))
    report("MB for each added worker", mean=(totals[WORKERS] - totals[1]) / (WORKERS - 1))


def disk_megabytes(folder: Path) -> float:
    """In whole blocks, as `du` counts."""
    return sum(os.lstat(path).st_blocks for path in folder.rglob("*")) * 512 / 1e6


def megabytes(process: int, fields: str) -> float:
    rollup = Path(f"/proc/{process}/smaps_rollup").read_text()
    return sum(map(int, re.findall(rf"^{fields}:\s+(\d+)", rollup, re.MULTILINE))) * 1024 / 1e6


if __name__ == "__main__":
    test_collection, parts = chosen_parts(__doc__, command, server)
    for part in parts:
        part(test_collection)
