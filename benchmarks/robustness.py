"""The shortlist away from the tuned case: python -m benchmarks.robustness FOLDER OTHER_FOLDER

Each case reshapes the real vectors of FOLDER. OTHER_FOLDER supplies another topic.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.corpus import exhaustive, load, overlap
from benchmarks.measure import report, run, searcher, warm
from colplug import Collection
from colplug.utils.arrays import Array


def unit(vectors: Array) -> Array:
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def add(kb: Collection, passages: list[Array], first: int = 0, **metadata: object) -> Collection:
    ids = [str(first + i) for i in range(len(passages))]
    kb.add(ids, ids=ids, vectors=passages, metadatas=[metadata] * len(ids))
    return kb


def check(case: str, kb: Collection, queries: list[Array], **options: object) -> list[list[str]]:
    result = run(searcher(warm(kb, queries), **options), queries)
    exact = run(searcher(kb, exact=True, **options), queries)
    report(case, overlap_with_exact=overlap(result.found, exact.found), median_ms=result.median)
    return result.found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs=2)
    parser.add_argument("--first", type=int, default=-150, help="the first of 150 queries")
    options = parser.parse_args()
    corpus, other = map(load, options.folders)
    passages = corpus.passages
    queries = corpus.queries[options.first :][:150]
    rng = np.random.default_rng(0)
    flat = np.concatenate(passages)

    kb = add(Collection(), passages)
    check("as they are", kb, queries)
    for size in (4, 8):
        check(f"queries of {size}", kb, [query[2 : 2 + size] for query in queries])
    for size in (100, 300):
        joined = [np.concatenate((queries * 2)[i : i + 10])[:size] for i in range(len(queries))]
        check(f"queries of {size}", kb, joined)

    axes = np.linalg.svd(flat[::50], full_matrices=False)[2].T
    for dimension in (48, 64, 96):
        narrow = [[unit(v @ axes[:, :dimension]) for v in each] for each in (passages, queries)]
        check(f"{dimension} dimensions", add(Collection(), narrow[0]), narrow[1])

    axis = unit(rng.normal(size=flat.shape[1]))
    cone, asked = ([unit(v + 3 * axis) for v in each] for each in (passages, queries))
    found = check("a narrow cone", add(Collection(), cone), asked)
    truth = exhaustive(asked, cone).astype(str).tolist()
    report("a narrow cone", overlap_with_unquantized=overlap(found, truth))

    mixed = np.cumsum(np.exp(rng.uniform(np.log(5), np.log(5_000), 10_000)).astype(int))
    for name, cuts in {
        "5": np.arange(5, min(len(flat), 300_000), 5),
        "5,000": np.arange(5_000, len(flat), 5_000),
        "5 to 5,000": mixed[mixed < len(flat)],
    }.items():
        check(f"passages of {name}", add(Collection(), np.split(flat, cuts)[:-1]), queries)

    size = len(flat) // 10 // np.mean([len(vectors) for vectors in other.passages])
    kb = add(Collection(), other.passages[: int(size)], len(passages), topic="old")
    for first in range(0, len(passages), 20):
        add(kb, passages[first : first + 20], first, topic="new").search(queries[0])
    check("grown tenfold, new topic", kb, queries)
    check("grown tenfold, old topic", kb, other.queries[options.first :][:150])
    add(kb, other.passages, len(passages), topic="old")
    check("filter that excludes the query's topic", kb, queries, filter={"topic": "old"})
    asked = other.queries[options.first :][:150]
    check("the same, the other way round", kb, asked, filter={"topic": "new"})


if __name__ == "__main__":
    main()
