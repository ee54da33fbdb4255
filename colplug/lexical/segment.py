"""Segments: the posting lists of up to 65,536 rows. They never change, but can be merged.

A segment numbers its own rows, so a posting takes three bytes, and knows them by their stamps, so
it means the same in every process.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from colplug.simd.jit import kernel
from colplug.utils.arrays import Array, Bytes, Ints, Mask, offsets_of

ROW_BITS = 16
MOST_ROWS = 1 << ROW_BITS
MOST_FREQUENCY = 255  # BM25 has all but stopped counting long before.


class Segment(NamedTuple):
    """The posting lists of some rows."""

    stamps: Ints  # (rows,)
    lengths: Array  # (rows,) int32: how many terms each row has, with repeats.
    terms: Array  # (terms,) uint64: their hashes, ascending.
    starts: Ints  # (terms + 1,): where each term's postings start, and then where the last end.
    rows: Array  # (postings,) uint16
    frequencies: Bytes  # (postings,): how often the term is in the row.

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> Segment | None:
        """`None` unless the arrays are a segment, as the kernels check no bounds."""
        if {name: (array.dtype, array.ndim) for name, array in arrays.items()} != _LAYOUT:
            return None
        segment = Segment(**arrays)
        sound = (
            len(segment.stamps) == len(segment.lengths)
            and len(segment.starts) == len(segment.terms) + 1
            and segment.starts[0] == 0
            and segment.starts[-1] == len(segment.rows) == len(segment.frequencies)
            and (np.diff(segment.starts) > 0).all()
            and segment.rows.max(initial=0) < len(segment.stamps)
        )
        return segment if sound else None

    def only(self, kept: Mask) -> Segment:
        """Without the other rows, and without the terms that only those had."""
        if kept.all():
            return self
        sizes, rows, frequencies = _keep_rows(
            self.starts, self.rows, self.frequencies, np.where(kept, np.cumsum(kept) - 1, -1)
        )
        used = sizes > 0
        starts = offsets_of(sizes[used])
        return Segment(
            self.stamps[kept],
            self.lengths[kept],
            self.terms[used],
            starts,
            rows[: starts[-1]].copy(),
            frequencies[: starts[-1]].copy(),
        )


_TYPES = (np.int64, np.int32, np.uint64, np.int64, np.uint16, np.uint8)
_LAYOUT = {name: (np.dtype(kind), 1) for name, kind in zip(Segment._fields, _TYPES, strict=True)}


def merged(segments: Sequence[Segment]) -> Segment:
    """One segment with the rows of all, in the order given. They must not exceed `MOST_ROWS`."""
    if len(segments) == 1:
        return segments[0]
    terms = np.sort(np.concatenate([segment.terms for segment in segments]))
    terms = terms[run_starts(terms)]
    positions = [np.searchsorted(terms, segment.terms) for segment in segments]
    sizes = np.zeros(len(terms), np.int64)
    for segment, own in zip(segments, positions, strict=True):
        sizes[own] += np.diff(segment.starts)
    starts = offsets_of(sizes)
    rows = np.empty(starts[-1], np.uint16)
    frequencies = np.empty(starts[-1], np.uint8)
    ends = starts[:-1].copy()
    first_row = 0
    for segment, own in zip(segments, positions, strict=True):
        _copy_lists(segment.starts, segment.rows + np.uint16(first_row), ends[own], rows)
        _copy_lists(segment.starts, segment.frequencies, ends[own], frequencies)
        ends[own] += np.diff(segment.starts)
        first_row += len(segment.stamps)
    stamps = np.concatenate([segment.stamps for segment in segments])
    lengths = np.concatenate([segment.lengths for segment in segments])
    return Segment(stamps, lengths, terms, starts, rows, frequencies)


def run_starts(values: Array) -> Ints:
    """Where each run of equal values starts."""
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return np.flatnonzero(first)


@kernel
def _copy_lists(starts: Ints, values: Array, destinations: Ints, out: Array) -> None:
    """Copy list t of (postings,) `values` to where (terms,) `destinations` says in `out`."""
    for term in range(len(destinations)):
        shift = destinations[term] - starts[term]
        for posting in range(starts[term], starts[term + 1]):
            out[posting + shift] = values[posting]


@kernel
def _keep_rows(
    starts: Ints, rows: Array, frequencies: Bytes, new_rows: Ints
) -> tuple[Ints, Array, Bytes]:
    """Renumber postings by (rows,) `new_rows`, where -1 drops one.

    Returns the lists' (terms,) sizes, and their rows and frequencies with unused room at the end.
    """
    sizes = np.empty(len(starts) - 1, np.int64)
    kept_rows = np.empty(len(rows), np.uint16)
    kept_frequencies = np.empty(len(rows), np.uint8)
    end = 0
    for term in range(len(sizes)):
        start = end
        for posting in range(starts[term], starts[term + 1]):
            row = new_rows[rows[posting]]
            kept_rows[end] = row
            kept_frequencies[end] = frequencies[posting]
            end += row >= 0
        sizes[term] = end - start
    return sizes, kept_rows, kept_frequencies
