"""The kernels that estimate MaxSim from centroids, as `colplug.scoring.estimate` does in NumPy.

A query's `similarities` to all centroids are kept as bytes, with 32 query tokens to a row, or
16 for a short query. A passage then costs one vector maximum for each of its centroids.

An estimate is divided by the number of query vectors, as a score is. Means are measured from the
table's mean, so a query's estimates all differ from its scores by a constant.
"""

from collections.abc import Callable

import numpy as np

from colplug.quantization.maxsim import QUERY_BLOCK
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.panels import LANES, centred
from colplug.simd.tiles import TILE_ROWS, int8_tile
from colplug.simd.vector import (
    Pointer,
    at,
    convert,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    total,
)
from colplug.utils.arrays import CACHE_LINE, Array, Bytes, Floats, Ints

_BYTE_MAX = 255.0

# How many passages ahead memory is asked for.
_MEANS_AHEAD = 24
_OFFSETS_AHEAD = 12
_ENTRIES_AHEAD = 4
_ENTRIES_PER_LINE = 32
_ENTRY_LINES = 3

type SimilarityOperands = tuple[Floats, Array, Floats, Bytes, Floats, float]
"""The query's vectors, panels and steps; the centroids' rows and steps; the longest centroid.

It is a plain tuple, which Numba takes far more quickly than a named one.
"""


@helper
def byte_gain(operands: SimilarityOperands) -> np.float32:
    """The factor that brings the highest similarity that there can be to 255."""
    vectors, _, _, _, _, longest_centroid = operands
    max_query_norm = np.float32(0)
    for t in range(len(vectors)):
        square = np.float32(0)
        for i in range(vectors.shape[1]):
            square += vectors[t, i] * vectors[t, i]
        max_query_norm = max(max_query_norm, np.sqrt(square))
    return np.float32(_BYTE_MAX / (max_query_norm * longest_centroid + 1e-30))


@kernel
def fill_similarities(
    operands: SimilarityOperands, similarities: Bytes, block: int, parts: int, part: int
) -> None:
    """Fill one part of `similarities`, (centroids, 16 or 32), for one block of query tokens.

    Negative similarities are clipped. A passage's residuals sum to zero, so its maximum is never
    negative.
    """
    _, panels, query_steps, centroids, centroid_steps, _ = operands
    width = centroids.shape[1]
    gain = byte_gain(operands)
    columns = similarities.shape[1]
    tiles = len(centroids) // TILE_ROWS
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        first = tile * TILE_ROWS
        for half in range(columns // LANES):
            panel = columns // LANES * block + half
            scale = load(query_steps, LANES * panel, LANES) * gain
            rows = at(centroids, first * width)
            dots = int8_tile(rows, width, at(panels, panel * panels.shape[1]))
            for r in range(TILE_ROWS):
                level = dots[r] * scale * centroid_steps[first + r] + 0.5
                clipped = convert(minimum(maximum(level, 0.0), _BYTE_MAX), np.int32)
                row = at(similarities, columns * (first + r))
                store(row, LANES * half, convert(clipped, np.uint8))


@helper
def score_means(means: Bytes, steps: Floats, mean_query: Floats, slots: Ints) -> Floats:
    """The part of each slot's estimate that comes from its mean vector.

    `means` has shape (all slots, width), `steps` (all slots,) and `mean_query` (width,).
    """
    width = len(mean_query)
    scores = np.empty(len(slots), np.float32)
    for j, slot in enumerate(slots):
        ahead = slots[min(j + _MEANS_AHEAD, len(slots) - 1)]
        prefetch(steps, ahead)
        for i in range(0, width, CACHE_LINE):
            prefetch(means, ahead * width + i)
        dots = splat(np.float32(0), LANES)
        for i in range(0, width, LANES):
            dots += centred(at(means, slot * width + i)) * load(mean_query, i, LANES)
        scores[j] = total(dots) * steps[slot]
    return scores


@helper
def add_centroid_scores(
    similarities: Bytes,
    entries: Array,
    offsets: Ints,
    slots: Ints,
    byte_worth: np.float32,
    sums: Floats,
) -> None:
    """Add to `sums` each slot's MaxSim against its centroids, for one block of query tokens.

    Slot i has the centroids `entries[offsets[i] : offsets[i + 1]]`.
    """
    last = len(slots) - 1
    for j, slot in enumerate(slots):
        prefetch(offsets, slots[min(j + _OFFSETS_AHEAD, last)])
        ahead = offsets[slots[min(j + _ENTRIES_AHEAD, last)]]
        for line in range(_ENTRY_LINES):
            prefetch(entries, ahead + line * _ENTRIES_PER_LINE)
        centroids = at(entries, offsets[slot])
        count = offsets[slot + 1] - offsets[slot]
        if similarities.shape[1] == LANES:
            sums[j] += byte_worth * _narrow_maxsim(at(similarities, 0), centroids, count)
        else:
            sums[j] += byte_worth * _wide_maxsim(at(similarities, 0), centroids, count)


def _maxsim_in_rows_of(columns: int) -> Callable[[Pointer, Pointer, int], int]:
    """Compile MaxSim against some centroids. A vector's length has to be a constant."""

    @inline
    def maxsim(similarities: Pointer, centroids: Pointer, count: int) -> int:
        in_fours = count - count % 4
        a = b = c = d = splat(np.uint8(0), columns)  # Four maxima keep four loads in flight.
        for i in range(0, in_fours, 4):
            a = maximum(a, load(similarities, columns * centroids[i], columns))
            b = maximum(b, load(similarities, columns * centroids[i + 1], columns))
            c = maximum(c, load(similarities, columns * centroids[i + 2], columns))
            d = maximum(d, load(similarities, columns * centroids[i + 3], columns))
        for i in range(in_fours, count):
            a = maximum(a, load(similarities, columns * centroids[i], columns))
        return int(total(convert(maximum(maximum(a, b), maximum(c, d)), np.uint16)))

    return maxsim


_narrow_maxsim = _maxsim_in_rows_of(LANES)
_wide_maxsim = _maxsim_in_rows_of(QUERY_BLOCK)
