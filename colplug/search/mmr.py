"""Maximal marginal relevance, with MaxSim between passages as their likeness.

Scores and likenesses have ranges that depend on the mode and the model: in a narrow cone, all
passages are 0.9 alike. So both are measured against the other candidates.
"""

import numpy as np

from colplug.quantization import maxsim
from colplug.quantization.codec import Codec, Packed
from colplug.search.ranking import Ranking
from colplug.simd.jit import helper, kernel
from colplug.simd.team import Member, run_team
from colplug.snapshots.snapshot import Snapshot
from colplug.utils.arrays import Floats, Ints, offsets_of

_COMPARED_TOKENS = 32  # Of a chosen passage, evenly spaced, that the others are compared with.
_LAST_RELEVANCE = 0.5  # The last candidate still made the best `fetch_k`, so it is not worth 0.
_WORTHLESS = -1e30
_VECTORS_PER_CORE = 10_000  # Scoring fewer is not worth waking a thread for.


def diversify(snapshot: Snapshot, ranking: Ranking, k: int, lambda_mult: float) -> Ranking:
    """Choose k in turn, by `lambda_mult * relevance - (1 - lambda_mult) * likeness`."""
    if len(ranking.slots) <= 1:
        return ranking
    packed = snapshot.vectors(ranking.slots, remember=True)
    # An empty passage is unlike any other, and still of no use unless BM25 has found it.
    usable = (packed.lengths > 0) | (ranking.scores > 0)
    relevance = _relevance(ranking.scores, ranking.scores[usable])
    gains = np.where(usable, lambda_mult * relevance, _WORTHLESS).astype(np.float32)

    codec = snapshot.table.codec
    samples, offsets = _samples(packed, codec)
    operands = maxsim.operands(maxsim.prepare_rotated(samples[:0], codec), packed, codec)
    steps = min(k, len(ranking.slots)) - 1
    similarities = np.zeros((steps, len(ranking.slots)), np.float32)
    chosen = np.zeros(steps + 1, np.int64)

    def take_part(member: Member) -> None:
        own = chosen if member.number == 0 else np.zeros_like(chosen)
        penalty = float(1 - lambda_mult)
        _choose(
            operands, packed.lengths, samples, offsets, gains, penalty, similarities, own, member
        )

    useful_cores = steps * int(packed.lengths.sum()) // _VECTORS_PER_CORE
    run_team(take_part, len(ranking.slots), useful_cores)
    return ranking.pick(chosen)


def _relevance(scores: Floats, usable_scores: Floats) -> Floats:
    """From 1 for the best candidate down to `_LAST_RELEVANCE` for the last usable one."""
    best = scores.max()
    spread = max(best - usable_scores.min(initial=best), 1e-12)
    relevance: Floats = 1 - (1 - _LAST_RELEVANCE) * (best - scores) / spread
    return relevance


def _samples(packed: Packed, codec: Codec) -> tuple[Floats, Ints]:
    """Each passage's compared vectors, end to end, and their (passages + 1,) offsets."""
    counts = np.minimum(packed.lengths, _COMPARED_TOKENS)
    offsets = offsets_of(counts)
    owners = np.repeat(np.arange(len(counts)), counts)
    spaced = (np.arange(len(owners)) - offsets[owners]) * packed.lengths[owners] // counts[owners]
    if codec.has_factored_page(packed):  # Its rows cannot be read one by one.
        return codec.unpack(packed)[offsets_of(packed.lengths)[owners] + spaced], offsets
    codes = packed.codes.take(packed.starts[owners] + spaced, axis=0)
    return codec.unpack(Packed(codes, offsets[:-1], counts, packed.means)), offsets


@kernel
def _choose(
    operands: maxsim.Operands,
    lengths: Ints,
    samples: Floats,
    offsets: Ints,
    gains: Floats,
    penalty: float,
    similarities: Floats,
    chosen: Ints,
    member: Member,
) -> None:
    """Fill `chosen` after its first entry, by `gains - penalty * likeness`.

    The members of a team share the scoring, through the (chosen - 1, candidates) `similarities`.
    Each comes to the same choices.
    """
    count = len(gains)
    likeness = np.zeros(count, np.float32)
    is_open = np.ones(count, np.bool_)
    for step in range(len(similarities)):
        last = chosen[step]
        is_open[last] = False
        if lengths[last]:
            compared = maxsim.with_query(operands, samples[offsets[last] : offsets[last + 1]])
            maxsim.score_together(member, compared, similarities[step])
            _raise_likeness(likeness, similarities[step], last, lengths)
        best = -1
        for i in range(count):
            worth = gains[i] - penalty * likeness[i]
            if is_open[i] and (best < 0 or worth > gains[best] - penalty * likeness[best]):
                best = i
        chosen[step + 1] = best


@helper
def _raise_likeness(likeness: Floats, similarity: Floats, chosen: int, lengths: Ints) -> None:
    """Count in how like the `chosen` passage each is: 1 for a copy, and 0 for the least like."""
    least = similarity[chosen]
    for i in range(len(likeness)):
        if lengths[i]:
            least = min(least, similarity[i])
    spread = max(similarity[chosen] - least, 1e-6)
    for i in range(len(likeness)):
        if lengths[i]:
            likeness[i] = max(likeness[i], min((similarity[i] - least) / spread, 1))
