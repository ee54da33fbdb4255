"""The centroid index: what each slot is described by, kept up with the table, and saved.

An *entry* is one centroid of one passage. The arrays go by *row*, which is a passage's slot unless
they began as a segment.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from colplug.index.budget import SearchBudget
from colplug.index.candidates import IndexedPassages, find_candidates
from colplug.index.centroids import JOB_VECTORS, Centroids, PassageSummaries
from colplug.index.kmeans import QuantizedRows
from colplug.index.numbering import Numbering
from colplug.index.postings import InvertedLists
from colplug.index.shortlist import Shortlist, signatures_of
from colplug.quantization.codec import even_parts
from colplug.quantization.maxsim import PreparedQuery
from colplug.simd.panels import ROW_ZERO
from colplug.snapshots.cache import Cache
from colplug.snapshots.derived_files import SavedRows, match_saved
from colplug.snapshots.loaded import READ_ROWS, READ_VECTORS
from colplug.snapshots.segment_file import MappedSegment
from colplug.snapshots.slots import PerSlot, Slots
from colplug.storage.table import means_of
from colplug.utils.arrays import (
    Array,
    Floats,
    GrowableArray,
    Ints,
    Mask,
    offsets_of,
    scatter,
)
from colplug.utils.parallel import spread

UNLISTED_ENTRIES = 200_000  # New passages are scanned until they have this many entries.
GROWING_ARRAYS = IndexedPassages._fields
_STEP_VECTORS = 4 * READ_VECTORS  # Described in one step of catching up, by several threads.


class CentroidIndex(PerSlot):
    """Every slot's entries. It grows with the table, under centroids that stay as they are."""

    def __init__(self, centroids: Centroids, cache: Cache) -> None:
        super().__init__()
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
        self._numbering = Numbering(SavedRows(*np.ones((2, 0), bool)))
        self.segment: MappedSegment | None = None
        """What the arrays begin with, if they are shared."""

    def shortlist(
        self,
        query: PreparedQuery,
        mask: Mask,
        matching_count: int,
        bm25_part: Floats,
        budget: SearchBudget,
    ) -> Shortlist:
        """The candidates among the slots of `mask`, which number `matching_count`."""
        passages = self._passages()
        numbering = self._numbering
        if not numbering.is_same:
            mask = numbering.mask_by_row(mask)
            bm25_part = numbering.by_row(bm25_part) if len(bm25_part) else bm25_part
        entries_to_scan = int(passages.offsets[len(mask)]) * matching_count / len(mask)
        lists = self._current_lists() if entries_to_scan > budget.scan_entries else None
        found = find_candidates(
            query, self._centroids.scoring, passages, lists, mask, bm25_part, budget
        )
        return found if numbering.is_same else found._replace(slots=numbering.slots_of(found.slots))

    def _passages(self) -> IndexedPassages:
        return IndexedPassages(
            entries=self._entries.values,
            offsets=self._offsets.values,
            means=self._means.values,
            mean_steps=self._mean_steps.values,
            signatures=self._signatures.values,
        )

    def _current_lists(self) -> InvertedLists:
        """The inverted lists, made on first use and extended once too much is missing from them."""
        with self._lock:
            offsets = self._offsets.values
            covered = self.inverted_lists.covered
            if not covered or offsets[-1] - offsets[covered] > UNLISTED_ENTRIES:
                self.inverted_lists = self.inverted_lists.extended(self._entries.values, offsets)
            return self.inverted_lists

    def _step_ends(self, slots: Slots) -> Iterator[int]:
        first = self.size
        return (first + part.stop for part in even_parts(slots.lengths[first:], _STEP_VECTORS))

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        def describe(job: slice) -> PassageSummaries:
            packed = self._cache.vectors(slots, which[job])
            return self._centroids.describe(packed, slots.table.codec)

        nothing = PassageSummaries(
            self._entries.values[:0], which[:0], self._means.values[:0], self._mean_steps.values[:0]
        )
        jobs = even_parts(slots.lengths[which], JOB_VECTORS) if len(which) else []
        parts = [nothing, *spread(describe, jobs)]
        self._append(PassageSummaries(*map(np.concatenate, zip(*parts, strict=True))), live)

    def _append(self, new: PassageSummaries, live: Mask) -> None:
        """Add a slot for each of `live`. The true ones get the `new` entries."""
        self._entries.extend(new.centroid_ids)
        self._means.extend(scatter(new.means, live))
        self._mean_steps.extend(scatter(new.mean_steps, live))
        self._signatures.extend(scatter(signatures_of(new.means), live))
        self._offsets.extend(self._offsets.values[-1] + np.cumsum(scatter(new.counts, live)))

    def to_arrays(self, slots: Slots) -> dict[str, Array]:
        """What is saved. Rows go by their stamps, as slots differ from process to process.

        Means that the table holds in bytes are left out, as a copy would be no quicker to read.
        """
        live = self._live_passages(slots)
        arrays: dict[str, Array] = {
            **self._centroids.arrays,
            "stamps": slots.stamps[slots.live],
            "counts": np.diff(live.offsets).astype(np.int32),
            "entries": live.entries,
        }
        if not slots.table.codec.spec.byte_means:
            arrays |= {"means": live.means, "steps": live.mean_steps}
        return arrays

    def to_segment(self, slots: Slots) -> dict[str, Array]:
        """What is shared: every array that a search reads."""
        live = self._live_passages(slots)
        lists = InvertedLists.empty(len(self._centroids.scoring.rows))
        return {
            **self._centroids.arrays,
            **live._asdict(),
            **lists.extended(live.entries, live.offsets).to_arrays(),
            "stamps": slots.stamps[slots.live],
        }

    def _live_passages(self, slots: Slots) -> IndexedPassages:
        """The arrays, with just the live rows."""
        self.catch_up(slots)
        live = self._numbering.by_row(slots.live)
        entries, offsets, means, mean_steps, signatures = self._passages()
        counts = np.diff(offsets[: len(live) + 1])
        kept = slice(None) if live.all() else live
        return IndexedPassages(
            _kept_runs(entries[: offsets[len(live)]], counts, live),
            offsets_of(counts[kept]),
            means[: len(live)][kept],
            mean_steps[: len(live)][kept],
            signatures[: len(live)][kept],
        )

    @staticmethod
    def from_segment(segment: MappedSegment, slots: Slots, cache: Cache) -> CentroidIndex:
        """The shared index, up to the first live slot that it does not have. Nothing is copied."""
        index = CentroidIndex(Centroids(segment.arrays), cache)
        index.segment = segment
        index._entries = segment.growable("entries")
        index._offsets = segment.growable("offsets")
        index._means = segment.growable("means")
        index._mean_steps = segment.growable("mean_steps")
        index._signatures = segment.growable("signatures")
        index.inverted_lists = InvertedLists.from_arrays(segment.arrays, len(segment.stamps))
        saved = match_saved(segment.stamps, slots)
        index._numbering = Numbering(saved)
        index._restored(slots, saved.slots)
        return index

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], slots: Slots, cache: Cache) -> CentroidIndex:
        """The saved index, up to the first live slot that the arrays do not have."""
        index = CentroidIndex(Centroids(arrays), cache)
        saved = match_saved(arrays["stamps"], slots)
        counts = arrays["counts"].astype(np.int64)
        if "means" in arrays:
            means = QuantizedRows(arrays["means"][saved.rows], arrays["steps"][saved.rows])
        else:
            means = _read_means(slots, np.flatnonzero(saved.slots), index._centroids)
        entries = PassageSummaries(
            centroid_ids=_kept_runs(arrays["entries"], counts, saved.rows),
            counts=counts[saved.rows],
            means=means.rows,
            mean_steps=means.steps,
        )
        index._append(entries, saved.slots)
        index._restored(slots, saved.slots)
        return index


def _read_means(slots: Slots, which: Ints, centroids: Centroids) -> QuantizedRows:
    """The means of some ascending slots, from the table. A deleted row's is zero."""
    means = QuantizedRows(
        np.full((len(which), len(centroids.origin)), ROW_ZERO, np.uint8),
        np.zeros(len(which), np.float32),
    )
    live = np.flatnonzero(slots.live[which])
    for first in range(0, len(live), READ_ROWS):
        part = live[first : first + READ_ROWS]
        stored = means_of(slots.read(which[part], ["mean"]), slots.table.codec)
        means.rows[part], means.steps[part] = centroids.quantize_means(stored)
    return means


def _kept_runs(values: Array, counts: Ints, kept: Mask) -> Array:
    """Of runs of `counts` values, those that are `kept`."""
    return values if kept.all() else values[np.repeat(kept, counts)]
