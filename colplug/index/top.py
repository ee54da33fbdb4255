"""Picks the highest of many scores in one pass, without sorting them."""

import numpy as np

from colplug.simd.jit import helper, kernel
from colplug.utils.arrays import Array, Floats, Ints, Mask


@kernel
def highest(scores: Floats, mask: Mask, count: int) -> Ints:
    """The slots of `mask` with the `count` highest positive scores, in no order.

    `scores` and `mask` have shape (slots,). Ties go to the earlier slot.
    """
    kept = np.empty(2 * count, np.int64)
    size = 0
    floor = np.float32(0)
    for slot in range(len(scores)):
        if scores[slot] > floor and mask[slot]:
            kept[size] = slot
            size += 1
            if size == len(kept):
                floor = _keep_highest(scores, kept, count)
                size = count
    if size > count:
        _keep_highest(scores, kept[:size], count)
    return kept[: min(size, count)]


@helper
def _keep_highest(scores: Floats, slots: Ints, count: int) -> np.float32:
    """Move the `count` best of `slots` to its front, in their order, and return the lowest."""
    # Positive floats are ordered as their bits are, so the cut-off can be found bit by bit.
    bits = np.empty(len(slots), np.int32)
    for i in range(len(slots)):
        bits[i] = np.float32(scores[slots[i]]).view(np.int32)
    floor = 0
    for bit in range(30, -1, -1):
        if _count_from(bits, floor | 1 << bit) >= count:
            floor |= 1 << bit
    ties = count - _count_from(bits, floor + 1)
    size = 0
    for i in range(len(slots)):
        if bits[i] > floor or (bits[i] == floor and ties > 0):
            ties -= bits[i] == floor
            slots[size] = slots[i]
            size += 1
    lowest: np.float32 = np.int32(floor).view(np.float32)
    return lowest


@helper
def _count_from(values: Array, least: int) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] >= least
    return count
