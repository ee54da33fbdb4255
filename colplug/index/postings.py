"""Posting lists: for each centroid, the slots that have it. They narrow down a large table.

Each query token votes for the passages on the lists of its best centroids. The lists are kept in
shards of slots, so that a slot takes two bytes, a shard's votes stay in the CPU's cache, and new
passages change only the last shard.
"""

from typing import NamedTuple

import numpy as np

from colplug.simd.jit import helper, kernel
from colplug.simd.vector import at, load, maximum, prefetch, splat, store
from colplug.utils.arrays import Array, Bytes, Ints, Mask
from colplug.utils.parallel import in_parts, spread

BLOCK = 32  # Centroids come in blocks of this many, as query tokens do.
SHARD = 1 << 16


class _Shard(NamedTuple):
    starts: Array  # Where each centroid's list starts, and then where the last one ends.
    slots: Array  # Counted from the shard's first.


class Postings(NamedTuple):
    shards: list[_Shard]
    sizes: Ints  # Of each centroid's list, over all shards.
    covered: int

    @staticmethod
    def none(centroids: int) -> "Postings":
        return Postings([], np.zeros(centroids, np.int64), 0)

    def extended(self, entries: Array, offsets: Ints) -> "Postings":
        """For all slots. Slot i has the centroids in `entries[offsets[i] : offsets[i + 1]]`."""

        def invert(first: int) -> _Shard:
            return _Shard(*_invert(entries, offsets[first : first + SHARD + 1], len(self.sizes)))

        full, covered = self.shards[: self.covered // SHARD], len(offsets) - 1
        shards = full + spread(invert, range(len(full) * SHARD, covered, SHARD))
        sizes = np.zeros_like(self.sizes)
        for shard in shards:
            sizes += np.diff(shard.starts)
        return Postings(shards, sizes, covered)

    def votes(self, ballots: Ints, mask: Mask, parts: int) -> Array:
        """What each slot that is covered gets from the `ballots`: 0 if it is not in `mask`."""
        votes = np.empty(min(self.covered, len(mask)), np.uint16)
        waiting = iter(range(0, len(votes), SHARD))

        def count(_: int) -> None:
            tally = np.zeros(SHARD, np.uint32)
            for first in waiting:
                shard, own = self.shards[first // SHARD], slice(first, first + SHARD)
                _vote(ballots, *shard, mask[own], tally, votes[own])

        in_parts(count, parts)
        return votes


@kernel
def _invert(entries: Array, offsets: Ints, centroids: int) -> tuple[Array, Array]:
    ends, slots = np.zeros(centroids + 2, np.uint32), np.empty(offsets[-1] - offsets[0], np.uint16)
    for centroid in entries[offsets[0] : offsets[-1]]:
        ends[centroid + 2] += 1
    for centroid in range(centroids):
        ends[centroid + 2] += ends[centroid + 1]
    for slot in range(len(offsets) - 1):
        for centroid in entries[offsets[slot] : offsets[slot + 1]]:
            slots[ends[centroid + 1]] = slot
            ends[centroid + 1] += 1
    return ends[:-1], slots


@kernel
def ballots_of(table: Bytes, first: int, stop: int, sizes: Ints, budget: int) -> Ints:
    """For each query token, its best centroids, best first, whose lists hold about `budget` slots.

    `table` has the scores of the tokens from `first` to `stop`. A ballot packs, from the top: a
    centroid, a byte for how far it beats the token's last one, and a byte that names the token.
    """
    peaks = np.empty((len(table) // BLOCK, 32), np.uint8)
    for block in range(len(peaks)):
        peak = splat(np.uint8(0), 32)
        for i in range(block * BLOCK, (block + 1) * BLOCK):
            peak = maximum(peak, load(table, 32 * i, 32))
        store(peaks, 32 * block, peak)
    counts, found = np.empty(256, np.int64), np.empty(len(table), np.int64)
    blocks_read, ballots = 8 + budget * len(table) // sizes.sum(), found[:0]
    for lane in range(stop - first):
        counts[:] = 0
        for block in range(len(peaks)):
            counts[peaks[block, lane]] += 1
        floor, size = threshold(counts, blocks_read), 0
        counts[:] = 0
        for block in range(len(peaks)):
            for c in range(block * BLOCK, (block + 1) * BLOCK if peaks[block, lane] > floor else 0):
                found[size] = c
                size += table[c, lane] > floor
        for c in found[:size]:
            counts[table[c, lane]] += sizes[c]
        floor = max(floor, min(threshold(counts, budget), threshold(counts, 1) - 1))
        ballots = _with(ballots, found[:size], table[:, lane], floor, 1 + (first + lane) % 255)
    return ballots


@helper
def _with(ballots: Ints, found: Ints, levels: Bytes, floor: int, tag: int) -> Ints:
    """Adds those that are above the floor, by an insertion sort, as they are few."""
    more, size = np.empty(len(ballots) + len(found), np.int64), len(ballots)
    for i in range(size):
        more[i] = ballots[i]
    for c in found:
        if levels[c] > floor:
            place, size = size, size + 1
            while place > len(ballots) and levels[more[place - 1] >> 16] < levels[c]:
                more[place], place = more[place - 1], place - 1
            more[place] = c << 16 | (np.int64(levels[c]) - floor) << 8 | tag
    return more[:size]


@kernel
def _vote(
    ballots: Ints, starts: Array, slots: Array, mask: Mask, tally: Array, votes: Array
) -> None:
    """A tally's low byte names the token that last added to it, so that a token adds only once."""
    sums, last = at(tally, 0), len(ballots) - 1
    for j, ballot in enumerate(ballots):
        prefetch(starts, ballots[min(j + 8, last)] >> 16)
        ahead = ballots[min(j + 3, last)] >> 16
        for i in range(np.int64(starts[ahead]), np.int64(starts[ahead + 1]) + 31, 32):
            prefetch(slots, i)
        c, worth, tag = ballot >> 16, ballot & 0xFF00, ballot & 255
        own = at(slots, starts[c])
        for i in range(np.int64(starts[c + 1]) - np.int64(starts[c])):
            vote = np.int64(sums[own[i]])
            sums[own[i]] = (vote & -256) + worth * ((vote & 255) != tag) + tag
    for slot in range(len(votes)):
        votes[slot] = min(tally[slot] >> 8, 65_535) * mask[slot]
    tally[:] = 0


@helper
def threshold(counts: Ints, wanted: int) -> int:
    """The highest bin such that it and those above hold `wanted`; 0 if there are too few."""
    for level in range(len(counts) - 1, 0, -1):
        wanted -= counts[level]
        if wanted <= 0:
            return level
    return 0
