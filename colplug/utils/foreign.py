"""Values of NumPy, pandas, Arrow and PyTorch as plain ones. It imports neither pandas nor torch."""

import inspect
import math
import sys
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa

_COMMON = frozenset({str, dict, type(None)})
_FINER_THAN_PYTHON = ("ns", "ps", "fs", "as")  # Python's times end at the microsecond.


def is_missing(value: object) -> bool:
    """Whether a value is `None`, or what a data frame holds in an empty cell, NaN included."""
    value = plain_scalar(value)
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_table(value: object) -> bool:
    """Whether a value is a data frame or the like. Iterating one gives columns, not rows."""
    columns = inspect.getattr_static(value, "columns", None)
    return columns is not None and not callable(columns)


def is_array(value: object) -> bool:
    """Whether a value is an array, a tensor, a series or the like, of any library."""
    has_items = isinstance(value, Sized) and hasattr(type(value), "__array__")
    return has_items and not isinstance(value, Mapping | np.generic) and not is_table(value)


def array_size(array: Any) -> int:
    """How many items an `is_array` value has, at all depths."""
    return math.prod(array.shape) if hasattr(array, "shape") else len(array)


def plain_scalar(value: Any) -> Any:
    """A scalar of NumPy or Arrow as Python's, and a missing one as `None`. Others are unchanged."""
    if type(value) in _COMMON:
        return value
    if isinstance(value, pa.Scalar):
        return value.as_py(maps_as_pydicts="strict")
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _plain_time(value)
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuSU":
        return value.item()
    pandas = sys.modules.get("pandas")
    if pandas is not None and any(value is getattr(pandas, name, None) for name in ("NA", "NaT")):
        return None
    return None if value is np.ma.masked else value


def _plain_time(value: Any) -> Any:
    unit, _ = np.datetime_data(value.dtype)
    if unit in _FINER_THAN_PYTHON:
        value = value.astype(f"{value.dtype.kind}8[us]")
    plain = value.item()
    return value if isinstance(plain, int) else plain  # An int is a time that Python cannot hold.


def plain_array(array: Any) -> Any:
    """An `is_array` value as a list, or as a dict if it is a series that is indexed by names.

    The items may still be foreign.
    """
    if isinstance(array, np.ndarray) and array.dtype.kind in "mM":  # tolist() can give ints.
        return list(array) if array.ndim else array[()]
    if hasattr(array, "keys") and len(array) and all(isinstance(k, str) for k in array.index):
        named = dict(array.items())
        if len(named) == len(array):
            return named
    return array.tolist() if hasattr(array, "tolist") else list(array)


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    """An array from a tensor on any device, an Arrow value, or a list or object array of rows."""
    if type(array) is np.ndarray and array.dtype != object:
        return array
    if isinstance(array, pa.Scalar):
        array = array.as_py()
    if _is_tensor(array):
        tensor = array.detach().cpu()
        if tensor.is_floating_point():  # NumPy has no bfloat16.
            tensor = tensor.float()
        return np.asarray(tensor.numpy())
    if isinstance(array, list | tuple) and any(map(_is_tensor, array)):
        array = [to_numpy(row) if _is_tensor(row) else row for row in array]
    converted = np.asarray(array)
    return np.array(converted.tolist()) if converted.dtype == object else converted


def _is_tensor(value: object) -> bool:
    return hasattr(type(value), "detach") and hasattr(type(value), "is_floating_point")
