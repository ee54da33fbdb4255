"""The kernels that find candidates. `colplug.scoring.estimate` is what they compute.

A query's similarities to all centroids are kept as bytes, 32 query tokens to a row, so a passage
is scored with one vector maximum for each of its centroids. In a large table only passages on the
posting lists of the query's best centroids are scored.
"""

import functools

import numpy as np

from colplug.index.postings import Postings, ballots_of, threshold
from colplug.quantization.maxsim import Query
from colplug.simd.jit import helper, kernel
from colplug.simd.tiles import centred, int8_tile
from colplug.simd.vector import (
    at,
    convert,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    total,
)
from colplug.utils.arrays import Array, Bytes, Floats, Ints, Mask
from colplug.utils.parallel import cores, in_parts

# At 100,000 passages. They grow four times with each tenfold growth of the table.
_POSTINGS = 10_000  # Read for each query token.
_GATHERED = 28_000  # Passages with the most votes, whose means are then scored.
_SCANNED = 1_500  # The best of those, whose centroids are then scored.
_VOTE = 1.8  # A vote counts only what is above a floor, so it is weighted up against the mean.
_BINS = 2_048
_PART_SLOTS = 200_000  # A search takes one core for each so many passages.
_RUN = 64  # The cores take turns at runs of slots, so each gets a like sample of the table.
_NO_VOTES = np.zeros(0, np.uint16)
_Operands = tuple[int, Floats, Array, Floats, Bytes, Floats, float, Bytes]


def cores_for(passages: int) -> int:
    return max(1, min(cores(), passages // _PART_SLOTS))


def candidates(
    query: Query,
    centroids: tuple[Bytes, Floats, float],
    passages: tuple[Array, Ints, Bytes, Floats],
    postings: Postings | None,
    mask: Mask,
    size: int,
    effort: float,
) -> tuple[Ints, Floats]:
    """About the `size` best slots of `mask`, nearly in order, with their estimated scores."""
    table = np.empty((len(centroids[0]), 32), np.uint8)
    given = query.tokens, query.vectors, query.panels, query.steps, *centroids
    if postings is None:
        return _candidates((*given, table), *passages, _NO_VOTES, mask, size, 0, 0, 0, 1)
    growth = effort * (postings.covered / 100_000) ** 0.6
    budgets = _POSTINGS, _GATHERED, _SCANNED
    read, gathered, scanned = (max(int(budget * growth), 2 * size) for budget in budgets)
    parts, ballots = cores_for(postings.covered), []
    for first in range(0, query.tokens, 32):
        in_parts(functools.partial(_tabulate, (*given, table), first >> 5, parts), parts)
        ballots.append(
            ballots_of(table, first, min(first + 32, query.tokens), postings.sizes, read)
        )
    votes = postings.votes(np.concatenate(ballots), mask, parts)
    if np.count_nonzero(votes) < size:  # A filter can leave only passages on other topics.
        return candidates(query, centroids, passages, None, mask, size, effort)

    def best_of(part: int) -> tuple[Ints, Floats]:
        own = table.copy() if query.tokens > 32 else table  # Other blocks are written over it.
        return _candidates(
            (*given, own), *passages, votes, mask, size, gathered, scanned, part, parts
        )

    slots, guesses = map(np.concatenate, zip(*in_parts(best_of, parts), strict=True))
    return _best(slots, guesses, size)


@kernel
def _candidates(
    operands: _Operands,
    entries: Array,
    offsets: Ints,
    means: Bytes,
    mean_steps: Floats,
    votes: Array,
    mask: Mask,
    size: int,
    gathered: int,
    scanned: int,
    part: int,
    parts: int,
) -> tuple[Ints, Floats]:
    """If there are `votes`, the table already holds the query's last block."""
    tokens, vectors, _, _, _, _, longest, table = operands
    average, blocks = np.zeros(vectors.shape[1], np.float32), (tokens + 31) >> 5
    for t in range(tokens):
        for i in range(len(average)):
            average[i] += vectors[t, i] / np.float32(tokens)
    slots, covered = _gather(votes, mask, gathered, part, parts), len(votes)
    worth = np.float32(1) / (_gain(vectors, longest) * np.float32(tokens))
    guesses = _by_means(means, mean_steps, average, slots)
    if covered and len(slots) > scanned // parts:
        rough = guesses.copy()
        for j, slot in enumerate(slots):
            rough[j] += _VOTE * worth * votes[slot] if slot < covered else 0
        slots, guesses = _thin(slots, guesses, rough, covered, scanned // parts)
    for block in range(blocks - 1, -1, -1):
        if not covered or block < blocks - 1:
            _tabulate(operands, block, 1, 0)
        _scan(table, entries, offsets, slots, worth, guesses)
    return _best(slots, guesses, size)


@helper
def _gain(vectors: Floats, longest: float) -> np.float32:
    """What brings the highest similarity that there can be to 255."""
    reach = np.float32(0)
    for t in range(len(vectors)):
        square = np.float32(0)
        for i in range(vectors.shape[1]):
            square += vectors[t, i] * vectors[t, i]
        reach = max(reach, np.sqrt(square))
    return np.float32(255 / (reach * longest + 1e-30))


@helper
def _by_means(means: Bytes, steps: Floats, average: Floats, slots: Ints) -> Floats:
    """The part of each score that comes from the passage's mean vector."""
    width, parts = len(average), np.empty(len(slots), np.float32)
    for j, slot in enumerate(slots):
        ahead = slots[min(j + 24, len(slots) - 1)]
        prefetch(steps, ahead)
        for i in range(0, width, 64):
            prefetch(means, ahead * width + i)
        dots = splat(np.float32(0), 16)
        for i in range(0, width, 16):
            dots += centred(at(means, slot * width + i)) * load(average, i, 16)
        parts[j] = total(dots) * steps[slot]
    return parts


@helper
def _thin(
    slots: Ints, guesses: Floats, rough: Floats, covered: int, wanted: int
) -> tuple[Ints, Floats]:
    """Keep about `wanted` slots with the best `rough` scores, and all from `covered` on."""
    stride = 1 + len(slots) // 8_192
    floor, size = (
        _best(slots[::stride].copy(), rough[::stride].copy(), 1 + wanted // stride)[1][-1],
        0,
    )
    for j in range(len(slots)):
        slots[size], guesses[size] = slots[j], guesses[j]
        size += (rough[j] >= floor) | (slots[j] >= covered)
    return slots[:size], guesses[:size]


@kernel
def _tabulate(operands: _Operands, block: int, parts: int, part: int) -> None:
    """A passage's differences from its mean add up to zero, so negative scores never matter."""
    _, vectors, panels, query_steps, centroids, steps, longest, table = operands
    width, gain = centroids.shape[1], _gain(vectors, longest)
    tiles = len(centroids) // 4
    for first in range(4 * (tiles * part // parts), 4 * (tiles * (part + 1) // parts), 4):
        for half in range(2):
            panel = 2 * block + half
            scale = load(query_steps, 16 * panel, 16) * gain
            dots = int8_tile(
                at(centroids, first * width), width, at(panels, panel * panels.shape[1])
            )
            for r in range(4):
                level = minimum(maximum(dots[r] * scale * steps[first + r] + 0.5, 0.0), 255.0)
                store(
                    table, 32 * (first + r) + 16 * half, convert(convert(level, np.int32), np.uint8)
                )


@helper
def _scan(
    table: Bytes, entries: Array, offsets: Ints, slots: Ints, worth: np.float32, sums: Floats
) -> None:
    for j, slot in enumerate(slots):
        prefetch(offsets, slots[min(j + 12, len(slots) - 1)])
        ahead = offsets[slots[min(j + 4, len(slots) - 1)]]
        for i in range(0, 96, 32):
            prefetch(entries, ahead + i)
        own, count = at(entries, offsets[slot]), offsets[slot + 1] - offsets[slot]
        a = b = c = d = splat(np.uint8(0), 32)
        for i in range(0, count & -4, 4):
            a, b = (
                maximum(a, load(table, 32 * own[i], 32)),
                maximum(b, load(table, 32 * own[i + 1], 32)),
            )
            c = maximum(c, load(table, 32 * own[i + 2], 32))
            d = maximum(d, load(table, 32 * own[i + 3], 32))
        for i in range(count & -4, count):
            a = maximum(a, load(table, 32 * own[i], 32))
        sums[j] += worth * total(convert(maximum(maximum(a, b), maximum(c, d)), np.uint16))


@helper
def _gather(votes: Array, mask: Mask, wanted: int, part: int, parts: int) -> Ints:
    """Of the slots in `mask`, about `wanted` with the most votes, and all those after `votes`."""
    counts, stride = np.zeros(_BINS, np.int64), 1 + len(votes) // 16_384
    for slot in range(0, len(votes), stride):
        counts[min(int(votes[slot]), _BINS - 1)] += stride
    floor = max(1, threshold(counts, wanted))
    slots, size = np.empty(len(mask) + 1, np.int64), 0
    out, tally = at(slots, 0), at(votes, 0)
    for first in range(part * _RUN, len(mask), parts * _RUN):
        for slot in range(first, min(first + _RUN, len(votes))):
            out[size] = slot
            size += tally[slot] >= floor
        for slot in range(max(first, len(votes)), min(first + _RUN, len(mask))):
            out[size] = slot
            size += mask[slot]
    return slots[:size]


@kernel
def _best(slots: Ints, scores: Floats, size: int) -> tuple[Ints, Floats]:
    """A counting sort, as a shortlist need not be in perfect order."""
    low, high = np.float32(3e38), np.float32(-3e38)
    for score in scores:
        low, high = min(low, score), max(high, score)
    scale, starts = (_BINS - 1) / (high - low + 1e-30), np.zeros(_BINS + 1, np.int64)
    bins = np.empty(len(slots), np.int32)
    for j in range(len(slots)):
        bins[j] = min(max(int((high - scores[j]) * scale), 0), _BINS - 1)
        starts[bins[j] + 1] += 1
    for b in range(_BINS):
        starts[b + 1] += starts[b]
    best = np.empty(min(size, len(slots)), np.int64)
    best_scores = np.empty(len(best), np.float32)
    for j in range(len(slots)):
        place = starts[bins[j]]
        if place < size:
            best[place], best_scores[place] = slots[j], scores[j]
            starts[bins[j]] += 1
    return best, best_scores


@kernel
def distinct(assigned: Ints, lengths: Ints, centroids: int) -> tuple[Array, Ints]:
    """Each passage's distinct centroids, end to end, and how many each has."""
    entries, counts = np.empty(len(assigned) + 1, np.uint16), np.empty(len(lengths), np.int64)
    last, start, size = np.full(centroids, -1, np.int32), 0, 0
    for p, length in enumerate(lengths):
        before = size
        for centroid in assigned[start : start + length]:
            entries[size] = centroid
            size += last[centroid] != p
            last[centroid] = p
        start, counts[p] = start + length, size - before
    return entries[:size], counts
