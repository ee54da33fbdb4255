"""The approximate index: each passage as its mean vector and the centroids of its tokens.

What is clustered is each token's *residual*, its difference from its passage's mean. So a passage's
MaxSim is about its MaxSim against those centroids, plus the query's dot products with the mean.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from colplug.index.budget import SearchBudget
from colplug.index.candidates import IndexedPassages, ScoringCentroids, find_candidates
from colplug.index.kmeans import QuantizedRows, TwoLevelKMeans, train
from colplug.index.postings import CENTROID_BLOCK, InvertedLists
from colplug.index.shortlist import Shortlist, signatures_of
from colplug.quantization.codec import Codec, Packed, centre, even_parts
from colplug.quantization.maxsim import Query
from colplug.simd.jit import kernel
from colplug.simd.tiles import round_up
from colplug.snapshots.cache import Cache
from colplug.snapshots.derived_files import match_saved
from colplug.snapshots.loaded import READ_VECTORS
from colplug.snapshots.slots import PerSlot, Slots
from colplug.utils.arrays import (
    Array,
    Bytes,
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
_CENTROIDS_PER_ROOT = 12  # A large table gets this many times the square root of its vectors.
_VECTORS_PER_CENTROID = 20  # A small one can afford one for so many vectors, up to the next limit.
_SMALL_TABLE_CENTROIDS = 16_000
_TRAINING_VECTORS = 2_500_000
_JOB_VECTORS = 50_000  # What one thread reads and assigns at a time.
_CACHED_VECTORS = 2_048  # Unpacked at a time, so that they stay in the CPU's cache.
_ZERO_BYTE = 128  # Stands for 0 in a quantized row.
_RMS_KEY = "reach"  # The name under which saved indexes hold each cluster's RMS length.

UNLISTED_ENTRIES = 200_000  # New passages are scanned until they have this many entries.


class Entries(NamedTuple):
    """The index's entries for some passages."""

    centroids: Array  # Each passage's distinct centroids, end to end.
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
    def train(slots: Slots, cache: Cache) -> "Centroids":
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

        means = np.concatenate(spread(read, even_parts(slots.lengths[sample], _JOB_VECTORS)))
        kmeans, cluster_rms = train(QuantizedRows(rows, steps), _centroid_count(slots.vector_count))
        arrays = {
            "cells": kmeans.cells,
            "cell_offsets": kmeans.offsets,
            "centroids": kmeans.centroids.rows,
            "centroid_steps": kmeans.centroids.steps,
            _RMS_KEY: cluster_rms,
            "origin": means.mean(0),
        }
        return Centroids(arrays)

    def describe(self, packed: Packed, codec: Codec) -> Entries:
        residuals, means = _residuals(packed, codec)
        centroids, counts = _distinct(self._kmeans.assign(residuals), packed.lengths, self._count)
        return Entries(centroids, counts, *QuantizedRows.of(means - self.origin))


def _centroid_count(vectors: int) -> int:
    for_large = _CENTROIDS_PER_ROOT * vectors**0.5
    for_small = min(vectors / _VECTORS_PER_CENTROID, _SMALL_TABLE_CENTROIDS)
    return int(min(max(for_large, for_small), MAX_CENTROIDS))


def _for_scoring(rows: Bytes, cluster_rms: Floats) -> ScoringCentroids:
    """A centroid is shorter than its members, so it is scored at their typical length."""
    lengths = np.sqrt(np.square(rows.astype(np.int16) - _ZERO_BYTE, dtype=np.float32).sum(1))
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


class Index(PerSlot):
    """Every slot's entries. It grows with the table, under centroids that stay as they are."""

    def __init__(self, name: str, centroids: Centroids, cache: Cache) -> None:
        super().__init__()
        self.name = name
        self._centroids = centroids
        self._cache = cache
        no_means = np.zeros((0, len(centroids.origin)), np.uint8)
        self._entries = GrowableArray(np.zeros(0, np.uint16))
        self._offsets = GrowableArray(np.zeros(1, np.int64))
        # Room for one is asked for, so that the rows are copied to cache-line boundaries.
        self._means = GrowableArray(no_means, 1)
        self._mean_steps = GrowableArray(np.zeros(0, np.float32))
        self._signatures = GrowableArray(signatures_of(no_means))
        self.inverted_lists = InvertedLists.empty(len(centroids.scoring.rows))

    def shortlist(
        self, query: Query, mask: Mask, matching: int, bonus: Floats, budget: SearchBudget
    ) -> Shortlist:
        """The candidates among the `matching` slots of `mask`."""
        passages = IndexedPassages(
            entries=self._entries.values,
            offsets=self._offsets.values,
            means=self._means.values,
            mean_steps=self._mean_steps.values,
            signatures=self._signatures.values,
        )
        entries_to_scan = int(passages.offsets[len(mask)]) * matching / len(mask)
        lists = self._current_lists() if entries_to_scan > budget.scan_entries else None
        return find_candidates(query, self._centroids.scoring, passages, lists, mask, bonus, budget)

    def _current_lists(self) -> InvertedLists:
        """The inverted lists, made on first use and extended once too much is missing from them."""
        with self._lock:
            offsets = self._offsets.values
            covered = self.inverted_lists.covered
            if not covered or offsets[-1] - offsets[covered] > UNLISTED_ENTRIES:
                self.inverted_lists = self.inverted_lists.extended(self._entries.values, offsets)
            return self.inverted_lists

    def _stops(self, slots: Slots) -> Iterator[int]:
        first = self.size
        return (first + part.stop for part in even_parts(slots.lengths[first:], 4 * READ_VECTORS))

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        def describe(job: slice) -> Entries:
            packed = self._cache.vectors(slots, which[job])
            return self._centroids.describe(packed, slots.table.codec)

        nothing = Entries(
            self._entries.values[:0], which[:0], self._means.values[:0], self._mean_steps.values[:0]
        )
        jobs = even_parts(slots.lengths[which], _JOB_VECTORS) if len(which) else []
        parts = [nothing, *spread(describe, jobs)]
        self._append(Entries(*map(np.concatenate, zip(*parts, strict=True))), live)

    def _append(self, new: Entries, live: Mask) -> None:
        """Add a slot for each of `live`. The true ones get the `new` entries."""
        self._entries.extend(new.centroids)
        self._means.extend(scatter(new.means, live))
        self._mean_steps.extend(scatter(new.mean_steps, live))
        self._signatures.extend(scatter(signatures_of(new.means), live))
        self._offsets.extend(self._offsets.values[-1] + np.cumsum(scatter(new.counts, live)))

    def to_arrays(self, slots: Slots) -> dict[str, Array]:
        """What is saved. Rows go by their stamps, as slots differ from process to process."""
        self.catch_up(slots)
        live = slots.live
        offsets = self._offsets.values[: slots.size + 1]
        counts = np.diff(offsets)
        return self._centroids.arrays | {
            "stamps": slots.stamps[live],
            "counts": counts[live].astype(np.int32),
            "entries": _kept_runs(self._entries.values[: offsets[-1]], counts, live),
            "means": self._means.values[: slots.size][live],
            "steps": self._mean_steps.values[: slots.size][live],
        }

    @staticmethod
    def from_arrays(name: str, arrays: Mapping[str, Array], slots: Slots, cache: Cache) -> "Index":
        """The saved index, up to the first live slot that the arrays do not have."""
        index = Index(name, Centroids(arrays), cache)
        saved = match_saved(arrays["stamps"], slots)
        counts = arrays["counts"].astype(np.int64)
        entries = Entries(
            centroids=_kept_runs(arrays["entries"], counts, saved.rows),
            counts=counts[saved.rows],
            means=arrays["means"][saved.rows],
            mean_steps=arrays["steps"][saved.rows],
        )
        index._append(entries, saved.slots)
        index._restored(slots, saved.slots)
        return index


def _kept_runs(values: Array, counts: Ints, kept: Mask) -> Array:
    """Of runs of `counts` values, those that are `kept`."""
    return values if kept.all() else values[np.repeat(kept, counts)]
