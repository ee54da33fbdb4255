"""Storing fewer vectors, by merging a passage's most similar tokens."""

import math

import numpy as np

from colplug.utils.arrays import Array, TokenVectors

_STRETCH = 512  # Tokens that are clustered together. Ward's method is quadratic in this.
_SHORTEST = 1e-12  # Stands in for the length of a cluster whose members cancel out.


def pool(vectors: Array, factor: float) -> TokenVectors:
    """About `len(vectors) / factor` cluster means, each as long as its members are on average."""
    if factor == 1 or len(vectors) < 3:
        return vectors
    stretch_count = math.ceil(len(vectors) / _STRETCH)
    stretches = np.array_split(vectors.astype(np.float32), stretch_count)
    return np.concatenate([_merge(part, math.ceil(len(part) / factor)) for part in stretches])


def _merge(vectors: TokenVectors, count: int) -> TokenVectors:
    """At most `count` vectors, one for each cluster that Ward's method finds."""
    from scipy.cluster import hierarchy

    labels = hierarchy.fcluster(hierarchy.ward(vectors), count, criterion="maxclust") - 1
    sums = np.zeros((labels.max() + 1, vectors.shape[1]), np.float32)
    np.add.at(sums, labels, vectors)
    mean_lengths = np.bincount(labels, np.linalg.norm(vectors, axis=1)) / np.bincount(labels)
    sum_lengths = np.maximum(np.linalg.norm(sums, axis=1), _SHORTEST)
    sums *= (mean_lengths / sum_lengths)[:, None]
    return sums
