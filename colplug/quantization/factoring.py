"""Writing a page as factors: its principal directions, and each patch's weights on them.

Wide patch vectors of one page vary in few directions, and far more in some than in others. So each
direction gets bits by how much of the page it explains, and the weakest get none. `factors`
describes the bytes.

No LAPACK routine is called, as each would spin up threads beside the kernels'.
"""

import bisect
from typing import NamedTuple

import numpy as np

from colplug.quantization.factors import DIRECTION_BYTES, GAIN_STEP, GAIN_ZERO, MARK, RUN
from colplug.simd.float_tiles import float_panels, multiply
from colplug.simd.panels import LANES, TINY, round_up
from colplug.utils.arrays import Array, Bytes, Floats, Ints

_BITS = np.arange(1, 9)
# The share of a Gaussian's variance that evenly spaced levels lose, for each of those.
_LOSSES = 1.2 / 3.2**_BITS
_PRICES = np.geomspace(1e-10, 1e-2, 1_200)  # Of a bit, as a share of the page's variance.
_RANGES = np.geomspace(0.3, 1, 9)  # What the levels may span, as a share of the largest value.
_MAX_RANK = 128
_POWER_ROUNDS = 4
_FITTING_ROUNDS = 3
_REFITS = 2
_NOTHING_NEW = 1e-20  # As a share of a row's squared length.


class _Rounded(NamedTuple):
    """One side of the product, with a row for each direction."""

    codes: Bytes
    steps: Floats
    values: Floats  # What the codes stand for.


def factor(patches: Floats, mean: Floats, rows: int, row_bytes: int) -> Bytes | None:
    """(a multiple of 128, size) rotated patches as (rows, row_bytes), or `None` if none fit."""
    residuals = patches - mean
    variances, directions = _principal_directions(residuals)
    size = round_up(len(mean), RUN)
    room = (rows - 1) * row_bytes - len(patches)
    basis_bits, weight_bits = _share_out_bits(variances, size, len(patches), room)
    if not len(basis_bits):
        return None

    basis = _quantize(directions[: len(basis_bits)], basis_bits)
    weights = _quantize(_fit(basis.values, residuals), weight_bits)
    for _ in range(_REFITS):  # Each side makes up for some of the other's rounding.
        basis = _quantize(_fit(weights.values, residuals.T), basis_bits)
        weights = _quantize(_fit(basis.values, residuals), weight_bits)
    decoded = _product(weights.values.T, basis.values) + mean
    gains = np.linalg.norm(patches, axis=1) / np.maximum(np.linalg.norm(decoded, axis=1), TINY)

    parts: list[Array] = [
        (basis.steps * weights.steps).astype("<f4").view(np.uint8),
        basis_bits,
        weight_bits,
        np.rint((gains - 1) / GAIN_STEP + GAIN_ZERO).clip(0, 255),
        *map(_blocks, basis.codes, basis_bits, strict=True),
        *map(_blocks, weights.codes, weight_bits, strict=True),
    ]
    body = np.concatenate(parts).astype(np.uint8)
    page = np.zeros((rows, row_bytes), np.uint8)
    header = np.array([len(patches), len(basis_bits)], "<u2").view(np.uint8)
    page[0, : len(header)] = header
    page[0, -1] = MARK
    page[1:].ravel()[: len(body)] = body
    return page


def _product(left: Array, right: Array) -> Floats:
    return multiply(left, float_panels(right))[:, : right.shape[1]]


def _principal_directions(residuals: Floats) -> tuple[Array, Floats]:
    """The strongest directions' shares of the variance, and those unit vectors as rows.

    They are found by orthogonal iteration, which starts from the first patches.
    """
    residuals = residuals / max(np.sqrt(np.square(residuals).sum()), TINY)
    directions = residuals[:_MAX_RANK]
    for _ in range(_POWER_ROUNDS):
        directions = _orthonormal(_product(_product(directions, residuals.T), residuals))
    variances = np.square(_product(directions, residuals.T)).sum(1)
    strongest_first = np.argsort(-variances)
    return variances[strongest_first], directions[strongest_first]


def _orthonormal(rows: Floats) -> Floats:
    """Gram-Schmidt, in float64. A row that adds nothing to the earlier ones becomes zero."""
    done = np.zeros(rows.shape)
    for k, row in enumerate(rows.astype(np.float64)):
        least = _NOTHING_NEW * np.square(row).sum()
        for _ in range(2):  # Once leaves too much rounding.
            row -= np.einsum("k,ki->i", np.einsum("ki,i->k", done[:k], row), done[:k])
        if (square := np.square(row).sum()) > least:
            done[k] = row / np.sqrt(square)
    return done.astype(np.float32)


def _fit(rows: Floats, targets: Floats) -> Floats:
    """The (rows, targets) weights by which the rows best add up to each target.

    The rows are nearly orthogonal, so a few rounds of Gauss-Seidel suffice.
    """
    gram = _product(rows, rows.T)
    dots = _product(targets, rows.T).T.copy()
    weights = np.zeros_like(dots)
    for _ in range(_FITTING_ROUNDS):
        for k, overlaps in enumerate(gram):
            left = dots[k] - np.einsum("k,kt->t", overlaps, weights)
            weights[k] += left / max(overlaps[k], TINY)
    return weights


def _share_out_bits(variances: Array, size: int, patches: int, room: int) -> tuple[Ints, Ints]:
    """The bits of each direction that is kept, in the basis and in the weights.

    Each gets the bits that are worth their price, and the price is the lowest that fits `room`.
    """

    def at_price(price: float) -> tuple[Ints, Ints]:
        losses = variances[:, None] * _LOSSES
        in_basis = losses + price * size * _BITS
        in_weights = losses + price * patches * _BITS
        kept = in_basis.min(1) + in_weights.min(1) < variances
        return _BITS[in_basis[kept].argmin(1)], _BITS[in_weights[kept].argmin(1)]

    def fits(price: float) -> bool:
        basis_bits, weight_bits = at_price(price)
        codes = (size * basis_bits.sum() + patches * weight_bits.sum()) // 8
        return bool(codes + DIRECTION_BYTES * len(basis_bits) <= room)

    cheapest = bisect.bisect_left(_PRICES, True, hi=len(_PRICES) - 1, key=fits)
    return at_price(_PRICES[cheapest])


def _quantize(values: Array, bits: Ints) -> _Rounded:
    """Round each row to evenly spaced levels."""
    values = values.astype(np.float32)
    middles = ((2.0**bits - 1) / 2).astype(np.float32)[:, None]
    widest = np.maximum(np.abs(values).max(1, keepdims=True), TINY) / (middles + 0.5)

    def levels_at(steps: Floats) -> Floats:
        levels: Floats = (np.floor(values / steps) + 0.5).clip(-middles, middles)
        return levels

    tried = (_RANGES[:, None, None] * widest).astype(np.float32)
    errors = [np.square(levels_at(steps) * steps - values).sum(1) for steps in tried]
    steps = tried[np.argmin(errors, axis=0), np.arange(len(values))]
    levels = levels_at(steps)
    return _Rounded((levels + middles).astype(np.uint8), steps[:, 0], levels * steps)


def _blocks(codes: Bytes, bits: int) -> Bytes:
    """One direction's codes as they are stored."""
    whole_runs = np.zeros(round_up(len(codes), RUN), np.uint8)
    whole_runs[: len(codes)] = codes
    runs = whole_runs.reshape(-1, 1, RUN // LANES, LANES)
    each_bit = runs >> np.arange(bits, dtype=np.uint8)[::-1, None, None] & 1
    return np.packbits(each_bit, axis=2, bitorder="little").ravel()
