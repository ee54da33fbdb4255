"""ColBERT retrieval in plain NumPy. `colplug.search` does the same quickly, and is tested on this.

A text is encoded as one vector a token. To rank passages, `estimate` scores each by the centroids
that its tokens are nearest to, and `maxsim` then scores the best of them by their own vectors.
"""

import numpy as np
from numpy.typing import ArrayLike

from colplug.utils.arrays import Array, TokenVectors

NO_MATCH = -1.0
"""A query token's similarity to a passage that has no vectors: the lowest that a cosine can be."""


def maxsim(query_vectors: ArrayLike, passage_vectors: ArrayLike) -> float:
    """Each query token's best dot product with any token of the passage, summed.

    >>> maxsim([[1, 0], [0, 1]], [[0.5, 0.25], [0, -1]])
    0.75
    """
    query, passage = np.asarray(query_vectors, np.float32), np.asarray(passage_vectors, np.float32)
    if query.ndim != 2 or passage.ndim != 2 or query.shape[1] != passage.shape[1]:
        raise ValueError(
            "maxsim takes two (tokens, dimension) arrays of one dimension, not arrays of shapes "
            f"{query.shape} and {passage.shape}."
        )
    if len(passage) == 0:
        return NO_MATCH * len(query)
    return float((query @ passage.T).max(axis=1).sum())


def estimate(query: TokenVectors, mean: Array, centroids: TokenVectors) -> float:
    """MaxSim with each token replaced by the passage's mean plus a centroid.

    `centroids` are the ones nearest to the tokens' differences from that mean.
    """
    return maxsim(query, mean + centroids)
