"""Inverted lists: for each centroid, the slots that have it. They narrow down a large table.

Each query token *probes* its best centroids, and votes for the passages on their lists. The lists
are kept in shards of slots, so that a slot takes two bytes, a shard's votes stay in the CPU's
cache, and new passages change only the last shard.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from colplug.quantization.maxsim import QUERY_BLOCK
from colplug.simd.jit import helper, kernel
from colplug.simd.vector import at, load, maximum, prefetch, splat, store
from colplug.utils.arrays import Array, Bytes, Ints, Mask, offsets_of
from colplug.utils.parallel import in_parts, spread

CENTROID_BLOCK = 32  # Probes are looked for only in the blocks of centroids with the best peaks.
SHARD_SLOTS = 1 << 16
MAX_VOTES = 65_535
_LEVELS = 256  # The values of a byte in `similarities`.
_SPARE_BLOCKS = 8  # Looked at beyond those that lists of the mean length would need.

# A probe packs, from the top: a centroid, a byte for the worth of its vote, and a byte that names
# the query token. A slot's tally has the same two lowest fields: its votes, and the last voter.
_CENTROID_SHIFT = 16
_WORTH_SHIFT = 8
_WORTH_MASK = 0xFF00
_VOTER_MASK = 0xFF
_VOTERS = 255  # The names that a byte has for tokens. 0 is for a slot with no votes.

# How many probes ahead memory is asked for.
_STARTS_AHEAD = 8
_SLOTS_AHEAD = 3
_SLOTS_PER_LINE = 32


class _Shard(NamedTuple):
    starts: Array  # (centroids + 1,): where each centroid's list starts.
    slots: Array  # Counted from the shard's first.


class InvertedLists(NamedTuple):
    """The lists of the first `covered` slots. It never changes, so searches need no lock."""

    shards: list[_Shard]
    sizes: Ints  # (centroids,): the length of each list, over all shards.
    covered: int

    @staticmethod
    def empty(centroids: int) -> InvertedLists:
        return InvertedLists([], np.zeros(centroids, np.int64), 0)

    def extended(self, entries: Array, offsets: Ints) -> InvertedLists:
        """The lists of all slots. Slot i's centroids are `entries[offsets[i] : offsets[i + 1]]`."""

        def invert(first: int) -> _Shard:
            shard_offsets = offsets[first : first + SHARD_SLOTS + 1]
            return _Shard(*_invert(entries, shard_offsets, len(self.sizes)))

        covered = len(offsets) - 1
        full = self.shards[: self.covered // SHARD_SLOTS]
        shards = full + spread(invert, range(len(full) * SHARD_SLOTS, covered, SHARD_SLOTS))
        sizes = np.zeros_like(self.sizes)
        for shard in shards:
            sizes += np.diff(shard.starts)
        return InvertedLists(shards, sizes, covered)

    def to_arrays(self) -> dict[str, Array]:
        return {
            "list_starts": np.array([shard.starts for shard in self.shards]),
            "list_slots": np.concatenate([shard.slots for shard in self.shards]),
            "list_sizes": self.sizes,
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], covered: int) -> InvertedLists:
        """What `to_arrays` was given. Nothing is copied."""
        starts = arrays["list_starts"]
        slots = np.split(arrays["list_slots"], offsets_of(starts[:, -1].tolist())[1:-1])
        shards = list(map(_Shard, starts, slots, strict=True))
        return InvertedLists(shards, arrays["list_sizes"], covered)

    def votes(self, probes: Ints, mask: Mask, cores: int) -> Array:
        """What each covered slot gets from the `probes`: 0 if it is not in `mask`."""
        votes = np.empty(min(self.covered, len(mask)), np.uint16)
        waiting = iter(range(0, len(votes), SHARD_SLOTS))  # Each core takes the next shard.

        def count(_: int) -> None:
            tally = np.zeros(SHARD_SLOTS, np.uint32)
            for first in waiting:
                shard = self.shards[first // SHARD_SLOTS]
                span = slice(first, first + SHARD_SLOTS)
                _vote(probes, shard.starts, shard.slots, mask[span], tally, votes[span])

        in_parts(count, cores)
        return votes


@kernel
def _invert(entries: Array, offsets: Ints, centroids: int) -> tuple[Array, Array]:
    """The `starts` and `slots` of one shard, by a counting sort of its entries."""
    # Counts go two places up, so that filling the lists leaves each start in its own place.
    starts = np.zeros(centroids + 2, np.uint32)
    for centroid in entries[offsets[0] : offsets[-1]]:
        starts[centroid + 2] += 1
    for centroid in range(centroids):
        starts[centroid + 2] += starts[centroid + 1]
    slots = np.empty(offsets[-1] - offsets[0], np.uint16)
    for slot in range(len(offsets) - 1):
        for centroid in entries[offsets[slot] : offsets[slot + 1]]:
            slots[starts[centroid + 1]] = slot
            starts[centroid + 1] += 1
    return starts[:-1], slots


@kernel
def choose_probes(similarities: Bytes, first: int, stop: int, sizes: Ints, postings: int) -> Ints:
    """For each query token, its best centroids, best first, whose lists hold about `postings`.

    `similarities`, of shape (centroids, 32), are those of the tokens from `first` to `stop`. A vote
    is worth its centroid's similarity, less the token's cut-off.
    """
    peaks = _block_peaks(similarities)
    blocks_wanted = _SPARE_BLOCKS + postings * len(similarities) // int(sizes.sum())
    histogram = np.empty(_LEVELS, np.int64)
    found = np.empty(len(similarities), np.int64)
    probes = found[:0]
    for lane in range(stop - first):
        # First a rough cut-off, from the blocks' peaks, which finds a few hundred centroids.
        histogram[:] = 0
        for block in range(len(peaks)):
            histogram[peaks[block, lane]] += 1
        block_floor = threshold(histogram, blocks_wanted)

        size = 0
        for block in range(len(peaks)):
            if peaks[block, lane] > block_floor:
                for centroid in range(block * CENTROID_BLOCK, (block + 1) * CENTROID_BLOCK):
                    found[size] = centroid
                    size += similarities[centroid, lane] > block_floor

        # Then the true cut-off, from the sizes of those centroids' lists.
        histogram[:] = 0
        for centroid in found[:size]:
            histogram[similarities[centroid, lane]] += sizes[centroid]
        below_the_best = threshold(histogram, 1) - 1  # The best list is read, however long.
        probe_floor = max(block_floor, min(threshold(histogram, postings), below_the_best))
        voter = 1 + (first + lane) % _VOTERS
        probes = _with_probes(probes, found[:size], similarities[:, lane], probe_floor, voter)
    return probes


@helper
def _block_peaks(similarities: Bytes) -> Bytes:
    """Each query token's best similarity in each block of centroids: (blocks, 32)."""
    peaks = np.empty((len(similarities) // CENTROID_BLOCK, QUERY_BLOCK), np.uint8)
    for block in range(len(peaks)):
        peak = splat(np.uint8(0), QUERY_BLOCK)
        for centroid in range(block * CENTROID_BLOCK, (block + 1) * CENTROID_BLOCK):
            peak = maximum(peak, load(similarities, QUERY_BLOCK * centroid, QUERY_BLOCK))
        store(peaks, QUERY_BLOCK * block, peak)
    return peaks


@helper
def _with_probes(probes: Ints, centroids: Ints, levels: Bytes, floor: int, voter: int) -> Ints:
    """`probes`, and then one for each centroid above the floor, put in order by insertion."""
    more = np.empty(len(probes) + len(centroids), np.int64)
    size = len(probes)
    for i in range(size):
        more[i] = probes[i]
    for centroid in centroids:
        level = np.int64(levels[centroid])
        if level > floor:
            position = size
            while position > len(probes) and levels[more[position - 1] >> _CENTROID_SHIFT] < level:
                more[position] = more[position - 1]
                position -= 1
            more[position] = centroid << _CENTROID_SHIFT | (level - floor) << _WORTH_SHIFT | voter
            size += 1
    return more[:size]


@kernel
def _vote(
    probes: Ints, starts: Array, slots: Array, mask: Mask, tally: Array, votes: Array
) -> None:
    """Fill `votes` for one shard. `tally`, of shape (SHARD_SLOTS,), is zero before and after.

    A token votes for a slot only once, and its best probe comes first, so the votes add up maxima.
    """
    tallies = at(tally, 0)
    last = len(probes) - 1
    for j, probe in enumerate(probes):
        prefetch(starts, probes[min(j + _STARTS_AHEAD, last)] >> _CENTROID_SHIFT)
        ahead = probes[min(j + _SLOTS_AHEAD, last)] >> _CENTROID_SHIFT
        ahead_stop = np.int64(starts[ahead + 1]) + _SLOTS_PER_LINE - 1
        for i in range(np.int64(starts[ahead]), ahead_stop, _SLOTS_PER_LINE):
            prefetch(slots, i)

        centroid = probe >> _CENTROID_SHIFT
        worth = probe & _WORTH_MASK
        voter = probe & _VOTER_MASK
        listed = at(slots, starts[centroid])
        for i in range(np.int64(starts[centroid + 1]) - np.int64(starts[centroid])):
            before = np.int64(tallies[listed[i]])
            is_new_voter = (before & _VOTER_MASK) != voter
            tallies[listed[i]] = (before & ~_VOTER_MASK) + worth * is_new_voter + voter
    for slot in range(len(votes)):
        votes[slot] = min(tally[slot] >> _WORTH_SHIFT, MAX_VOTES) * mask[slot]
    tally[:] = 0


@helper
def threshold(histogram: Ints, wanted: int) -> int:
    """The highest bin such that it and those above hold `wanted`; 0 if there are too few."""
    for level in range(len(histogram) - 1, 0, -1):
        wanted -= histogram[level]
        if wanted <= 0:
            return level
    return 0
