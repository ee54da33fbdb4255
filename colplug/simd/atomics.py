"""Operations on int64 counters that several threads' kernels share.

A thread that sees a counter's new value also sees all that its writer had stored before it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from colplug.simd.features import IS_ARM, IS_X86
from colplug.simd.vector import call_intrinsic, instruction

_WHOLE_SYSTEM = 15  # The scope of an Arm barrier.


def _read_and_change(operation: str) -> Callable[..., Any]:
    """An operation that takes a pointer and a value, and returns what the counter was before."""

    @instruction
    def apply(_: Any, counter: Any, _value: Any) -> Any:
        def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.atomic_rmw(operation, *arguments, "acq_rel")

        return types.int64(counter, types.int64), generate

    return apply


fetch_and_add = _read_and_change("add")
fetch_and_raise = _read_and_change("max")


@instruction
def read_counter(_: Any, counter: Any) -> Any:
    """The value at a pointer, read afresh each time."""

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", align=8)

    return types.int64(counter), generate


@instruction
def pause(_: Any) -> Any:
    """Idle for some tens of nanoseconds, so that a waiting loop leaves the core to its twin."""

    def generate(_context: Any, builder: Any, *_: Any) -> None:
        if IS_X86:
            call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            scope = ir.IntType(32)(_WHOLE_SYSTEM)
            call_intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), scope)

    return types.void(), generate
