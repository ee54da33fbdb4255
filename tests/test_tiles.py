"""Each integer tile that this CPU can run, against plain NumPy."""

import numba
import numpy as np
import pytest

from colplug.simd import features, panels, tiles
from colplug.simd.panels import LANES, ROW_ZERO
from colplug.simd.tiles import TILE_ROWS
from colplug.simd.vector import at, store

RUNNABLE = [name for name in tiles.TILES if name is None or name in features.FEATURES]


@pytest.mark.parametrize("feature", RUNNABLE)
def test_each_tile_gives_the_exact_products(feature):
    tile = tiles.TILES[feature]

    @numba.njit
    def multiply(rows, columns, row_bytes, panel, steps, out):
        """It rounds `columns` in place, and writes both as the tile reads them."""
        width = rows.shape[1]
        for r in range(TILE_ROWS):
            panels.quantize_row(at(rows, r * width), width, at(row_bytes, r * width))
        for c in range(LANES):
            column = at(columns, c * width)
            steps[c] = panels.quantize_column(column, width, np.float32(0), at(panel, 0), c)
        sums = tile(at(row_bytes, 0), width, at(panel, 0), at(panel, 0))
        for r in range(TILE_ROWS):
            store(out, r * LANES, sums[r])

    rng = np.random.default_rng(0)
    for width in (64, 192, 3_072):
        # Equal sizes and equal signs are the worst case for a 16-bit sum.
        for draw in (rng.standard_normal, np.ones, lambda shape: rng.standard_cauchy(shape)):
            rows, columns = (draw((n, width)).astype(np.float32) for n in (TILE_ROWS, LANES))
            row_bytes = np.empty(rows.shape, np.uint8)
            panel = np.empty(width // panels.GROUP * panels.GROUP_BYTES, np.int8)
            steps = np.empty(LANES, np.float32)
            out = np.empty((TILE_ROWS, LANES), np.int32)
            multiply(rows, columns, row_bytes, panel, steps, out)
            levels = np.rint(columns / steps[:, None])
            np.testing.assert_array_equal(out, (row_bytes.astype(int) - ROW_ZERO) @ levels.T)


@pytest.mark.skipif(not features.IS_ARM, reason="Only LLVM's Arm build can compile for Arm.")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("cortex-a72", []),
        ("neoverse-n1", ["+dotprod"]),
        ("apple-m1", ["+dotprod"]),
        ("neoverse-v1", ["+dotprod", "+i8mm"]),
        ("apple-m2", ["+dotprod", "+i8mm"]),
    ],
)
def test_an_arm_cpus_name_tells_its_instructions(cpu, expected):
    assert features.arm_features(features.TRIPLE, cpu, "") == expected
