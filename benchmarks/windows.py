"""Retrieval quality for several window sizes: python -m benchmarks.windows FOLDER [--join]

To keep encoding short, the corpus is cut down to the judged passages and BM25's best three for
each query. With --join it is instead the first 480 passages, joined into rows of one to four,
which shows whether long rows crowd out short ones.
"""

import argparse
import random
from pathlib import Path

import lancedb
import numpy as np
from lancedb.index import FTS
from lancedb.query import MatchQuery

from benchmarks.corpus import exhaustive
from colplug.encoding.encoder import Encoder
from colplug.evaluation.beir import TestCollection, read_beir

SHORT_CHARACTERS = 800
DISTRACTORS = 3  # For each query.
JOINED_PASSAGES = 480


def pooled(data: TestCollection) -> TestCollection:
    """Only the judged passages, and those that BM25 ranks best for some query."""
    rows = [{"id": key, "text": text} for key, text in data.passages.items()]
    table = lancedb.connect("memory://").create_table("pool", rows)
    table.create_index("text", config=FTS())
    keep = {passage for query in data.queries for passage in data.judgements[query]}
    for text in data.queries.values():
        hits = table.search(MatchQuery(text, "text"), query_type="fts").limit(DISTRACTORS).to_list()
        keep |= {hit["id"] for hit in hits}
    passages = {key: text for key, text in data.passages.items() if key in keep}
    return TestCollection(data.name, passages, data.queries, data.judgements)


def joined(data: TestCollection) -> TestCollection:
    """The first passages joined into rows of one to four, with the queries that they answer."""
    rng = random.Random(0)
    waiting = list(data.passages)[:JOINED_PASSAGES]
    rows = {}
    row_of = {}
    while waiting:
        size = rng.choice([1, 1, 2, 3, 4])
        group = waiting[:size]
        waiting = waiting[size:]
        rows[group[0]] = " ".join(data.passages[key] for key in group)
        row_of |= dict.fromkeys(group, group[0])
    judgements = {
        query: {row_of[key]: grade for key, grade in judged.items()}
        for query, judged in data.judgements.items()
        if judged.keys() <= row_of.keys()
    }
    queries = {query: text for query, text in data.queries.items() if query in judgements}
    return TestCollection(data.name, rows, queries, judgements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--join", action="store_true")
    parser.add_argument("--settings", nargs="+", default=["180/32", "300/32", "512/32"])
    options = parser.parse_args()
    data = (joined if options.join else pooled)(read_beir(options.folder))
    ids = np.array(list(data.passages))
    queries = dict(zip(data.queries, Encoder().encode_queries(data.queries.values()), strict=True))
    short = [
        query
        for query in queries
        if all(len(data.passages[key]) < SHORT_CHARACTERS for key in data.judgements[query])
    ]
    print(f"{len(ids)} rows, {len(queries)} queries, {len(short)} with a short answer row")
    for setting in options.settings:
        window, overlap = map(int, setting.split("/"))
        rows = Encoder(window=window, overlap=overlap).encode_documents(data.passages.values())
        best = exhaustive(list(queries.values()), rows, k=10)
        rankings = dict(zip(queries, ids[best].tolist(), strict=True))
        overall = data.measure(rankings)["nDCG@10"]
        of_short = data.measure({key: rankings[key] for key in short})["nDCG@10"]
        print(f"{setting}: nDCG@10 {overall:.4f}, short rows {of_short:.4f}", flush=True)


if __name__ == "__main__":
    main()
