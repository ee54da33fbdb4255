"""How kernels are compiled: without the GIL, on first use, and cached on disk."""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import OmittedArg
from numba.core.registry import CPUDispatcher

from colplug.simd.kernel_cache import KernelCache

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class Kernel(CPUDispatcher):
    """Numba's compiled function, with one compilation for writable and read-only arrays alike.

    Whether an array is mapped from a file depends on a table's size and history. Numba would
    compile a kernel again for each mix of the two kinds, and no server could be prepared for all.
    The price is that nothing stops a kernel from writing to an array that is read-only.
    """

    def __init__(self, function: Callable[..., Any], *, nogil: bool) -> None:
        super().__init__(function, targetoptions=_OPTIONS | {"nopython": True, "nogil": nogil})
        self._cache = KernelCache(function)
        self._with_read_only: set[tuple[Any, ...]] = set()

    def _compile_for_args(self, *arguments: Any) -> Any:
        """Numba calls this when Python passes a combination of types for the first time."""
        given = tuple(map(self._type_of, arguments))
        compiled_for = tuple(map(_writable, given))
        with global_compiler_lock:
            entry_point = self.compile(compiled_for)
            if given != compiled_for and given not in self._with_read_only:
                self._with_read_only.add(given)
                self._insert([kind._code for kind in given], entry_point, False)
        return entry_point

    def _type_of(self, argument: Any) -> Any:
        if isinstance(argument, OmittedArg):
            return types.Omitted(argument.value)
        return self.typeof_pyval(argument)


def _writable(kind: Any) -> Any:
    """The same Numba type, with each array in it writable."""
    if isinstance(kind, types.Array):
        return kind.copy(readonly=False)
    if isinstance(kind, types.BaseTuple):
        named_tuple = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types(list(map(_writable, kind)), named_tuple)
    return kind


def kernel[F: Callable[..., Any]](function: F, *, nogil: bool = True) -> F:
    """Compile a function that Python calls."""
    return cast("F", Kernel(function, nogil=nogil))


def brief_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that keeps the GIL, as handing it over and back would take longer."""
    return kernel(function, nogil=False)


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call."""
    return cast("F", numba.njit(**_NO_WRAPPERS, **_OPTIONS)(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small helper into each of its callers."""
    return cast("F", numba.njit(forceinline=True, **_NO_WRAPPERS, **_OPTIONS)(function))
