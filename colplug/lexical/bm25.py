"""BM25, with the statistics of the rows in the caller's scope and of no others.

    idf(t)   = ln(1 + (rows - rows with t + 0.5) / (rows with t + 0.5))
    score(d) = sum of w(t) idf(t) tf / (tf + k1 (1 - b + b length / mean length))
               / sum of w(t) idf(t)

Both sums run over the query's terms, where `w` is 1 for a plain word. So a score is the share of
the query that a passage matches, from 0 to under 1, and terms that no passage has lower it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colplug.lexical.building import term_hashes
from colplug.lexical.segment import Segment
from colplug.simd.jit import brief_kernel, kernel
from colplug.snapshots.segment_file import MappedSegment
from colplug.snapshots.snapshot import Snapshot
from colplug.text.terms import Word, passage_words, query_words
from colplug.utils.arrays import Array, Bytes, Floats, Ints, Mask

K1 = 1.1  # How slowly the repeats of a term stop adding to a score.
B = 0.75  # How much a long passage is marked down.


class WordScore(NamedTuple):
    """What `query[start:end]` adds to the scores of some passages."""

    start: int
    end: int
    scores: Floats  # (passages,): over all words, they add up to the passages' scores.
    weight: float  # Its share of the query, which its scores approach. The shares add up to 1.
    terms: frozenset[str]


def matching_spans(words: Sequence[WordScore], text: str) -> list[list[tuple[int, int]]]:
    """For each query word, the spans of `text` that share a term with it, in order."""
    askers: dict[str, list[int]] = {}
    for number, word in enumerate(words):
        for term in word.terms:
            askers.setdefault(term, []).append(number)
    found: list[list[tuple[int, int]]] = [[] for _ in words]
    for start, end, terms in passage_words(text, askers.keys()):
        for number in {number for term in terms for number in askers.get(term.text, ())}:
            spans = found[number]
            first = start
            while spans and start < spans[-1][1]:  # Pairs of characters overlap.
                first = min(first, spans.pop()[0])
            spans.append((first, end))
    return found


class PlacedSegment:
    """A segment, and where its rows are in this process. At least one is `used`.

    A row's *place* is its slot plus one. Place 0 is never in scope, and is for the unused rows:
    a segment that is mapped from a `file` cannot do without them.
    """

    def __init__(
        self, segment: Segment, slots: Array, used: Mask, file: MappedSegment | None = None
    ) -> None:
        self.segment = segment
        self.file = file
        self.places = np.where(used, slots + 1, 0).astype(np.uint32)
        self.is_all_used = bool(used.all())
        self.extent = slice(int(slots[used].min()), int(slots[used].max()) + 1)
        self.total_length = int(segment.lengths.sum())

    @property
    def slots(self) -> Array:
        """Those of the used rows."""
        slots: Array = self.places[self.places > 0] - 1
        return slots


class _Scope(NamedTuple):
    """The rows that a search may see, with their statistics."""

    mask: Mask  # For all the places of the index, which can be ahead of a snapshot.
    segments: list[tuple[PlacedSegment, bool]]  # Those in scope, and whether they are so wholly.
    row_count: int
    mean_length: float


class _QueryTerms(NamedTuple):
    """A query's distinct terms, looked up in a scope."""

    terms: list[str]
    lists: list[Ints]  # For each segment in scope, the (terms, 2) starts and ends of postings.
    unit_shares: Array  # (terms,): the share of the query that a weight of 1 gives each term.
    shares: Floats  # (terms,): they add up to 1.


class Bm25Index:
    """Segments that hold each `covered` slot once. It never changes, so a search needs no lock."""

    def __init__(self, segments: Sequence[PlacedSegment], covered: Mask) -> None:
        self.segments = segments
        self.covered = covered
        self._checked: Mask | None = None  # The live rows that were last found to be covered.
        self._unscoped: tuple[Mask, _Scope] | None = None

    def missing(self, snapshot: Snapshot) -> Mask:
        """The live rows that it lacks, of a snapshot with the same numbering of slots."""
        return snapshot.live > padded(self.covered, snapshot.size)[: snapshot.size]

    def covers(self, snapshot: Snapshot) -> bool:
        if snapshot.live is not self._checked:
            if self.missing(snapshot).any():
                return False
            self._checked = snapshot.live
        return True

    def scores(self, snapshot: Snapshot, query: str, scope: Mask) -> Floats:
        """A score for each slot of the snapshot. It is 0 outside `scope`, a mask of live slots."""
        within = self._scope(snapshot, scope)
        asked = _look_up(query_words(query), within)
        scores = np.zeros(len(within.mask), np.float32)
        for (placed, _), lists in zip(within.segments, asked.lists, strict=True):
            _add_scores(lists, asked.shares, *_postings(placed, within), scores)
        return scores[1 : 1 + snapshot.size]

    def word_scores(
        self, snapshot: Snapshot, query: str, scope: Mask, slots: Ints
    ) -> list[WordScore]:
        """`scores(...)[slots]`, taken apart by the query's words. Stop words are left out."""
        within = self._scope(snapshot, scope)
        words = query_words(query)
        asked = _look_up(words, within)
        matches = _matches(asked, within, slots)
        numbers = {term: number for number, term in enumerate(asked.terms)}
        parts = []
        for start, end, terms in words:
            own = [numbers[term.text] for term in terms]
            shares = asked.unit_shares[own] * [term.weight for term in terms]
            scores = (shares @ matches[own]).astype(np.float32)
            texts = frozenset(term.text for term in terms)
            parts.append(WordScore(start, end, scores, float(shares.sum()), texts))
        return parts

    def _scope(self, snapshot: Snapshot, mask: Mask) -> _Scope:
        if (unscoped := self._unscoped) and unscoped[0] is mask:
            return unscoped[1]
        scope = _measured(self.segments, padded(mask, len(self.covered)))
        if mask is snapshot.live:
            self._unscoped = mask, scope
        return scope


def padded(mask: Mask, size: int) -> Mask:
    """The mask, with false entries added if it has fewer than `size`."""
    return mask if len(mask) >= size else np.concatenate([mask, np.zeros(size - len(mask), bool)])


def _measured(segments: Sequence[PlacedSegment], mask: Mask) -> _Scope:
    inside = []
    total_length = 0
    by_place = np.concatenate([[False], mask])
    for placed in segments:
        own = mask[placed.extent]
        if placed.is_all_used and own.all():
            inside.append((placed, True))
            total_length += placed.total_length
        elif own.any():
            inside.append((placed, False))
            total_length += _total_length(placed.segment.lengths, placed.places, by_place)
    count = int(np.count_nonzero(mask))
    return _Scope(by_place, inside, count, max(total_length, 1) / max(count, 1))


def _look_up(words: list[Word], scope: _Scope) -> _QueryTerms:
    weights: dict[str, float] = {}
    for word in words:
        for term, weight in word.terms:
            weights[term] = weights.get(term, 0) + weight
    hashes = term_hashes(weights)
    holders = np.zeros(len(hashes), np.int64)
    lists = []
    for placed, whole in scope.segments:
        segment = placed.segment
        lists.append(own := _find_lists(segment.terms, segment.starts, hashes))
        _count_holders(own, segment.rows, placed.places, scope.mask, whole, holders)
    idfs = np.log((scope.row_count + 1) / (holders + 0.5))
    weighted = idfs * list(weights.values())
    total = weighted.sum()
    return _QueryTerms(list(weights), lists, idfs / total, (weighted / total).astype(np.float32))


def _postings(
    placed: PlacedSegment, scope: _Scope
) -> tuple[Array, Bytes, Array, float, Array, Mask]:
    """The arguments of `_add_scores` that do not depend on the query."""
    segment = placed.segment
    return (
        segment.rows,
        segment.frequencies,
        segment.lengths,
        scope.mean_length,
        placed.places,
        scope.mask,
    )


def _matches(query: _QueryTerms, scope: _Scope, slots: Ints) -> Floats:
    """(terms, slots): what each slot would score if the term were all of the query."""
    matches = np.zeros((len(query.terms), len(slots)), np.float32)
    scores = np.zeros(len(scope.mask), np.float32)
    all_of_it = np.ones(1, np.float32)
    for (placed, _), lists in zip(scope.segments, query.lists, strict=True):
        if ((slots >= placed.extent.start) & (slots < placed.extent.stop)).any():
            for term in np.flatnonzero(lists[:, 1] > lists[:, 0]):
                scores[slots + 1] = 0
                _add_scores(lists[term : term + 1], all_of_it, *_postings(placed, scope), scores)
                matches[term] += scores[slots + 1]
    return matches


@kernel
def _total_length(lengths: Array, places: Array, scope: Mask) -> int:
    """The sum of the (rows,) `lengths` of the rows whose (rows,) `places` are in scope."""
    total = 0
    for row in range(len(lengths)):
        total += lengths[row] * scope[places[row]]
    return total


@brief_kernel
def _find_lists(terms: Array, starts: Ints, wanted: Array) -> Ints:
    """The (wanted, 2) starts and ends of the postings of some hashes; equal if there are none."""
    lists = np.empty((len(wanted), 2), np.int64)
    for i in range(len(wanted)):
        low = 0
        high = len(terms)
        while low < high:
            middle = (low + high) >> 1
            if terms[middle] < wanted[i]:
                low = middle + 1
            else:
                high = middle
        present = low < len(terms) and terms[low] == wanted[i]
        lists[i, 0] = starts[low]
        lists[i, 1] = starts[low + present]
    return lists


@brief_kernel
def _count_holders(
    lists: Ints, rows: Array, places: Array, scope: Mask, all_in_scope: bool, holders: Ints
) -> None:
    """Add to (terms,) `holders` the number of rows in scope on each of the (terms, 2) `lists`."""
    for term in range(len(lists)):
        own = rows[lists[term, 0] : lists[term, 1]]
        count = len(own)
        if not all_in_scope:
            count = 0
            for posting in range(len(own)):
                count += scope[places[own[posting]]]
        holders[term] += count


@kernel
def _add_scores(
    lists: Ints,
    shares: Floats,
    rows: Array,
    frequencies: Bytes,
    lengths: Array,
    mean_length: float,
    places: Array,
    scope: Mask,
    scores: Floats,
) -> None:
    """Add to (places,) `scores` what a segment's (terms, 2) `lists` give, by (terms,) `shares`."""
    base = np.float32(K1 * (1 - B))
    slope = np.float32(K1 * B / mean_length)
    for term in range(len(lists)):
        own_rows = rows[lists[term, 0] : lists[term, 1]]
        own_frequencies = frequencies[lists[term, 0] : lists[term, 1]]
        share = shares[term]
        for posting in range(len(own_rows)):
            row = own_rows[posting]
            place = places[row]
            frequency = np.float32(own_frequencies[posting] * scope[place])
            scores[place] += (
                share * frequency / (frequency + base + slope * np.float32(lengths[row]))
            )
