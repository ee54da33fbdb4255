"""Turns a filter tree into a mask over rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from colplug.errors import FilterError
from colplug.filters import keys
from colplug.filters.column import Column
from colplug.filters.keys import MISSING, Key
from colplug.filters.tree import And, Condition, Filter, Leaf, Not, Predicate, Suspicion, map_leaves
from colplug.storage.rows import Row
from colplug.utils.arrays import Ints, Mask


class Rows(Protocol):
    """What a filter is evaluated on."""

    def column(self, field: str, key: Key) -> Column:
        """The `values_of` every row."""

    def batches(self, slots: Ints) -> Iterator[list[Row]]:
        """These rows, whole and in order."""


def values_of(stored: Sequence[str | None], field: str, key: Key) -> list[Any]:
    """What conditions test, given the table's column `field`.

    Only "metadata" uses `key`. Of "extras", filters read just the list of hidden keys.
    """
    if field == "extras":
        return [keys.lookup(saved or "{}", keys.HIDDEN_KEYS) for saved in stored]
    if field == "metadata":
        return [keys.lookup(saved or "{}", key) for saved in stored]
    return [MISSING if text is None else text for text in stored]


def evaluate(tree: Filter, rows: Rows, among: Mask) -> Mask:
    """Which rows of `among` match. A function never sees any other row.

    Raises `FilterError` where the rows show that a condition is in another store's dialect.
    """
    evaluation = _Evaluation(rows)
    mask = evaluation.mask(tree, among, negated=False)
    if evaluation.error_if_empty is not None and not mask.any():
        raise FilterError(evaluation.error_if_empty)
    return mask


def matches(tree: Filter, rows: list[Row]) -> Mask:
    """Which of some rows, not yet stored, match."""
    return evaluate(map_leaves(tree, _unsuspected), _RowList(rows), np.ones(len(rows), bool))


def _unsuspected(leaf: Leaf, _negated: bool) -> Leaf:
    """A few new rows cannot show what dialect a filter is in."""
    return leaf if isinstance(leaf, Predicate) else dataclasses.replace(leaf, suspicion=None)


class _Evaluation:
    """One pass over a tree. Each part sees only the rows that the earlier ones left undecided."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.error_if_empty: str | None = None

    def mask(self, tree: Filter, among: Mask, *, negated: bool) -> Mask:
        if isinstance(tree, Not):
            return among & ~self.mask(tree.part, among, negated=not negated)
        if isinstance(tree, Leaf):
            self._check_dialect(tree, among, negated=negated)
            return _leaf_mask(tree, self._rows, among)
        if isinstance(tree, And):
            for part in tree.parts:
                among = self.mask(part, among, negated=negated)
            return among
        mask = np.zeros_like(among)
        for part in tree.parts:
            mask |= self.mask(part, among & ~mask, negated=negated)
        return mask

    def _check_dialect(self, leaf: Leaf, among: Mask, *, negated: bool) -> None:
        if isinstance(leaf, Predicate) or (suspicion := leaf.suspicion) is None:
            return
        if not _is_confirmed(leaf, suspicion, self._rows, among):
            return
        if suspicion.kind == "key" or negated:
            raise FilterError(suspicion.message)
        self.error_if_empty = suspicion.message  # Another part may be there for the lists.


def _is_confirmed(condition: Condition, suspicion: Suspicion, rows: Rows, among: Mask) -> bool:
    def some_row_passes(**changes: Any) -> bool:
        changed = dataclasses.replace(condition, **changes)
        return bool((among & _select(changed, rows, len(among))).any())

    if suspicion.kind == "item":
        readings = (reading for key in keys.names(condition.key) for reading in keys.readings(key))
        columns = (rows.column("metadata", reading) for reading in readings)
        if not any(column.holds_lists for column in columns) or some_row_passes():
            return False
        return some_row_passes(operator="item") and not some_row_passes(operator="single")
    if some_row_passes(operator="exists"):
        return False
    if suspicion.other_key is None:
        return bool(among.any())
    return some_row_passes(operator="exists", key=suspicion.other_key)


def _leaf_mask(leaf: Leaf, rows: Rows, among: Mask) -> Mask:
    if isinstance(leaf, Predicate) or leaf.field == "text":  # Text is too large for a column.
        slots = np.flatnonzero(among)
        mask = np.zeros_like(among)
        mask[slots] = [found for batch in rows.batches(slots) for found in _test_each(leaf, batch)]
        return mask
    if leaf.field != "metadata":
        return among & rows.column(leaf.field, "").select(leaf, len(among))
    return among & _select(leaf, rows, len(among))


def _test_each(leaf: Leaf, batch: list[Row]) -> list[bool]:
    if isinstance(leaf, Predicate):
        return [bool(leaf.test(row.passage())) for row in batch]
    found: list[bool] = _RowList(batch).column("text", "").select(leaf, len(batch)).tolist()
    return found


def _select(condition: Condition, rows: Rows, size: int) -> Mask:
    """Which rows meet a condition on metadata, whichever way each of them holds its key."""
    if "." not in condition.key and not condition.hide_keys:
        return rows.column("metadata", condition.key).select(condition, size)
    absent_matches = condition.operator in ("in", "item") and None in condition.value
    mask = np.full(size, absent_matches)
    for key in reversed(keys.names(condition.key)):  # The first name that a row has decides.
        present, matching = _select_key(condition, key, rows, size)
        mask = matching | (mask & ~present)
    return mask


def _select_key(condition: Condition, key: str, rows: Rows, size: int) -> tuple[Mask, Mask]:
    """Which rows have `key`, literally or as a path, and which of those meet the condition."""
    present = np.zeros(size, bool)
    matching = np.zeros(size, bool)
    for reading in keys.readings(key):
        column = rows.column("metadata", reading)
        has = column.present(size)
        if condition.hide_keys:
            hides = Condition("", "any", (keys.top_level(reading),))
            has &= ~rows.column("extras", "").select(hides, size)
        passes = column.select(condition, size)
        conflict = has & present
        if condition.on_conflict == "both":
            matching &= ~conflict | passes
        elif condition.on_conflict == "either":
            matching |= conflict & passes
        matching |= has & ~present & passes
        present |= has
    return present, matching


class _RowList:
    """`Rows` for a short list, whose columns are made each time."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def column(self, field: str, key: Key) -> Column:
        column = Column()
        column.extend(values_of([getattr(row, field) for row in self._rows], field, key))
        return column

    def batches(self, slots: Ints) -> Iterator[list[Row]]:
        yield [self._rows[slot] for slot in slots]
