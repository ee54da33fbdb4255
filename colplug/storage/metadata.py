"""Metadata as standard JSON that comes back exactly as given. Nothing is ever unpickled.

A value that JSON lacks is written as `{"$colplug": [type name, a JSON form of the value]}`.
Enums, and the scalars and arrays of NumPy, pandas, Arrow and PyTorch, become plain values first.
"""

import base64
import datetime
import decimal
import enum
import math
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from colplug import limits
from colplug.utils import foreign

_TAG = "$colplug"
_JSON_TYPES = frozenset({str, int, float, bool, type(None), list, dict})
_SIZED = (bytes, dict, frozenset, list, set, tuple)
_INT64_LIMIT = 2**63  # JSON readers lose the digits of larger integers.


class _Form(NamedTuple):
    """How one type that JSON lacks is written and read."""

    kind: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _write_datetime(moment: datetime.datetime) -> list[str | None]:
    return [moment.isoformat(), getattr(moment.tzinfo, "key", None)]


def _read_datetime(saved: list[Any]) -> datetime.datetime:
    text, zone = saved
    moment = datetime.datetime.fromisoformat(text)
    try:
        return moment.astimezone(zoneinfo.ZoneInfo(zone)) if zone else moment
    except zoneinfo.ZoneInfoNotFoundError:  # The offset is still right.
        return moment


_FORMS = {  # A subclass comes before its base.
    "int": _Form(int, hex, lambda saved: int(saved, 16)),
    "float": _Form(float, lambda value: repr(float(value)), float),
    "datetime": _Form(datetime.datetime, _write_datetime, _read_datetime),
    "date": _Form(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _Form(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": _Form(
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda saved: datetime.timedelta(*saved),
    ),
    "decimal": _Form(decimal.Decimal, str, decimal.Decimal),
    "uuid": _Form(uuid.UUID, str, uuid.UUID),
    "path": _Form(pathlib.Path, str, pathlib.Path),
    "bytes": _Form(bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "tuple": _Form(tuple, list, tuple),
    "set": _Form(set, list, set),
    "frozenset": _Form(frozenset, list, frozenset),
    "dict": _Form(Mapping, lambda value: [list(item) for item in value.items()], dict),
}


def dump(metadata: object, what: str) -> str:
    """Metadata as it is stored. `what` names it in an error.

    It can also be one row of a table: a pandas series, or an Arrow struct.
    """
    writer = _Writer()
    try:
        fields = writer.native(metadata)
        if isinstance(fields, Mapping) and all(isinstance(key, str) for key in fields):
            return orjson.dumps(writer.to_json(fields, "", 0)).decode() if fields else "{}"
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what} cannot be stored: {error}") from None
    raise TypeError(f"{what} must be a dict with string keys, not {metadata!r:.80}.")


def load(saved: str) -> dict[str, Any]:
    """The metadata that `dump` was given."""
    if saved == "{}":
        return {}
    metadata: dict[str, Any] = orjson.loads(saved)
    return _restore(metadata) if _TAG in saved else metadata


def load_key(saved: str, key: str, default: Any) -> Any:
    """`load(saved).get(key, default)`, without restoring the other keys' values."""
    metadata = orjson.loads(saved)
    if _TAG in metadata:
        return _restore(metadata).get(key, default)
    value = metadata.get(key, default)
    return _restore(value) if type(value) in (list, dict) and _TAG in saved else value


def with_sorted_keys(saved: str) -> bytes:
    """Stored metadata in a form that does not depend on the order of its keys."""
    return orjson.dumps(orjson.loads(saved), option=orjson.OPT_SORT_KEYS)


class _Writer:
    """Turns one passage's metadata into JSON's types.

    It counts as it goes, so that a huge or circular structure is refused at once.
    """

    def __init__(self) -> None:
        self._room = limits.METADATA_CHARACTERS

    def native(self, value: Any) -> Any:
        """An enum, or another library's value, as one of Python's own. Items stay as they are."""
        if type(value) in _JSON_TYPES:
            return value
        if isinstance(value, enum.Enum):
            value = value.value
        value = foreign.plain_scalar(value)
        if not foreign.is_array(value):
            return value
        self._check_room(foreign.array_size(value))
        return foreign.plain_scalar(foreign.plain_array(value))  # It may have no dimensions.

    def to_json(self, value: Any, key: str, depth: int) -> Any:
        """`value` in JSON's types. `key` is the nearest key above it, for errors."""
        value = self.native(value)
        self._room -= 1 + (len(value) if isinstance(value, str) else 0)
        self._check_room(len(value) if isinstance(value, _SIZED) else 0)
        if depth > limits.METADATA_DEPTH:
            raise ValueError(f"{key!r} is nested over {limits.METADATA_DEPTH} deep, or circular.")
        if isinstance(value, str):
            return limits.replace_surrogates(value)
        if value is None or (isinstance(value, int) and -_INT64_LIMIT <= value < _INT64_LIMIT):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if isinstance(value, list):
            return [self.to_json(item, key, depth + 1) for item in value]
        if isinstance(value, Mapping) and all(type(name) is str and name != _TAG for name in value):
            return self._object(value, depth)
        return self._tagged(value, key, depth)

    def _object(self, mapping: Mapping[str, Any], depth: int) -> dict[str, Any]:
        fields = {
            self.to_json(key, key, depth): self.to_json(value, key, depth + 1)
            for key, value in mapping.items()
        }
        if len(fields) < len(mapping):
            raise ValueError("two of its keys differ only in a lone surrogate.")
        return fields

    def _tagged(self, value: Any, key: str, depth: int) -> dict[str, Any]:
        for name, form in _FORMS.items():
            if isinstance(value, form.kind):
                saved = {_TAG: [name, self.to_json(form.write(value), key, depth)]}
                _check_readable(saved, f"the {type(value).__name__} at {key!r}")
                return saved
        raise TypeError(f"{key!r} holds a {type(value).__name__}. Convert it to a plain value.")

    def _check_room(self, needed: int) -> None:
        if needed > self._room:
            raise ValueError(f"it is over the limit of {limits.METADATA_CHARACTERS:,} characters.")


def _check_readable(saved: Any, what: str) -> None:
    """Refuse a value that cannot be read back, as it would fail every later read of its row."""
    try:
        _restore(saved)
    except ArithmeticError, OSError, TypeError, ValueError:
        raise ValueError(f"{what} could not be read back. Convert it to a plain value.") from None


def _restore(value: Any) -> Any:
    if isinstance(value, list):
        return [_restore(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG in value:
        name, saved = value[_TAG]
        return _FORMS[name].read(_restore(saved))
    return {key: _restore(item) for key, item in value.items()}
