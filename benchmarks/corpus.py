"""A BEIR folder with its ColBERTv2 vectors, which are encoded once and cached."""

import argparse
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from colplug.encoding.encoder import Encoder
from colplug.encoding.protocol import Precision
from colplug.evaluation.beir import TestCollection, read_beir
from colplug.utils.arrays import Array, Ints, TokenVectors, offsets_of

CACHE = Path(platformdirs.user_cache_dir("colplug-benchmarks"))
QUERIES = 1_000
_PART_TEXTS = 250  # In each file of the cache.


@dataclass(frozen=True)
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
    """Each query's best k passages, in float32 NumPy."""
    query_vectors = np.concatenate(queries)
    starts = offsets_of([len(query) for query in queries])[:-1]
    scores = [np.add.reduceat((passage @ query_vectors.T).max(0), starts) for passage in passages]
    return np.argsort(-np.array(scores).T, axis=1, kind="stable")[:, :k]


def overlap(found: list[list[str]], truth: list[list[str]], k: int = 10) -> float:
    """The mean share of the true top k that was found."""
    pairs = zip(found, truth, strict=False)
    return float(np.mean([len({*a[:k]} & {*b[:k]}) / len(b[:k]) for a, b in pairs]))


def token_ids(texts: list[str]) -> list[Array]:
    """The vocabulary id of each passage vector, which tachiom needs."""
    encoder = Encoder()
    split = map(encoder.document_windows, texts)
    return [np.concatenate([window.ids[window.kept] for window in windows]) for windows in split]


def encoded(texts: list[str], kind: str, precision: Precision) -> list[TokenVectors]:
    """The vectors of queries or passages. The cache is in parts, so a stopped run resumes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    encoder = Encoder(precision=precision)
    encode = encoder.encode_queries if kind == "queries" else encoder.encode_documents
    vectors: list[TokenVectors] = []
    for start in range(0, len(texts), _PART_TEXTS):
        part = texts[start : start + _PART_TEXTS]
        digest = hashlib.sha256(repr((kind, encoder.settings, part)).encode()).hexdigest()
        path = CACHE / f"{digest[:24]}.npz"
        if not path.exists():
            new = encode(part)
            partial = path.with_suffix(".partial.npz")
            np.savez(partial, flat=np.concatenate(new), ends=np.cumsum([len(v) for v in new]))
            partial.replace(path)
        with np.load(path) as saved:
            vectors += np.split(saved["flat"], saved["ends"][:-1])
    return vectors


def load(folder: Path, precision: Precision = "float32") -> Corpus:
    data = read_beir(folder, sample=QUERIES)
    queries = encoded(list(data.queries.values()), "queries", precision)
    return Corpus(data, encoded(list(data.passages.values()), "passages", precision), queries)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fill the cache ahead of a benchmark.")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--precision", choices=["auto", "float32"], default="float32")
    options = parser.parse_args()
    for each in options.folders:
        print(each.name, len(load(each, options.precision).truth), "queries", flush=True)
