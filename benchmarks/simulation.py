"""Any number of simulated passages, made from real text and a sample of real token vectors.

A passage's text is the start of one real passage and the end of another. Its mean vector follows
from its words, as the means of the sample do. Each token's difference from that mean is its word's
usual one, varied by context: by how a real use of that word, and a real use of any word, deviate.
"""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from benchmarks.corpus import token_ids
from benchmarks.vector_cache import CACHE, CachingEncoder
from colplug.evaluation.beir import read_beir
from colplug.utils.arrays import Array, offsets_of, ranges

SAMPLE = 10_000
QUERIES = 1_000
VECTORS = 120
_DEVIATION_STEPS = 256  # Deviations are kept as bytes, with so many steps to a unit.
_OWN = 0.85  # Of a token's deviation, the part that comes from a use of the same word.


class Batch(NamedTuple):
    """Some passages, with the vocabulary id of each vector."""

    ids: list[str]
    texts: list[str]
    vectors: list[Array]
    tokens: list[Array]


class Simulation:
    """Learns from the first passages of a BEIR folder, and asks its real questions."""

    def __init__(self, folder: Path) -> None:
        data = read_beir(folder)
        self._texts = list(data.passages.values())
        self._encoder = CachingEncoder()
        self.questions = list(data.queries.values())[:QUERIES]
        digest = hashlib.sha256(repr(self._texts).encode()).hexdigest()[:24]
        if not (path := CACHE / f"simulation-{digest}.npz").exists():
            np.savez(path, **self._learn())
        with np.load(path) as saved:
            self._model = dict(saved)

    @functools.cached_property
    def queries(self) -> list[Array]:
        return self.encode(QUERIES)

    def encode(self, count: int) -> list[Array]:
        """The vectors of the first questions."""
        return self._encoder.encode_queries(self.questions[:count])

    def real(self) -> Batch:
        """The sample, as it is really encoded."""
        texts = self._texts[:SAMPLE]
        ids = [str(i) for i in range(len(texts))]
        return Batch(ids, texts, self._encoder.encode_documents(texts), token_ids(texts))

    def _learn(self) -> dict[str, Array]:
        passages = self.real().vectors
        tokens = token_ids(self._texts)
        words = np.concatenate(tokens[: len(passages)])
        lengths = [len(vectors) for vectors in passages]
        owners = np.repeat(np.arange(len(passages)), lengths)
        means = np.array([vectors.mean(0) for vectors in passages])
        residuals = np.concatenate(passages) - means[owners]
        size = max(int(each.max()) for each in tokens) + 1
        uses = sparse.csr_array(
            (np.ones(len(words), np.float32), (words, np.arange(len(words)))), (size, len(words))
        )
        counts = np.bincount(words, minlength=size)
        usual = uses @ residuals / np.maximum(counts, 1)[:, None]
        origin = means.mean(0)
        rarity = np.log(len(words) / (1 + counts))
        topics = uses @ (means - origin)[owners] * (rarity / (counts + 3))[:, None]
        topics -= np.outer(rarity, counts @ topics / (counts @ rarity))  # No topic on average.
        order = np.argsort(words, kind="stable")
        # A word that the sample lacks behaves like some word that it has once.
        once = np.flatnonzero(counts == 1)
        stand_in = np.where(counts > 0, np.arange(size), once[np.arange(size) % len(once)])
        deviations = np.rint((residuals - usual[words])[order] * _DEVIATION_STEPS)
        return {
            "tokens": np.concatenate(tokens).astype(np.int32),
            "offsets": offsets_of([len(each) for each in tokens]),
            "usual": usual[stand_in].astype(np.float32),
            "topics": topics[stand_in].astype(np.float32),
            "first_use": offsets_of(counts)[stand_in],
            "uses": counts[stand_in],
            "deviations": deviations.clip(-127, 127).astype(np.int8),
            "origin": origin,
            "mean_offsets": np.linalg.norm(means - origin, axis=1),
        }

    def batches(self, count: int, size: int = 2_000, start: int = 0) -> Iterator[Batch]:
        """The same passages every time, from the batch that has passage `start`."""
        model = self._model
        lengths = np.diff(model["offsets"])
        share = min(1, VECTORS / lengths.mean() / 2)
        for first in range(start - start % size, count, size):
            rng = np.random.default_rng(first)
            some = min(size, count - first)
            pairs = rng.integers(len(lengths), size=(some, 2))
            pairs[:, 0] = (first + np.arange(some)) % len(lengths)
            parts = np.ceil(lengths[pairs] * share).astype(np.int64)
            starts = model["offsets"][pairs] + [0, 1] * (lengths[pairs] - parts)
            tokens = model["tokens"][ranges(starts.ravel(), parts.ravel())]
            offsets = offsets_of(parts.sum(1))
            mean_offsets = rng.choice(model["mean_offsets"], some)
            learned = (
                model[name]
                for name in ("usual", "topics", "first_use", "uses", "deviations", "origin")
            )
            seeds = rng.integers(1 << 30, size=some)
            vectors = _vectors(tokens, offsets, mean_offsets, seeds, *learned)
            halves = ((self._texts[a], self._texts[b]) for a, b in pairs.tolist())
            texts = [
                f"{a[: int(len(a) * share)]} {b[int(len(b) * (1 - share)) :]}" for a, b in halves
            ]
            ids = [str(first + i) for i in range(some)]
            yield Batch(
                ids, texts, np.split(vectors, offsets[1:-1]), np.split(tokens, offsets[1:-1])
            )


@numba.njit(cache=True, fastmath=True, nogil=True)
def _vectors(
    tokens: Array,
    offsets: Array,
    mean_offsets: Array,
    seeds: Array,
    usual: Array,
    topics: Array,
    first_use: Array,
    uses: Array,
    deviations: Array,
    origin: Array,
) -> Array:
    """(tokens, dimension) unit vectors. A passage's mean lies `mean_offsets` from the origin."""
    vectors = np.empty((len(tokens), len(origin)), np.float32)
    own = np.float32(_OWN / _DEVIATION_STEPS)
    other = np.float32((1 - _OWN**2) ** 0.5 / _DEVIATION_STEPS)
    for p in range(len(mean_offsets)):
        mean = np.zeros(len(origin), np.float32)
        for word in tokens[offsets[p] : offsets[p + 1]]:
            mean += topics[word]
        mean = (origin + mean * (mean_offsets[p] / np.sqrt((mean * mean).sum()))).astype(np.float32)
        for word in tokens[offsets[p] : offsets[p + 1]]:  # The differences add up to zero.
            for i in range(len(origin)):
                mean[i] -= usual[word, i] / (offsets[p + 1] - offsets[p])
        for t in range(offsets[p], offsets[p + 1]):
            word = tokens[t]
            out = vectors[t]
            same = deviations[first_use[word] + (seeds[p] + 7919 * word) % uses[word]]
            any_word = deviations[(seeds[p] + 104_729 * t) % len(deviations)]
            square = np.float32(0)
            for i in range(len(origin)):
                out[i] = mean[i] + usual[word, i] + own * same[i] + other * any_word[i]
                square += out[i] * out[i]
            out *= np.float32(1) / np.sqrt(square)
    return vectors
