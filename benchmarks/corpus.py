"""A BEIR folder with its ColBERTv2 vectors, which are encoded once and cached."""

import argparse
import dataclasses
import functools
import hashlib
import itertools
from pathlib import Path

import numpy as np

from benchmarks.vector_cache import CACHE, CachingEncoder
from colplug import Encoder
from colplug.evaluation.beir import TestCollection, read_beir
from colplug.utils.arrays import Array, Ints, TokenVectors, offsets_of

QUERIES = 1_000


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A test collection, with the vectors of its passages and of its queries in their order."""

    data: TestCollection
    passages: list[TokenVectors]
    queries: list[TokenVectors]

    @functools.cached_property
    def ids(self) -> list[str]:
        return list(self.data.passages)

    @functools.cached_property
    def texts(self) -> list[str]:
        return list(self.data.passages.values())

    @functools.cached_property
    def truth(self) -> list[list[str]]:
        """Each query's best 100 by exhaustive MaxSim on the unquantized vectors."""
        digest = hashlib.sha256(np.concatenate([*self.queries, *self.passages[::50]]).tobytes())
        path = CACHE / f"truth-{digest.hexdigest()[:24]}.npy"
        if not path.exists():
            np.save(path, exhaustive(self.queries, self.passages))
        return [[self.ids[i] for i in best] for best in np.load(path)]

    def ndcg(self, rankings: list[list[str]]) -> float:
        return self.data.measure(dict(zip(self.data.queries, rankings, strict=False)))["nDCG@10"]


def exhaustive(queries: list[TokenVectors], passages: list[TokenVectors], k: int = 100) -> Ints:
    """Each query's best k passages."""
    return np.argsort(-maxsim_scores(queries, passages), axis=1, kind="stable")[:, :k]


def maxsim_scores(queries: list[TokenVectors], passages: list[TokenVectors]) -> Array:
    """MaxSim as (queries, passages), in float32 NumPy."""
    query_vectors = np.concatenate(queries)
    starts = offsets_of([len(query) for query in queries])[:-1]
    scores = [np.add.reduceat((passage @ query_vectors.T).max(0), starts) for passage in passages]
    return np.array(scores).T


def overlap(found: list[list[str]], truth: list[list[str]], k: int = 10) -> float:
    """The mean share of the true top k that was found."""
    pairs = zip(found, truth, strict=False)
    return float(np.mean([len({*a[:k]} & {*b[:k]}) / len(b[:k]) for a, b in pairs]))


def token_ids(texts: list[str]) -> list[Array]:
    """The vocabulary id of each passage vector, which tachiom needs."""
    encoder = Encoder()
    split = map(encoder.document_windows, texts)
    return [np.concatenate([window.ids[window.kept] for window in windows]) for windows in split]


def cut_text(text: str, tokens: int, encoder: Encoder) -> str:
    """As much of a text as a model reads that stops at so many tokens, markers included."""
    [window, *_] = encoder.document_windows(text)
    if len(window.ids) <= tokens:
        return text
    kept = np.count_nonzero(window.kept[: tokens - 1])  # The closing marker needs a place too.
    return text[: encoder.document_spans(text)[kept - 1, 1]]


def load(folder: Path, *, cut: int | None = None, first: int | None = None) -> Corpus:
    """With `cut`, passages end at so many tokens. With `first`, queries are not sampled."""
    data = read_beir(folder, sample=None if first else QUERIES)
    encoder = CachingEncoder()
    if first:
        data = dataclasses.replace(
            data, queries=dict(itertools.islice(data.queries.items(), first))
        )
    if cut:
        texts = {key: cut_text(text, cut, encoder) for key, text in data.passages.items()}
        data = dataclasses.replace(data, passages=texts)
    passages = encoder.encode_documents(data.passages.values())
    return Corpus(data, passages, encoder.encode_queries(data.queries.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fill the cache ahead of a benchmark.")
    parser.add_argument("folders", type=Path, nargs="+")
    for each in parser.parse_args().folders:
        print(each.name, len(load(each).truth), "queries", flush=True)
