"""Two-level k-means over token vectors, in 8-bit arithmetic."""

from typing import NamedTuple

import numpy as np

from colplug.simd.jit import kernel
from colplug.simd.tiles import centred, int8_panels, int8_tile, quantize_row, round_up
from colplug.simd.vector import at, largest, load, maximum, prefetch, retype, splat, store, total
from colplug.utils.arrays import Array, Bytes, Floats, Ints, aligned_zeros, offsets_of
from colplug.utils.parallel import spread

MAX_CHOICES = 1_024  # Centroids that one step chooses among: the index fills 10 bits of a score.
_LANES = np.arange(16, dtype=np.int32)
_ROUNDS = 6


class QuantizedRows(NamedTuple):
    """Vectors as rows for `int8_tile`."""

    rows: Bytes
    steps: Floats

    @staticmethod
    def of(vectors: Floats) -> "QuantizedRows":
        points = QuantizedRows(
            aligned_zeros(vectors.shape, np.uint8), np.empty(len(vectors), np.float32)
        )
        _quantize_rows(vectors, *points)
        return points

    def vectors(self, which: Array | slice = slice(None)) -> Floats:
        return (self.rows[which].astype(np.float32) - 128) * self.steps[which, None]


class CentroidPanels(NamedTuple):
    """Centroids as panels. The nearest one has the highest dot product plus bias."""

    panels: Array
    steps: Floats
    bias: Floats

    @staticmethod
    def of(centroids: Floats) -> "CentroidPanels":
        bias = np.full(round_up(len(centroids), 16), -1e30, np.float32)
        bias[: len(centroids)] = -0.5 * np.einsum("ij,ij->i", centroids, centroids)
        return CentroidPanels(*int8_panels(centroids), bias)

    def nearest(self, points: QuantizedRows, which: Ints) -> Ints:
        return _nearest(*points, which, *self, np.empty((4, points.rows.shape[1]), np.uint8))


class TwoLevelKMeans:
    """Coarse cells, and the centroids of each: cell i has those from `offsets[i]` on."""

    def __init__(self, cells: Floats, centroids: QuantizedRows, offsets: Ints) -> None:
        self.cells, self.centroids, self.offsets = cells, centroids, offsets
        self._coarse = CentroidPanels.of(cells)
        self._fine: dict[int, CentroidPanels] = {}

    def assign(self, points: QuantizedRows) -> Ints:
        """Each point's nearest centroid within its nearest cell."""
        assigned = np.empty(len(points.rows), np.int64)
        cells = self._coarse.nearest(points, np.arange(len(assigned)))
        for cell, members in _groups(cells):
            first, last = self.offsets[cell : cell + 2]
            if cell not in self._fine:
                self._fine[cell] = CentroidPanels.of(self.centroids.vectors(slice(first, last)))
            assigned[members] = first + self._fine[cell].nearest(points, members)
        return assigned


def train(points: QuantizedRows, count: int) -> tuple[TwoLevelKMeans, Floats]:
    """At most `count` centroids, and the root mean square length of each one's points."""
    rng, everything = np.random.default_rng(0), np.arange(len(points.rows))
    cell_count = max(1, round(np.sqrt(count)))
    sample = np.sort(rng.permutation(len(everything))[: 512 * cell_count])
    cells, _ = _kmeans(points, sample, cell_count)
    coarse = CentroidPanels.of(cells)
    parts = np.array_split(everything, 1 + len(everything) // 65_536)
    groups = _groups(np.concatenate(spread(lambda part: coarse.nearest(points, part), parts)))
    # Centroids go where the error is, so a frequent word whose vectors are all alike gets few.
    weights = np.array([
        np.sqrt(len(members)) * points.vectors(members[:: 1 + len(members) // 256]).var(0).sum()
        for _, members in groups
    ])  # fmt: skip
    shares = 1 + (count - len(groups)) * weights / max(weights.sum(), 1e-30)
    jobs = list(zip(groups, np.minimum(shares.astype(int), MAX_CHOICES), strict=True))
    fine, reach = zip(*spread(lambda job: _kmeans(points, job[0][1], job[1]), jobs), strict=True)
    used, offsets = [cell for cell, _ in groups], offsets_of([len(part) for part in fine])
    return TwoLevelKMeans(
        cells[used], QuantizedRows.of(np.concatenate(fine)), offsets
    ), np.concatenate(reach)


def _kmeans(points: QuantizedRows, members: Ints, count: int) -> tuple[Floats, Floats]:
    points = QuantizedRows(points.rows[members], points.steps[members])
    everything = np.arange(len(members))
    centroids = points.vectors(np.random.default_rng(count).permutation(everything)[:count])
    for _ in range(_ROUNDS):
        sums, (sizes, squares) = np.zeros_like(centroids), np.zeros((2, len(centroids)), np.float32)
        labels = CentroidPanels.of(centroids).nearest(points, everything)
        _accumulate(*points, labels, sums, sizes, squares)
        used = sizes > 0
        centroids = sums[used] / sizes[used, None]
    return centroids, np.sqrt(squares[used] / sizes[used])


def _groups(labels: Ints) -> list[tuple[int, Ints]]:
    """Each label that occurs, with its positions."""
    order, offsets = (
        np.argsort(labels.astype(np.uint16), kind="stable"),
        offsets_of(np.bincount(labels)),
    )
    return [
        (i, order[offsets[i] : offsets[i + 1]]) for i in np.flatnonzero(np.diff(offsets)).tolist()
    ]


@kernel
def _quantize_rows(vectors: Floats, rows: Bytes, steps: Floats) -> None:
    count, width = vectors.shape
    for t in range(count):
        steps[t] = quantize_row(at(vectors, t * width), width, at(rows, t * width))


@kernel
def _accumulate(
    rows: Bytes, steps: Floats, labels: Ints, sums: Floats, sizes: Floats, squares: Floats
) -> None:
    width = rows.shape[1]
    for t in range(len(rows)):
        label, square = labels[t], splat(np.float32(0), 16)
        for i in range(0, width, 16):
            value = centred(at(rows, t * width + i)) * steps[t]
            store(sums, label * width + i, load(sums, label * width + i, 16) + value)
            square += value * value
        sizes[label] += 1
        squares[label] += total(square)


@kernel
def _nearest(
    rows: Bytes,
    steps: Floats,
    which: Ints,
    panels: Array,
    panel_steps: Floats,
    bias: Floats,
    four: Bytes,
) -> Ints:
    width, last = rows.shape[1], len(which) - 1
    labels, peaks = np.empty(len(which), np.int64), np.empty(64, np.float32)
    for first in range(0, len(which), 4):
        for r in range(4):
            store(peaks, 16 * r, splat(np.float32(-3e38), 16))
            for i in range(0, width, 64):
                store(four, r * width + i, load(rows, which[min(first + r, last)] * width + i, 64))
                prefetch(rows, which[min(first + r + 8, last)] * width + i)
        for p in range(len(panels)):
            dots = int8_tile(at(four, 0), width, at(panels, p * panels.shape[1]))
            for r in range(4):
                scale = load(panel_steps, 16 * p, 16) * steps[which[min(first + r, last)]]
                bits = retype(dots[r] * scale + load(bias, 16 * p, 16), np.int32)
                tagged = retype(bits & -MAX_CHOICES | load(_LANES, 0, 16) + 16 * p, np.float32)
                store(peaks, 16 * r, maximum(load(peaks, 16 * r, 16), tagged))
        for r in range(min(4, len(which) - first)):
            peak = np.float32(largest(load(peaks, 16 * r, 16)))
            labels[first + r] = peak.view(np.int32) & (MAX_CHOICES - 1)
    return labels
