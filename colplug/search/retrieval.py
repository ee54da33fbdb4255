"""The retrieve stage: the passages with the highest scores, found without scoring them all.

The centroid index gives a shortlist by estimated scores, and MaxSim rescores the top of it.
"""

from dataclasses import dataclass

import numpy as np

from colplug.index.budget import EXHAUSTIVE_VECTORS, SearchBudget
from colplug.index.shortlist import Shortlist
from colplug.index.top import highest
from colplug.quantization import maxsim
from colplug.search.fusion import Scorer
from colplug.search.indexes import Indexes
from colplug.search.ranking import NO_HITS, Ranking
from colplug.search.stop_rule import score_until_sure
from colplug.snapshots.loaded import READ_VECTORS
from colplug.snapshots.snapshot import Snapshot
from colplug.utils.arrays import Floats, Ints, Mask
from colplug.utils.parallel import cores, in_parts, spread

_ONE_CORE_VECTORS = 4 * EXHAUSTIVE_VECTORS  # Scoring more than this is worth starting threads for.

# Vectors are fetched for some more candidates than the stop rule wants so far. From memory those
# cost nothing until they are scored, but from the table each has to be read.
_SPARE_FROM_MEMORY = 128
_SPARE_FROM_TABLE = 16


@dataclass(frozen=True)
class Retriever:
    """Finds the best passages of one snapshot for one query."""

    snapshot: Snapshot
    indexes: Indexes
    scorer: Scorer
    exact: bool
    effort: float

    def retrieve(self, mask: Mask, k: int) -> Ranking:
        """The best k of the slots in `mask`, best first, with the scores that the caller sees."""
        scorer = self.scorer
        if scorer.query is None:
            found = self._by_bonus(mask, k)
        else:
            snapshot = self.snapshot
            with_vectors = snapshot.scorable if mask is snapshot.live else mask & snapshot.scorable
            found = self._by_maxsim(scorer.query, with_vectors, k)
            if len(scorer.bonus) and np.count_nonzero(snapshot.scorable) < snapshot.count:
                found = found.joined(self._by_bonus(mask & ~with_vectors, k))
        found = found.best(k)
        found = Ranking(found.slots, scorer.clip(found.scores - np.float32(scorer.baseline)))
        return found if scorer.no_match is None else found.filled(mask, k, scorer.no_match)

    def _by_bonus(self, mask: Mask, k: int) -> Ranking:
        """The best passages where MaxSim has nothing to say, so that BM25 alone decides."""
        bonus = self.scorer.bonus
        if not len(bonus):
            return NO_HITS
        slots = highest(bonus, mask, k)
        return Ranking(slots, bonus[slots] + np.float32(self.scorer.baseline))

    def _by_maxsim(self, query: maxsim.Query, mask: Mask, k: int) -> Ranking:
        """True scores, in no order, of passages that very likely include the best k."""
        snapshot = self.snapshot
        snapshot.note_search()
        matching = int(np.count_nonzero(mask))
        budget = SearchBudget.for_query(
            k,
            effort=self.effort,
            matching=matching,
            passages=snapshot.count,
            mean_length=snapshot.vector_count / snapshot.count,
        )
        if self.exact or budget.exhaustive:
            slots = np.flatnonzero(mask)
            return Ranking(slots, self._score_all(query, slots) + self.scorer.bonus_of(slots))
        index = self.indexes.centroids.index(snapshot)
        shortlist = index.shortlist(query, mask, matching, self.scorer.bonus, budget)
        return self._rescore(query, shortlist, budget)

    def _rescore(self, query: maxsim.Query, shortlist: Shortlist, budget: SearchBudget) -> Ranking:
        """Score the shortlist from its top, until the stop rule is satisfied."""
        snapshot = self.snapshot
        codec = snapshot.table.codec
        slots = shortlist.slots
        bonus = self.scorer.bonus_of(slots)
        scores = np.empty(len(slots), np.float32)

        done = 0
        if budget.cores > 1 and 2 * budget.min_rescored < len(slots):
            done = 2 * budget.min_rescored  # A large table nearly always needs these.
            scores[:done] = self._score_on_cores(query, slots[:done], budget.cores) + bonus[:done]

        spare = _SPARE_FROM_MEMORY + 2 * budget.k if snapshot.is_loaded() else _SPARE_FROM_TABLE
        wanted = max(min(budget.min_rescored, len(slots)), done + 1)
        while done < wanted:
            packed = snapshot.vectors(slots[done : wanted + spare], remember=True)
            operands = maxsim.operands(query, packed, codec)
            done, wanted = score_until_sure(
                operands, len(packed.starts), shortlist, bonus, scores, done, budget
            )
        return Ranking(slots[:done], scores[:done])

    def _score_on_cores(self, query: maxsim.Query, slots: Ints, parts: int) -> Floats:
        """MaxSim of a few hundred passages, shared among threads that are already running."""
        packed = self.snapshot.vectors(slots, remember=True)
        shares = [packed.pick(share) for share in np.array_split(np.arange(len(slots)), parts)]
        codec = self.snapshot.table.codec
        return np.concatenate(in_parts(lambda i: maxsim.score(query, shares[i], codec), parts))

    def _score_all(self, query: maxsim.Query, slots: Ints) -> Floats:
        """MaxSim of any number of passages, read a bounded part at a time."""
        snapshot = self.snapshot
        if not len(slots):
            return NO_HITS.scores

        def score(part: Ints) -> Floats:
            packed = snapshot.vectors(part, remember=not self.exact)
            return maxsim.score(query, packed, snapshot.table.codec)

        vectors = int(snapshot.lengths[slots].sum())
        if vectors <= _ONE_CORE_VECTORS:
            return score(slots)
        rounds = 1 + vectors // (cores() * READ_VECTORS)
        parts = np.array_split(slots, min(len(slots), rounds * cores()))
        return np.concatenate(spread(score, parts))
