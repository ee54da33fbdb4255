"""What the stages of a search hand to each other: some slots, each with a score."""

from typing import NamedTuple

import numpy as np

from colplug.utils.arrays import Array, Floats, Ints, Mask

# A ranking longer than this for its k is first cut down by a partition, as sorting it is slow.
_SORTED_PER_HIT = 8
_SORTED_ANYWAY = 256


class Ranking(NamedTuple):
    """Slots and their scores. They are in order only once `best` has chosen among them."""

    slots: Ints
    scores: Floats

    def pick(self, which: Array | slice) -> Ranking:
        return Ranking(self.slots[which], self.scores[which])

    def joined(self, other: Ranking) -> Ranking:
        return Ranking(np.append(self.slots, other.slots), np.append(self.scores, other.scores))

    def best(self, k: int) -> Ranking:
        """The k highest, best first. Ties go to the passage that was written first."""
        near = self
        if len(self.slots) > _SORTED_PER_HIT * k + _SORTED_ANYWAY:
            near = self.pick(self.scores >= np.partition(self.scores, -k)[-k])
        return near.pick(np.lexsort((near.slots, -near.scores))[:k])

    def filled(self, mask: Mask, k: int, score: float) -> Ranking:
        """Made up to k with other slots of `mask`, which get `score` or the lowest so far."""
        if len(self.slots) >= k:
            return self
        more = np.setdiff1d(np.flatnonzero(mask)[:k], self.slots)[: k - len(self.slots)]
        lowest = self.scores.min(initial=score)
        return self.joined(Ranking(more, np.full(len(more), lowest, np.float32)))


NO_HITS = Ranking(np.zeros(0, np.int64), np.zeros(0, np.float32))
