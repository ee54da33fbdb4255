"""One key's values over many rows, arranged so that a condition costs little for each row.

Each distinct value gets a code. A condition picks codes, by hashing or by bisection where it can,
and the rows' mask is then one lookup a row.
"""

import array
import datetime
import itertools
from collections.abc import Hashable, Iterable, Sequence
from types import NoneType
from typing import Any

import numpy as np

from colplug.errors import FilterError
from colplug.filters import values as families
from colplug.filters.keys import MISSING
from colplug.filters.lookups import CONTAINERS, ORDERINGS, SortedValues, Spellings, StringValues
from colplug.filters.tree import Condition, Operator
from colplug.filters.values import NUMBERS, PLAIN, Family, hashable
from colplug.utils.arrays import Array, GrowableArray, Mask
from colplug.utils.locks import Lock

__all__ = ["MISSING", "Column"]

_MISSING_CODE = 0
_NO_CODE = -1


class Column:
    """A dictionary-encoded column. Rows are only ever appended, and threads can share it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._row_codes = GrowableArray(np.zeros(0, np.int32))
        self._values: list[Any] = [MISSING]
        self._codes: dict[Hashable, int] = {MISSING: _MISSING_CODE}
        self._lists_holding: dict[Hashable, array.array[int]] = {}  # An item, to the lists' codes.
        self._sorted: dict[Family, SortedValues] = {}
        self._strings = StringValues(self._values, lower_case=False)
        self._lower_strings = StringValues(self._values, lower_case=True)
        self._spellings = Spellings(self._values)

    def extend(self, values: Iterable[Any]) -> None:
        """Append a row for each value."""
        with self._lock:
            codes = self._codes
            row_codes = []
            for value in values:
                nested = type(value) not in PLAIN and isinstance(value, CONTAINERS)
                code = codes.setdefault(hashable(value) if nested else value, len(codes))
                if code == len(self._values):
                    self._values.append(value)
                    if nested:
                        self._record_items(value, code)
                row_codes.append(code)
            self._row_codes.extend(np.array(row_codes, np.int32))

    def _record_items(self, items: Iterable[Any], code: int) -> None:
        for item in items:
            self._lists_holding.setdefault(hashable(item), array.array("i")).append(code)

    def sort(self) -> None:
        """Do now what the first range condition would have to."""
        with self._lock:
            present = set(map(type, self._values))
            for family, members in (
                (families.number, NUMBERS),
                (families.string, str),
                (families.moment, datetime.date),
            ):
                if any(issubclass(kind, members) for kind in present):
                    self._in_order(family)

    @property
    def holds_lists(self) -> bool:
        return bool(self._lists_holding)

    def values(self, rows: Array) -> list[Any]:
        """The values of these rows."""
        return [self._values[code] for code in self._row_codes.values[rows].tolist()]

    def present(self, size: int) -> Mask:
        """Which of the first `size` rows have a value."""
        with self._lock:
            present: Mask = self._row_codes.values[:size] != _MISSING_CODE
        return present

    def select(self, condition: Condition, size: int) -> Mask:
        """Which of the first `size` rows meet the condition."""
        with self._lock:
            row_codes = self._row_codes.values[:size]
            if condition.operator == "in":
                codes = self._equal_codes(self._wanted(condition))
                if len(codes) <= 1:  # A comparison is quicker than a lookup.
                    return row_codes == int(codes[0]) if len(codes) else np.zeros(size, bool)
                chosen = np.zeros(len(self._values), bool)
                chosen[codes] = True
            else:
                chosen = self._choose(condition)
        return chosen.take(row_codes)

    def _wanted(self, condition: Condition) -> Sequence[Any]:
        wanted: Sequence[Any] = condition.value
        return self._spellings.expand(wanted) if condition.lenient else wanted

    def _equal_codes(self, wanted: Sequence[Any]) -> Array:
        kinds = set(map(type, wanted))
        keys = wanted if kinds <= PLAIN else _hashable_set(wanted)
        found = map(self._codes.get, keys, itertools.repeat(_NO_CODE))
        codes = np.fromiter(found, np.intp, len(keys))
        codes = codes[codes != _NO_CODE]
        return np.append(codes, _MISSING_CODE) if type(None) in kinds else codes

    def _choose(self, condition: Condition) -> Mask:
        """Which distinct values meet a condition other than equality."""
        test = condition.operator
        chosen = np.zeros(len(self._values), bool)
        if test == "exists":
            chosen[_MISSING_CODE + 1 :] = True
        elif test == "single":
            values = self._values[_MISSING_CODE + 1 :]
            chosen[_MISSING_CODE + 1 :] = [
                not isinstance(v, (*CONTAINERS, NoneType)) for v in values
            ]
        elif test in ORDERINGS:
            for family, bound in _bounds(test, condition.value, lenient=condition.lenient):
                self._in_order(family).mark(test, bound, chosen)
        elif test in ("item", "any"):
            for key in _hashable_set(self._wanted(condition)) & self._lists_holding.keys():
                chosen[np.array(self._lists_holding[key], np.intp)] = True
            if test == "any":
                self._strings.mark_containing(_string_parts(condition), chosen)
            else:
                chosen[self._equal_codes(self._wanted(condition))] = True
        elif test == "other_item":
            excluded = _hashable_set([*self._wanted(condition), None, MISSING])
            for code, value in enumerate(self._values):
                items = value if isinstance(value, CONTAINERS) else [value]
                chosen[code] = not excluded.issuperset(map(hashable, items))
        else:
            strings = self._lower_strings if test == "isubstring" else self._strings
            strings.mark(test, condition.value, chosen)
        return chosen

    def _in_order(self, family: Family) -> SortedValues:
        if family not in self._sorted:
            self._sorted[family] = SortedValues(self._values, family)
        return self._sorted[family]


def _hashable_set(values: Sequence[Any]) -> set[Hashable]:
    try:
        return set(map(hashable, values))
    except (TypeError, RecursionError) as error:
        raise FilterError(f"A filter's value cannot be compared: {error}") from None


def _string_parts(condition: Condition) -> set[str]:
    """The values of an "any" condition that are looked for inside stored strings."""
    parts = {value for value in condition.value if isinstance(value, str)}
    if condition.lenient:
        parts |= {str(value) for value in condition.value if type(value) in (int, float)}
    return parts


def _bounds(ordering: Operator, bound: Any, *, lenient: bool) -> list[tuple[Family, Any]]:
    """Each family that a bound is compared with, and the bound as that family's sort key."""
    quoted = families.string(bound)
    time = _time_bound(ordering, bound)
    bounds: list[tuple[Family, Any]]
    if lenient and (number := families.lenient_number(bound)) is not None:
        bounds = [(families.lenient_number, number), (families.almost_number, quoted)]
    elif time is None:
        bounds = [(families.number, families.number(bound)), (families.string, quoted)]
    elif quoted is None or lenient:
        bounds = [
            (families.moment, time),
            (families.iso_moment, time),
            (families.almost_moment, quoted),
        ]
    else:
        bounds = [(families.moment, time), (families.string, quoted)]
    return [(family, key) for family, key in bounds if key is not None]


def _time_bound(ordering: Operator, bound: Any) -> datetime.datetime | None:
    """A bound as a time, if it is one. A date stands for its whole day."""
    time = families.parse_time(bound) or bound
    is_day = isinstance(time, datetime.date) and not isinstance(time, datetime.datetime)
    if is_day and ordering in ("gt", "lte"):
        return datetime.datetime.combine(time, datetime.time.max, datetime.UTC)
    return families.moment(time)
