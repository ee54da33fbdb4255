"""Large tables of simulated vectors: python -m benchmarks.scale FOLDER WORK_FOLDER [--sizes ...]

Each size is loaded by one process and served by another. A million passages take 11 GB of disk,
up to twice that while loading, and 10 GB more for segments. What is already built in WORK_FOLDER is
used again.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.corpus import exhaustive, overlap
from benchmarks.measure import (
    folder_bytes,
    memory,
    race,
    report,
    report_machine,
    run,
    searcher,
    timed,
    warm,
)
from benchmarks.simulation import SAMPLE, Simulation
from colplug import Collection
from colplug.utils.arrays import Array

EXACT_QUERIES = 60
FILTERED_EXACT_QUERIES = 20
FILTERS = {"0.1%": 1, "10%": 100, "90%": 900}


def load(source: Path, folder: Path, size: int) -> None:
    """Add the passages that the table lacks."""
    kb = Collection(folder)
    if (before := kb.count()) >= size:
        return
    batches = Simulation(source).batches(size, start=before)
    making = 0.0
    start = time.perf_counter()
    while True:
        batch, seconds = timed(lambda: next(batches, None))
        making += seconds
        if batch is None:
            break
        metadatas = [{"shard": int(key) % 1_000} for key in batch.ids]
        kb.add(batch.texts, ids=batch.ids, vectors=batch.vectors, metadatas=metadatas)
    kb.close()
    seconds = time.perf_counter() - start - making
    report(f"{size}, loading", passages=size - before, seconds=seconds, peak_MB=memory("VmHWM"))
    report(f"{size}, stored", vectors=kb.info().vectors, disk_MB=folder_bytes(folder) / 1e6)


def table_of(source: Path, work: Path, size: int) -> Path:
    """The folder of the table of this size, once it is whole."""
    in_new_process(load, source, folder := work / str(size), size)
    return folder


def segments_of(folder: Path) -> Path:
    """Where a table's segments go. This holds for what is opened or started from now on."""
    os.environ["COLPLUG_SEGMENTS"] = str(segments := folder.parent / "segments" / folder.name)
    return segments


def prepare(folder: Path) -> None:
    """Build the segments that are missing."""
    Collection(folder).warm()


def reopen(folder: Path, size: int, query: Array) -> None:
    """With the table's files and the shared index out of the page cache."""
    import lancedb  # noqa: F401 - importing is not reopening.

    indexes = segments_of(folder).rglob("centroids-*")
    for path in filter(Path.is_file, [*folder.rglob("*"), *indexes]):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds = timed(lambda: Collection(folder).search(query))[1]
    report(f"{size}, reopening to the first hit", seconds=seconds)


def serve(folder: Path, size: int, queries: list[Array], questions: list[str]) -> None:
    kb = Collection(folder)
    early = run(searcher(kb), queries[-15:])
    report(f"{size}, the first 15 searches, with no warming", median_ms=early.median)
    warm(kb, queries)
    plain = run(searcher(kb), queries[:500])
    report(f"{size}, search", median_ms=plain.median, p95_ms=plain.percentile(95))
    exact = run(searcher(kb, exact=True), queries[:EXACT_QUERIES])
    report(f"{size}, exact", median_ms=exact.median, overlap=overlap(plain.found, exact.found))
    with_filters(kb, size, queries[500:700])
    report(f"{size}, serving", unpageable_MB=memory("RssAnon"))
    from_text(kb, size, questions[700:])
    with_writes(kb, size, queries)
    kb.close()


def with_filters(kb: Collection, size: int, queries: list[Array]) -> None:
    filters = {label: {"shard": {"$lt": limit}} for label, limit in FILTERS.items()}
    systems = {label: searcher(kb, filter=each) for label, each in filters.items()}
    runs = race(systems | {"plain": searcher(kb)}, queries)
    for label, each in filters.items():
        exact = run(searcher(kb, filter=each, exact=True), queries[:FILTERED_EXACT_QUERIES])
        ratio = runs[label].median / runs["plain"].median
        share = overlap(runs[label].found, exact.found)
        report(f"{size}, filter keeping {label}", of_plain=ratio, overlap=share)


def from_text(kb: Collection, size: int, questions: list[str]) -> None:
    """Hybrid search against MaxSim. The encoder has seen the questions, so it takes no time."""
    kb.encoder.encode_queries(questions)
    systems = {mode: searcher(kb, mode=mode) for mode in ("maxsim", "hybrid")}
    race(systems, questions[:20])
    runs = race(systems, questions)
    exact = run(searcher(kb, exact=True), questions[:FILTERED_EXACT_QUERIES])
    report(
        f"{size}, from text",
        maxsim_ms=runs["maxsim"].median,
        hybrid_ms=runs["hybrid"].median,
        ratio=runs["hybrid"].median / runs["maxsim"].median,
        hybrid_overlap=overlap(runs["hybrid"].found, exact.found),
        unpageable_MB_with_the_model=memory("RssAnon"),
    )


def with_writes(kb: Collection, size: int, queries: list[Array]) -> None:
    def write(i: int) -> None:
        if i % 2:
            kb.delete([f"new {i - 1}"])
        else:
            vectors = np.concatenate(queries[i : i + 4])
            kb.add(["a new passage"], ids=[f"new {i}"], vectors=[vectors])
        kb.search(queries[i], 10)

    writes = run(write, range(2, 102), warm_up=range(2))
    report(f"{size}, one write, then a search", median_ms=writes.median, worst_ms=max(writes.times))


def compare_sizes(work: Path, sizes: list[int], queries: list[Array]) -> None:
    systems = {}
    for size in sizes:
        segments_of(folder := work / str(size))
        systems[str(size)] = searcher(warm(Collection(folder), queries))
    report("in turns, median ms", **{n: r.median for n, r in race(systems, queries[:500]).items()})


def squeeze(folder: Path, queries: list[Array], megabytes: int) -> None:
    """Search with this much memory, as the rest is filled."""
    ballast = np.ones(int(memory("MemAvailable") - megabytes) * 10**6, np.uint8)
    result = run(searcher(warm(Collection(folder), queries)), queries[:200])
    report(f"with {megabytes} MB", median_ms=result.median, p95_ms=result.percentile(95))
    del ballast


def compare_with_real(simulation: Simulation) -> None:
    queries = simulation.queries[:300]
    batches = {"real": simulation.real(), "simulated": next(simulation.batches(SAMPLE, SAMPLE))}
    for label, batch in batches.items():
        kb = Collection()
        kb.add(batch.texts, ids=batch.ids, vectors=batch.vectors)
        result = run(searcher(warm(kb, queries)), queries)
        flat = np.concatenate(batch.vectors[:2_000])
        report(
            f"{SAMPLE}, {label}",
            vectors_a_passage=kb.info().vectors / SAMPLE,
            cosine_in_a_passage=float(np.mean([np.sum(v.mean(0) ** 2) for v in batch.vectors])),
            cosine_overall=float(np.sum(flat.mean(0) ** 2)),
            tenth_score=float(np.mean([kb.search(query, 10)[-1].score for query in queries])),
            overlap=overlap(result.found, run(searcher(kb, exact=True), queries).found),
            median_ms=result.median,
        )


def compare_with_tachiom(simulation: Simulation, folder: Path, size: int) -> None:
    queries = simulation.queries[:200]
    vectors = []
    tokens = []
    for batch in simulation.batches(size):
        vectors += [each.astype(np.float16) for each in batch.vectors]
        tokens += batch.tokens
    truth = exhaustive(queries, vectors).astype(str).tolist()
    ids = list(map(str, range(size)))
    index = peers.ProcessIndex("Tachiom", ids, vectors, tokens)
    report(f"{size}, building tachiom's index", seconds=index.build_seconds)
    systems = {
        "colplug": searcher(warm(Collection(folder), simulation.queries)),
        "tachiom": index.searcher(),
    }
    for name, result in race(systems, queries).items():
        share = overlap(result.found, truth)
        report(f"{size}, {name}", median_ms=result.median, overlap_with_unquantized=share)


def in_new_process(work: Any, *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder of at least 10,000 passages")
    parser.add_argument("work", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--check", action="store_true", help="hold the simulation to real vectors")
    parser.add_argument("--tachiom", type=int, help="race tachiom at this size")
    parser.add_argument("--memory", type=int, help="also serve the largest size from this many MB")
    options = parser.parse_args()
    simulation = Simulation(options.folder)
    report_machine()
    if options.check:
        compare_with_real(simulation)
    for size in dict.fromkeys([*options.sizes, *filter(None, [options.tachiom])]):
        folder = table_of(options.folder, options.work, size)
        segments_of(folder)
        if size in options.sizes:
            in_new_process(prepare, folder)
            in_new_process(reopen, folder, size, simulation.queries[-1])
            in_new_process(serve, folder, size, simulation.queries, simulation.questions)
        if size == options.tachiom:
            compare_with_tachiom(simulation, folder, size)
    if len(options.sizes) > 1:
        in_new_process(compare_sizes, options.work, options.sizes, simulation.queries)
    if options.memory:
        largest = options.work / str(max(options.sizes))
        segments_of(largest)
        in_new_process(squeeze, largest, simulation.queries, options.memory)


if __name__ == "__main__":
    main()
