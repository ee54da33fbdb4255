"""The kernels that estimate MaxSim from centroids, as `colplug.scoring.estimate` does in NumPy.

A query's `similarities` to all centroids are kept as bytes, with 32 query tokens to a row. A
passage then costs one vector maximum for each of its centroids.

An estimate is divided by the number of query vectors, as a score is. Means are measured from the
table's mean, so a query's estimates all differ from its scores by a constant.
"""

import numpy as np

from colplug.quantization.maxsim import QUERY_BLOCK
from colplug.simd.jit import helper, kernel
from colplug.simd.tiles import LANES, TILE_ROWS, centred, int8_tile
from colplug.simd.vector import at, convert, load, maximum, minimum, prefetch, splat, store, total
from colplug.utils.arrays import Array, Bytes, Floats, Ints

_PANELS_IN_BLOCK = QUERY_BLOCK // LANES
_CACHE_LINE = 64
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
    """Fill one part of `similarities`, of shape (centroids, 32), for one block of 32 query tokens.

    Negative similarities are clipped. A passage's residuals sum to zero, so its maximum is never
    negative.
    """
    _, panels, query_steps, centroids, centroid_steps, _ = operands
    width = centroids.shape[1]
    gain = byte_gain(operands)
    tiles = len(centroids) // TILE_ROWS
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        first = tile * TILE_ROWS
        for half in range(_PANELS_IN_BLOCK):
            panel = _PANELS_IN_BLOCK * block + half
            scale = load(query_steps, LANES * panel, LANES) * gain
            rows = at(centroids, first * width)
            dots = int8_tile(rows, width, at(panels, panel * panels.shape[1]))
            for r in range(TILE_ROWS):
                level = dots[r] * scale * centroid_steps[first + r] + 0.5
                clipped = convert(minimum(maximum(level, 0.0), _BYTE_MAX), np.int32)
                row = at(similarities, QUERY_BLOCK * (first + r))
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
        for i in range(0, width, _CACHE_LINE):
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
        in_fours = count - count % 4
        a = b = c = d = splat(np.uint8(0), QUERY_BLOCK)  # Four maxima keep four loads in flight.
        for i in range(0, in_fours, 4):
            a = maximum(a, load(similarities, QUERY_BLOCK * centroids[i], QUERY_BLOCK))
            b = maximum(b, load(similarities, QUERY_BLOCK * centroids[i + 1], QUERY_BLOCK))
            c = maximum(c, load(similarities, QUERY_BLOCK * centroids[i + 2], QUERY_BLOCK))
            d = maximum(d, load(similarities, QUERY_BLOCK * centroids[i + 3], QUERY_BLOCK))
        for i in range(in_fours, count):
            a = maximum(a, load(similarities, QUERY_BLOCK * centroids[i], QUERY_BLOCK))
        best = maximum(maximum(a, b), maximum(c, d))
        sums[j] += byte_worth * total(convert(best, np.uint16))
