"""The filter tree. Keys and values are only ever data: no query text is built from them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from colplug.passages import Passage
from colplug.storage.rows import IMAGE_MARK

Field = Literal["metadata", "id", "source", "text", "digest"]
Operator = Literal[
    "in",  # Equal, as in Python, to one of a tuple of values. A missing key equals None.
    "gt",  # The orderings hold between numbers, between strings, and between times.
    "gte",
    "lt",
    "lte",
    "any",  # One of a tuple of values is an item of a stored list, or a part of a stored string.
    "item",  # The stored value, or an item of a stored list, is one of a tuple of values.
    "other_item",  # The stored value, or an item of a stored list, is none of them, nor None.
    "substring",  # These five hold only for stored strings.
    "isubstring",
    "like",
    "ilike",
    "regex",
    "exists",  # The key is there, even with None. The value is not used.
    "single",  # The stored value is neither a list nor None. The value is not used.
]
TUPLE_OPERATORS = ("in", "any", "item", "other_item")


class Suspicion(NamedTuple):
    """A sign that a valid condition was written in another store's dialect. The rows decide.

    Attributes:
        kind: "key" is confirmed if no row has the condition's key. "item" is confirmed if all the
            values in question are lists, and one holds the value that it is to equal.
        message: The error, if it is confirmed.
        other_key: For "key", what the other store would test. Some row must have this.
    """

    kind: Literal["key", "item"]
    message: str
    other_key: str | None = None


@dataclasses.dataclass(frozen=True)
class Condition:
    """A test of one metadata key, or with `field` of a passage's id, source or text.

    Attributes:
        lenient: Values match across spellings: 2020 and "2020", or a date and its ISO string.
        hide_keys: A key that a row hides from models counts as absent from that row.
        on_conflict: What decides for a row that has both the key "a.b" and a "b" inside "a":
            the literal key, or that both match, or that either does.
        suspicion: What else the user may have meant.
    """

    key: str
    operator: Operator
    value: Any = None
    field: Field = "metadata"
    lenient: bool = False
    hide_keys: bool = False
    on_conflict: Literal["literal", "both", "either"] = "literal"
    suspicion: Suspicion | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class Predicate:
    """A function that gets each passage that the rest of the filter has not ruled out."""

    test: Callable[[Passage], object]


@dataclasses.dataclass(frozen=True)
class And:
    """Matches where every part does. With no parts, it matches everything."""

    parts: tuple[Filter, ...]


@dataclasses.dataclass(frozen=True)
class Or:
    """Matches where some part does. With no parts, it matches nothing."""

    parts: tuple[Filter, ...]


@dataclasses.dataclass(frozen=True)
class Not:
    """Matches where its part does not."""

    part: Filter


Leaf = Condition | Predicate
Filter = Condition | Predicate | And | Or | Not

HAS_IMAGE = Condition("", "substring", IMAGE_MARK, field="digest")
"""Matches pages and pictures."""


def all_of(*filters: Filter | None) -> Filter | None:
    """The given filters together, or `None` if none is given."""
    parts = [part for part in filters if part is not None]
    return joined(parts) if parts else None


def joined(parts: list[Filter]) -> Filter:
    """`And` of the parts, or the only part itself."""
    return parts[0] if len(parts) == 1 else And(tuple(parts))


def constant(tree: Filter) -> bool | None:
    """What a filter says of every passage, if its empty groups decide that; otherwise `None`."""
    if isinstance(tree, Leaf):
        return None
    if isinstance(tree, Not):
        inner = constant(tree.part)
        return None if inner is None else not inner
    decisive = isinstance(tree, Or)  # One true part decides an Or, and one false part an And.
    verdicts = [constant(part) for part in tree.parts]
    if decisive in verdicts:
        return decisive
    return None if None in verdicts else not decisive


def walk(tree: Filter) -> Iterator[tuple[Filter, int]]:
    """Each node with its depth, from left to right and without recursion."""
    waiting = [(tree, 0)]
    while waiting:
        node, depth = waiting.pop()
        yield node, depth
        if isinstance(node, And | Or | Not):
            parts = (node.part,) if isinstance(node, Not) else node.parts
            waiting += [(part, depth + 1) for part in reversed(parts)]


def map_leaves(
    tree: Filter, change: Callable[[Leaf, bool], Filter], negated: bool = False
) -> Filter:
    """The tree with `change(leaf, negated)` for each leaf. Two `Not`s above it cancel out."""
    if isinstance(tree, Leaf):
        return change(tree, negated)
    if isinstance(tree, Not):
        return Not(map_leaves(tree.part, change, not negated))
    return type(tree)(tuple(map_leaves(part, change, negated) for part in tree.parts))


def metadata_keys(tree: Filter | None) -> list[str]:
    """The metadata keys that a tree tests, each once and in order. Functions have none."""
    if tree is None:
        return []
    conditions = (node for node, _ in walk(tree) if isinstance(node, Condition))
    return list(dict.fromkeys(node.key for node in conditions if node.field == "metadata"))
