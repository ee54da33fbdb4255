"""ColBERT retrieval in plain NumPy. The rest of colplug does this quickly, and is tested on it.

A text is encoded as one vector a token, and a passage's score is its MaxSim with the query. Scoring
every passage is slow, so `search` has two stages: cheap estimates from centroids choose the
candidates, and MaxSim ranks only those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from colplug.utils.arrays import Floats, TokenVectors

NO_MATCH = -1.0
"""A query token's similarity to a passage that has no vectors: the lowest that a cosine can be."""


def maxsim(query_vectors: ArrayLike, passage_vectors: ArrayLike) -> float:
    """Each query token's best dot product with any token of the passage, summed.

    >>> maxsim([[1, 0], [0, 1]], [[0.5, 0.25], [0, -1]])
    0.75
    """
    query = np.asarray(query_vectors, np.float32)
    passage = np.asarray(passage_vectors, np.float32)
    if query.ndim != 2 or passage.ndim != 2 or query.shape[1] != passage.shape[1]:
        raise ValueError(
            "maxsim takes two (tokens, dimension) arrays of one dimension, not arrays of shapes "
            f"{query.shape} and {passage.shape}."
        )
    if len(passage) == 0:
        return NO_MATCH * len(query)
    return float((query @ passage.T).max(axis=1).sum())


class IndexEntry(NamedTuple):
    """What the index keeps of a passage."""

    mean: Floats  # (dimension,)
    centroids: TokenVectors  # The distinct centroids that its tokens' residuals are nearest to.


def index_entry(passage: TokenVectors, centroids: TokenVectors) -> IndexEntry:
    """Describe a passage by `centroids`, which k-means has found among all passages' residuals."""
    mean = passage.mean(axis=0)
    residuals = passage - mean
    distances = np.linalg.norm(residuals[:, None] - centroids[None], axis=2)
    return IndexEntry(mean, centroids[np.unique(distances.argmin(axis=1))])


def estimate(query: TokenVectors, entry: IndexEntry) -> float:
    """MaxSim with each of the passage's tokens replaced by its mean plus a centroid."""
    return maxsim(query, entry.mean + entry.centroids)


def search(
    query: TokenVectors,
    passages: Sequence[TokenVectors],
    index: Sequence[IndexEntry],
    k: int,
    candidates: int,
) -> list[tuple[int, float]]:
    """The best k passages' positions, each with its MaxSim over the number of query vectors.

    >>> passages = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[-1, 0], [0, -1]]], np.float32)
    >>> centroids = np.array([[0.5, 0.5], [0.5, -0.5], [-0.5, 0.5], [-0.5, -0.5]], np.float32)
    >>> index = [index_entry(passage, centroids) for passage in passages]
    >>> search(np.eye(2, dtype=np.float32), passages, index, k=2, candidates=2)
    [(0, 1.0), (1, 0.5)]
    """
    # Candidate generation: it reads only the index.
    estimates = np.array([estimate(query, entry) for entry in index])
    shortlist = np.argsort(-estimates, kind="stable")[:candidates].tolist()

    # Rescoring: it reads the candidates' own vectors.
    scores = {i: maxsim(query, passages[i]) / len(query) for i in shortlist}
    return sorted(scores.items(), key=lambda hit: -hit[1])[:k]
