"""Storing fewer vectors, by merging a passage's most similar tokens or a page's patches."""

import math

import numpy as np

from colplug.quantization.codec import Codec
from colplug.quantization.ward import ward_labels
from colplug.simd.jit import inline, kernel
from colplug.utils.arrays import Array, Floats, Ints, TokenVectors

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
    return _merge(np.ascontiguousarray(vectors, np.float32), labels, int(labels.max()) + 1)


@kernel
def _merge(vectors: Floats, labels: Ints, count: int) -> Floats:
    """(count, dimension), from (n, dimension) vectors and their (n,) clusters."""
    sums = np.zeros((count, vectors.shape[1]), np.float32)
    lengths = np.zeros(count, np.float32)
    sizes = np.zeros(count, np.float32)
    for i, label in enumerate(labels):
        for k in range(vectors.shape[1]):
            sums[label, k] += vectors[i, k]
        lengths[label] += _length(vectors, i)
        sizes[label] += 1
    for label in range(count):
        scale = np.float32(lengths[label] / sizes[label] / max(_length(sums, label), _SHORTEST))
        for k in range(vectors.shape[1]):
            sums[label, k] *= scale
    return sums


@inline
def _length(vectors: Floats, row: int) -> float:
    square = np.float32(0)
    for k in range(vectors.shape[1]):
        square += vectors[row, k] * vectors[row, k]
    return float(np.sqrt(square))


def _stretches(vectors: Array, longest: int) -> list[TokenVectors]:
    count = math.ceil(len(vectors) / longest)
    return np.array_split(vectors, count) if count > 1 else [vectors]
