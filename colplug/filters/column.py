"""One key's values over many rows, arranged so that a condition costs little for each row.

Each distinct value gets a code. A condition picks codes, by hashing or by bisection where it can,
and the rows' mask is then one lookup a row.
"""

import array
import bisect
import datetime
import decimal
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from colplug.errors import FilterError
from colplug.filters.tree import Condition, Operator
from colplug.utils.arrays import Array, GrowableArray, Mask

MISSING = object()
PLAIN = frozenset({str, int, float, bool, type(None)})
ORDERINGS: dict[Operator, Callable[[Any, Any], bool]] = {
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}
STRING_TESTS: dict[Operator, Callable[[pa.Array, str], pa.Array]] = {
    "substring": pc.match_substring,
    "isubstring": lambda lowered, part: pc.match_substring(lowered, part.lower()),
    "like": pc.match_like,
    "ilike": lambda strings, pattern: pc.match_like(strings, pattern, ignore_case=True),
    "regex": pc.match_substring_regex,  # RE2, whose time is linear for every pattern.
}
_NUMBERS = (int, float, decimal.Decimal)
_CONTAINERS = (list, tuple, set, frozenset, dict)
_UNSORTED = 256  # New values that are compared one by one before all are sorted again.


def match_strings(test: Operator, value: str, strings: pa.Array) -> Mask:
    found: Mask = np.asarray(STRING_TESTS[test](strings, value), bool)
    return found


def is_ordered(value: Any) -> bool:
    return isinstance(value, (*_NUMBERS, str, datetime.date))


def _hashable(value: Any) -> Hashable:
    """A key that is equal for two values exactly when they are."""
    if type(value) in PLAIN:
        return value  # type: ignore[no-any-return]
    if isinstance(value, list | tuple):
        return isinstance(value, list), *map(_hashable, value)
    if isinstance(value, Mapping):
        return None, frozenset((key, _hashable(item)) for key, item in value.items())
    return frozenset(value) if isinstance(value, set) else value


def _number(value: Any) -> Any:
    usable = isinstance(value, _NUMBERS) and value == value  # noqa: PLR0124
    return value if usable else None


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _time(value: Any) -> datetime.datetime | None:
    """A date counts as its midnight, and a time with no zone as UTC."""
    if isinstance(value, datetime.datetime):
        return value if value.tzinfo else value.replace(tzinfo=datetime.UTC)
    if isinstance(value, datetime.date):
        return datetime.datetime.combine(value, datetime.time.min, datetime.UTC)
    return None


def parse_time(value: Any) -> datetime.date | None:
    if not isinstance(value, str) or value[4:5] != "-":
        return None
    try:
        return (datetime.date if len(value) == 10 else datetime.datetime).fromisoformat(value)
    except ValueError:
        return None


def _iso_time(value: Any) -> datetime.datetime | None:
    return _time(parse_time(value))


class _Order:
    """The distinct values of one family, sorted. `key` gives `None` for any other value."""

    def __init__(self, values: list[Any], key: Callable[[Any], Any]) -> None:
        self._values, self._key = values, key
        self._sort()

    def _sort(self) -> None:
        keys = list(map(self._key, self._values))
        codes = [code for code, key in enumerate(keys) if key is not None]
        codes.sort(key=keys.__getitem__)
        self._keys, self._codes = [keys[code] for code in codes], np.array(codes, np.intp)
        self._sorted = len(keys)

    def mark(self, ordering: Operator, bound: Any, chosen: Mask) -> None:
        if len(self._values) - self._sorted > _UNSORTED:
            self._sort()
        find = bisect.bisect_right if ordering in ("gt", "lte") else bisect.bisect_left
        cut = find(self._keys, bound)
        chosen[self._codes[cut:] if ordering in ("gt", "gte") else self._codes[:cut]] = True
        for code in range(self._sorted, len(self._values)):
            key = self._key(self._values[code])
            if key is not None and ORDERINGS[ordering](key, bound):
                chosen[code] = True


class _Strings:
    """The distinct values that are strings, in the form that Arrow searches."""

    def __init__(self, values: list[Any], lower: bool) -> None:
        self._values, self._lower, self._seen = values, lower, 0
        self._codes, self._strings = np.zeros(0, np.intp), pa.array([], pa.large_string())

    def mark(self, test: Operator, value: str, chosen: Mask) -> None:
        values = self._values
        if codes := [i for i in range(self._seen, len(values)) if isinstance(values[i], str)]:
            # Python's lower case differs from Arrow's for a few letters.
            new = [values[code].lower() if self._lower else values[code] for code in codes]
            self._strings = pa.concat_arrays([self._strings, pa.array(new, pa.large_string())])
            self._codes = np.append(self._codes, codes)
        self._seen = len(values)
        if len(self._codes):
            chosen[self._codes[match_strings(test, value, self._strings)]] = True


class Column:
    """Rows are only ever appended. Threads can share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows = GrowableArray(np.zeros(0, np.int32))
        self._values: list[Any] = [MISSING]
        self._codes: dict[Hashable, int] = {MISSING: 0}
        self._members: dict[Hashable, array.array[int]] = {}  # An item, to the lists that have it.
        self._orders: dict[Callable[[Any], Any], _Order] = {}
        self._strings = [_Strings(self._values, lower) for lower in (False, True)]

    def extend(self, values: Iterable[Any]) -> None:
        with self._lock:
            codes, rows = self._codes, []
            for value in values:
                nested = type(value) not in PLAIN and isinstance(value, _CONTAINERS)
                code = codes.setdefault(_hashable(value) if nested else value, len(codes))
                if code == len(self._values):
                    self._values.append(value)
                    for item in value if nested else ():
                        self._members.setdefault(_hashable(item), array.array("i")).append(code)
                rows.append(code)
            self._rows.extend(np.array(rows, np.int32))

    def sort(self) -> None:
        """Do now what the first range condition would have to."""
        with self._lock:
            kinds = set(map(type, self._values))
            for key, family in ((_number, _NUMBERS), (_string, str), (_time, datetime.date)):
                if any(issubclass(kind, family) for kind in kinds):
                    self._order(key)

    def values(self, rows: Array) -> list[Any]:
        return [self._values[code] for code in self._rows.values[rows].tolist()]

    def select(self, condition: Condition, size: int) -> Mask:
        """Which of the first `size` rows meet the condition."""
        with self._lock:
            rows = self._rows.values[:size]
            if condition.operator == "in" and len(codes := self._equal(condition.value)) <= 1:
                return rows == int(codes[0]) if len(codes) else np.zeros(size, bool)
            chosen = np.zeros(len(self._values), bool)
            if condition.operator == "in":
                chosen[codes] = True
            else:
                self._mark(condition.operator, condition.value, chosen)
        return chosen.take(rows)

    def _equal(self, values: Sequence[Any]) -> Array:
        kinds = set(map(type, values))
        keys = values if kinds <= PLAIN else self._keys(values)
        codes = np.fromiter(map(self._codes.get, keys, itertools.repeat(-1)), np.intp, len(keys))
        return np.append(codes[codes >= 0], 0) if type(None) in kinds else codes[codes >= 0]

    @staticmethod
    def _keys(values: Sequence[Any]) -> set[Hashable]:
        try:
            return {v if type(v) in (str, int) else _hashable(v) for v in values}
        except (TypeError, RecursionError) as error:
            raise FilterError(f"A filter's value cannot be compared: {error}") from None

    def _mark(self, test: Operator, value: Any, chosen: Mask) -> None:
        if test == "exists":
            chosen[1:] = True
        elif test in ORDERINGS:
            self._mark_range(test, value, chosen)
        elif test == "any":
            for key in self._keys(value):
                chosen[np.array(self._members.get(key, ()), np.intp)] = True
                if isinstance(key, str) and key.encode(errors="ignore").decode() == key:
                    self._mark("substring", key, chosen)
        else:
            self._strings[test == "isubstring"].mark(test, value, chosen)

    def _mark_range(self, ordering: Operator, bound: Any, chosen: Mask) -> None:
        """Times are compared with ISO strings too, whichever of the two is stored."""
        for key in (_number, _string):
            if key(bound) is not None:
                self._order(key).mark(ordering, bound, chosen)
        day = parse_time(bound) or bound
        if (moment := _time(day)) is not None:
            if not isinstance(day, datetime.datetime) and ordering in ("gt", "lte"):
                moment = datetime.datetime.combine(day, datetime.time.max, datetime.UTC)
            for family in (_time,) if isinstance(bound, str) else (_time, _iso_time):
                self._order(family).mark(ordering, moment, chosen)

    def _order(self, key: Callable[[Any], Any]) -> _Order:
        if key not in self._orders:
            self._orders[key] = _Order(self._values, key)
        return self._orders[key]
