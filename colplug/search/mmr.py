"""Maximal marginal relevance, with MaxSim between passages as their likeness."""

import numpy as np

from colplug.quantization import maxsim
from colplug.search.ranking import Ranking
from colplug.snapshots.snapshot import Snapshot

_TOKENS = 256  # Of a chosen passage, evenly spaced, that the others are compared with.


def diversify(snapshot: Snapshot, ranking: Ranking, k: int, relevance: float) -> Ranking:
    """Choose k in turn, by `relevance * score - (1 - relevance) * likeness to the chosen`."""
    slots, scores = ranking
    if len(slots) <= 1:
        return ranking
    codec, packed = snapshot.table.codec, snapshot.vectors(slots, remember=True)
    chosen, likeness = [0], np.full(len(slots), -1, np.float32)
    while len(chosen) < min(k, len(slots)):
        vectors = codec.unpack(packed.pick(np.array(chosen[-1:])))
        if len(vectors):
            query = maxsim.prepare_rotated(vectors[:: 1 + len(vectors) // _TOKENS].copy(), codec)
            likeness = np.maximum(likeness, maxsim.score(query, packed, codec))
        worth = relevance * scores - (1 - relevance) * likeness
        worth[packed.lengths == 0] = -1e30  # An empty passage is unlike any, and still no use.
        worth[chosen] = -np.inf
        chosen.append(int(worth.argmax()))
    return Ranking(slots[chosen], scores[chosen])
