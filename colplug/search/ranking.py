"""The best passages for a query: by MaxSim, by BM25, or by both."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from colplug.index import candidates
from colplug.index.lifecycle import EXHAUSTIVE_VECTORS, Indexer
from colplug.quantization import maxsim
from colplug.scoring import NO_MATCH
from colplug.snapshots.loaded import READ_VECTORS
from colplug.snapshots.snapshot import Snapshot
from colplug.utils.arrays import Array, Floats, Ints, Mask, TokenVectors
from colplug.utils.parallel import cores, in_parts, spread

_MISSES = 0.02  # The share of the best k that the shortlist may be expected to lose.
_SAMPLE_VECTORS = 10_000  # About what is scored in any case.
_POOL, _POOL_VECTORS = 1_024, 40_000  # The least that the shortlist is drawn from.
FUSION_DEPTH = 30  # Candidates that each side of a hybrid search brings, if k is no more.
_TEXT_WEIGHT = 1 / 3  # An even mix does as well on SciFact, but loses to MaxSim alone on SQuAD.
_PREFILTER_ROWS = 300  # Up to here, BM25 is told the rows. Beyond, it is asked for more.


class Ranking(NamedTuple):
    slots: Ints
    scores: Floats

    def best(self, k: int) -> "Ranking":
        """Ties go to the passage that was written first."""
        slots, scores = self
        if len(slots) > 8 * k + 256:
            near = scores >= np.partition(scores, -k)[-k]
            slots, scores = slots[near], scores[near]
        order = np.lexsort((slots, -scores))[:k]
        return Ranking(slots[order], scores[order])

    def filled(self, mask: Mask, k: int, score: float) -> "Ranking":
        """Made up to k with other slots of `mask`, which get `score` or the lowest so far."""
        if len(self.slots) >= k:
            return self
        more = np.setdiff1d(np.flatnonzero(mask)[:k], self.slots)[: k - len(self.slots)]
        floor = np.full(len(more), self.scores.min(initial=score), np.float32)
        return Ranking(np.append(self.slots, more), np.append(self.scores, floor))


NOTHING = Ranking(np.zeros(0, np.int64), np.zeros(0, np.float32))


class Search(NamedTuple):
    """What the queries of one call share."""

    snapshot: Snapshot
    indexer: Indexer
    mask: Mask
    exhaustive: bool
    effort: float

    def by_maxsim(self, vectors: TokenVectors, k: int) -> Ranking:
        if not len(vectors):
            return NOTHING.filled(self.mask, k, 0.0)
        return self._shortlisted(self._prepare(vectors), k).best(k).filled(self.mask, k, NO_MATCH)

    def by_text(self, text: str, k: int) -> Ranking:
        """Only passages that share a word with the query."""
        snapshot, count = self.snapshot, int(np.count_nonzero(self.mask))
        filtered = count < snapshot.count
        limit = min(snapshot.count, 2 * k * snapshot.count // count if filtered else k)
        while True:
            told = filtered and (count <= _PREFILTER_ROWS or limit > 4 * count)
            row_ids = snapshot.row_ids[self.mask] if told else None
            found, scores = snapshot.table.match(text, min(k, count) if told else limit, row_ids)
            slots = snapshot.slots_of(found)
            kept = self.mask[slots]
            if told or len(slots) < limit or limit == snapshot.count or kept.sum() >= k:
                return Ranking(slots[kept], scores[kept]).best(k)
            limit = min(snapshot.count, 8 * limit)

    def by_both(self, by_text: Callable[[], Ranking], vectors: TokenVectors, k: int) -> Ranking:
        """A mix of MaxSim, scaled from 0 to 1 over the candidates, and BM25 over its highest.

        `by_text` waits for BM25's best `max(k, FUSION_DEPTH)`, which another thread may be finding.
        """
        query, depth = self._prepare(vectors), max(k, FUSION_DEPTH)
        near = self._shortlisted(query, max(k, 10)).best(depth) if len(vectors) else NOTHING
        words = by_text()
        others = np.setdiff1d(words.slots, near.slots)
        slots = np.append(near.slots, others)
        similarity = np.append(near.scores, self._scores(query, others, remember=True))
        bm25 = np.zeros(len(slots), np.float32)
        order = np.argsort(slots)
        bm25[order[np.searchsorted(slots, words.slots, sorter=order)]] = words.scores
        if len(words.slots) >= depth:  # The rest score no more than the last one found.
            bm25 = np.maximum(bm25, words.scores[-1])
        scores = (1 - _TEXT_WEIGHT) * _scaled(similarity)
        scores += _TEXT_WEIGHT * bm25 / bm25.max(initial=1e-30)
        return Ranking(slots, scores).best(k).filled(self.mask, k, 0.0)

    def _prepare(self, vectors: TokenVectors) -> maxsim.Query:
        return maxsim.prepare(vectors, self.snapshot.table.codec)

    def _shortlisted(self, query: maxsim.Query, k: int) -> Ranking:
        """Exact scores, in no order, of passages that very likely include the best k."""
        snapshot, codec = self.snapshot, self.snapshot.table.codec
        mask = snapshot.scorable if self.mask is snapshot.live else self.mask & snapshot.scorable
        count = int(np.count_nonzero(mask))
        # The larger the first stage, the more a sound sample of its errors is worth.
        sample = (
            min(_SAMPLE_VECTORS * snapshot.count / max(snapshot.vector_count, 1), 100) + count**0.4
        )
        least = int(16 + 1.2 * k + max(sample - 28, 0) * self.effort)
        snapshot.cache.searched(snapshot)
        few = (
            count * snapshot.vector_count <= EXHAUSTIVE_VECTORS * snapshot.count
            or count <= 2 * least
        )
        if few or self.exhaustive:
            slots = np.flatnonzero(mask)
            return Ranking(slots, self._scores(query, slots, remember=not self.exhaustive))
        pool = max(_POOL, _POOL_VECTORS * snapshot.count // snapshot.vector_count, 2 * count**0.5)
        size = max(int((pool + 8 * k) * self.effort), least)
        index = self.indexer.index(snapshot)
        slots, guesses = index.candidates(query, mask, count, size, self.effort)
        goal = maxsim.Goal(k, min(least, len(slots)), _MISSES * k / self.effort**2)
        scores, done = np.empty(len(slots), np.float32), 0
        if (parts := candidates.cores_for(count)) > 1 and 2 * least < len(slots):
            done = 2 * least  # A large table nearly always needs these, so the cores share them.
            first = snapshot.vectors(slots[:done], remember=True)
            shares = [first.pick(share) for share in np.array_split(np.arange(done), parts)]
            found = in_parts(lambda part: maxsim.score(query, shares[part], codec), parts)
            scores[:done] = np.concatenate(found)
        # From memory a candidate costs nothing until it is scored, but a read has a high base cost.
        spare = 128 + 2 * k if snapshot.cache.resident(snapshot) else 16
        wanted = max(goal.least, done + 1)
        while done < wanted:
            packed = snapshot.vectors(slots[done : wanted + spare], remember=True)
            done, wanted = maxsim.score_until_sure(
                query, packed, codec, guesses, scores, done, goal
            )
        return Ranking(slots[:done], scores[:done])

    def _scores(self, query: maxsim.Query, slots: Ints, *, remember: bool) -> Floats:
        snapshot = self.snapshot
        if not len(slots) or not query.tokens:
            return np.zeros(len(slots), np.float32)

        def score(part: Ints) -> Floats:
            packed = snapshot.vectors(part, remember=remember)
            return maxsim.score(query, packed, snapshot.table.codec)

        vectors = int(snapshot.lengths[slots].sum())
        if vectors <= 4 * EXHAUSTIVE_VECTORS:
            return score(slots)
        parts = min(len(slots), cores() * (1 + vectors // (cores() * READ_VECTORS)))
        return np.concatenate(spread(score, np.array_split(slots, parts)))


def _scaled(scores: Array) -> Floats:
    """From 0 for the lowest to 1 for the highest. Equal scores are 1, unless they are 0."""
    usable = scores[np.isfinite(scores)]
    low, high = (usable.min(), usable.max()) if len(usable) else (0, 0)
    scaled = (scores - low) / (high - low) if high > low else np.sign(scores)
    return np.maximum(scaled, 0).astype(np.float32)
