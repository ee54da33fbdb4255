"""How stored values are hashed, and the families within which they can be ordered.

A *family* is a function that gives a value's sort key, or `None` for a value outside it.
"""

import datetime
import decimal
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from colplug.utils import foreign

PLAIN = frozenset({str, int, float, bool, type(None)})
NUMBERS = (int, float, decimal.Decimal)
type Family = Callable[[Any], Any]

_NUMERAL = re.compile(r"[+-]?(\d{1,100}(\.\d{0,100})?|\.\d{1,100})([eE][+-]?\d{1,2})?", re.ASCII)
_BOOLEANS = {"true": True, "false": False}
_DATE_LENGTH = len("2024-03-01")


def hashable(value: Any) -> Hashable:
    """A key that is equal for two values exactly when they are."""
    if type(value) in PLAIN:
        return value  # type: ignore[no-any-return]
    if isinstance(value, list | tuple):
        return isinstance(value, list), *map(hashable, value)
    if isinstance(value, Mapping):
        return None, frozenset((key, hashable(item)) for key, item in value.items())
    return frozenset(value) if isinstance(value, set) else value


def is_list(value: Any) -> bool:
    """Whether a filter reads a value as several values."""
    if type(value) in PLAIN:
        return False
    return isinstance(value, list | tuple | set | frozenset | range) or foreign.is_array(value)


def is_ordered(value: Any) -> bool:
    return isinstance(value, (*NUMBERS, str, datetime.date))


def parse_time(value: Any) -> datetime.date | None:
    """The date or datetime that an ISO string spells, or `None` for any other value."""
    if not isinstance(value, str) or value[4:5] != "-":
        return None
    kind = datetime.date if len(value) == _DATE_LENGTH else datetime.datetime
    try:
        return kind.fromisoformat(value)
    except ValueError:
        return None


def number(value: Any) -> Any:
    """The family of numbers. NaN has no place in an order."""
    if isinstance(value, decimal.Decimal):
        return None if value.is_nan() else value
    return value if isinstance(value, NUMBERS) and value == value else None  # noqa: PLR0124


def string(value: Any) -> str | None:
    """The family of strings."""
    return value if isinstance(value, str) else None


def moment(value: Any) -> datetime.datetime | None:
    """The family of times. A date counts as its midnight, and a time with no zone as UTC."""
    if isinstance(value, datetime.datetime):
        return value if value.tzinfo else value.replace(tzinfo=datetime.UTC)
    if isinstance(value, datetime.date):
        return datetime.datetime.combine(value, datetime.time.min, datetime.UTC)
    return None


def iso_moment(value: Any) -> datetime.datetime | None:
    """The family of strings that spell a time."""
    return moment(parse_time(value))


def lenient_number(value: Any) -> int | float | None:
    """The family of numbers and booleans, quoted or not. A `Decimal` is read as in JSON."""
    if isinstance(value, decimal.Decimal):
        value = str(value)
    if not isinstance(value, str):
        return number(value)  # type: ignore[no-any-return]
    text = value.strip()
    if not _NUMERAL.fullmatch(text):
        return _BOOLEANS.get(text.lower())
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def almost_number(value: Any) -> str | None:
    """The family of strings that start with a digit but are not numbers, such as "2024-03"."""
    return value if _starts_with_digit(value) and lenient_number(value) is None else None


def almost_moment(value: Any) -> str | None:
    """The family of strings that start with a digit but are not times, such as "2024"."""
    return value if _starts_with_digit(value) and parse_time(value) is None else None


def _starts_with_digit(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isdigit()


def meaning(value: Any) -> Hashable:
    """The number or time that a value stands for, however it is spelled; otherwise `None`."""
    as_number = lenient_number(value)
    if as_number is not None:
        return as_number
    return moment(value) or iso_moment(value)
