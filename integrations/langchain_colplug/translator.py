"""Turns the structured query of a `SelfQueryRetriever` into a filter tree."""

from typing import Any

from langchain_core.structured_query import (
    Comparator,
    Comparison,
    Operation,
    Operator,
    StructuredQuery,
    Visitor,
)

from colplug.filters import And, Filter, Not, Or, compare, parse_model_filter
from langchain_colplug.arguments import QUERY_FILTER


class ColplugTranslator(Visitor):
    """Translates a model's filter for `SelfQueryRetriever`, as its `structured_query_translator`.

    The filter only narrows: the store's scope and `search_kwargs["filter"]` still apply. A key that
    a document hides from models looks absent to it.
    """

    allowed_comparators = tuple(Comparator)
    allowed_operators = tuple(Operator)

    def visit_operation(self, operation: Operation) -> Filter:
        parts = tuple(argument.accept(self) for argument in operation.arguments)
        if operation.operator == Operator.AND:
            return And(parts)
        return Or(parts) if operation.operator == Operator.OR else Not(Or(parts))

    def visit_comparison(self, comparison: Comparison) -> Filter:
        comparator = comparison.comparator
        value = _plain(comparison.value)
        operator = f"${comparator.value}"
        if comparator == Comparator.CONTAIN:
            operator = "$all" if isinstance(value, list) else "$contains"
        elif comparator == Comparator.LIKE:  # The prompt says nothing of wildcards or case.
            value = str(value)
            operator = "$ilike" if "%" in value else "$isubstring"
        elif comparator in (Comparator.IN, Comparator.NIN) and not isinstance(value, list):
            value = [value]
        return compare(comparison.attribute, operator, value)

    def visit_structured_query(
        self, structured_query: StructuredQuery
    ) -> tuple[str, dict[str, Any]]:
        if structured_query.filter is None:
            return structured_query.query, {}
        tree = parse_model_filter(structured_query.filter.accept(self))
        return structured_query.query, {QUERY_FILTER: tree}


def _plain(value: Any) -> Any:
    """A value with its dates unwrapped. As ISO strings they match stored dates and strings."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and value.get("type") in ("date", "datetime"):
        return value[value["type"]]
    return value
