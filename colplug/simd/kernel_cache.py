"""Compiled kernels on disk, found by what went into them, so that the files can be moved.

One file holds one kernel for one set of argument types: `kernels/CPU/NAME-DIGEST`. A file never
changes, so processes need no lock, and a read-only folder serves as well as any other.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import xxhash
from llvmlite import binding as llvm
from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from colplug.simd.sources import source_digest
from colplug.utils.cache_folders import cache_folders

logger = logging.getLogger(__name__)

_FOLDER = "kernels"
_COMPILERS = f"{sys.implementation.cache_tag} {numba.__version__} {llvmlite.__version__}"
_CHECKSUM_BYTES = 8
_DIGEST_CHARACTERS = 20

_used: set[Path] = set()  # The files that this process has loaded or compiled, within `_FOLDER`.


class KernelCache(NullCache):
    """Takes the place of Numba's cache for one kernel.

    That one is tied to the path of the source, needs a folder that it can write to, and does not
    notice when a helper in another file changes.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled kernel, or `None` if no folder holds a sound copy."""
        file = self._file(signature, context)
        if (pickled := _find(file)) is not None:
            _used.add(file)
            return _rebuild(context, pickled)
        _explain_slow_start(cache_folders()[0], file.parent.name)
        logger.debug("Compiling the kernel %s for %s.", self._function.__qualname__, signature)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Save the kernel in the first folder that can take it."""
        if compiled.library.has_dynamic_globals:  # It holds addresses within this process.
            return
        file = self._file(signature, compiled.target_context)
        _used.add(file)
        *parts, environments = compiled._reduce()
        # Each callee has one, which holds its Python constants. Unpickling it imports the callee's
        # module, and for some of Numba's that means SciPy, so the empty ones are left out.
        pickled = serialize.dumps((*parts, tuple(each for each in environments if each.consts)))
        for folder in _folders():
            with contextlib.suppress(OSError):
                _write(folder / file, pickled)
                return

    @functools.cached_property
    def _source_digest(self) -> str:
        """Taken on first use, when the helpers below the kernel exist."""
        return source_digest(self._function)

    def _file(self, signature: Any, context: Any) -> Path:
        function = self._function
        triple, cpu, features = context.codegen().magic_tuple()
        place = f"{function.__module__} {function.__qualname__} {function.__code__.co_firstlineno}"
        digest = _digest(_COMPILERS, place, self._source_digest, *map(_describe, signature))
        return Path(f"{cpu}-{_digest(triple, features)}", f"{function.__name__}-{digest}")


def _rebuild(context: Any, pickled: bytes) -> Any:
    """Load a kernel's machine code.

    Numba's own cache would first import all of its compiler, and then parse the kernel's bitcode,
    which only the compiling of a caller needs. A stub with the entry point stands in for it.
    """
    rtsys.initialize(context)
    (name, kind, (machine_code, bitcode)), description, *rest = pickle.loads(pickled)
    entry_point = description.llvm_cpython_wrapper_name
    stub = llvm.parse_assembly(f'define void @"{entry_point}"() {{ ret void }}').as_bitcode()
    compiled = CompileResult._rebuild(
        context, (name, kind, (machine_code, stub)), description, *rest
    )
    compiled.library._get_module_for_linking = functools.cache(lambda: llvm.parse_bitcode(bitcode))
    return compiled


def copy_used_kernels(folder: Path) -> int:
    """Put the kernels that this process has used in another cache folder. Returns how many."""
    for file in sorted(_used):
        if (pickled := _find(file)) is None:
            raise OSError(f"The kernels could not be kept in {_folders()[0]}. Set COLPLUG_CACHE.")
        _write(folder / _FOLDER / file, pickled)
    return len(_used)


def _folders() -> list[Path]:
    """Where kernels are looked for, in order."""
    numbas = [Path(numba.config.CACHE_DIR)] if numba.config.CACHE_DIR else []
    return [folder / _FOLDER for folder in (*numbas, *cache_folders())]


def _describe(kind: Any) -> str:
    """A Numba type in full. Its own name leaves out the fields of a named tuple."""
    if isinstance(kind, types.BaseTuple):
        return f"{kind} {getattr(kind, 'fields', ())} {list(map(_describe, kind))}"
    return str(kind)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _find(file: Path) -> bytes | None:
    """The pickled kernel, from the first folder that has it undamaged."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            contents = (folder / file).read_bytes()
            checksum, pickled = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_64_digest(pickled):
                return pickled
    return None


def _write(path: Path, pickled: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(xxhash.xxh3_64_digest(pickled) + pickled)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _explain_slow_start(folder: Path, cpu: str) -> None:
    """Say once why a kernel is compiled, if the cache folder was meant to have it."""
    cpus = sorted(path.name for path in folder.glob(f"{_FOLDER}/*"))
    if cpus and cpu not in cpus:
        logger.warning(
            "The kernels in %s are for another CPU (%s), so they are compiled again for this one "
            "(%s). To spare that, run `colplug prepare` on this kind of CPU.",
            *(folder, ", ".join(cpus), cpu),
        )
    elif cpus and not os.access(folder, os.W_OK):
        logger.warning(
            "A kernel is missing from %s, so it is compiled now. Run `colplug prepare` again with "
            "the versions of colplug, Numba and Python that serve.",
            folder,
        )
