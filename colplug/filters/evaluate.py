"""A filter tree to a mask over rows."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from colplug.filters.column import MISSING, Column
from colplug.filters.tree import And, Condition, Field, Filter, Not, Predicate
from colplug.storage import metadata
from colplug.storage.rows import Row
from colplug.utils.arrays import Ints, Mask


class Rows(Protocol):
    def column(self, field: Field, key: str) -> Column: ...

    def batches(self, slots: Ints) -> Iterator[list[Row]]: ...


def evaluate(tree: Filter, rows: Rows, among: Mask) -> Mask:
    """Which rows of `among` match. A function never sees any other row."""
    if isinstance(tree, Not):
        return among & ~evaluate(tree.part, rows, among)
    if isinstance(tree, Condition) and tree.field != "text":
        return among & rows.column(tree.field, tree.key).select(tree, len(among))
    if isinstance(tree, Condition | Predicate):
        slots, mask = np.flatnonzero(among), np.zeros_like(among)
        mask[slots] = [found for batch in rows.batches(slots) for found in _test(tree, batch)]
        return mask
    if isinstance(tree, And):
        for part in tree.parts:
            among = evaluate(part, rows, among)
        return among
    mask = np.zeros_like(among)
    for part in tree.parts:
        mask |= evaluate(part, rows, among & ~mask)
    return mask


def _test(leaf: Condition | Predicate, batch: list[Row]) -> list[bool]:
    if isinstance(leaf, Predicate):
        return [bool(leaf.test(row.passage())) for row in batch]
    found: list[bool] = _Listed(batch).column("text", "").select(leaf, len(batch)).tolist()
    return found


def values_of(stored: Sequence[str | None], field: str, key: str) -> list[Any]:
    """What a condition tests, given the table's column `field`."""
    if field == "metadata":
        return [metadata.load_key(text or "{}", key, MISSING) for text in stored]
    return [MISSING if text is None else text for text in stored]


def matches(tree: Filter, rows: list[Row]) -> Mask:
    """Which of some rows, not yet stored, match."""
    return evaluate(tree, _Listed(rows), np.ones(len(rows), bool))


class _Listed:
    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def column(self, field: Field, key: str) -> Column:
        column = Column()
        column.extend(values_of([getattr(row, field) for row in self._rows], field, key))
        return column

    def batches(self, slots: Ints) -> Iterator[list[Row]]:
        yield [self._rows[slot] for slot in slots]
