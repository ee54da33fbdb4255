"""Centroids, by which a passage is described as its mean vector and a few numbers.

What is clustered is each token's *residual*, its difference from its passage's mean. So a passage's
MaxSim is about its MaxSim against those centroids, plus the query's dot products with the mean.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from colplug.index.candidates import ScoringCentroids
from colplug.index.kmeans import QuantizedRows, TwoLevelKMeans, train
from colplug.index.postings import CENTROID_BLOCK
from colplug.quantization.codec import Codec, Packed, centre, even_parts
from colplug.simd.jit import kernel
from colplug.simd.panels import GROUP, ROW_ZERO, padded, round_up
from colplug.snapshots.cache import Cache
from colplug.snapshots.slots import Slots
from colplug.utils.arrays import (
    Array,
    Bytes,
    Floats,
    Ints,
    aligned_zeros,
    offsets_of,
)
from colplug.utils.parallel import spread

MAX_CENTROIDS = 65_000  # A centroid's number takes two bytes.
_CENTROIDS_PER_ROOT = 12  # A large table gets this many times the square root of its vectors.
_VECTORS_PER_CENTROID = 20  # A small one can afford one for so many vectors, up to the next limit.
_SMALL_TABLE_CENTROIDS = 16_000
_VECTORS_PER_SIGN_CENTROID = 110  # In `int1` storage, more would take over a twelfth of the table.
_USUAL_WIDTH = 128
_TRAINING_VECTORS = 2_500_000
JOB_VECTORS = 50_000  # What one thread reads and assigns at a time.
_CACHED_VECTORS = 2_048  # Unpacked at a time, so that they stay in the CPU's cache.
_RMS_KEY = "reach"  # The name under which saved indexes hold each cluster's RMS length.


class PassageSummaries(NamedTuple):
    """What the index keeps of some passages."""

    centroid_ids: Array  # Each passage's distinct centroids, end to end.
    counts: Ints  # (passages,): how many each has.
    means: Bytes  # (passages, width): its mean less the table's, quantized.
    mean_steps: Floats  # (passages,)


class Centroids:
    """The result of k-means, by which any passage can then be described."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        names = "cells", "cell_offsets", "centroids", "centroid_steps", _RMS_KEY, "origin"
        self.arrays = {name: arrays[name] for name in names}
        self.origin = arrays["origin"]  # The mean of the passages' means.
        centroids = QuantizedRows(arrays["centroids"], arrays["centroid_steps"])
        self._kmeans = TwoLevelKMeans(arrays["cells"], centroids, arrays["cell_offsets"])
        self._count = len(centroids.rows)
        self.scoring = _for_scoring(centroids.rows, arrays[_RMS_KEY])

    @staticmethod
    def train(slots: Slots, cache: Cache) -> Centroids:
        """Run k-means on the residuals of a random sample of passages."""
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(slots.scorable))
        enough = np.searchsorted(np.cumsum(slots.lengths[shuffled]), _TRAINING_VECTORS) + 1
        sample = np.sort(shuffled[:enough])
        codec = slots.table.codec
        offsets = offsets_of(slots.lengths[sample])
        rows = aligned_zeros((int(offsets[-1]), codec.width), np.uint8)
        steps = np.empty(len(rows), np.float32)

        def read(part: slice) -> Floats:
            residuals, means = _residuals(cache.vectors(slots, sample[part]), codec)
            span = slice(offsets[part.start], offsets[part.stop])
            rows[span], steps[span] = residuals
            return means

        means = np.concatenate(spread(read, even_parts(slots.lengths[sample], JOB_VECTORS)))
        count = _centroid_count(slots.vector_count, codec)
        kmeans, cluster_rms = train(QuantizedRows(rows, steps), count)
        arrays: dict[str, Any] = {
            "cells": kmeans.cells,
            "cell_offsets": kmeans.offsets,
            "centroids": kmeans.centroids.rows,
            "centroid_steps": kmeans.centroids.steps,
            _RMS_KEY: cluster_rms,
            "origin": means.mean(0),
        }
        return Centroids(arrays)

    def describe(self, packed: Packed, codec: Codec) -> PassageSummaries:
        residuals, means = _residuals(packed, codec)
        centroids, counts = _distinct(self._kmeans.assign(residuals), packed.lengths, self._count)
        if codec.spec.byte_means:  # Such means are not saved with the index, but read again.
            means = packed.means
        return PassageSummaries(centroids, counts, *self.quantize_means(means))

    def quantize_means(self, means: Array) -> QuantizedRows:
        """Passages' means as the index keeps them: less the origin, and in bytes."""
        return QuantizedRows.of(padded(means, 1, GROUP) - self.origin)


def _centroid_count(vectors: int, codec: Codec) -> int:
    width = codec.width
    for_large = _CENTROIDS_PER_ROOT * vectors**0.5
    if width >= 2 * _USUAL_WIDTH:  # Fewer, so that they take the same room and time.
        return int(min(for_large, MAX_CENTROIDS) * _USUAL_WIDTH / width)
    for_small = min(vectors / _VECTORS_PER_CENTROID, _SMALL_TABLE_CENTROIDS)
    count = min(max(for_large, for_small), MAX_CENTROIDS)
    if codec.bits == 1:
        count = min(count, vectors / _VECTORS_PER_SIGN_CENTROID)
    return max(1, int(count))


def _for_scoring(rows: Bytes, cluster_rms: Floats) -> ScoringCentroids:
    """A centroid is shorter than its members, so it is scored at their typical length."""
    lengths = np.sqrt(np.square(rows.astype(np.int16) - ROW_ZERO, dtype=np.float32).sum(1))
    padding = round_up(len(rows), CENTROID_BLOCK) - len(rows)
    return ScoringCentroids(
        rows=np.pad(rows, ((0, padding), (0, 0))),
        steps=np.pad(cluster_rms / np.maximum(lengths, 1), (0, padding)),
        longest=float(cluster_rms.max()),
    )


def _residuals(packed: Packed, codec: Codec) -> tuple[QuantizedRows, Floats]:
    """Each token's difference from its passage's mean, and the means."""
    parts = []
    for part in even_parts(packed.lengths, _CACHED_VECTORS):
        vectors = codec.unpack(packed.pick(part))
        means = centre(vectors, offsets_of(packed.lengths[part]))
        parts.append((*QuantizedRows.of(vectors), means))
    rows, steps, means = map(np.concatenate, zip(*parts, strict=True))
    return QuantizedRows(rows, steps), means


@kernel
def _distinct(assigned: Ints, lengths: Ints, centroid_count: int) -> tuple[Array, Ints]:
    """Each passage's distinct centroids, end to end, and how many each has.

    `assigned` has each token's centroid, and `lengths` each passage's number of tokens.
    """
    entries = np.empty(len(assigned) + 1, np.uint16)
    counts = np.empty(len(lengths), np.int64)
    last_passage = np.full(centroid_count, -1, np.int32)
    start = 0
    size = 0
    for passage, length in enumerate(lengths):
        size_before = size
        for centroid in assigned[start : start + length]:
            entries[size] = centroid
            size += last_passage[centroid] != passage
            last_passage[centroid] = passage
        counts[passage] = size - size_before
        start += length
    return entries[:size], counts
