"""Two-level k-means over token vectors, in 8-bit arithmetic.

Points are first split into coarse cells, and each cell is then clustered by itself. So finding a
point's centroid takes about twice the square root of the number of centroids in comparisons.
"""

from typing import NamedTuple

import numpy as np

from colplug.simd.jit import kernel
from colplug.simd.panels import (
    GROUP,
    LANES,
    ROW_ZERO,
    TINY,
    centred,
    int8_panels,
    quantize_row,
    round_up,
)
from colplug.simd.tiles import LOWEST, TILE_ROWS, int8_tile
from colplug.simd.vector import at, largest, load, maximum, prefetch, retype, splat, store, total
from colplug.utils.arrays import Array, Bytes, Floats, Ints, aligned_zeros, offsets_of
from colplug.utils.parallel import spread

MAX_CHOICES = 1_024  # Centroids that one step chooses among: a label fills 10 bits of a score.
_ROUNDS = 6
_POINTS_PER_CELL = 512  # In the sample that the coarse cells are trained on.
_VARIANCE_POINTS = 256  # That a cell's variance is estimated from.
_JOB_POINTS = 65_536
_PREFETCH_POINTS = 8
_PADDING_BIAS = -1e30  # Keeps a panel's spare columns from being anyone's nearest.
_LANE_NUMBERS = np.arange(LANES, dtype=np.int32)


class QuantizedRows(NamedTuple):
    """Vectors as rows for `int8_tile`."""

    rows: Bytes  # (count, width)
    steps: Floats  # (count,)

    @staticmethod
    def of(vectors: Floats) -> QuantizedRows:
        """Quantize (count, width) vectors, whose width is a multiple of 64."""
        rows = aligned_zeros(vectors.shape, np.uint8)
        steps = np.empty(len(vectors), np.float32)
        _quantize_rows(vectors, rows, steps)
        return QuantizedRows(rows, steps)

    def vectors(self, which: Array | slice = slice(None)) -> Floats:
        """Some of the rows as floats again."""
        return (self.rows[which].astype(np.float32) - ROW_ZERO) * self.steps[which, None]


class CentroidPanels(NamedTuple):
    """Centroids as panels. The nearest one has the highest dot product plus bias."""

    panels: Array
    steps: Floats
    bias: Floats

    @staticmethod
    def of(centroids: Floats) -> CentroidPanels:
        """Quantize (count, width) centroids, `MAX_CHOICES` at most."""
        bias = np.full(round_up(len(centroids), LANES), _PADDING_BIAS, np.float32)
        bias[: len(centroids)] = -0.5 * np.einsum("ij,ij->i", centroids, centroids)
        return CentroidPanels(*int8_panels(centroids), bias)

    def nearest(self, points: QuantizedRows, which: Ints) -> Ints:
        """The label of the nearest centroid, for each of the points numbered in `which`."""
        tile = np.empty((TILE_ROWS, points.rows.shape[1]), np.uint8)
        return _nearest(points.rows, points.steps, which, self.panels, self.steps, self.bias, tile)


class TwoLevelKMeans:
    """Coarse cells, and the centroids of each: cell i has those from `offsets[i]` on."""

    def __init__(self, cells: Floats, centroids: QuantizedRows, offsets: Ints) -> None:
        self.cells = cells
        self.centroids = centroids
        self.offsets = offsets
        self._coarse = CentroidPanels.of(cells)
        self._fine: dict[int, CentroidPanels] = {}

    def assign(self, points: QuantizedRows) -> Ints:
        """Each point's nearest centroid within its nearest cell."""
        assigned = np.empty(len(points.rows), np.int64)
        cells = self._coarse.nearest(points, np.arange(len(assigned)))
        for cell, members in _members_by_label(cells).items():
            first, stop = self.offsets[cell : cell + 2]
            if cell not in self._fine:
                self._fine[cell] = CentroidPanels.of(self.centroids.vectors(slice(first, stop)))
            assigned[members] = first + self._fine[cell].nearest(points, members)
        return assigned


def train(points: QuantizedRows, count: int) -> tuple[TwoLevelKMeans, Floats]:
    """At most `count` centroids, and the root mean square length of each one's points."""
    everything = np.arange(len(points.rows))
    cell_count = max(1, round(np.sqrt(count)))
    sample = np.random.default_rng(0).permutation(everything)[: _POINTS_PER_CELL * cell_count]
    cells, _ = _kmeans(points, np.sort(sample), cell_count)

    coarse = CentroidPanels.of(cells)
    parts = np.array_split(everything, 1 + len(everything) // _JOB_POINTS)
    labels = np.concatenate(spread(lambda part: coarse.nearest(points, part), parts))
    members_of = _members_by_label(labels)

    members = list(members_of.values())
    jobs = list(zip(members, _share_out(count, points, members), strict=True))
    centroids, cluster_rms = zip(*spread(lambda job: _kmeans(points, *job), jobs), strict=True)
    offsets = offsets_of([len(of_cell) for of_cell in centroids])
    rows = QuantizedRows.of(np.concatenate(centroids))
    return TwoLevelKMeans(cells[list(members_of)], rows, offsets), np.concatenate(cluster_rms)


def _share_out(count: int, points: QuantizedRows, cells: list[Ints]) -> list[int]:
    """How many of `count` centroids each cell gets, given its members: one at least.

    Centroids go where the error is, so a frequent word whose vectors are all alike gets few.
    """
    weights = np.empty(len(cells))
    for cell, members in enumerate(cells):
        sample = members[:: 1 + len(members) // _VARIANCE_POINTS]
        weights[cell] = np.sqrt(len(members)) * points.vectors(sample).var(0).sum()
    shares = 1 + (count - len(cells)) * weights / max(weights.sum(), TINY)
    return [min(int(share), MAX_CHOICES) for share in shares]


def _kmeans(points: QuantizedRows, members: Ints, count: int) -> tuple[Floats, Floats]:
    """Lloyd's algorithm on some points: at most `count` centroids, and each one's `cluster_rms`."""
    points = QuantizedRows(points.rows[members], points.steps[members])
    everything = np.arange(len(members))
    centroids = points.vectors(np.random.default_rng(count).permutation(everything)[:count])
    for _ in range(_ROUNDS):
        labels = CentroidPanels.of(centroids).nearest(points, everything)
        sums = np.zeros_like(centroids)
        sizes = np.zeros(len(centroids), np.float32)
        squares = np.zeros(len(centroids), np.float32)
        _accumulate(points.rows, points.steps, labels, sums, sizes, squares)
        used = sizes > 0
        centroids = sums[used] / sizes[used, None]
    cluster_rms = np.sqrt(squares[used] / sizes[used])
    return centroids, cluster_rms


def _members_by_label(labels: Ints) -> dict[int, Ints]:
    """The positions of each label that occurs, in the labels' order."""
    order = np.argsort(labels.astype(np.uint16), kind="stable")  # On 16 bits, a radix sort.
    sizes = np.bincount(labels)
    offsets = offsets_of(sizes)
    occurring = np.flatnonzero(sizes).tolist()
    return {label: order[offsets[label] : offsets[label + 1]] for label in occurring}


@kernel
def _quantize_rows(vectors: Floats, rows: Bytes, steps: Floats) -> None:
    """Fill (count, width) rows and (count,) steps from (count, width) vectors."""
    count, width = vectors.shape
    for t in range(count):
        steps[t] = quantize_row(at(vectors, t * width), width, at(rows, t * width))


@kernel
def _accumulate(
    rows: Bytes, steps: Floats, labels: Ints, sums: Floats, sizes: Floats, squares: Floats
) -> None:
    """Add (points, width) rows up by their labels.

    `sums` is (labels, width). `sizes` and `squares`, the sums of squared lengths, are (labels,).
    """
    width = rows.shape[1]
    for t in range(len(rows)):
        label = labels[t]
        cluster_sum = at(sums, label * width)
        square = splat(np.float32(0), LANES)
        for i in range(0, width, LANES):
            value = centred(at(rows, t * width + i)) * steps[t]
            store(cluster_sum, i, load(cluster_sum, i, LANES) + value)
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
    tile: Bytes,
) -> Ints:
    """The nearest centroid of each of `rows[which]`: (len(which),).

    `rows` is (points, width), `panel_steps` and `bias` are (16 * panels,), and `tile` is (4, width)
    of scratch space. A label replaces the low bits of its score, so one maximum finds both.
    """
    width = rows.shape[1]
    last = len(which) - 1
    labels = np.empty(len(which), np.int64)
    peaks = np.empty((TILE_ROWS, LANES), np.float32)
    for first in range(0, len(which), TILE_ROWS):
        for r in range(TILE_ROWS):
            store(peaks, LANES * r, splat(LOWEST, LANES))
            point = which[min(first + r, last)]
            ahead = which[min(first + r + _PREFETCH_POINTS, last)]
            for i in range(0, width, GROUP):
                store(tile, r * width + i, load(rows, point * width + i, GROUP))
                prefetch(rows, ahead * width + i)
        for p in range(len(panels)):
            dots = int8_tile(at(tile, 0), width, at(panels, p * panels.shape[1]))
            panel_labels = load(_LANE_NUMBERS, 0, LANES) + LANES * p
            for r in range(TILE_ROWS):
                scale = load(panel_steps, LANES * p, LANES) * steps[which[min(first + r, last)]]
                closeness = retype(dots[r] * scale + load(bias, LANES * p, LANES), np.int32)
                labelled = retype((closeness & -MAX_CHOICES) | panel_labels, np.float32)
                store(peaks, LANES * r, maximum(load(peaks, LANES * r, LANES), labelled))
        for r in range(min(TILE_ROWS, len(which) - first)):
            peak = np.float32(largest(load(peaks, LANES * r, LANES)))
            labels[first + r] = peak.view(np.int32) & (MAX_CHOICES - 1)
    return labels
