"""Maximal marginal relevance, with MaxSim between passages as their likeness.

Scores and likenesses have ranges that depend on the mode and the model: in a narrow cone, all
passages are 0.9 alike. So both are measured against the other candidates.
"""

import numpy as np

from colplug.quantization import maxsim
from colplug.quantization.codec import Codec, Packed
from colplug.search.ranking import Ranking
from colplug.snapshots.snapshot import Snapshot
from colplug.utils.arrays import Floats

_COMPARED_TOKENS = 32  # Of a chosen passage, evenly spaced, that the others are compared with.
_LAST_RELEVANCE = 0.5  # The last candidate still made the best `fetch_k`, so it is not worth 0.
_WORTHLESS = -1e30


def diversify(snapshot: Snapshot, ranking: Ranking, k: int, lambda_mult: float) -> Ranking:
    """Choose k in turn, by `lambda_mult * relevance - (1 - lambda_mult) * likeness`."""
    if len(ranking.slots) <= 1:
        return ranking
    packed = snapshot.vectors(ranking.slots, remember=True)
    # An empty passage is unlike any other, and still of no use unless BM25 has found it.
    usable = (packed.lengths > 0) | (ranking.scores > 0)
    relevance = _relevance(ranking.scores, ranking.scores[usable])
    chosen = [0]
    likeness = np.zeros(len(ranking.slots), np.float32)
    while len(chosen) < min(k, len(ranking.slots)):
        likeness = np.maximum(likeness, _likeness(packed, chosen[-1], snapshot.table.codec))
        worth = lambda_mult * relevance - (1 - lambda_mult) * likeness
        worth[~usable] = _WORTHLESS
        worth[chosen] = -np.inf
        chosen.append(int(worth.argmax()))
    return ranking.pick(np.array(chosen))


def _relevance(scores: Floats, usable_scores: Floats) -> Floats:
    """From 1 for the best candidate down to `_LAST_RELEVANCE` for the last usable one."""
    best = scores.max()
    spread = max(best - usable_scores.min(initial=best), 1e-12)
    relevance: Floats = 1 - (1 - _LAST_RELEVANCE) * (best - scores) / spread
    return relevance


def _likeness(packed: Packed, index: int, codec: Codec) -> Floats:
    """How like passage `index` each is: 1 for a copy, and 0 for the least like."""
    length = int(packed.lengths[index])
    if not length:
        return np.zeros(len(packed.lengths), np.float32)
    count = min(length, _COMPARED_TOKENS)
    codes = packed.codes[packed.starts[index] + np.arange(count) * length // count]
    sample = codec.unpack(Packed(codes, np.array([0]), np.array([count]), packed.means[[index]]))
    similarity = maxsim.score(maxsim.prepare_rotated(sample, codec), packed, codec)
    least = similarity[packed.lengths > 0].min()
    likeness: Floats = (similarity - least) / max(similarity[index] - least, 1e-6)
    return likeness.clip(0, 1)
