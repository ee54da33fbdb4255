"""Indexes over a column's distinct values. Each is built when a condition first needs it.

They share the column's list of values, which only grows, and catch up with it when they are
used. A value's *code* is its position in that list, and `chosen` is a mask over the codes.
"""

import bisect
import datetime
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from colplug.filters.tree import Operator
from colplug.filters.values import Family, meaning
from colplug.utils.arrays import Mask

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
CONTAINERS = (list, tuple, set, frozenset, dict)

_MAX_UNSORTED = 256  # New values that are compared one by one before all are sorted again.
_PATTERN_BYTES = 20_000  # Of the parts in one regular expression, so that RE2's automaton fits.


class SortedValues:
    """The values of one family in order, so that a range is found by bisection."""

    def __init__(self, values: list[Any], family: Family) -> None:
        self._values = values
        self._family = family
        self._sort()

    def _sort(self) -> None:
        keys = list(map(self._family, self._values))
        codes = [code for code, key in enumerate(keys) if key is not None]
        codes.sort(key=keys.__getitem__)
        self._keys = [keys[code] for code in codes]
        self._codes = np.array(codes, np.intp)
        self._seen = len(keys)

    def mark(self, ordering: Operator, bound: Any, chosen: Mask) -> None:
        """Choose the values that stand in `ordering` to `bound`, a sort key of this family."""
        if len(self._values) - self._seen > _MAX_UNSORTED:
            self._sort()
        find = bisect.bisect_right if ordering in ("gt", "lte") else bisect.bisect_left
        cut = find(self._keys, bound)
        matching = self._codes[cut:] if ordering in ("gt", "gte") else self._codes[:cut]
        chosen[matching] = True
        for code in range(self._seen, len(self._values)):
            key = self._family(self._values[code])
            if key is not None and ORDERINGS[ordering](key, bound):
                chosen[code] = True


class StringValues:
    """The values that are strings, as an array that Arrow can search."""

    def __init__(self, values: list[Any], *, lower_case: bool) -> None:
        self._values = values
        self._lower_case = lower_case
        self._seen = 0
        self._codes = np.zeros(0, np.intp)
        self._strings = pa.array([], pa.large_string())

    def mark(self, test: Operator, operand: str, chosen: Mask) -> None:
        """Choose the strings that pass one of `STRING_TESTS`."""
        self._catch_up()
        if len(self._codes):
            passed = np.asarray(STRING_TESTS[test](self._strings, operand), bool)
            chosen[self._codes[passed]] = True

    def mark_containing(self, parts: Iterable[str], chosen: Mask) -> None:
        """Choose the strings that contain one of `parts`. One pass looks for thousands of them."""
        self._catch_up()
        if not len(self._codes):
            return
        for group in _pattern_groups(parts):
            if len(group) == 1:
                self.mark("substring", group[0], chosen)
            else:
                self.mark("regex", "|".join(map(re.escape, group)), chosen)

    def _catch_up(self) -> None:
        unseen = range(self._seen, len(self._values))
        codes = [code for code in unseen if isinstance(self._values[code], str)]
        if codes:
            new = [self._values[code] for code in codes]
            if self._lower_case:  # Python's lower case differs from Arrow's for a few letters.
                new = [text.lower() for text in new]
            self._strings = pa.concat_arrays([self._strings, pa.array(new, pa.large_string())])
            self._codes = np.append(self._codes, codes)
        self._seen = len(self._values)


def _pattern_groups(parts: Iterable[str]) -> Iterator[list[str]]:
    """Groups that each fit one pattern. They are sorted, as RE2 merges adjacent prefixes."""
    group: list[str] = []
    size = 0
    for part in sorted(parts):
        try:
            part_size = len(part.encode()) + 1
        except UnicodeEncodeError:  # No stored string holds half a surrogate pair.
            continue
        if group and size + part_size > _PATTERN_BYTES:
            yield group
            group = []
            size = 0
        group.append(part)
        size += part_size
    if group:
        yield group


class Spellings:
    """The values, and the items of lists, grouped by the number or time that they stand for."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values
        self._seen = 0
        self._by_meaning: dict[Hashable, set[Hashable]] = {}

    def expand(self, wanted: Sequence[Any]) -> list[Any]:
        """`wanted`, and the column's other spellings of each."""
        self._catch_up()
        expanded = list(wanted)
        for value in wanted:
            meant = meaning(value)
            spellings: Iterable[Hashable] = self._by_meaning.get(meant, ())
            if isinstance(value, str) and not isinstance(meant, datetime.datetime):
                # Two numerals that are both text may be versions or codes: "1.1" is not "1.10".
                spellings = [
                    other
                    for other in spellings
                    if not isinstance(other, str) or other.lower() == value.lower()
                ]
            expanded += spellings
        return expanded

    def _catch_up(self) -> None:
        for value in self._values[self._seen :]:
            for item in value if isinstance(value, CONTAINERS) else [value]:
                if (meant := meaning(item)) is not None:
                    self._by_meaning.setdefault(meant, set()).add(item)
        self._seen = len(self._values)
