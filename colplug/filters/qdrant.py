"""Qdrant's filters, as the dicts of its REST API, with the meaning that Qdrant gives them."""

from collections.abc import Callable, Mapping
from typing import Any

from colplug.errors import FilterError
from colplug.filters.operators import as_stored, as_tuple, compare
from colplug.filters.size import FilterSize
from colplug.filters.tree import And, Condition, Field, Filter, Not, Or, joined

_CLAUSES = frozenset({"must", "should", "must_not", "min_should"})
_FIELD_TESTS = frozenset(
    {"match", "range", "values_count", "geo_bounding_box", "geo_radius", "geo_polygon"}
)
_OTHER_TESTS = frozenset({"is_empty", "is_null", "has_id", "has_vector", "nested"})
_NODES_PER_GROUP = 5  # An And, and what its clauses add.


def is_qdrant(given: Mapping[Any, Any]) -> bool:
    """Whether a dict is Qdrant's, and not a test of a metadata key such as "must"."""
    if "key" in given:
        return any(_is_foreign_dict(given.get(name)) for name in _FIELD_TESTS)
    if not _CLAUSES.issuperset(given):
        return False
    if _is_foreign_dict(given.get("min_should")):
        return True
    first_members = (member for clause in given.values() for member in _members(clause)[:1])
    return any(map(_is_condition, first_members))


def _is_foreign_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not any(str(name).startswith("$") for name in value)


def _is_condition(member: Any) -> bool:
    """Elasticsearch has clauses of the same names, but its members are none of these."""
    if not isinstance(member, Mapping):
        return False
    if "key" in member or not _CLAUSES.isdisjoint(member):
        return True
    return not _OTHER_TESTS.isdisjoint(member)


def _members(clause: Any) -> list[Any] | tuple[Any, ...]:
    if clause is None:
        return []
    return clause if isinstance(clause, list | tuple) else [clause]


class QdrantParser:
    """Builds the tree for a dict that `is_qdrant`.

    Args:
        size: The running count of the whole filter.
        checked: Checks and counts the tree of one condition at a depth, and returns it.
    """

    def __init__(self, size: FilterSize, checked: Callable[[Filter, int], Filter]) -> None:
        self._size = size
        self._checked = checked

    def parse(self, given: Any, depth: int) -> Filter:
        parts = _fields_of(given)
        if not _CLAUSES.issuperset(parts):
            return self._checked(_condition(parts), depth)
        self._size.add(nodes=_NODES_PER_GROUP, depth=depth)
        trees = list(self._parse_all(parts.get("must"), depth))
        if should := self._parse_all(parts.get("should"), depth):
            trees.append(Or(should))
        if must_not := self._parse_all(parts.get("must_not"), depth):
            trees.append(Not(Or(must_not)))
        if "min_should" in parts:
            trees.append(self._min_should(_fields_of(parts["min_should"]), depth))
        return joined(trees)

    def _parse_all(self, clause: Any, depth: int) -> tuple[Filter, ...]:
        return tuple(self.parse(member, depth + 1) for member in _members(clause))

    def _min_should(self, clause: dict[str, Any], depth: int) -> Filter:
        trees = self._parse_all(clause.get("conditions"), depth)
        count = clause.get("min_count")
        if count == 1:
            return Or(trees)
        if count == len(trees):
            return And(trees)
        raise _unsupported(f"min_should with min_count={count!r:.20}")


def _fields_of(given: Any) -> dict[str, Any]:
    """A dict without its nulls, which Qdrant's client writes for all that is left out."""
    if not isinstance(given, Mapping):
        raise FilterError(f"Qdrant's filter needs a dict here, not {given!r:.60}.")
    return {name: value for name, value in given.items() if value is not None}


def _condition(parts: dict[str, Any]) -> Filter:
    names = parts.keys()
    if names == {"has_id"}:
        ids = [str(given) for given in _members(parts["has_id"])]
        return compare("has_id", "$in", ids, "id")
    if names == {"is_empty"}:
        key, field = _target(_fields_of(parts["is_empty"]).get("key"))
        return compare(key, "$in", [None, []], field)
    if names == {"is_null"}:
        key, field = _target(_fields_of(parts["is_null"]).get("key"))
        return And((compare(key, "$exists", True, field), compare(key, "$eq", None, field)))
    if names == {"key", "match"}:
        return _match(parts["key"], _fields_of(parts["match"]))
    if names == {"key", "range"}:
        return _range(parts["key"], _fields_of(parts["range"]))
    raise _unsupported(f"condition with {', '.join(map(str, names)):.80}")


def _target(key: Any) -> tuple[str, Field]:
    """Our key for Qdrant's, in which "a[].b" and "a[0].b" go through a list."""
    if not isinstance(key, str):
        raise FilterError(f"A key in Qdrant's filter is a string, not {key!r:.60}.")
    if key == "page_content":  # Where LangChain keeps the text in Qdrant.
        return key, "text"
    if '"' in key:
        raise _unsupported("quoted key")
    return key.replace("[]", "").replace("[", ".").replace("]", ""), "metadata"


def _match(given_key: Any, match: dict[str, Any]) -> Filter:
    """In Qdrant, a stored list matches if one of its items does."""
    key, field = _target(given_key)
    if match.keys() == {"text"}:
        return compare(key, "$substring", match["text"], field)
    if len(match) != 1 or match.keys() - {"value", "any", "except"}:
        raise _unsupported(f"match on {', '.join(map(str, match)) or 'nothing':.80}")
    ((kind, operand),) = match.items()
    FilterSize().add_values(operand)
    values = as_stored((operand,) if kind == "value" else as_tuple(operand))
    return Condition(key, "other_item" if kind == "except" else "item", values, field)


def _range(given_key: Any, bounds: dict[str, Any]) -> Filter:
    key, field = _target(given_key)
    if "[]" in given_key:
        raise _unsupported("range over a list")
    if not bounds or bounds.keys() - {"gt", "gte", "lt", "lte"}:
        raise _unsupported(f"range with {', '.join(map(str, bounds)) or 'no bounds':.80}")
    return joined([compare(key, f"${name}", bound, field) for name, bound in bounds.items()])


def _unsupported(what: str) -> FilterError:
    return FilterError(
        f"Qdrant's {what} is not supported. Its must, should, must_not, match, range, is_empty, "
        "is_null and has_id work. For anything else, pass a function of the metadata."
    )
