"""Ward's clustering: each step merges the two clusters whose union adds the least variance.

It finds the clusters that SciPy's `ward` does, in a fraction of the time and without the GIL.
"""

import numpy as np

from colplug.simd.float_tiles import matmul_pair
from colplug.simd.jit import helper, kernel
from colplug.simd.panels import LANES
from colplug.simd.vector import at, keep
from colplug.utils.arrays import Floats, Ints

_FAR = np.float32(3e38)
_STRIP = 2 * LANES  # The vectors whose dot products with the later ones are taken together.


def ward_labels(vectors: Floats, count: int) -> Ints:
    """Each vector's cluster, numbered from 0. There are `count`, or fewer if vectors repeat."""
    costs = np.empty(len(vectors) - 1, np.float32)
    pairs = np.empty((len(vectors) - 1, 2), np.int64)
    _merge_all(np.ascontiguousarray(vectors, np.float32), costs, pairs)
    merge_count = max(len(vectors) - count, int(np.count_nonzero(costs == 0)))
    return _labels(pairs, costs.argsort(kind="stable")[:merge_count])


@kernel
def _labels(pairs: Ints, merges: Ints) -> Ints:
    """Each of n vectors' cluster, after the `merges` among the (n - 1, 2) `pairs`."""
    n = len(pairs) + 1
    is_made = np.zeros(n, np.bool_)
    labels = np.zeros(n, np.int64)
    for step in merges:
        is_made[step] = True
        labels[pairs[step, 0]] = -1
    count = 0
    for i in range(n):
        if labels[i] == 0:  # It is never absorbed.
            labels[i] = count
            count += 1
    for step in range(n - 2, -1, -1):  # A cluster is absorbed later than those that it absorbs.
        if is_made[step]:
            labels[pairs[step, 0]] = labels[pairs[step, 1]]
    return labels


@helper
def _centred(vectors: Floats) -> Floats:
    """The vectors less their mean, which keeps distances precise in a narrow cone."""
    n, dimension = vectors.shape
    sums = np.zeros(dimension, np.float32)
    for i in range(n):
        for k in range(dimension):
            sums[k] += vectors[i, k]
    share = np.float32(1 / n)
    centred = np.empty((n, dimension), np.float32)
    for i in range(n):
        for k in range(dimension):
            centred[i, k] = vectors[i, k] - share * sums[k]
    return centred


@helper
def _squared_distances(vectors: Floats) -> Floats:
    """(n, at least n), from (n, dimension) vectors. Each is `_FAR` from itself."""
    n, dimension = vectors.shape
    pitch = (n + _STRIP - 1) // _STRIP * _STRIP
    matrix = np.empty((n, pitch), np.float32)
    panels = np.zeros((2, dimension, LANES), np.float32)
    for first in range(0, n, _STRIP):
        for column in range(min(_STRIP, n - first)):
            for k in range(dimension):
                panels[column // LANES, k, column % LANES] = vectors[first + column, k]
        rows = at(vectors, first * dimension)
        left, right = at(panels, 0), at(panels, dimension * LANES)
        corner = at(matrix, first * pitch + first)
        matmul_pair(rows, dimension, n - first, dimension, left, right, corner, pitch)
    keep(panels)
    keep(vectors)

    for i in range(n):
        for j in range(i):
            square = matrix[i, i] + matrix[j, j] - np.float32(2) * matrix[i, j]
            matrix[i, j] = matrix[j, i] = max(square, 0)
    for i in range(n):
        matrix[i, i] = _FAR
    return matrix


@kernel
def _merge_all(vectors: Floats, costs: Floats, pairs: Ints) -> None:
    """Merge n vectors into one cluster, by the nearest-neighbour chain.

    Args:
        vectors: (n, dimension).
        costs: Gets each of the n - 1 merges' squared distance. They are not in order.
        pairs: (n - 1, 2). Gets the cluster that each merge absorbs, and the one that remains.
    """
    n = len(vectors)
    matrix = _squared_distances(_centred(vectors))
    sizes = np.ones(n, np.float32)
    alive = np.arange(n)  # The first n - step are the clusters that are left.
    chain = np.empty(n, np.int64)  # Each is the nearest cluster of the one before it.
    length = 0
    for step in range(n - 1):
        if length == 0:
            chain[0] = alive[0]
            length = 1
        while True:  # Extend the chain until its last two are each other's nearest.
            last = chain[length - 1]
            nearest = chain[length - 2] if length > 1 else last
            cost = matrix[last, nearest]
            for other in alive[: n - step]:
                if matrix[last, other] < cost:
                    cost = matrix[last, other]
                    nearest = other
            if length > 1 and nearest == chain[length - 2]:
                break
            chain[length] = nearest
            length += 1
        length -= 2
        costs[step] = cost
        pairs[step, 0] = last
        pairs[step, 1] = nearest

        left = 0
        for other in alive[: n - step]:
            if other == last:
                continue
            alive[left] = other
            left += 1
            if other != nearest:  # Lance and Williams's update.
                total = (sizes[last] + sizes[other]) * matrix[last, other]
                total += (sizes[nearest] + sizes[other]) * matrix[nearest, other]
                total -= sizes[other] * cost
                distance = total / (sizes[last] + sizes[nearest] + sizes[other])
                # A union is never nearer than both its parts, whatever rounding says.
                floor = min(matrix[last, other], matrix[nearest, other])
                matrix[nearest, other] = max(distance, floor)
                matrix[other, nearest] = matrix[nearest, other]
        sizes[nearest] += sizes[last]
