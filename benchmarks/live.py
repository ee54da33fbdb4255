"""A table in use: python -m benchmarks.live FOLDER [writes] [filters]

writes      small writes, then what 1,000 of them leave behind, and memory over many searches
filters     what a filter adds, at 50,000 passages cut from the corpus's vectors
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import Corpus, load, overlap
from benchmarks.measure import (
    chosen_parts,
    folder_bytes,
    memory,
    race,
    report,
    run,
    searcher,
    timed,
    warm,
)
from colplug import Collection
from colplug.storage.commits import RETENTION

WRITES = 1_000
SEARCHES = 10_000
FILTERED_ROWS = 50_000


def filled(corpus: Corpus, folder: Path) -> Collection:
    kb = Collection(folder)
    metadatas = [{"source": f"{key}.txt", "page": 1} for key in corpus.ids]
    kb.add(corpus.texts, ids=corpus.ids, vectors=corpus.passages, metadatas=metadatas)
    kb.optimize()
    return warm(kb, corpus.queries)


def writes(corpus: Corpus, folder: Path) -> None:
    kb = filled(corpus, folder / "used")
    fresh = filled(corpus, folder / "fresh")
    queries = corpus.queries
    order = np.random.default_rng(0).integers(len(corpus.ids), size=WRITES)

    def write(i: int) -> None:
        row = order[i // 2]
        if i % 2:
            kb.add([corpus.texts[row]], ids=[corpus.ids[row]], vectors=[corpus.passages[row]])
        else:
            kb.delete([corpus.ids[row]])
        kb.search(queries[i % len(queries)], 10)

    result = run(write, range(WRITES))
    report(
        "one write, then a search",
        median_ms=result.median,
        p99_ms=result.percentile(99),
        worst_ms=max(result.times),
    )
    time.sleep(RETENTION + 5)
    runs = race({"used": searcher(warm(kb, queries)), "fresh": searcher(fresh)}, queries)
    report(
        f"after {WRITES} writes, against a fresh table",
        latency=runs["used"].median / runs["fresh"].median,
        disk=folder_bytes(folder / "used") / folder_bytes(folder / "fresh"),
        overlap=overlap(runs["used"].found, runs["fresh"].found),
    )
    before = memory("VmRSS")
    for i in range(SEARCHES):
        kb.search(queries[i % len(queries)], 10)
    report(f"memory over {SEARCHES} searches", before_MB=before, after_MB=memory("VmRSS"))


def filters(corpus: Corpus, folder: Path) -> None:
    rng = np.random.default_rng(0)
    flat = np.concatenate(corpus.passages)
    vectors = [
        flat[start : start + 120] for start in rng.integers(len(flat) - 120, size=FILTERED_ROWS)
    ]
    metadatas = [
        {
            "tenant": f"t{i % 1_000}",
            "kind": int(i % 10 > 0),
            "price": float(price),
            "path": f"/docs/{i}.md",
        }
        for i, price in enumerate(rng.random(FILTERED_ROWS))
    ]
    kb = Collection(folder)
    queries = corpus.queries[:200]
    kb.add([""] * FILTERED_ROWS, vectors=vectors, metadatas=metadatas)
    kb.optimize()
    warm(kb, queries)
    for key in metadatas[0]:
        seconds = timed(lambda key=key: kb.count({key: "none"}))[1]
        report(f"first use of {key}", ms=1e3 * seconds)
    tenants = [f"t{i}" for i in range(1_000)] * 2
    cases: dict[str, Any] = {
        "none": lambda i: None,
        "equality, 0.1%": lambda i: {"tenant": tenants[i]},
        "equality, 90%": lambda i: {"kind": 1},
        "membership, 0.1%": lambda i: {
            "path": [f"/docs/{j}.md" for j in range(i, FILTERED_ROWS, 1_000)]
        },
        "membership, 90%": lambda i: {"tenant": tenants[i : i + 900]},
        "range, 0.1%": lambda i: {"price": {"$between": [i / 300, i / 300 + 0.001]}},
        "range, 30%": lambda i: {"price": {"$gte": i / 300, "$lt": i / 300 + 0.3}},
        "range, 90%": lambda i: {"price": {"$gt": 0.1 + i / 1e5}},
    }

    def search(case: Any, **options: Any) -> Any:
        return lambda i: searcher(kb, filter=case(i), **options)(queries[i])

    runs = race({name: search(case) for name, case in cases.items()}, range(len(queries)))
    for name, result in runs.items():
        share = overlap(result.found, run(search(cases[name], exact=True), range(40)).found)
        report(
            f"filter: {name}",
            median_ms=result.median,
            added_ms=result.median - runs["none"].median,
            overlap=share,
        )


def main() -> None:
    source, parts = chosen_parts(__doc__, writes, filters)
    corpus = load(source)
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            part(corpus, Path(folder))


if __name__ == "__main__":
    main()
