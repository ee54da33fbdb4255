"""Candidate generation: from a query to a shortlist of passages, without reading their vectors.

A passage's *estimate* is the score of its mean vector, plus that of its centroids, plus its part of
BM25. In a small table every passage gets one. A large table is narrowed down first. For 100,000
passages, the `SearchBudget` gives about these numbers:

1. The query's tokens vote through the inverted lists, and the 28,000 with the most votes go on.
2. Those are scored by their means, and the best 2,200 go on.
3. Those are scored by their centroids too, and the best 1,100 are the shortlist.
"""

import functools
from typing import NamedTuple, cast

import numpy as np

from colplug.index.budget import SearchBudget
from colplug.index.estimates import (
    SimilarityOperands,
    add_centroid_scores,
    byte_gain,
    fill_similarities,
    score_means,
)
from colplug.index.merging import merge_alike
from colplug.index.postings import MAX_VOTES, InvertedLists, choose_probes, threshold
from colplug.index.shortlist import Shortlist, choose_shortlist, descending
from colplug.index.top import highest
from colplug.quantization.maxsim import QUERY_BLOCK, PreparedQuery, prepare_for_estimates
from colplug.simd.jit import helper, kernel
from colplug.simd.panels import LANES
from colplug.simd.vector import at
from colplug.utils.arrays import Array, Bytes, Floats, Ints, Mask
from colplug.utils.parallel import in_parts

NO_BM25 = np.zeros(0, np.float32)
# `fill_similarities` in one part. Numba would compile it again for plain integer literals.
_WHOLE = cast("int", np.int64(1))
_FIRST = cast("int", np.int64(0))
_VOTE_WEIGHT = 1.8  # A vote counts only what is above a floor, so it is weighted up against a mean.
_VOTE_BINS = 2_048
_VOTE_SAMPLE = 16_384  # Cut-offs are found from samples of about these sizes.
_ROUGH_SAMPLE = 8_192
_RUN = 64  # The cores take turns at runs of slots, so that each gets a like sample of the table.


class ScoringCentroids(NamedTuple):
    """The centroids as a query is compared with them."""

    rows: Bytes  # (centroids, width), quantized
    steps: Floats  # (centroids,)
    longest: float


class IndexedPassages(NamedTuple):
    """What the index knows of each slot."""

    entries: Array  # The slots' distinct centroids, end to end.
    offsets: Ints  # (slots + 1,): where each slot's entries start.
    means: Bytes  # (slots, width), quantized
    mean_steps: Floats  # (slots,)
    signatures: Array  # (slots, 2): the means' signs, which tell near-copies.


_Stored = tuple[Array, Ints, Bytes, Floats]
"""The first four fields of `IndexedPassages`. Numba takes a plain tuple far more quickly."""


def find_candidates(
    query: PreparedQuery,
    centroids: ScoringCentroids,
    passages: IndexedPassages,
    lists: InvertedLists | None,
    mask: Mask,
    bm25_part: Floats,
    budget: SearchBudget,
) -> Shortlist:
    """The slots of `mask` with the best estimates. With no inverted `lists`, all are estimated.

    `bm25_part` is what BM25 adds to each slot's score, or `NO_BM25`.
    """
    funnel = _Funnel(query, centroids, passages, mask, bm25_part, budget)
    if lists is not None:
        votes = funnel.vote(lists)
        # A filter can leave only passages on other topics, and boilerplate can take all the votes.
        if np.count_nonzero(votes) >= budget.candidates:
            shortlist = funnel.shortlist(*funnel.estimate_most_voted(votes))
            if np.count_nonzero(shortlist.is_original) >= budget.min_rescored:
                return shortlist
    return funnel.shortlist(*funnel.estimate_all())


class _Funnel:
    """The steps of candidate generation, for one query."""

    def __init__(
        self,
        query: PreparedQuery,
        centroids: ScoringCentroids,
        passages: IndexedPassages,
        mask: Mask,
        bm25_part: Floats,
        budget: SearchBudget,
    ) -> None:
        self._query = query
        self._centroids = centroids
        self._tokens = query.tokens
        self._operands = query.vectors, query.int8_panels, query.steps, *centroids
        self._similarities = np.empty((len(centroids.rows), QUERY_BLOCK), np.uint8)
        self._passages = passages
        self._stored = passages.entries, passages.offsets, passages.means, passages.mean_steps
        self._mask = mask
        self._bm25_part = bm25_part
        self._budget = budget

    def vote(self, lists: InvertedLists) -> Array:
        """Each listed slot's votes. This leaves the query's last block in the similarities."""
        cores = self._budget.cores
        postings = self._budget.postings_per_token
        similarities = self._similarities
        probes = []
        for block, first in enumerate(range(0, self._tokens, QUERY_BLOCK)):
            fill = functools.partial(fill_similarities, self._operands, similarities, block, cores)
            in_parts(fill, cores)
            stop = min(first + QUERY_BLOCK, self._tokens)
            probes.append(choose_probes(similarities, first, stop, lists.sizes, postings))
        votes = lists.votes(np.concatenate(probes), self._mask, cores)
        if len(self._bm25_part):  # BM25's best passages get estimates, whatever their votes.
            listed = self._bm25_part[: len(votes)]
            votes[highest(listed, self._mask, self._budget.min_rescored)] = MAX_VOTES
        return votes

    def estimate_all(self) -> tuple[Ints, Floats]:
        """Every slot of the mask, and its estimate."""
        slots = np.flatnonzero(self._mask)
        query = _merged(self._query)
        operands = query.vectors, query.int8_panels, query.steps, *self._centroids
        return slots, _estimate(operands, query.tokens, self._stored, self._bm25_part, slots)

    def estimate_most_voted(self, votes: Array) -> tuple[Ints, Floats]:
        """The slots that pass steps 1 and 2, and their estimates. Each core takes a part."""
        budget = self._budget
        # A long query's other blocks overwrite the similarities, so then each part needs a copy.
        is_long = self._tokens > QUERY_BLOCK
        copies = [
            self._similarities.copy() if is_long else self._similarities
            for _ in range(budget.cores)
        ]

        def estimate_part(part: int) -> tuple[Ints, Floats]:
            query = self._operands, self._tokens, copies[part]
            slots = _most_voted(votes, self._mask, budget.max_scored_by_mean, part, budget.cores)
            wanted = budget.max_scored_by_centroids // budget.cores
            return _narrow_and_estimate(*query, self._stored, self._bm25_part, slots, votes, wanted)

        slots, estimates = zip(*in_parts(estimate_part, budget.cores), strict=True)
        return np.concatenate(slots), np.concatenate(estimates)

    def shortlist(self, slots: Ints, estimates: Floats) -> Shortlist:
        width = self._passages.means.shape[1]
        return choose_shortlist(slots, estimates, self._passages.signatures, width, self._budget)


def _merged(query: PreparedQuery) -> PreparedQuery:
    vectors = merge_alike(query.vectors[: query.tokens])
    return query if len(vectors) == query.tokens else prepare_for_estimates(vectors)


@kernel
def _estimate(
    operands: SimilarityOperands,
    tokens: int,
    stored: _Stored,
    bm25_part: Floats,
    slots: Ints,
) -> Floats:
    """The estimate of each of `slots`."""
    columns = LANES if tokens <= LANES else QUERY_BLOCK
    similarities = np.empty((len(operands[3]), columns), np.uint8)
    estimates = _by_means(operands, tokens, stored, bm25_part, slots)
    fill_similarities(operands, similarities, (tokens - 1) // QUERY_BLOCK, _WHOLE, _FIRST)
    _add_by_centroids(operands, tokens, similarities, stored, slots, estimates)
    return estimates


@kernel
def _narrow_and_estimate(
    operands: SimilarityOperands,
    tokens: int,
    similarities: Bytes,
    stored: _Stored,
    bm25_part: Floats,
    slots: Ints,
    votes: Array,
    wanted: int,
) -> tuple[Ints, Floats]:
    """About `wanted` of `slots`, and their estimates. `similarities` hold the last block."""
    estimates = _by_means(operands, tokens, stored, bm25_part, slots)
    if len(slots) > wanted:
        vote_worth = _VOTE_WEIGHT * float(_byte_worth(operands, tokens))
        slots, estimates = _keep_best(slots, estimates, votes, vote_worth, wanted)
    _add_by_centroids(operands, tokens, similarities, stored, slots, estimates)
    return slots, estimates


@helper
def _by_means(
    operands: SimilarityOperands, tokens: int, stored: _Stored, bm25_part: Floats, slots: Ints
) -> Floats:
    """The start of each slot's estimate: the score of its mean vector, plus its part of BM25."""
    _, _, means, mean_steps = stored
    vectors = operands[0]
    mean_query = np.zeros(vectors.shape[1], np.float32)
    for t in range(tokens):
        for i in range(len(mean_query)):
            mean_query[i] += vectors[t, i] / np.float32(tokens)
    estimates = score_means(means, mean_steps, mean_query, slots)
    if len(bm25_part):
        for j, slot in enumerate(slots):
            estimates[j] += bm25_part[slot]
    return estimates


@helper
def _add_by_centroids(
    operands: SimilarityOperands,
    tokens: int,
    similarities: Bytes,
    stored: _Stored,
    slots: Ints,
    estimates: Floats,
) -> None:
    """Finish the estimates, a block of query tokens at a time. `similarities` hold the last."""
    entries, offsets, _, _ = stored
    byte_worth = _byte_worth(operands, tokens)
    add_centroid_scores(similarities, entries, offsets, slots, byte_worth, estimates)
    for block in range((tokens - 1) // QUERY_BLOCK):
        fill_similarities(operands, similarities, block, _WHOLE, _FIRST)
        add_centroid_scores(similarities, entries, offsets, slots, byte_worth, estimates)


@helper
def _byte_worth(operands: SimilarityOperands, tokens: int) -> np.float32:
    """What one level of a similarity adds to an estimate."""
    return np.float32(1) / (byte_gain(operands) * np.float32(tokens))


@kernel
def _most_voted(votes: Array, mask: Mask, wanted: int, part: int, parts: int) -> Ints:
    """One part's share of the `wanted` slots with the most votes.

    Slots past the end of `votes` are too new to be on the inverted lists, so they are all kept.
    """
    histogram = np.zeros(_VOTE_BINS, np.int64)
    stride = 1 + len(votes) // _VOTE_SAMPLE
    for slot in range(0, len(votes), stride):
        histogram[min(int(votes[slot]), _VOTE_BINS - 1)] += stride
    floor = max(1, threshold(histogram, wanted))

    slots = np.empty(len(mask) + 1, np.int64)
    out = at(slots, 0)
    tally = at(votes, 0)
    size = 0
    for first in range(part * _RUN, len(mask), parts * _RUN):
        # Every slot is written and only some are kept, which needs no branch.
        for slot in range(first, min(first + _RUN, len(votes))):
            out[size] = slot
            size += tally[slot] >= floor
        for slot in range(max(first, len(votes)), min(first + _RUN, len(mask))):
            out[size] = slot
            size += mask[slot]
    return slots[:size]


@helper
def _keep_best(
    slots: Ints, estimates: Floats, votes: Array, vote_worth: float, wanted: int
) -> tuple[Ints, Floats]:
    """Keep about `wanted` slots by their estimates so far plus votes, and all unlisted ones."""
    rough = estimates.copy()
    for j, slot in enumerate(slots):
        rough[j] += vote_worth * votes[slot] if slot < len(votes) else 0
    stride = 1 + len(slots) // _ROUGH_SAMPLE
    sample = rough[::stride].copy()
    floor = sample[descending(sample)[min(wanted // stride, len(sample) - 1)]]

    size = 0
    for j in range(len(slots)):
        slots[size] = slots[j]
        estimates[size] = estimates[j]
        size += (rough[j] >= floor) | (slots[j] >= len(votes))
    return slots[:size], estimates[:size]
