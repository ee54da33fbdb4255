"""Candidate generation: from a query to a shortlist of passages, without reading their vectors.

In a small table every passage gets an estimate. In a large one, the query's tokens first vote for
passages through the inverted lists, the passages' means thin those out, and the rest get estimates.
"""

import functools
from typing import NamedTuple

import numpy as np

from colplug.index.budget import SearchBudget
from colplug.index.estimates import (
    TABLE_TOKENS,
    TableOperands,
    add_centroid_scores,
    byte_gain,
    fill_table,
    score_means,
)
from colplug.index.postings import MAX_VOTES, InvertedLists, choose_probes, threshold
from colplug.index.shortlist import Shortlist, choose_shortlist, descending
from colplug.index.top import highest
from colplug.quantization.maxsim import Query
from colplug.simd.jit import helper, kernel
from colplug.simd.vector import at
from colplug.utils.arrays import Array, Bytes, Floats, Ints, Mask
from colplug.utils.parallel import in_parts

NO_BONUS = np.zeros(0, np.float32)
_NO_VOTES = np.zeros(0, np.uint16)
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


def find_candidates(
    query: Query,
    centroids: ScoringCentroids,
    passages: IndexedPassages,
    lists: InvertedLists | None,
    mask: Mask,
    bonus: Floats,
    budget: SearchBudget,
) -> Shortlist:
    """The slots of `mask` with the best estimates. With no inverted `lists`, all are estimated.

    `bonus` is a part of each slot's score that is already known, or `NO_BONUS`.
    """
    operands = query.vectors, query.panels, query.steps, *centroids
    table = np.empty((len(centroids.rows), TABLE_TOKENS), np.uint8)
    stored = passages.entries, passages.offsets, passages.means, passages.mean_steps
    limits = budget.means_scored, budget.centroid_scored

    def shortlist_from(votes: Array, parts: int) -> Shortlist:
        def estimate(part: int) -> tuple[Ints, Floats]:
            return _estimate(
                operands,
                query.tokens,
                tables[part],
                *stored,
                mask,
                bonus,
                votes,
                *limits,
                part,
                parts,
            )

        # A long query's other blocks are written over the table, so then each part needs its own.
        is_long = query.tokens > TABLE_TOKENS
        tables = [table.copy() if part and is_long else table for part in range(parts)]
        slots, estimates = map(np.concatenate, zip(*in_parts(estimate, parts), strict=True))
        width = passages.means.shape[1]
        return choose_shortlist(slots, estimates, passages.signatures, width, budget)

    if lists is not None:
        votes = _votes(query.tokens, operands, table, lists, mask, bonus, budget)
        # A filter can leave only passages on other topics, and boilerplate can take all the votes.
        if np.count_nonzero(votes) >= budget.candidates:
            shortlist = shortlist_from(votes, budget.cores)
            if np.count_nonzero(shortlist.is_original) >= budget.min_rescored:
                return shortlist
    return shortlist_from(_NO_VOTES, 1)


def _votes(
    tokens: int,
    operands: TableOperands,
    table: Bytes,
    lists: InvertedLists,
    mask: Mask,
    bonus: Floats,
    budget: SearchBudget,
) -> Array:
    """Each listed slot's votes. This leaves the query's last block in `table`."""
    probes = []
    for block, first in enumerate(range(0, tokens, TABLE_TOKENS)):
        in_parts(functools.partial(fill_table, operands, table, block, budget.cores), budget.cores)
        stop = min(first + TABLE_TOKENS, tokens)
        probes.append(choose_probes(table, first, stop, lists.sizes, budget.postings_per_token))
    votes = lists.votes(np.concatenate(probes), mask, budget.cores)
    if len(bonus):  # The passages with the highest bonus get estimates, whatever their votes.
        votes[highest(bonus[: len(votes)], mask, budget.min_rescored)] = MAX_VOTES
    return votes


@kernel
def _estimate(
    operands: TableOperands,
    tokens: int,
    table: Bytes,
    entries: Array,
    offsets: Ints,
    means: Bytes,
    mean_steps: Floats,
    mask: Mask,
    bonus: Floats,
    votes: Array,
    means_scored: int,
    centroid_scored: int,
    part: int,
    parts: int,
) -> tuple[Ints, Floats]:
    """One part's slots and their estimates. The shapes are those of `IndexedPassages`.

    Slots past the end of `votes` are not on the inverted lists yet, so they all get estimates. If
    there are any votes, `table` already holds the query's last block.
    """
    vectors = operands[0]
    mean_query = np.zeros(vectors.shape[1], np.float32)
    for t in range(tokens):
        for i in range(len(mean_query)):
            mean_query[i] += vectors[t, i] / np.float32(tokens)
    byte_worth = np.float32(1) / (byte_gain(operands) * np.float32(tokens))

    slots = _most_voted(votes, mask, means_scored, part, parts)
    estimates = score_means(means, mean_steps, mean_query, slots)
    if len(bonus):
        for j, slot in enumerate(slots):
            estimates[j] += bonus[slot]
    if len(votes) and len(slots) > centroid_scored // parts:
        vote_worth = _VOTE_WEIGHT * byte_worth
        slots, estimates = _thin(slots, estimates, votes, vote_worth, centroid_scored // parts)

    last_block = (tokens - 1) // TABLE_TOKENS
    for block in range(last_block, -1, -1):
        if not len(votes) or block < last_block:
            fill_table(operands, table, block, 1, 0)
        add_centroid_scores(table, entries, offsets, slots, byte_worth, estimates)
    return slots, estimates


@helper
def _most_voted(votes: Array, mask: Mask, wanted: int, part: int, parts: int) -> Ints:
    """One part's share of the `wanted` slots with the most votes, and of the unlisted ones."""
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
def _thin(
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
