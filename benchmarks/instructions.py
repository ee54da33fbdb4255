"""What each integer tile compiles to on this CPU: python -m benchmarks.instructions

Counts need no clock, so they also hold under an emulator.
"""

import collections
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from colplug.simd.features import FEATURES
from colplug.simd.panels import GROUP_BYTES, LANES
from colplug.simd.tiles import TILE_ROWS, TILES
from colplug.simd.vector import at, store

PRODUCTS = {"vpmaddubsw": 32, "vpdpbusd": 64, "sdot": 16, "usmmla": 32, "mul": 8, "pmullw": 8}
"""How many pairs of bytes each instruction multiplies."""

_LOOP = re.compile(r"^(\.?LBB\w+):((?:(?!^\.?LBB).)*?\1)$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\t([a-z]\w*)", re.MULTILINE)


def assembly(tile: Callable[..., Any]) -> str:
    @numba.njit
    def multiply(rows: Any, panel: Any, out: Any) -> None:
        sums = tile(at(rows, 0), rows.shape[1], at(panel, 0), None)
        for row in range(TILE_ROWS):
            store(out, row * LANES, sums[row])

    rows = np.zeros((TILE_ROWS, 64), np.uint8)
    multiply(rows, np.zeros(GROUP_BYTES, np.int8), np.zeros(TILE_ROWS * LANES, np.int32))
    return multiply.inspect_asm(multiply.signatures[0])


def products(loop: collections.Counter[str]) -> int:
    return sum(loop[name] * count for name, count in PRODUCTS.items())


def main() -> None:
    for feature, tile in TILES.items():
        if feature is None or feature in FEATURES:
            bodies = (body for _, body in _LOOP.findall(assembly(tile)))
            loop = max((collections.Counter(_INSTRUCTION.findall(b)) for b in bodies), key=products)
            count = 1024 * loop.total() / products(loop)
            name = feature or "portable"
            print(f"{name}: {count:.0f} instructions for 1,024 products, {loop.most_common(3)}")


if __name__ == "__main__":
    main()
