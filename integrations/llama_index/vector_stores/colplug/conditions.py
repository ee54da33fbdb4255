"""`MetadataFilters` as the core's filters, with the meaning that LlamaIndex itself gives them."""

from collections.abc import Iterable
from typing import Any

from llama_index.core.vector_stores.types import (
    FilterCondition,
    FilterOperator,
    MetadataFilter,
    MetadataFilters,
)
from llama_index.core.vector_stores.utils import build_metadata_filter_fn

from colplug import Passage
from colplug.filters import (
    And,
    Field,
    Filter,
    FilterLike,
    Not,
    Or,
    Predicate,
    compare,
    parse_filter,
    parse_model_filter,
)

Filters = MetadataFilters | MetadataFilter | FilterLike
"""LlamaIndex's filters, or any that the core takes."""

_GROUPS = {FilterCondition.AND: "$and", FilterCondition.OR: "$or", FilterCondition.NOT: "$not"}
_ORDERINGS = {
    FilterOperator.GT: "$gt",
    FilterOperator.GTE: "$gte",
    FilterOperator.LT: "$lt",
    FilterOperator.LTE: "$lte",
}
_OPERATORS = _ORDERINGS | {
    FilterOperator.EQ: "$eq",
    FilterOperator.NE: "$ne",
    FilterOperator.IN: "$in",
    FilterOperator.NIN: "$nin",
    FilterOperator.ANY: "$any",
    FilterOperator.ALL: "$all",
    FilterOperator.CONTAINS: "$contains",
    FilterOperator.TEXT_MATCH: "$substring",
    FilterOperator.TEXT_MATCH_INSENSITIVE: "$isubstring",
    FilterOperator.IS_EMPTY: "$empty",
}
_TAKE_LISTS = ("$in", "$nin", "$any", "$all")
# Other stores write a node's document id into its metadata under these, so apps filter on them.
_SOURCE_KEYS = ("doc_id", "ref_doc_id", "document_id")


class ModelFilter(MetadataFilter):
    """A condition that a language model wrote, and not the app."""


def to_filter(filters: Filters | None) -> Filter | None:
    return parse_filter(filters, expand=_one_level)


def of_nodes(node_ids: Iterable[str] | None) -> Filter | None:
    return None if node_ids is None else compare("node_ids", "$in", node_ids, "id")


def of_documents(doc_ids: Iterable[str] | None) -> Filter | None:
    """The passages of these documents. One that has no source is a document of its own."""
    if doc_ids is None:
        return None
    alone = And((compare("", "$exists", False, "source"), compare("doc_ids", "$in", doc_ids, "id")))
    return Or((compare("doc_ids", "$in", doc_ids, "source"), alone))


def _one_level(node: Filters) -> FilterLike | None:
    """One node of LlamaIndex's filters in the core's terms, with its children as they are."""
    if isinstance(node, ModelFilter):
        return parse_model_filter(_condition(node))
    if isinstance(node, MetadataFilter):
        return _condition(node)
    if not isinstance(node, MetadataFilters):
        return node
    if not node.filters:  # An empty group matches everything, whatever its kind.
        return {}
    return {_GROUPS[node.condition or FilterCondition.AND]: node.filters}


def _condition(given: MetadataFilter) -> Filter:
    """A test of a metadata key. For a document's id, a node without the key offers its source."""
    on_metadata = _comparison(given, "metadata")
    if given.key not in _SOURCE_KEYS:
        return on_metadata
    has_key = compare(given.key, "$exists", True)
    on_source = _comparison(given, "source")
    return Or((And((has_key, on_metadata)), And((Not(has_key), on_source))))


def _comparison(given: MetadataFilter, field: Field) -> Filter:
    operator = _OPERATORS[given.operator]
    value: Any = True if operator == "$empty" else given.value
    if value is None and operator in ("$eq", "$ne"):  # Here None equals nothing, not even None.
        return compare(given.key, "$in" if operator == "$eq" else "$nin", (), field)
    if isinstance(given, ModelFilter) and operator in _TAKE_LISTS and not isinstance(value, list):
        value = [value]

    orders_lists = isinstance(value, list) and given.operator in _ORDERINGS
    reads_string_as_list = isinstance(value, str) and operator in _TAKE_LISTS
    if orders_lists or reads_string_as_list:
        return _as_python_would(given.model_copy(deep=True), field)
    return compare(given.key, operator, value, field)


def _as_python_would(given: MetadataFilter, field: Field) -> Filter:
    """A test that LlamaIndex's own code makes, for a comparison that the core does not have."""
    filters = MetadataFilters(filters=[given])

    def test(passage: Passage) -> bool:
        values = passage.metadata if field == "metadata" else {given.key: passage.source}
        try:
            return build_metadata_filter_fn(lambda _: values, filters)(passage.id)
        except TypeError:  # The stored value is of another type.
            return given.operator == FilterOperator.NIN

    return Predicate(test)
