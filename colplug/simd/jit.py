"""How kernels are compiled: without the GIL, on first use, and cached on disk."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}


@functools.cache
def _shared_sources() -> str:
    package = Path(__file__).parents[1]
    shared = "simd/*.py", "storage/codec.py", "search/postings.py"
    sources = sorted(source for pattern in shared for source in package.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


class _Cache(FunctionCache):
    """Numba's cache, made to survive damaged files and a full disk, and to follow this package.

    Numba watches only the file that defines a kernel, not the helpers compiled into it.
    """

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), _shared_sources()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None
        # Two processes that save different signatures at once can cross their files.
        return compiled if compiled and compiled.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


def kernel(function: F, *, nogil: bool = True) -> F:
    """Compile a function that Python calls."""
    dispatcher = numba.njit(**_OPTIONS | {"nogil": nogil})(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = _Cache(function)
    return cast("F", dispatcher)


def brief_kernel(function: F) -> F:
    """One that keeps the GIL, as handing it to another thread and back would take longer."""
    return kernel(function, nogil=False)


def helper(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(
        "F", numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    )


def inline(function: F) -> F:
    """Compile a small helper into each of its callers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast("F", numba.njit(**options, **_OPTIONS)(function))
