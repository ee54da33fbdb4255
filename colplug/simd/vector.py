"""A fixed-width vector type for Numba, so that SIMD kernels read as ordinary Python.

Everything is portable LLVM IR. Only `lookup` names an instruction, and it gives the same results
without it. Those that multiply bytes are in `byte_products`.

Memory is reached through raw pointers (`at`), which cost no reference counting. Nothing is
bounds-checked, and a pointer's array must be a kernel's argument or be passed to `keep` after it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from colplug.simd.features import FEATURES

Vec = Any
Pointer = Any
_I32 = ir.IntType(32)

BLOCK_BYTES = 16  # Byte shuffles work on each 128-bit block of a register by itself.
REGISTER_BYTES = 64 if "+avx512bw" in FEATURES else 32 if "+avx2" in FEATURES else BLOCK_BYTES
_BYTE_SHUFFLES = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}


class VectorType(types.Type):
    """Numba's type for `lanes` values of one `dtype`, held in registers."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(name=f"Vector({dtype} x {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic: `define` maps argument types to a signature and a code generator."""
    compiled: Callable[..., Any] = intrinsic(prefer_literal=True)(define)
    return compiled


def call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, which returns the type `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(vector: VectorType) -> str:
    """How the name of an LLVM intrinsic spells a vector type, such as `v16f32`."""
    kind = "f" if vector.dtype in types.real_domain else "i"
    return f"v{vector.lanes}{kind}{vector.dtype.bitwidth}"


def shuffle(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    """Pick `lanes` from the vectors `first` and `second`, laid end to end."""
    picks = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, picks)


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: VectorType) -> Any:
    """`value`, of type `given`, as a `vector`. A scalar goes in every lane."""
    if isinstance(given, VectorType):
        return value
    scalar = context.cast(builder, value, given, vector.dtype)
    one = builder.insert_element(context.get_value_type(vector)(ir.Undefined), scalar, _I32(0))
    return shuffle(builder, one, [0] * vector.lanes)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The address of element `arguments[1]` of the flat array or pointer `arguments[0]`."""
    base = arguments[0]
    if isinstance(signature.args[0], types.Array):
        base = context.make_array(signature.args[0])(context, builder, base).data
    return builder.gep(base, [context.cast(builder, arguments[1], signature.args[1], types.intp)])


@instruction
def at(_: Any, memory: Any, index: Any) -> Any:
    """A pointer to element `index` of a C-contiguous array, read flat, or of another pointer."""
    if isinstance(memory, types.Array) and memory.layout != "C":
        return None
    return types.CPointer(memory.dtype)(memory, index), _address


@instruction
def keep(_: Any, array: Any) -> Any:
    """Does nothing, but Numba frees no array before its last use, and this counts as one."""
    return types.void(array), lambda *_: None


@instruction
def retype(_: Any, value: Any, dtype: Any) -> Any:
    """The bits of a pointer or a vector, read as elements of another type."""
    element = dtype.instance_type
    if isinstance(value, VectorType):
        result = VectorType(element, value.lanes * value.dtype.bitwidth // element.bitwidth)
    else:
        result = types.CPointer(element)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value, dtype), generate


@instruction
def load(_: Any, memory: Any, index: Any, lanes: Any) -> Any:
    """`lanes` elements from `index` on. `lanes` is a constant."""
    vector = VectorType(memory.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        wide = context.get_value_type(vector).as_pointer()
        return builder.load(builder.bitcast(address, wide), align=1)

    return vector(memory, index, lanes), generate


@instruction
def store(_: Any, memory: Any, index: Any, vector: Any) -> Any:
    """Write a vector's lanes from element `index` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        value = arguments[2]
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    return (types.void(memory, index, vector), generate) if memory.dtype == vector.dtype else None


@instruction
def prefetch(_: Any, memory: Any, index: Any) -> Any:
    """Start reading a cache line. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        address = builder.bitcast(address, cgutils.voidptr_t)
        for_reading = _I32(0)
        into_level_2 = _I32(2)
        as_data = _I32(1)
        hints = for_reading, into_level_2, as_data
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)

    return types.void(memory, index), generate


@instruction
def splat(_: Any, scalar: Any, lanes: Any) -> Any:
    """`scalar` in every lane."""
    vector = VectorType(types.unliteral(scalar), lanes.literal_value)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _as_vector(context, builder, arguments[0], scalar, vector)

    return vector(scalar, lanes), generate


@instruction
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Each lane as another type. Floats are truncated, and must fit."""
    source = vector.dtype
    target = dtype.instance_type
    result = VectorType(target, vector.lanes)
    if source in types.real_domain:
        method = "fptosi"
    elif target in types.real_domain:
        method = "sitofp" if source.signed else "uitofp"
    elif target.bitwidth < source.bitwidth:
        method = "trunc"
    else:
        method = "sext" if source.signed else "zext"

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return getattr(builder, method)(arguments[0], context.get_value_type(result))

    return result(vector, dtype), generate


@instruction
def join(_: Any, first: Any, second: Any) -> Any:
    """Two vectors of one type, end to end."""
    result = VectorType(first.dtype, 2 * first.lanes)

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return shuffle(builder, arguments[0], range(result.lanes), arguments[1])

    return result(first, second), generate


@instruction
def interleave(_: Any, first: Any, second: Any) -> Any:
    """Two vectors' bytes in turn: from the lower half of each block, and from the upper half."""
    half = BLOCK_BYTES // 2
    result = types.UniTuple(first, 2)

    def picks(start: int) -> list[int]:
        lanes = [lane for lane in range(first.lanes) if start <= lane % BLOCK_BYTES < start + half]
        return [lane + source for lane in lanes for source in (0, first.lanes)]

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        both = [shuffle(builder, arguments[0], picks(start), arguments[1]) for start in (0, half)]
        return context.make_tuple(builder, result, both)

    return result(first, second), generate


def _lanewise(on_floats: str, on_signed: str, on_unsigned: str) -> Callable[..., Any]:
    """An operation on a vector and either another of its type or a scalar."""

    @instruction
    def apply(_: Any, left: Any, right: Any) -> Any:
        if isinstance(right, VectorType) and right != left:
            return None
        floats = left.dtype in types.real_domain
        name = on_floats
        if not floats:
            name = on_signed if left.dtype.signed else on_unsigned

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            a = arguments[0]
            b = _as_vector(context, builder, arguments[1], right, left)
            if name in ("<", ">"):
                return builder.select(builder.fcmp_ordered(name, a, b), a, b)
            if name.startswith("llvm."):
                return call_intrinsic(builder, f"{name}.{_suffix(left)}", a.type, a, b)
            return getattr(builder, name)(a, b, flags=["contract"] if floats else [])

        return left(left, right), generate

    return apply


maximum = _lanewise(">", "llvm.smax", "llvm.umax")
minimum = _lanewise("<", "llvm.smin", "llvm.umin")


def _define_operator(functions: list[Any], apply: Callable[..., Any]) -> None:
    """Make Python's operators, given as `functions`, call `apply` on vectors."""

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the annotations.
        return (lambda left, right: apply(left, right)) if isinstance(left, VectorType) else None

    for function in functions:
        overload(function, jit_options={"forceinline": True, "no_cpython_wrapper": True})(choose)


_define_operator([operator.add, operator.iadd], _lanewise("fadd", "add", "add"))
_define_operator([operator.sub], _lanewise("fsub", "sub", "sub"))
_define_operator([operator.mul], _lanewise("fmul", "mul", "mul"))
_define_operator([operator.truediv], _lanewise("fdiv", "sdiv", "udiv"))
_define_operator([operator.and_], _lanewise("", "and_", "and_"))
_define_operator([operator.or_], _lanewise("", "or_", "or_"))
_define_operator([operator.xor], _lanewise("", "xor", "xor"))
_define_operator([operator.lshift], _lanewise("", "shl", "shl"))
_define_operator([operator.rshift], _lanewise("", "ashr", "lshr"))


def _reduction(on_floats: Callable[..., Any], on_integers: str) -> Callable[..., Any]:
    """An operation that folds a vector into one value. Floats are folded by halves."""

    @instruction
    def apply(_: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            value = arguments[0]
            if vector.dtype not in types.real_domain:
                name = f"llvm.vector.reduce.{on_integers}.{_suffix(vector)}"
                return call_intrinsic(builder, name, value.type.element, value)
            while value.type.count > 1:
                lanes = value.type.count // 2
                halves = (shuffle(builder, value, range(i, i + lanes)) for i in (0, lanes))
                value = on_floats(builder, *halves)
            return builder.extract_element(value, _I32(0))

        return vector.dtype(vector), generate

    return apply


total = _reduction(lambda builder, a, b: builder.fadd(a, b), "add")
largest = _reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), "smax"
)


@instruction
def lookup(_: Any, table: Any, indices: Any) -> Any:
    """`table[index]` for each lane, in a table of 16 bytes. There are 16 indices or a register."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if indices.lanes > BLOCK_BYTES:
            copies = shuffle(builder, arguments[0], [i % BLOCK_BYTES for i in range(indices.lanes)])
            return call_intrinsic(
                builder, _BYTE_SHUFFLES[indices.lanes], copies.type, copies, arguments[1]
            )
        result = arguments[0]
        for lane in map(_I32, range(table.lanes)):  # LLVM makes this loop one shuffle.
            index = builder.zext(builder.extract_element(arguments[1], lane), _I32)
            value = builder.extract_element(arguments[0], index)
            result = builder.insert_element(result, value, lane)
        return result

    return VectorType(table.dtype, indices.lanes)(table, indices), generate
