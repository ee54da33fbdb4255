"""The one place where a filter's size is counted against the limits."""

from collections.abc import Mapping
from typing import Any

from colplug import limits
from colplug.errors import FilterError
from colplug.filters.values import PLAIN, is_list
from colplug.utils import foreign

# A tree is larger than the dict that it came from, and must pass when it is checked again.
_NODES_PER_CONDITION = 8
TREE_LEVELS_PER_DICT = 4


class FilterSize:
    """A running count, so that a huge or circular filter is refused before it is read whole."""

    def __init__(self) -> None:
        self._conditions = 0
        self._nodes = 0
        self._values = 0

    def add(self, *, conditions: int = 0, nodes: int = 0, depth: int = 0) -> None:
        """Count conditions as the user wrote them, and the tree's nodes, met at `depth`."""
        self._conditions += conditions
        self._nodes += nodes
        if max(self._conditions, self._nodes // _NODES_PER_CONDITION) > limits.FILTER_CONDITIONS:
            raise FilterError(f"A filter can have at most {limits.FILTER_CONDITIONS:,} conditions.")
        if depth > limits.FILTER_DEPTH:
            raise FilterError(f"A filter can be nested at most {limits.FILTER_DEPTH} deep.")

    def add_values(self, operand: Any) -> None:
        """Count the values that an operand holds, at any depth."""
        waiting = [operand]
        while waiting:
            value = waiting.pop()
            if foreign.is_array(value):
                self._count_values(foreign.array_size(value))
            elif isinstance(value, range):  # Its len() can overflow.
                self._count_values(len(value[: limits.FILTER_VALUES + 1]))
            elif is_list(value) or isinstance(value, Mapping):
                items = value.values() if isinstance(value, Mapping) else value
                self._count_values(len(items))
                if not PLAIN.issuperset(map(type, items)):
                    waiting += items

    def _count_values(self, count: int) -> None:
        self._values += count
        if self._values > limits.FILTER_VALUES:
            raise FilterError(f"A filter can hold at most {limits.FILTER_VALUES:,} values.")
