"""The operators of a dict filter, each as the tree that it stands for."""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from colplug import limits
from colplug.errors import FilterError
from colplug.filters.dialects import operator_advice
from colplug.filters.lookups import ORDERINGS, STRING_TESTS
from colplug.filters.size import FilterSize
from colplug.filters.tree import TUPLE_OPERATORS, And, Condition, Field, Filter, Not, Operator
from colplug.filters.values import PLAIN, is_list, is_ordered
from colplug.storage import metadata
from colplug.utils import foreign

_MakeCondition = Callable[[Operator, Any], Filter]
_MakeTree = Callable[[_MakeCondition, Any], Filter]


def as_tuple(value: Any) -> tuple[Any, ...]:
    """The items of an operand that must be a list."""
    if foreign.is_array(value):
        value = foreign.plain_array(value)
        value = list(value.values()) if isinstance(value, dict) else value
    if not is_list(value):
        raise FilterError(f"expected a list, not {value!r:.60}")
    return tuple(value)


def _between(make: _MakeCondition, value: Any) -> Filter:
    bounds = as_tuple(value)
    if len(bounds) != 2:
        raise FilterError(f"expected [lowest, highest], not {value!r:.60}")
    return And((make("gte", bounds[0]), make("lte", bounds[1])))


def _contains_all(make: _MakeCondition, value: Any) -> Filter:
    has_value = Not(make("in", (None,)))
    return And((has_value, *(make("any", (item,)) for item in as_tuple(value))))


def _negated_unless(wanted: Any, tree: Filter) -> Filter:
    if not isinstance(wanted, int | np.bool_) or wanted not in (True, False):
        raise FilterError(f"expected true or false, not {wanted!r:.60}")
    return tree if wanted else Not(tree)


def _direct(operator: Operator) -> _MakeTree:
    return lambda make, value: make(operator, value)


OPERATORS: dict[str, _MakeTree] = {
    "$eq": lambda make, value: make("in", (value,)),
    "$ne": lambda make, value: Not(make("in", (value,))),
    "$neq": lambda make, value: Not(make("in", (value,))),
    "$in": lambda make, value: make("in", as_tuple(value)),
    "$nin": lambda make, value: Not(make("in", as_tuple(value))),
    **{f"${name}": _direct(name) for name in (*ORDERINGS, *STRING_TESTS)},
    "$between": _between,
    "$contains": lambda make, value: make("any", (value,)),
    "$not_contains": lambda make, value: Not(make("any", (value,))),
    "$not_regex": lambda make, value: Not(make("regex", value)),
    "$any": lambda make, value: make("any", as_tuple(value)),
    "$all": _contains_all,
    "$exists": lambda make, value: _negated_unless(value, make("exists", None)),
    "$empty": lambda make, value: _negated_unless(value, make("in", (None, "", []))),
}


def compare(key: str, operator: str, value: Any, field: Field = "metadata") -> Filter:
    """The tree for one of `OPERATORS`. Here `key` is a metadata key even if it starts with $."""
    if operator not in OPERATORS:
        advice = operator_advice(key, operator) or f"Use one of {', '.join(OPERATORS)}."
        raise FilterError(f"Unknown filter operator {operator!r} on {key!r}. {advice}")
    FilterSize().add_values(value)

    def make(test: Operator, operand: Any) -> Filter:
        return Condition(_repaired(key), test, as_stored(operand), field)

    try:
        return OPERATORS[operator](make, value)
    except FilterError as error:
        raise FilterError(f"{operator} on {key!r}: {error}.") from None


def as_stored(value: Any) -> Any:
    """What a value would come back from a table as: an enum its value, an array a list.

    One that cannot be stored is refused, since "not equal" to it would match everything.
    """
    if type(value) in PLAIN:
        return _repaired(value)
    if type(value) is tuple and PLAIN.issuperset(map(type, value)):
        return tuple(map(_repaired, value))
    try:
        return metadata.load(metadata.dump({"value": value}, "such a value"))["value"]
    except (TypeError, ValueError) as error:
        raise FilterError(str(error).rstrip(".")) from None


class RepairedText(str):
    """A filter's string in which half a surrogate pair became U+FFFD, as it does when stored."""


def _repaired(value: Any) -> Any:
    if type(value) is not str or value.isascii():
        return value
    cleaned = limits.replace_surrogates(value)
    return value if cleaned == value else RepairedText(cleaned)


def check_condition(condition: Condition) -> None:
    """Refuse a condition whose value does not suit its operator."""
    operator = condition.operator
    value = condition.value
    where = f"${operator} on {condition.key!r}"
    if not isinstance(condition.key, str):
        raise FilterError(f"A filter's keys are strings, not {condition.key!r:.60}.")
    if operator not in get_args(Operator):
        raise FilterError(f"Unknown filter operator {where}.")
    if condition.field not in get_args(Field):
        raise FilterError(f"{where} tests the unknown field {condition.field!r}.")
    if operator in TUPLE_OPERATORS and not isinstance(value, tuple | list):
        raise FilterError(f"{where} takes a tuple of values, not {value!r:.60}.")
    if operator in ORDERINGS and not is_ordered(value):
        raise FilterError(f"{where} takes a number, a string or a date, not {value!r:.60}.")
    if operator in STRING_TESTS:
        try:
            limits.check_text(value, "its value", limits.QUERY_CHARACTERS)
            STRING_TESTS[operator](pa.array([""]), value)  # This compiles a pattern.
        except (TypeError, ValueError) as error:
            raise FilterError(f"{where}: {error}") from None
