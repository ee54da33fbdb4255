"""Each processor's instructions for multiplying bytes and adding the products up.

`pair_products` and `pair_sums` work anywhere. The others are only used where the CPU has them.
"""

from typing import Any

from llvmlite import ir
from numba import types

from colplug.simd.features import FEATURES
from colplug.simd.vector import BLOCK_BYTES, VectorType, call_intrinsic, instruction, shuffle

_I32 = ir.IntType(32)
_ARM_LANES = 4  # The int32 in one of Arm's registers.
_ARM_BYTES = ir.VectorType(ir.IntType(8), BLOCK_BYTES)


def _add_pairs(builder: Any, value: Any) -> Any:
    """Lane 0 plus lane 1, lane 2 plus lane 3, and so on."""
    even, odd = (shuffle(builder, value, range(first, value.type.count, 2)) for first in (0, 1))
    return builder.add(even, odd)


@instruction
def pair_products(_: Any, unsigned: Any, signed: Any) -> Any:
    """32 unsigned bytes times 32 signed bytes, added in pairs: 16 int16. The sums must fit."""
    result = VectorType(types.int16, unsigned.lanes // 2)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if "+avx2" in FEATURES:
            name = "llvm.x86.avx2.pmadd.ub.sw"
            return call_intrinsic(builder, name, context.get_value_type(result), *arguments)
        wide = ir.VectorType(ir.IntType(16), unsigned.lanes)
        products = builder.mul(builder.zext(arguments[0], wide), builder.sext(arguments[1], wide))
        return _add_pairs(builder, products)

    return result(unsigned, signed), generate


@instruction
def pair_sums(_: Any, low: Any, high: Any) -> Any:
    """Two vectors of 16 int16, joined and added in pairs: 16 int32."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if "+avx2" in FEATURES:
            ones = arguments[0].type([1] * low.lanes)
            half = ir.VectorType(_I32, low.lanes // 2)
            sums = [
                call_intrinsic(builder, "llvm.x86.avx2.pmadd.wd", half, part, ones)
                for part in arguments
            ]
        else:
            wide = ir.VectorType(_I32, low.lanes)
            sums = [_add_pairs(builder, builder.sext(part, wide)) for part in arguments]
        return shuffle(builder, sums[0], range(low.lanes), sums[1])

    return VectorType(types.int32, low.lanes)(low, high), generate


@instruction
def add_quads(_: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """16 int32, each plus the products of 4 unsigned and 4 signed bytes. Needs AVX-512 VNNI."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        wide = context.get_value_type(sums)
        operands = [builder.bitcast(argument, wide) for argument in arguments]
        return call_intrinsic(builder, "llvm.x86.avx512.vpdpbusd.512", wide, *operands)

    return sums(sums, unsigned, signed), generate


def _registers(builder: Any, value: Any) -> list[Any]:
    """A vector of int32, cut into Arm's registers."""
    starts = range(0, value.type.count, _ARM_LANES)
    return [shuffle(builder, value, range(start, start + _ARM_LANES)) for start in starts]


def _joined(builder: Any, parts: list[Any]) -> Any:
    """Vectors of one type, end to end. Their number is a power of two."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, first, lanes, second) for first, second in pairs]
    return parts[0]


def _add_on_arm(builder: Any, name: str, sums: Any, shared: Any, each: Any) -> Any:
    """Apply an instruction to each register of `sums`, with `shared` and a register of `each`."""
    results = []
    for part, own in zip(_registers(builder, sums), _registers(builder, each), strict=True):
        operands = builder.bitcast(shared, _ARM_BYTES), builder.bitcast(own, _ARM_BYTES)
        if name == "sdot":  # Only its last operand can be one lane of a register.
            operands = operands[::-1]
        full_name = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
        results.append(call_intrinsic(builder, full_name, part.type, part, *operands))
    return _joined(builder, results)


@instruction
def add_signed_quads(_: Any, sums: Any, quads: Any, which: Any, columns: Any) -> Any:
    """16 int32, each plus its column's 4 signed bytes times one of 4 signed `quads`: `sdot`."""

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        before, row, lane, panel = arguments
        chosen = builder.insert_element(row, builder.extract_element(row, lane), _I32(0))
        copies = shuffle(builder, chosen, [0] * _ARM_LANES)
        return _add_on_arm(builder, "sdot", before, copies, builder.bitcast(panel, before.type))

    return sums(sums, quads, which, columns), generate


@instruction
def add_squares(_: Any, sums: Any, two_rows: Any, even: Any, odd: Any) -> Any:
    """Two rows of 8 unsigned bytes times 16 columns, given as two quads: i8mm's `usmmla`.

    The 32 `sums` are eight squares. Each holds two columns of one row, and then of the other.
    """
    columns = sums.lanes // 2

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        before, rows, *quads = arguments
        first, second = (builder.bitcast(quad, ir.VectorType(_I32, columns)) for quad in quads)
        in_turn = [column + start for column in range(columns) for start in (0, columns)]
        return _add_on_arm(
            builder, "usmmla", before, rows, shuffle(builder, first, in_turn, second)
        )

    return sums(sums, two_rows, even, odd), generate


@instruction
def rows_of_squares(_: Any, sums: Any) -> Any:
    """The sums of `add_squares` as two rows of 16."""
    result = types.UniTuple(VectorType(sums.dtype, sums.lanes // 2), 2)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        lanes = [[i for i in range(sums.lanes) if i % _ARM_LANES // 2 == row] for row in (0, 1)]
        rows = [shuffle(builder, arguments[0], picks) for picks in lanes]
        return context.make_tuple(builder, result, rows)

    return result(sums), generate
