"""Size against quality for each way to store vectors: python -m benchmarks.storage FOLDER"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.corpus import load, overlap
from benchmarks.measure import folder_bytes, report, run, searcher, warm
from colplug import Collection
from colplug.settings import Storage

CHOICES: list[tuple[Storage, float]] = [
    ("float16", 1),
    ("int4", 1),
    ("int4", 2),
    ("int2", 1),
    ("int2", 1.5),
    ("int1", 1),
    ("int1", 1.5),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    corpus = load(parser.parse_args().folder)
    tokens = sum(map(len, corpus.passages))
    best = corpus.ndcg(corpus.truth)
    for storage, factor in CHOICES:
        with tempfile.TemporaryDirectory() as folder:
            kb = Collection(folder, storage=storage, pool_factor=factor)
            # With no text, the table's size is that of the vectors, the ids and the indexes.
            kb.add([""] * len(corpus.ids), ids=corpus.ids, vectors=corpus.passages)
            kb.optimize()
            result = run(searcher(warm(kb, corpus.queries)), corpus.queries)
            ndcg = corpus.ndcg(result.found)
            report(
                f"{storage}, pool factor {factor}",
                bytes_a_token=folder_bytes(Path(folder)) / tokens,
                overlap=overlap(result.found, corpus.truth),
                nDCG=ndcg,
                of_exhaustive=ndcg / best,
                median_ms=result.median,
            )


if __name__ == "__main__":
    main()
