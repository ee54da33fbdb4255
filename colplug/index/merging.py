"""Merges a query's near-duplicate vectors, so that estimates take less work.

ColBERT pads a query with expansion tokens, which echo its words. Vectors that point the same way
have the same best match, so their sum scores about what they would. That is close enough for an
estimate. Candidates are still scored with the whole query.
"""

import numpy as np

from colplug.simd.jit import brief_kernel, helper
from colplug.simd.panels import LANES
from colplug.utils.arrays import Floats

_MOST_VECTORS = 4 * LANES  # The work grows with the cube of their number.
# A merge *loses* the length by which a sum is shorter than its parts. All merges together may lose
# this share of what merging the whole query would. So a model's narrow cone makes no difference.
_ALLOWED_LOSS = 0.08
_NEVER = np.float32(3e38)


@brief_kernel
def merge_alike(query: Floats) -> Floats:
    """(tokens, width) vectors as fewer panels' worth if they allow it, or else as they are.

    Scores are means over the vectors, so the sums are scaled to keep those.
    """
    tokens, width = query.shape
    if not LANES < tokens <= _MOST_VECTORS:
        return query
    dots = np.empty((tokens, tokens), np.float32)
    lengths = np.empty(tokens, np.float32)
    square_of_sum = np.float64(0)
    for a in range(tokens):
        for b in range(a + 1):
            dot = np.float32(0)
            for i in range(width):
                dot += query[a, i] * query[b, i]
            dots[a, b] = dots[b, a] = dot
            square_of_sum += dot if a == b else 2 * dot
        lengths[a] = np.sqrt(dots[a, a])
    allowed = _ALLOWED_LOSS * (lengths.sum() - np.sqrt(max(square_of_sum, 0)))

    merged = query
    sums = query.copy()
    for count in range(tokens - 1, LANES - 1, -1):
        allowed -= _merge_nearest(sums, dots, lengths, count + 1)
        if allowed < 0:
            break
        if count % LANES == 0:
            merged = sums[:count].copy()
            for a in range(count):
                for i in range(width):
                    merged[a, i] *= np.float32(count / tokens)
    return merged


@helper
def _merge_nearest(sums: Floats, dots: Floats, lengths: Floats, count: int) -> float:
    """Of the first `count` sums, merge the two that lose least, and return the loss.

    `dots` and `lengths` are kept up. The last sum moves to the place that is freed.
    """
    least = _NEVER
    kept = freed = 0
    for b in range(count):
        for a in range(b):
            square = dots[a, a] + dots[b, b] + 2 * dots[b, a]
            loss = lengths[a] + lengths[b] - np.sqrt(max(square, np.float32(0)))
            if loss < least:
                least, kept, freed = loss, a, b

    last = count - 1
    for i in range(sums.shape[1]):
        sums[kept, i] += sums[freed, i]
        sums[freed, i] = sums[last, i]
    for a in range(count):
        dots[kept, a] += dots[freed, a]
        dots[freed, a] = dots[last, a]
    for a in range(count):
        dots[a, kept] += dots[a, freed]
        dots[a, freed] = dots[a, last]
    lengths[freed] = lengths[last]
    lengths[kept] = np.sqrt(max(dots[kept, kept], np.float32(0)))
    return float(least)
