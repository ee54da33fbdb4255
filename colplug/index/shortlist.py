"""Chooses the shortlist from the estimates, so that repeated text cannot crowd it.

A crawl can hold the same footer thousands of times. Such near-copies would fill a plain top list,
and would look to the stop rule like many independent pieces of evidence. So a passage whose mean
vector points almost the same way as that of one just above it is marked as a copy, and copies have
a quota of their own.
"""

from typing import NamedTuple

import numpy as np

from colplug.index.budget import SearchBudget
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.panels import ROW_ZERO
from colplug.utils.arrays import Array, Bytes, Floats, Ints, Mask

SIGNATURE_BITS = 128
_COPY_DISTANCE = 0.15  # The share of differing signature bits up to which a passage is a copy.
_RECENT = 32  # Copies have like estimates, so only this many originals above one are compared.
_BINS = 2_048  # Of the counting sort. A shortlist need not be in perfect order.
_INFINITY = np.float32(3e38)


class Shortlist(NamedTuple):
    """Candidates in the order in which to score them.

    The best `min_rescored` originals come first, as the stop rule learns the estimates' error from
    them. The rest follow by their estimates.
    """

    slots: Ints
    estimates: Floats
    is_original: Mask  # False for a near-copy of a better candidate.


def signatures_of(means: Bytes) -> Array:
    """The signs of quantized mean vectors: (passages, 2) uint64. Like means have like signs."""
    signs = np.zeros((len(means), SIGNATURE_BITS), bool)
    signs[:, : means.shape[1]] = means[:, :SIGNATURE_BITS] > ROW_ZERO
    return np.packbits(signs, axis=1).view(np.uint64)


def choose_shortlist(
    slots: Ints, estimates: Floats, signatures: Array, width: int, budget: SearchBudget
) -> Shortlist:
    """The best of `slots` by their `estimates`. `width` is that of the mean vectors."""
    distance = int(_COPY_DISTANCE * min(width, SIGNATURE_BITS))
    quotas = budget.k, budget.min_rescored, budget.candidates
    return Shortlist(*_choose(slots, estimates, signatures, distance, *quotas))


@kernel
def _choose(
    slots: Ints, estimates: Floats, signatures: Array, distance: int, k: int, sample: int, size: int
) -> tuple[Ints, Floats, Mask]:
    """Keep `size` originals and `size` copies, and beyond those, `k` copies of each original.

    `slots` and `estimates` have shape (estimated,), and `signatures` (all slots, 2).
    """
    recent = np.zeros((2, _RECENT), np.uint64)  # A ring of the last originals' signatures.
    copies_of = np.zeros(_RECENT, np.int64)
    kept = np.empty(len(slots), np.int64)
    is_original = np.empty(len(slots), np.bool_)
    originals = 0
    copies = 0
    for j in descending(estimates):
        if originals == size:
            break
        low = signatures[slots[j], 0]
        high = signatures[slots[j], 1]
        original = _find_near(recent, min(originals, _RECENT), low, high, distance)
        kept[originals + copies] = j
        is_original[originals + copies] = original < 0
        if original < 0:
            recent[0, originals % _RECENT] = low
            recent[1, originals % _RECENT] = high
            copies_of[originals % _RECENT] = 0
            originals += 1
        elif copies < size or copies_of[original] < k:
            copies_of[original] += 1
            copies += 1
    return _sample_first(
        slots, estimates, kept[: originals + copies], is_original, min(sample, originals)
    )


@helper
def _sample_first(
    slots: Ints, estimates: Floats, kept: Ints, is_original: Mask, sample: int
) -> tuple[Ints, Floats, Mask]:
    """The `kept` candidates, with the first `sample` originals moved to the front."""
    new_slots = np.empty(len(kept), np.int64)
    new_estimates = np.empty(len(kept), np.float32)
    new_is_original = np.empty(len(kept), np.bool_)
    front = 0
    back = sample
    for i in range(len(kept)):
        if is_original[i] and front < sample:
            position = front
            front += 1
        else:
            position = back
            back += 1
        new_slots[position] = slots[kept[i]]
        new_estimates[position] = estimates[kept[i]]
        new_is_original[position] = is_original[i]
    return new_slots, new_estimates, new_is_original


@inline
def _find_near(recent: Array, count: int, low: np.uint64, high: np.uint64, distance: int) -> int:
    """Which of the first `count` signatures is within `distance` bits of this one, or -1."""
    found = -1
    for i in range(_RECENT):  # With no early exit, this loop is vectorized.
        differing = _bit_count(recent[0, i] ^ low) + _bit_count(recent[1, i] ^ high)
        found = max(found, i if (differing <= distance) & (i < count) else -1)
    return found


@inline
def _bit_count(bits: np.uint64) -> np.int64:
    """The textbook population count, which LLVM turns into one instruction."""
    bits = bits - ((bits >> np.uint64(1)) & np.uint64(0x5555555555555555))
    pairs = np.uint64(0x3333333333333333)
    bits = (bits & pairs) + ((bits >> np.uint64(2)) & pairs)
    bits = (bits + (bits >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((bits * np.uint64(0x0101010101010101)) >> np.uint64(56))


@helper
def descending(scores: Floats) -> Array:
    """The positions of `scores` from about the highest to the lowest, by a stable counting sort."""
    lowest = _INFINITY
    highest = -_INFINITY
    for score in scores:
        lowest = min(lowest, score)
        highest = max(highest, score)
    scale = (_BINS - 1) / (highest - lowest + 1e-30)
    bins = np.empty(len(scores), np.int32)
    starts = np.zeros(_BINS + 1, np.int32)
    for j in range(len(scores)):
        bins[j] = min(max(int((highest - scores[j]) * scale), 0), _BINS - 1)
        starts[bins[j] + 1] += 1
    for b in range(_BINS):
        starts[b + 1] += starts[b]
    order = np.empty(len(scores), np.int32)
    for j in range(len(scores)):
        order[starts[bins[j]]] = j
        starts[bins[j]] += 1
    return order
