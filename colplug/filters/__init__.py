"""Filters: one tree, parsed from each framework's dialect and evaluated in memory."""

from colplug.filters.keys import HIDDEN_KEYS, visible_metadata
from colplug.filters.operators import compare
from colplug.filters.parse import (
    FilterLike,
    parse_filter,
    parse_json_filter,
    parse_model_filter,
)
from colplug.filters.tree import (
    HAS_IMAGE,
    And,
    Condition,
    Field,
    Filter,
    Not,
    Or,
    Predicate,
    all_of,
    metadata_keys,
    walk,
)

__all__ = [
    "HAS_IMAGE",
    "HIDDEN_KEYS",
    "And",
    "Condition",
    "Field",
    "Filter",
    "FilterLike",
    "Not",
    "Or",
    "Predicate",
    "all_of",
    "compare",
    "metadata_keys",
    "parse_filter",
    "parse_json_filter",
    "parse_model_filter",
    "visible_metadata",
    "walk",
]
