"""Finds all that is compiled into a kernel, so that a change to any of it compiles it again."""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_CONSTANTS = (int, float, str, tuple, np.generic)
_DIGEST_CHARACTERS = 16


def source_digest(kernel: Callable[..., Any]) -> str:
    """A hash of the files that define a kernel and its helpers, and of the constants they read."""
    files = {__file__, str(Path(__file__).with_name("jit.py"))}  # It holds the compiler's options.
    constants: set[str] = set()
    seen = {kernel}
    waiting = [kernel]
    while waiting:
        function = waiting.pop()
        files.add(function.__code__.co_filename)
        for name, value in _values_read_by(function):
            if isinstance(value, np.ndarray):
                constants.add(f"{name} = {value.dtype} {value.tolist()}")
            elif isinstance(value, _CONSTANTS):
                constants.add(f"{name} = {value!r}")
            elif isinstance(value, type) and issubclass(value, tuple):
                constants.add(f"{name} = {getattr(value, '_fields', ())}")
            elif (helper := _compiled_function(value)) and helper not in seen:
                seen.add(helper)
                waiting.append(helper)
    parts = sorted([*map(_file_digest, files), *constants])
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _values_read_by(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """The outer values that a function names, directly or as attributes of a module."""
    yield from inspect.getclosurevars(function).nonlocals.items() if function.__closure__ else ()
    names = set(_names(function.__code__))
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        yield name, value
        if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] != "numpy":
            for attribute in names & vars(value).keys():
                yield f"{name}.{attribute}", vars(value)[attribute]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _compiled_function(value: Any) -> Callable[..., Any] | None:
    """The Python function behind a Numba helper or intrinsic, or one that writes code for them."""
    if inspect.isfunction(value) and value.__module__.startswith("colplug."):
        return value
    function = getattr(value, "__wrapped__", None)
    return function if inspect.isfunction(function) else None


@functools.cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
