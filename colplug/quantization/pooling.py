"""Storing fewer vectors, by merging a passage's most similar tokens or a page's patches."""

import math

import numpy as np

from colplug.quantization.codec import Codec
from colplug.quantization.ward import ward_labels
from colplug.utils.arrays import Array, TokenVectors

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
    stretches = _stretches(vectors, _TEXT_STRETCH)
    return np.concatenate([_merge(part, math.ceil(len(part) / factor)) for part in stretches])


def pool_page(vectors: Array, factor: float, codec: Codec) -> TokenVectors:
    """`pool` for an image, which is first held to a page's size unless its storage is `float16`."""
    count = len(vectors)
    if codec.spec.quantized:
        room = PAGE_BYTES - codec.mean_size * codec.mean_type.itemsize
        count = min(count, PAGE_VECTORS, room // codec.row_bytes)
    count = math.ceil(count / factor)
    if count == len(vectors):
        return vectors
    stretches = _stretches(vectors, _PAGE_STRETCH)
    return np.concatenate([_merge(part, max(1, count // len(stretches))) for part in stretches])


def _stretches(vectors: Array, longest: int) -> list[TokenVectors]:
    return np.array_split(vectors.astype(np.float32), math.ceil(len(vectors) / longest))


def _merge(vectors: TokenVectors, count: int) -> TokenVectors:
    """At most `count` vectors, one for each cluster that Ward's method finds."""
    labels = ward_labels(vectors, count)
    sizes = np.bincount(labels)
    in_order = vectors[np.argsort(labels, kind="stable")]
    sums: TokenVectors = np.add.reduceat(in_order, np.cumsum(sizes) - sizes)
    mean_lengths = np.bincount(labels, np.linalg.norm(vectors, axis=1)) / sizes
    sum_lengths = np.maximum(np.linalg.norm(sums, axis=1), _SHORTEST)
    sums *= (mean_lengths / sum_lengths)[:, None]
    return sums
