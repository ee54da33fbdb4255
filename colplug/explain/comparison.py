"""The kernels that compare a query's vectors with a passage's, for explanations and excerpts.

A query comes as float panels, 16 of its vectors to each. Both it and the passage can be long,
so `compare` works out their similarities a block at a time.
"""

import numpy as np

from colplug.scoring import NO_MATCH
from colplug.simd.float_tiles import matmul
from colplug.simd.jit import brief_kernel, helper, kernel
from colplug.simd.panels import LANES
from colplug.simd.tiles import LOWEST
from colplug.simd.vector import at, load, maximum, minimum, retype, splat, store, total
from colplug.utils.arrays import Array, Floats, Ints

# Where a passage's token comes from.
MARKER = 0
IN_TEXT = 1
BESIDE_TEXT = 2  # In a title or metadata that was encoded with the text.
_PLACES = 3

_BLOCK_VECTORS = 64
_SIGN_BIT = 31
_TYPICAL_SAMPLE = 64  # Passage vectors from which a query token's usual similarity is taken.
_AS_GOOD = np.float32(0.75)  # A match in the text with this share of a title's strength is shown.
_LEAST_HEADROOM = np.float32(1e-6)

CELLS = 10  # An excerpt is placed to within this fraction of its size.
_SIDE_CELLS = CELLS // 2 - 1  # On each side of its middle cell.
_EDGE_DISCOUNT = 0.03  # For each cell away from the middle, so that the answer lands there.


@kernel
def compare(panels: Floats, vectors: Floats, places: Array) -> tuple[Floats, Ints, Floats]:
    """For each query vector: its best similarity, the token to show or -1, and that one's strength.

    `vectors` is (tokens, width), and `places` (tokens,). A strength runs from 0, the query vector's
    usual similarity in this passage, to 1, a perfect match.
    """
    count = LANES * len(panels)
    similarity = np.full(count, NO_MATCH, np.float32)
    shown = np.full(count, -1, np.int64)
    strength = np.zeros(count, np.float32)
    for p in range(len(panels) if len(vectors) else 0):
        nearest, best, typical = _nearest(panels[p], vectors, places)
        for lane in range(LANES):
            headroom = max(np.float32(1) - typical[lane], _LEAST_HEADROOM)
            own = (best[IN_TEXT, lane] - typical[lane]) / headroom
            other = (best[BESIDE_TEXT, lane] - typical[lane]) / headroom
            is_as_good = nearest[IN_TEXT, lane] >= 0 and own >= min(_AS_GOOD * other, other)
            i = LANES * p + lane
            similarity[i] = max(best[MARKER, lane], best[IN_TEXT, lane], best[BESIDE_TEXT, lane])
            shown[i] = nearest[IN_TEXT if is_as_good else BESIDE_TEXT, lane]
            strength[i] = max(own, other)
    return similarity, shown, strength


@helper
def _nearest(panel: Floats, vectors: Floats, places: Array) -> tuple[Array, Floats, Floats]:
    """For each place and lane, the nearest token and its similarity; for each lane, the usual one.

    That is the lower quartile of a sample.
    """
    nearest = np.full((_PLACES, LANES), -1, np.int32)
    best = np.full((_PLACES, LANES), LOWEST, np.float32)
    stride = 1 + len(vectors) // _TYPICAL_SAMPLE
    quartile = (len(vectors) + stride - 1) // stride // 4
    lowest = np.full((quartile + 1, LANES), -LOWEST, np.float32)  # Of the sample, in order.
    dots = np.empty((_BLOCK_VECTORS, LANES), np.float32)
    width = vectors.shape[1]
    sampled = 0
    for first in range(0, len(vectors), _BLOCK_VECTORS):
        count = min(_BLOCK_VECTORS, len(vectors) - first)
        matmul(at(vectors, first * width), width, count, width, at(panel, 0), at(dots, 0), LANES)
        for row in range(count):
            corner = LANES * np.int64(places[first + row])
            similarities = load(dots, LANES * row, LANES)
            so_far = load(best, corner, LANES)
            store(best, corner, maximum(so_far, similarities))
            # All bits are set in a lane that has risen. There this token is the highest number yet.
            has_risen = retype(so_far - similarities, np.int32) >> _SIGN_BIT
            candidate = (has_risen & (first + row + 1)) - 1
            store(nearest, corner, maximum(load(nearest, corner, LANES), candidate))
        while sampled < first + count:
            carried = load(dots, LANES * (sampled - first), LANES)
            for rank in range(quartile + 1):
                held = load(lowest, LANES * rank, LANES)
                store(lowest, LANES * rank, minimum(held, carried))
                carried = maximum(held, carried)
            sampled += stride
    return nearest, best, lowest[quartile]


@brief_kernel
def best_cell(similarities: Floats, cells: Ints) -> int:
    """The cell of a text around which `CELLS` of them have the highest MaxSim by themselves.

    `similarities` is (tokens, 16 * panels). `cells`, (tokens,), has each token's cell, or -1 to
    leave it out. With none left, the answer is -1.
    """
    count = 0
    tokens = 0
    for cell in cells:
        count = max(count, cell + 1)
        tokens += cell >= 0
    if not tokens:
        return -1
    scores = np.zeros(count, np.float32)
    columns = similarities.shape[1]
    for column in range(0, columns, LANES):
        best = np.full((count, LANES), LOWEST, np.float32)
        sums = splat(np.float32(0), LANES)
        for token, cell in enumerate(cells):
            if cell >= 0:
                own = load(similarities, token * columns + column, LANES)
                store(best, LANES * cell, maximum(load(best, LANES * cell, LANES), own))
                sums += own
        # A query token gains by how far its best match is above its usual one.
        for middle in range(count):
            gain = splat(np.float32(0), LANES)
            for cell in range(max(middle - _SIDE_CELLS, 0), min(middle + _SIDE_CELLS + 1, count)):
                discount = 1 - _EDGE_DISCOUNT * abs(cell - middle)
                gain = maximum(gain, (load(best, LANES * cell, LANES) - sums / tokens) * discount)
            scores[middle] += total(gain)

    chosen = 0
    for middle in range(count):
        if scores[middle] > scores[chosen]:
            chosen = middle
    return chosen
