"""Fits a page's patches into a page's bytes: pooled, or factored where that keeps far more."""

import numpy as np

from colplug.quantization.codec import Codec, Packed
from colplug.quantization.factoring import factor
from colplug.quantization.factors import RUN
from colplug.quantization.pooling import merge, page_labels
from colplug.simd.panels import round_up
from colplug.utils.arrays import Array, Floats, Ints

_BYTES_A_PATCH = 50  # A factored page keeps a patch for so many of its bytes. The rest are merged.
_WORTHWHILE = 0.5  # Factors are slower to score, so they must have this share of the error or less.


def pack_page(vectors: Array, rows: int, codec: Codec) -> Packed:
    """One image's (patches, dimension) vectors, stored in at most so many rows."""
    if rows >= len(vectors):
        return codec.pack([vectors])
    coarse = page_labels(vectors, rows)
    pooled = codec.pack([merge(vectors, coarse)])
    count = len(pooled.codes) * codec.row_bytes // _BYTES_A_PATCH // RUN * RUN
    if not codec.factors_pages or not count:
        return pooled

    rotated = codec.rotate(vectors)
    pooled_errors = np.square(codec.unpack(pooled)[coarse] - rotated).sum(1)
    fine = _leaders_first(page_labels(vectors, count), coarse, pooled_errors)
    factored = _factored(merge(rotated, fine), pooled, codec)
    if factored is None:
        return pooled
    factored_error = np.square(codec.vectors_of(factored, 0)[fine] - rotated).sum()
    return factored if factored_error < _WORTHWHILE * pooled_errors.sum() else pooled


def _leaders_first(fine: Ints, coarse: Ints, distances: Floats) -> Ints:
    """The fine labels, numbered anew so that the middle one of each coarse cluster comes first.

    The index describes a factored page by its first patches. `distances` are each patch's from
    the mean of its coarse cluster.
    """
    nearest_first = np.argsort(distances)
    leaders = nearest_first[np.unique(coarse[nearest_first], return_index=True)[1]]
    follows = np.ones(fine.max() + 1, bool)
    follows[fine[leaders]] = False
    return np.argsort(np.argsort(follows, kind="stable"))[fine]


def _factored(patches: Floats, pooled: Packed, codec: Codec) -> Packed | None:
    """Rotated patches as factors, with the size and the mean of their pooled form."""
    size = codec.rotated_dimension
    whole_runs = np.resize(patches[:, :size], (round_up(len(patches), RUN), size))
    codes = factor(whole_runs, pooled.means[0].astype(np.float32), *pooled.codes.shape)
    return None if codes is None else pooled._replace(codes=codes)
