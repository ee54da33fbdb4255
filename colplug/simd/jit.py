"""How kernels are compiled: without the GIL, on first use, and cached on disk."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

from colplug.simd.sources import source_digest

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _KernelCache(FunctionCache):
    """Numba's cache, made to follow a kernel's helpers and to survive damage and a full disk.

    Numba watches only the file that defines a kernel, not the helpers compiled into it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        del self._cache_file  # Chosen on first use, when the helpers below the kernel exist.

    @functools.cached_property
    def _cache_file(self) -> Any:
        digest = source_digest(self._py_func)
        return IndexDataCacheFile(self._cache_path, f"{self._impl.filename_base}-{digest}", digest)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception:  # A damaged file can raise almost anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None
        # Two processes that save different signatures at once can cross their files.
        return compiled if compiled and compiled.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


def kernel[F: Callable[..., Any]](function: F, *, nogil: bool = True) -> F:
    """Compile a function that Python calls."""
    dispatcher = numba.njit(**_OPTIONS | {"nogil": nogil})(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = _KernelCache(function)
    return cast("F", dispatcher)


def brief_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that keeps the GIL, as handing it over and back would take longer."""
    return kernel(function, nogil=False)


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call."""
    return cast("F", numba.njit(**_NO_WRAPPERS, **_OPTIONS)(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small helper into each of its callers."""
    return cast("F", numba.njit(forceinline=True, **_NO_WRAPPERS, **_OPTIONS)(function))
