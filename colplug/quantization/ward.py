"""Ward's clustering: each step merges the two clusters whose union adds the least variance.

It finds the clusters that SciPy's `ward` does, in a fraction of the time and without the GIL.
"""

import numpy as np

from colplug.simd.jit import kernel
from colplug.simd.tiles import float_panels, multiply
from colplug.utils.arrays import Floats, Ints

_FAR = np.float32(3e38)


def ward_labels(vectors: Floats, count: int) -> Ints:
    """Each vector's cluster, numbered from 0. There are `count`, or fewer if vectors repeat."""
    centred = vectors - vectors.mean(0)  # In a narrow cone, this keeps the distances precise.
    costs = np.empty(len(vectors) - 1, np.float32)
    pairs = np.empty((len(vectors) - 1, 2), np.int64)
    _merge_all(multiply(centred, float_panels(centred.T)), costs, pairs)
    merge_count = max(len(vectors) - count, int(np.count_nonzero(costs == 0)))
    absorbed, into = pairs[np.argsort(costs, kind="stable")[:merge_count]].T
    parents = np.arange(len(vectors))
    parents[absorbed] = into
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return np.unique(parents, return_inverse=True)[1]


@kernel
def _merge_all(matrix: Floats, costs: Floats, pairs: Ints) -> None:
    """Merge n vectors into one cluster, by the nearest-neighbour chain.

    Args:
        matrix: (n, at least n) dot products. It is overwritten with the clusters' distances.
        costs: Gets each of the n - 1 merges' squared distance. They are not in order.
        pairs: (n - 1, 2). Gets the cluster that each merge absorbs, and the one that remains.
    """
    n = len(matrix)
    squares = np.empty(n, np.float32)
    for i in range(n):
        squares[i] = matrix[i, i]
    for i in range(n):
        for j in range(n):
            matrix[i, j] = max(squares[i] + squares[j] - np.float32(2) * matrix[i, j], 0)
        matrix[i, i] = _FAR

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
