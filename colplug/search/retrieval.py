"""The retrieve stage: the passages with the highest scores, found without scoring them all.

The centroid index gives a shortlist by estimated scores, and MaxSim rescores the top of it.
"""

from typing import NamedTuple

import numpy as np

from colplug.index.budget import EXHAUSTIVE_VECTORS, SearchBudget
from colplug.index.shortlist import Shortlist
from colplug.index.top import highest
from colplug.quantization import maxsim
from colplug.search.fusion import ScoreFormula
from colplug.search.indexes import Indexes
from colplug.search.ranking import NO_HITS, Ranking
from colplug.search.stop_rule import score_until_sure
from colplug.snapshots.loaded import READ_VECTORS
from colplug.snapshots.snapshot import Snapshot
from colplug.utils.arrays import Floats, Ints, Mask
from colplug.utils.cores import cores
from colplug.utils.parallel import in_parts, spread

_ONE_CORE_VECTORS = 4 * EXHAUSTIVE_VECTORS  # Scoring more than this is worth starting threads for.

# Vectors are fetched for some more candidates than the stop rule wants so far. From memory those
# cost nothing until they are scored, but from the table each has to be read.
_SPARE_FROM_MEMORY = 128
_SPARE_FROM_TABLE = 16
_FEWEST_SHARED = 32  # Fewer candidates than this are not worth sharing among cores.


class Retriever(NamedTuple):
    """Finds the best passages of one snapshot for one query."""

    snapshot: Snapshot
    indexes: Indexes
    formula: ScoreFormula
    exact: bool
    effort: float

    def retrieve(self, mask: Mask, k: int) -> Ranking:
        """The best k of the slots in `mask`, best first, with the scores that the caller sees."""
        snapshot = self.snapshot
        formula = self.formula
        if formula.query is None:
            found = self._by_bm25(mask, k)
        else:
            with_vectors = snapshot.scorable if mask is snapshot.live else mask & snapshot.scorable
            slots, scores = self._by_maxsim(formula.query, with_vectors, k)
            found = Ranking(slots, scores - formula.baseline if formula.baseline else scores)
            if snapshot.some_lack_vectors:
                found = found.joined(self._by_bm25(mask & ~with_vectors, k))
        slots, scores = found.best(k)
        best = Ranking(slots, formula.clip(scores))
        if formula.padding_score is None:
            return best
        return best.filled(mask, k, formula.padding_score)

    def _by_bm25(self, mask: Mask, k: int) -> Ranking:
        """The best passages where MaxSim has nothing to say, so that BM25 alone decides."""
        bm25_part = self.formula.bm25_part
        if not len(bm25_part):
            return NO_HITS
        slots = highest(bm25_part, mask, k)
        return Ranking(slots, bm25_part[slots])

    def _by_maxsim(self, query: maxsim.PreparedQuery, mask: Mask, k: int) -> Ranking:
        """MaxSim plus BM25's part, in no order, of passages that very likely include the best k."""
        snapshot = self.snapshot
        matching_count = int(np.count_nonzero(mask))
        budget = SearchBudget.for_query(
            k,
            effort=self.effort,
            matching=matching_count,
            passages=snapshot.count,
            mean_length=snapshot.vector_count / snapshot.count,
        )
        if self.exact or budget.exhaustive:
            slots = np.flatnonzero(mask)
            return Ranking(slots, self._score_all(query, slots) + self.formula.bm25_part_of(slots))
        index = self.indexes.centroids.index(snapshot)
        shortlist = index.shortlist(query, mask, matching_count, self.formula.bm25_part, budget)
        return self._rescore(query, shortlist, budget)

    def _rescore(
        self, query: maxsim.PreparedQuery, shortlist: Shortlist, budget: SearchBudget
    ) -> Ranking:
        """Score the shortlist from its top, until the stop rule is satisfied.

        This loop fetches vectors. The stop rule scores them, and says whether it needs more.
        """
        snapshot = self.snapshot
        codec = snapshot.table.codec
        slots = shortlist.slots
        bm25_part = self.formula.bm25_part_of(slots)
        scores = np.empty(len(slots), np.float32)

        spare = _SPARE_FROM_MEMORY + 2 * budget.k if snapshot.is_loaded() else _SPARE_FROM_TABLE
        scored = 0
        target = max(min(budget.min_rescored, len(slots)), 1)
        if budget.cores > 1:  # Such a search seldom needs less than twice the sample.
            target = min(2 * target, len(slots))
        while scored < target:
            stop = target + spare
            if budget.cores > 1 and target - scored > _FEWEST_SHARED:
                # The cores take a step together. The stop rule then scores one, and decides.
                stop = min(target, scored + max(scored // 2, 2 * budget.min_rescored))
                step = slice(scored, stop - 1)
                scores[step] = self._score_on_cores(query, slots[step], budget.cores)
                scores[step] += bm25_part[step]
                scored = step.stop
            packed = snapshot.vectors(slots[scored:stop], remember=True)
            operands = maxsim.operands(query, packed, codec)
            scored, target = score_until_sure(
                operands, len(packed.starts), shortlist, bm25_part, scores, scored, budget
            )
        return Ranking(slots[:scored], scores[:scored])

    def _score_on_cores(self, query: maxsim.PreparedQuery, slots: Ints, parts: int) -> Floats:
        """MaxSim of a few hundred passages, shared among threads that are already running."""
        packed = self.snapshot.vectors(slots, remember=True)
        shares = [packed.pick(share) for share in np.array_split(np.arange(len(slots)), parts)]
        codec = self.snapshot.table.codec
        return np.concatenate(in_parts(lambda i: maxsim.score(query, shares[i], codec), parts))

    def _score_all(self, query: maxsim.PreparedQuery, slots: Ints) -> Floats:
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
