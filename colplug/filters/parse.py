"""Reads and checks every filter. Dicts are in the dialect of FAISS, Chroma and PGVector."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from colplug.errors import FilterError
from colplug.filters import dialects
from colplug.filters.keys import visible_metadata
from colplug.filters.operators import RepairedText, check_condition, compare
from colplug.filters.qdrant import QdrantParser, is_qdrant
from colplug.filters.size import TREE_LEVELS_PER_DICT, FilterSize
from colplug.filters.tree import (
    And,
    Condition,
    Field,
    Filter,
    Leaf,
    Not,
    Or,
    Predicate,
    Suspicion,
    constant,
    joined,
    map_leaves,
    walk,
)
from colplug.filters.values import is_list
from colplug.passages import Passage

FilterLike = Filter | Mapping[str, Any] | Callable[[dict[str, Any]], object]
"""A tree, a dict, or a function of a passage's metadata."""

_FIELDS: dict[str, Field] = {"$id": "id", "$source": "source", "$text": "text"}
_EQUALITIES = ("$eq", "$ne", "$neq", "$in", "$nin")
_GROUPS: dict[str, Callable[[tuple[Filter, ...]], Filter]] = {
    "$and": And,
    "$or": Or,
    "$not": lambda parts: Not(Or(parts)),
}


def parse_filter(given: Any, *, expand: Callable[[Any], Any] | None = None) -> Filter | None:
    """The checked tree for a `FilterLike`, or `None` for `None`.

    `expand` lets an adapter pass its framework's filters. It is called on each node, and rewrites
    that one level as a `FilterLike`, or returns it unchanged.
    """
    return None if given is None else _Parser(expand).parse(given, 0)


def parse_selective(filter: FilterLike, purpose: str) -> Filter:
    """The tree for a "delete" or a "scope". An empty one is refused as a likely slip."""
    tree = parse_filter(filter)
    if tree is None or constant(tree):
        raise FilterError(
            f"This filter is empty, so as a {purpose} filter it would match everything."
        )
    return map_leaves(tree, _for_scope) if purpose == "scope" else tree


def _for_scope(leaf: Leaf, negated: bool) -> Filter:
    """Make a leaf one that no row's metadata can steer.

    A row with both "owner.id" and an "id" inside "owner" must be in the scope by both, or else
    whoever supplies the one could override the other. And a value that a scope shuts out is
    shut out inside a list too, as other stores have it.
    """
    if isinstance(leaf, Predicate):
        return leaf
    values = leaf.value if isinstance(leaf.value, tuple) else [leaf.value]
    if any(isinstance(text, RepairedText) for text in (leaf.key, *values)):
        raise FilterError(
            f"The scope on {leaf.key!r} has a lone surrogate, so it could stand for several names."
        )
    if not negated:
        return dataclasses.replace(leaf, on_conflict="both")
    if leaf.suspicion is not None and leaf.suspicion.kind == "item":
        leaf = dataclasses.replace(leaf, operator="item", suspicion=None)
    return dataclasses.replace(leaf, on_conflict="either")


def parse_json_filter(given: FilterLike | None) -> Filter | None:
    """`parse_filter` for a writer who cannot know the stored types, or cannot spell them.

    Dates equal their ISO strings, and quoted numbers and booleans match unquoted ones.
    """

    def loosen(leaf: Leaf, _negated: bool) -> Filter:
        return leaf if isinstance(leaf, Predicate) else dataclasses.replace(leaf, lenient=True)

    tree = parse_filter(given)
    return None if tree is None else map_leaves(tree, loosen)


def parse_model_filter(given: FilterLike | None) -> Filter | None:
    """`parse_json_filter` for a model, to which a row's hidden keys look absent."""
    tree = parse_json_filter(given)
    return None if tree is None else map_leaves(tree, _hide_keys)


def _hide_keys(leaf: Leaf, _negated: bool) -> Filter:
    if isinstance(leaf, Condition):
        return dataclasses.replace(leaf, hide_keys=True)

    def test_visible(passage: Passage) -> object:
        return leaf.test(passage.model_copy(update={"metadata": visible_metadata(passage)}))

    return Predicate(test_visible)


def _comparison(key: str, operator: str, operand: Any, suspicion: Suspicion | None) -> Filter:
    """`compare`, marked with what the same words would mean to another store."""
    tree = compare(key, operator, operand, _FIELDS.get(key, "metadata"))
    if operator not in _EQUALITIES:
        return tree
    mark = suspicion or dialects.item_suspicion(key)

    def marked(leaf: Leaf, _negated: bool) -> Filter:
        return leaf if isinstance(leaf, Predicate) else dataclasses.replace(leaf, suspicion=mark)

    return tree if key in _FIELDS else map_leaves(tree, marked)


class _Parser:
    """Builds one filter's tree, and counts its size on the way."""

    def __init__(self, expand: Callable[[Any], Any] | None) -> None:
        self._expand = expand
        self._size = FilterSize()
        self._qdrant = QdrantParser(self._size, self._checked)

    def parse(self, given: Any, depth: int) -> Filter:
        if self._expand is not None:
            given = self._expand(given)
        if isinstance(given, Filter):
            return self._checked(given, depth)
        if callable(given):
            return self._checked(Predicate(lambda passage: given(passage.metadata)), depth)
        if type(given).__module__.startswith("qdrant_client.") and hasattr(given, "model_dump"):
            return self._qdrant.parse(given.model_dump(by_alias=True), depth)
        if not isinstance(given, Mapping):
            raise dialects.not_a_dict(given)
        if is_qdrant(given):
            return self._qdrant.parse(given, depth)
        self._size.add(nodes=1, depth=depth)
        dialects.refuse_foreign(given)
        return joined([self._entry(key, given, depth) for key in given])

    def _entry(self, key: Any, entries: Mapping[Any, Any], depth: int) -> Filter:
        """The tree for one of a dict's entries: a group, or the conditions on a key."""
        value = entries[key]
        if not isinstance(key, str):
            raise FilterError(f"A filter's keys are strings, not {key!r:.60}.")
        if key in _GROUPS:
            return self._group(key, value, depth)
        if key.startswith("$") and key not in _FIELDS:
            advice = dialects.operator_advice(None, key) or (
                f"Here a filter takes a metadata key or one of {', '.join([*_GROUPS, *_FIELDS])}."
            )
            raise FilterError(f"Unknown filter operator {key!r}. {advice}")
        suspicion = None
        if not isinstance(value, Mapping):
            suspicion = dialects.suspicion_of(key, value, entries)
            value = {"$in" if is_list(value) else "$eq": value}
        if not value:
            raise FilterError(f"The filter on {key!r} is empty.")
        trees = (_comparison(key, name, operand, suspicion) for name, operand in value.items())
        return joined([self._checked(tree, depth) for tree in trees])

    def _group(self, name: str, members: Any, depth: int) -> Filter:
        if name == "$not" and not isinstance(members, list | tuple):
            members = [members]
        if not isinstance(members, list | tuple):
            raise FilterError(f"{name} takes a list of filters, not {members!r:.60}.")
        self._size.add(nodes=2 if name == "$not" else 1)
        return _GROUPS[name](tuple(self.parse(member, depth + 1) for member in members))

    def _checked(self, tree: Filter, depth: int) -> Filter:
        """Check and count a tree that stands for one condition, found at `depth`."""
        self._size.add(conditions=1)
        for node, level in walk(tree):
            self._size.add(nodes=1, depth=depth + level // TREE_LEVELS_PER_DICT)
            if isinstance(node, Condition):
                check_condition(node)
                self._size.add_values(node.value)
            elif not isinstance(node, Filter):
                raise FilterError(f"A filter tree holds only its own nodes, not {node!r:.60}.")
        return tree
