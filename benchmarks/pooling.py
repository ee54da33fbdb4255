"""What `pool_factor` saves and costs: python -m benchmarks.pooling FOLDER

FOLDER holds the English collections of `benchmarks.quality`.

smallest   ColBERTv2 at storage="int1" and pool_factor=1.5, against its default storage
dropping   for model="fast": pooling, against dropping the tokens with the shortest vectors
indexing   what pooling adds to the time that `add` takes
"""

import dataclasses
import functools
import itertools
import math
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.corpus import overlap
from benchmarks.measure import chosen_parts, race, report, searcher, timed, warm
from benchmarks.quality import ENGLISH, load, ndcg, report_row, vector_bytes
from benchmarks.vector_cache import CachingEncoder
from colplug import Collection, Encoder
from colplug.evaluation.beir import TestCollection
from colplug.quantization.pooling import pool
from colplug.utils.arrays import TokenVectors

POOL_FACTOR = 1.5
TIMED_QUERIES = 300
SAMPLE_PASSAGES = 500
SAMPLE_QUERIES = 200
INDEXED_CHARACTERS = {"colbert-ir/colbertv2.0": 30_000, "fast": 180_000}  # About a second's work.
INDEXING_ROUNDS = 7


def filled(kb: Collection, data: TestCollection) -> Collection:
    kb.add(list(data.passages.values()), ids=list(data.passages))
    kb.optimize()
    return kb


def smallest(folder: Path) -> None:
    encoder = CachingEncoder()
    rows: dict[str, dict[str, float]] = {}
    all_bytes = all_tokens = 0
    for name in ENGLISH:
        data = load(folder, name)
        with (
            tempfile.TemporaryDirectory() as work,
            Collection(work, "default", model=encoder) as default,
            Collection(work, "small", model=encoder, storage="int1", pool_factor=POOL_FACTOR) as kb,
        ):
            tables = {"default": filled(default, data), "small": filled(kb, data)}
            size = vector_bytes(kb, data)
            tokens = default.info().vectors
            figures = {"small, bytes a token": size / tokens}
            queries = encoder.encode_queries(list(data.queries.values())[:TIMED_QUERIES])
            runs = race({key: searcher(warm(kb, queries)) for key, kb in tables.items()}, queries)
            for key, table in tables.items():
                figures[f"{key}, hybrid"] = ndcg(table, data)
                figures[f"{key}, maxsim"] = ndcg(table, data, mode="maxsim")
                figures[f"{key}, median ms"] = runs[key].median
            default.drop()
            kb.drop()
        all_bytes += size
        all_tokens += tokens
        for label, figure in figures.items():
            rows.setdefault(label, {})[name] = figure
    for label, figures in sorted(rows.items()):
        report_row(label, figures)
    report("small, all five together", bytes_a_token=all_bytes / all_tokens)


def sample(data: TestCollection) -> TestCollection:
    """The first queries whose answers fit in the sample, and other passages to fill it."""
    answers: dict[str, None] = {}
    queries = {}
    for key, query in list(data.queries.items())[:: 1 + len(data.queries) // SAMPLE_QUERIES]:
        more = answers | dict.fromkeys(data.judgements[key])
        if len(more) <= SAMPLE_PASSAGES and more.keys() <= data.passages.keys():
            answers = more
            queries[key] = query
    kept = itertools.islice(answers | dict.fromkeys(data.passages), SAMPLE_PASSAGES)
    passages = {key: data.passages[key] for key in kept}
    return dataclasses.replace(data, passages=passages, queries=queries)


def unit(vectors: TokenVectors) -> TokenVectors:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def pooled(vectors: TokenVectors, factor: float) -> TokenVectors:
    return pool(unit(vectors), factor)


def dropped(vectors: TokenVectors, factor: float) -> TokenVectors:
    longest_first = np.argsort(-np.linalg.norm(vectors, axis=1))
    return unit(vectors[longest_first[: math.ceil(len(vectors) / factor)]])


def dropping(folder: Path) -> None:
    """On a sample of each collection. Passages are encoded as queries, which keep their lengths."""
    encoder = Encoder("fast")
    ways = [(pooled, 1), *((way, factor) for factor in (1.5, 2, 3) for way in (pooled, dropped))]
    rows: dict[str, dict[str, float]] = {}
    for name in ENGLISH:
        data = sample(load(folder, name))
        texts = list(data.passages.values())
        weighted = encoder.encode_queries(texts)
        queries = encoder.encode_queries(data.queries.values())
        whole = None
        for way, factor in ways:
            with Collection(model=encoder, storage="int1") as kb:
                vectors = [way(each, factor) for each in weighted]
                kb.add(texts, ids=list(data.passages), vectors=vectors)
                found = list(map(searcher(kb, exact=True), queries))
                whole = whole or found
                by_maxsim = data.measure(dict(zip(data.queries, found, strict=True)))["nDCG@10"]
                figures = {
                    "hybrid": ndcg(kb, data, exact=True),
                    "maxsim": by_maxsim,
                    "overlap with every token": overlap(found, whole),
                }
            for label, figure in figures.items():
                rows.setdefault(f"{label}, factor {factor}, {way.__name__}", {})[name] = figure
    for label, figures in sorted(rows.items()):
        report_row(label, figures)


def seconds_to_index(encoder: Encoder, texts: list[str], factor: float) -> float:
    with Collection(model=encoder, pool_factor=factor) as kb:
        kb.add(texts[:1])
        return timed(functools.partial(kb.add, texts[1:]))[1]


def indexing(folder: Path) -> None:
    """Short passages cost the most calls, and long ones the most comparisons."""
    for model, characters in INDEXED_CHARACTERS.items():
        encoder = Encoder(model)
        for name in ("vaswani", "scifact"):
            texts = list(load(folder, name).passages.values())
            texts = texts[: np.searchsorted(np.cumsum(list(map(len, texts))), characters)]
            rounds = [
                [seconds_to_index(encoder, texts, factor) for factor in (1, POOL_FACTOR)]
                for _ in range(INDEXING_ROUNDS)
            ]
            plain, with_pooling = np.min(rounds, axis=0)
            report(f"{model}, {name}", seconds=plain, pooling_adds=with_pooling / plain - 1)


if __name__ == "__main__":
    top, parts = chosen_parts(__doc__, smallest, dropping, indexing)
    for part in parts:
        part(top)
