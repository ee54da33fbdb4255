"""The approximate index: each passage as its mean vector and the centroids of its tokens.

What is clustered is each token's difference from its passage's mean. So a passage's MaxSim is
about its MaxSim against those centroids, plus each query token's dot product with the mean.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from colplug.index import candidates
from colplug.index.kmeans import QuantizedRows, TwoLevelKMeans, train
from colplug.index.postings import BLOCK, Postings
from colplug.quantization.codec import Codec, Packed, centre, even_parts
from colplug.quantization.maxsim import Query
from colplug.simd.tiles import round_up
from colplug.snapshots.cache import Cache
from colplug.snapshots.loaded import READ_VECTORS
from colplug.snapshots.slots import PerSlot, Slots
from colplug.utils.arrays import (
    Array,
    Floats,
    GrowableArray,
    Ints,
    Mask,
    aligned_zeros,
    offsets_of,
    scatter,
)
from colplug.utils.parallel import spread

MAX_CENTROIDS = 65_000  # A centroid's number takes two bytes.
_SAMPLE_VECTORS = 2_500_000
_JOB_VECTORS = 50_000
_SCAN_ENTRIES = 2_500_000  # Up to here, scanning every passage beats posting lists.
_UNLISTED_ENTRIES = 200_000  # Of new passages, scanned until the lists take them in.


class Centroids:
    """What training gives. Any passage can then be described with it."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        names = "cells", "cell_offsets", "centroids", "centroid_steps", "reach", "origin"
        self.arrays = {name: arrays[name] for name in names}
        cells, offsets, rows, steps, reach, self.origin = self.arrays.values()
        self.tree = TwoLevelKMeans(cells, QuantizedRows(rows, steps), offsets)
        self.count = len(rows)
        # A mean is shorter than its points, so each centroid is scored at their typical length.
        lengths = np.sqrt(np.square(rows.astype(np.int16) - 128, dtype=np.float32).sum(1))
        spare = round_up(self.count, BLOCK) - self.count
        self.rows = np.pad(rows, ((0, spare), (0, 0)))
        self.steps = np.pad(reach / np.maximum(lengths, 1), (0, spare))
        self.longest = float(reach.max())

    @staticmethod
    def train(slots: Slots, cache: Cache) -> "Centroids":
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(slots.scorable))
        enough = np.searchsorted(np.cumsum(slots.lengths[chosen]), _SAMPLE_VECTORS) + 1
        sample, codec = np.sort(chosen[:enough]), slots.table.codec
        offsets = offsets_of(slots.lengths[sample])
        rows = aligned_zeros((int(offsets[-1]), codec.width), np.uint8)
        points = QuantizedRows(rows, np.empty(len(rows), np.float32))

        def read(part: slice) -> Floats:
            packed, span = (
                cache.vectors(slots, sample[part]),
                slice(*offsets[[part.start, part.stop]]),
            )
            (points.rows[span], points.steps[span]), means = _split(packed, codec)
            return means

        origin = np.concatenate(spread(read, even_parts(np.diff(offsets), _JOB_VECTORS))).mean(0)
        tree, reach = train(points, _centroid_count(slots.vector_count))
        arrays = {"cells": tree.cells, "cell_offsets": tree.offsets, "origin": origin}
        rows, steps = tree.centroids
        return Centroids(arrays | {"centroids": rows, "centroid_steps": steps, "reach": reach})

    def describe(self, packed: Packed, codec: Codec) -> tuple[Array, ...]:
        """Each passage's distinct centroids, how many those are, and its mean as a point."""
        points, means = _split(packed, codec)
        entries, counts = candidates.distinct(self.tree.assign(points), packed.lengths, self.count)
        return entries, counts, *QuantizedRows.of(means - self.origin)


def _centroid_count(vectors: int) -> int:
    """A small table can afford more for its size, and they shorten its longest shortlists."""
    return int(min(max(12 * vectors**0.5, min(vectors / 20, 16_000)), MAX_CENTROIDS))


def _split(packed: Packed, codec: Codec) -> tuple[QuantizedRows, Floats]:
    """Each token's difference from its passage's mean, and the means."""
    parts = []
    for part in even_parts(packed.lengths, 2_048):  # These stay in the CPU's cache.
        vectors = codec.unpack(packed.pick(part))
        means = centre(vectors, offsets_of(packed.lengths[part]))
        parts.append((*QuantizedRows.of(vectors), means))
    rows, steps, means = map(np.concatenate, zip(*parts, strict=True))
    return QuantizedRows(rows, steps), means


class Index(PerSlot):
    def __init__(self, name: str, centroids: Centroids, cache: Cache) -> None:
        super().__init__()
        self.name, self._centroids, self._cache = name, centroids, cache
        self._entries = GrowableArray(np.zeros(0, np.uint16))
        self._offsets = GrowableArray(np.zeros(1, np.int64))
        # Room for one is asked for, so that the rows are copied to cache-line boundaries.
        self._means = GrowableArray(np.zeros((0, len(centroids.origin)), np.uint8), 1)
        self._steps = GrowableArray(np.zeros(0, np.float32))
        self._postings = Postings.none(len(centroids.rows))

    def candidates(
        self, query: Query, mask: Mask, count: int, size: int, effort: float
    ) -> tuple[Ints, Floats]:
        """About the `size` best of the `count` slots in `mask`, and a guess at each one's score."""
        lists = self._entries.values, self._offsets.values
        centroids, entries = self._centroids, int(lists[1][len(mask)])
        scan = entries * count / len(mask) <= _SCAN_ENTRIES * effort
        return candidates.candidates(
            query,
            (centroids.rows, centroids.steps, centroids.longest),
            (*lists, self._means.values, self._steps.values),
            None if scan else self._current_postings(),
            mask,
            size,
            effort,
        )

    def _current_postings(self) -> Postings:
        """Passages added since the lists were made are scanned, until there are too many."""
        with self._lock:
            offsets, covered = self._offsets.values, self._postings.covered
            if not covered or offsets[-1] - offsets[covered] > _UNLISTED_ENTRIES:
                self._postings = self._postings.extended(self._entries.values, offsets)
            return self._postings

    def _stops(self, slots: Slots) -> Iterator[int]:
        first = self.size
        return (first + part.stop for part in even_parts(slots.lengths[first:], 4 * READ_VECTORS))

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        parts: list[tuple[Array, ...]] = [
            (self._entries.values[:0], which[:0], self._means.values[:0], self._steps.values[:0])
        ]

        def describe(job: slice) -> tuple[Array, ...]:
            return self._centroids.describe(
                self._cache.vectors(slots, which[job]), slots.table.codec
            )

        if len(which):
            parts += spread(describe, even_parts(slots.lengths[which], _JOB_VECTORS))
        entries, counts, means, steps = map(np.concatenate, zip(*parts, strict=True))
        self._append(entries, counts, means, steps, live)

    def _append(self, entries: Array, counts: Ints, means: Array, steps: Array, live: Mask) -> None:
        self._entries.extend(entries)
        self._means.extend(scatter(means, live))
        self._steps.extend(scatter(steps, live))
        self._offsets.extend(self._offsets.values[-1] + np.cumsum(scatter(counts, live)))

    def to_arrays(self, slots: Slots) -> dict[str, Array]:
        """What is saved. Rows go by their stamps, as slots differ from process to process."""
        self.catch_up(slots)
        offsets, live = self._offsets.values[: slots.size + 1], slots.live
        counts = np.diff(offsets)
        return self._centroids.arrays | {
            "stamps": slots.stamps[live],
            "counts": counts[live].astype(np.int32),
            "entries": _runs(self._entries.values[: offsets[-1]], counts, live),
            "means": self._means.values[: slots.size][live],
            "steps": self._steps.values[: slots.size][live],
        }

    @staticmethod
    def from_arrays(name: str, arrays: Mapping[str, Array], slots: Slots, cache: Cache) -> "Index":
        """The index, up to the first live slot that the arrays do not have."""
        index = Index(name, Centroids(arrays), cache)
        saved = np.isin(slots.stamps, arrays["stamps"], assume_unique=True)
        size = int(np.append(saved < slots.live, True).argmax())
        saved = saved[:size]
        used = np.isin(arrays["stamps"], slots.stamps[:size], assume_unique=True)
        counts = arrays["counts"].astype(np.int64)
        entries = _runs(arrays["entries"], counts, used)
        index._append(entries, counts[used], arrays["means"][used], arrays["steps"][used], saved)
        index._known.extend(saved)
        index._version = slots.table.version
        return index


def _runs(values: Array, counts: Ints, kept: Mask) -> Array:
    """Of runs of `counts` values, those that are `kept`."""
    return values if kept.all() else values[np.repeat(kept, counts)]
