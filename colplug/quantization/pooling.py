"""Storing fewer vectors, by merging a passage's most similar tokens or a page's patches."""

import math

import numpy as np

from colplug.quantization.codec import Codec
from colplug.quantization.ward import ward_labels
from colplug.utils.arrays import Array, Ints, TokenVectors

PAGE_VECTORS = 512
PAGE_BYTES = 40_000
"""In quantized storage, an image's vectors are pooled until they are within both of these."""

# Ward's method is quadratic in the vectors that are clustered together.
_TEXT_STRETCH = 512
_PAGE_STRETCH = 4_608  # A whole page, as its blank patches lie all over it.
_SHORTEST = 1e-12  # Stands in for the length of a cluster whose members cancel out.


def pool(vectors: Array, factor: float) -> TokenVectors:
    """About `len(vectors) / factor` cluster means, each as long as its members are on average."""
    if factor == 1 or len(vectors) < 3:
        return vectors
    pooled = [
        merge(part, ward_labels(part, math.ceil(len(part) / factor)))
        for part in _stretches(vectors, _TEXT_STRETCH)
    ]
    return np.concatenate(pooled)


def pool_page(vectors: Array, factor: float, codec: Codec) -> TokenVectors:
    """`pool` for an image, which is first held to a page's size unless its storage is `float16`."""
    count = page_rows(len(vectors), factor, codec)
    return vectors if count == len(vectors) else merge(vectors, page_labels(vectors, count))


def page_rows(patches: int, factor: float, codec: Codec) -> int:
    """How many vectors a page of so many patches may keep."""
    if codec.spec.quantized:
        room = PAGE_BYTES - codec.mean_size * codec.mean_type.itemsize
        patches = min(patches, PAGE_VECTORS, room // codec.row_bytes)
    return math.ceil(patches / factor)


def page_labels(vectors: Array, count: int) -> Ints:
    """Each patch's cluster, of about `count` at most."""
    stretches = _stretches(vectors, _PAGE_STRETCH)
    share = max(1, count // len(stretches))
    labels = [ward_labels(part, share) + share * i for i, part in enumerate(stretches)]
    return np.unique(np.concatenate(labels), return_inverse=True)[1]


def merge(vectors: Array, labels: Ints) -> TokenVectors:
    """One vector for each cluster: its mean, as long as its members are on average."""
    vectors = vectors.astype(np.float32, copy=False)
    sizes = np.bincount(labels)
    in_order = vectors[np.argsort(labels, kind="stable")]
    sums: TokenVectors = np.add.reduceat(in_order, np.cumsum(sizes) - sizes)
    mean_lengths = np.bincount(labels, np.linalg.norm(vectors, axis=1)) / sizes
    sum_lengths = np.maximum(np.linalg.norm(sums, axis=1), _SHORTEST)
    sums *= (mean_lengths / sum_lengths)[:, None]
    return sums


def _stretches(vectors: Array, longest: int) -> list[TokenVectors]:
    return np.array_split(vectors.astype(np.float32), math.ceil(len(vectors) / longest))
