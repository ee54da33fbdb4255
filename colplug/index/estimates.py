"""The kernels that estimate MaxSim from centroids. `colplug.scoring.estimate` is their oracle.

A query's similarities to all centroids are kept as bytes in a *similarity table*, with 32 query
tokens to a row. A passage then costs one vector maximum for each of its centroids.
"""

import numpy as np

from colplug.simd.jit import helper, kernel
from colplug.simd.tiles import centred, int8_tile
from colplug.simd.vector import at, convert, load, maximum, minimum, prefetch, splat, store, total
from colplug.utils.arrays import Array, Bytes, Floats, Ints

TABLE_TOKENS = 32  # Query tokens in a row of the similarity table. A longer query takes several.
_LANES = 16  # Floats in a vector, and query tokens in a panel.
_TILE_ROWS = 4
_CACHE_LINE = 64
_BYTE_MAX = 255.0

# How many passages ahead memory is asked for.
_MEANS_AHEAD = 24
_OFFSETS_AHEAD = 12
_ENTRIES_AHEAD = 4
_ENTRIES_PER_LINE = 32
_ENTRY_LINES = 3

TableOperands = tuple[Floats, Array, Floats, Bytes, Floats, float]
"""The query's vectors, panels and steps; the centroids' rows and steps; the longest centroid.

It is a plain tuple, which Numba takes far more quickly than a named one.
"""


@helper
def byte_gain(operands: TableOperands) -> np.float32:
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
def fill_table(operands: TableOperands, table: Bytes, block: int, parts: int, part: int) -> None:
    """Fill one part of `table`, of shape (centroids, 32), for one block of 32 query tokens.

    Negative similarities are clipped. A passage's residuals sum to zero, so its maximum is never
    negative.
    """
    _, panels, query_steps, centroids, centroid_steps, _ = operands
    width = centroids.shape[1]
    gain = byte_gain(operands)
    tiles = len(centroids) // _TILE_ROWS
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        first = tile * _TILE_ROWS
        for half in range(TABLE_TOKENS // _LANES):
            panel = 2 * block + half
            scale = load(query_steps, _LANES * panel, _LANES) * gain
            rows = at(centroids, first * width)
            dots = int8_tile(rows, width, at(panels, panel * panels.shape[1]))
            for r in range(_TILE_ROWS):
                level = dots[r] * scale * centroid_steps[first + r] + 0.5
                clipped = convert(minimum(maximum(level, 0.0), _BYTE_MAX), np.int32)
                store(table, TABLE_TOKENS * (first + r) + _LANES * half, convert(clipped, np.uint8))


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
        dots = splat(np.float32(0), _LANES)
        for i in range(0, width, _LANES):
            dots += centred(at(means, slot * width + i)) * load(mean_query, i, _LANES)
        scores[j] = total(dots) * steps[slot]
    return scores


@helper
def add_centroid_scores(
    table: Bytes, entries: Array, offsets: Ints, slots: Ints, byte_worth: np.float32, sums: Floats
) -> None:
    """Add to `sums` each slot's MaxSim against its centroids, for the query tokens in `table`.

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
        in_fours = count & -4
        a = b = c = d = splat(np.uint8(0), TABLE_TOKENS)  # Four maxima keep four loads in flight.
        for i in range(0, in_fours, 4):
            a = maximum(a, load(table, TABLE_TOKENS * centroids[i], TABLE_TOKENS))
            b = maximum(b, load(table, TABLE_TOKENS * centroids[i + 1], TABLE_TOKENS))
            c = maximum(c, load(table, TABLE_TOKENS * centroids[i + 2], TABLE_TOKENS))
            d = maximum(d, load(table, TABLE_TOKENS * centroids[i + 3], TABLE_TOKENS))
        for i in range(in_fours, count):
            a = maximum(a, load(table, TABLE_TOKENS * centroids[i], TABLE_TOKENS))
        best = maximum(maximum(a, b), maximum(c, d))
        sums[j] += byte_worth * total(convert(best, np.uint16))
