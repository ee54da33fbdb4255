"""Recognizes other stores' filters, which would otherwise be read as ours and match nothing.

One whose shape gives it away is refused at once. One that could also be a test of a real metadata
key gets a `Suspicion`, which the rows confirm or clear.
"""

import re
from collections.abc import Mapping
from typing import Any

from colplug.errors import FilterError
from colplug.filters.tree import Suspicion

_OUR_SPELLING = (
    'Here a filter is written as {"colour": "blue", "year": {"$gte": 2020}}, '
    'and filters are joined as {"$or": [...]}, {"$and": [...]} or {"$not": [...]}.'
)
_IF_REAL = 'To test a metadata key of this name, spell out its operator, such as {"$eq": ...}.'

_EXPRESSIONS = "an SQL, Milvus or other query string"
_PACKAGES = {
    "elasticsearch": "Elasticsearch",
    "llama_index": "LlamaIndex",
    "redisvl": "Redis",
    "weaviate": "Weaviate",
}
_ELASTICSEARCH_QUERIES = frozenset(
    "bool exists filter fuzzy ids match match_all match_phrase must must_not nested prefix query "
    "query_string range regexp should term terms wildcard".split()
)
_BEDROCK_TESTS = frozenset(
    "andAll orAll equals notEquals greaterThan greaterThanOrEquals lessThan lessThanOrEquals "
    "notIn startsWith stringContains listContains".split()
)
_MONGODB_OPERATORS = {
    "$nor": "$not",
    "$not": '{"$not": {key: ...}}, above the key',
    "$elemMatch": "$contains, with a dotted key",
    "$options": "(?i) at the start of the $regex",
    "$search": "$contains",
    **dict.fromkeys(("$size", "$type", "$mod", "$where", "$expr"), "a function of the metadata"),
}
_SYMBOLS = {
    "==": "$eq",
    "=": "$eq",
    "!=": "$ne",
    ">": "$gt",
    ">=": "$gte",
    "<": "$lt",
    "<=": "$lte",
    "not in": "$nin",
}
_OPERATOR_WORDS = frozenset(
    "eq ne neq gt gte lt lte in nin any all between contains exists like ilike regex".split()
)
_SPELLED_OPERATORS = _OPERATOR_WORDS | {*_SYMBOLS, "is_empty", "text_match"}
_GROUP_WORDS = frozenset({"and", "or", "not"})

_KEY_SUFFIX = re.compile(
    r"(__(eq|ne|gte?|lte?|n?in|i?exact|i?contains)|\s*([<>]=?|[!=]=)|\s+(NOT|(NOT )?(LIKE|IN)))$"
)
_KEY_SUFFIX_LENGTH = 16
_KEY_EXPRESSION = re.compile(r"""\[["']|->|^#(id|document)$""")
_EXPRESSION = re.compile(r"[<>=]|\s(in|like|eq|ne|[gl][te])\s|@\w+:", re.IGNORECASE)
_EXPRESSION_KEYS = frozenset({"expr", "expression", "filter", "filters", "sql", "where"})


def _refusal(dialect: str, *advice: str) -> str:
    return " ".join([f"This filter looks like {dialect}.", _OUR_SPELLING, *advice])


def not_a_dict(given: Any) -> FilterError:
    """The error for a filter that is neither a dict nor a function."""
    problem = f"A filter is a dict or a function, not {given!r:.60}."
    package = _PACKAGES.get(type(given).__module__.partition(".")[0])
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return FilterError(f"{problem} Parse JSON with json.loads first.")
    if isinstance(given, str):
        return FilterError(f"{problem} {_refusal(_EXPRESSIONS)}")
    if package is not None:
        return FilterError(f"{problem} {_refusal(f'one of {package}')}")
    if isinstance(given, list | tuple) and given and _is_elasticsearch(given[0]):
        return FilterError(f"{problem} {_refusal('one of Elasticsearch')}")
    return FilterError(f"{problem} {_OUR_SPELLING}")


def refuse_foreign(given: Mapping[Any, Any]) -> None:
    """Refuse a dict whose shape shows that it is another store's."""
    if (store := _store_of(given)) is not None:
        raise FilterError(_refusal(f"one of {store}", _IF_REAL))
    for key, value in given.items():
        if isinstance(key, str) and key.lower() in _GROUP_WORDS and _holds_dicts(value):
            raise FilterError(_refusal(f"one with {key!r} for ${key.lower()}", _IF_REAL))


def _store_of(given: Mapping[Any, Any]) -> str | None:
    operator = given.get("operator")
    operator = operator.lower() if isinstance(operator, str) else None
    if _holds_dicts(given.get("operands")):
        return "Weaviate"
    if operator and "path" in given and any(re.match("value[A-Z]", str(key)) for key in given):
        return "Weaviate"
    if _holds_dicts(given.get("conditions")):
        return "Haystack"
    if operator in _SPELLED_OPERATORS and given.keys() == {"field", "operator", "value"}:
        return "Haystack"
    if _holds_dicts(given.get("filters")):
        return "LlamaIndex, as a dict"
    if operator in _SPELLED_OPERATORS and given.keys() == {"key", "operator", "value"}:
        return "LlamaIndex, as a dict"
    if _is_elasticsearch(given):
        return "Elasticsearch or OpenSearch"
    if any(_holds_dicts(given.get(name)) for name in _BEDROCK_TESTS):
        return "Amazon Bedrock"
    return None


def _is_elasticsearch(given: Any) -> bool:
    if not isinstance(given, Mapping):
        return False
    return any(_holds_dicts(given[name]) for name in _ELASTICSEARCH_QUERIES & given.keys())


def _holds_dicts(value: Any) -> bool:
    """Whether a value is a list of dicts, or a dict that does not start with one of our names."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return isinstance(value, Mapping) and not str(next(iter(value), "")).startswith("$")


def operator_advice(key: str | None, operator: object) -> str:
    """What to write in place of an unknown operator on `key`, or of one in place of a key."""
    name = str(operator)
    if name in _MONGODB_OPERATORS:
        return f"That is MongoDB's: here write {_MONGODB_OPERATORS[name]}."
    if name.lower() in _OPERATOR_WORDS:
        return f"Operators start with $ here, unlike Elasticsearch's: write ${name.lower()}."
    if name in _SYMBOLS:
        return f"Write {_SYMBOLS[name]}."
    if key is None or name.startswith("$"):
        return ""
    if key in ("filter", "where"):
        return f"If {key!r} is not a metadata key, pass what is inside it."
    return f'To reach into a dict, write the key as "{key}.{name}".'


def suspicion_of(key: str, value: Any, entries: Mapping[Any, Any]) -> Suspicion | None:
    """What the shorthand `key: value`, one of a dict's `entries`, could be in another dialect."""
    named = entries.get("key")
    if "value" in entries and key in ("key", "value") and isinstance(named, str):
        return Suspicion("key", _refusal("one of LlamaIndex, as a dict", _IF_REAL), named)
    named = entries.get("field")
    if "value" in entries and key in ("field", "value", "operator") and isinstance(named, str):
        return Suspicion("key", _refusal("one of Haystack", _IF_REAL), named)
    if suffix := _KEY_SUFFIX.search(key, max(len(key) - _KEY_SUFFIX_LENGTH, 0)):
        dialect = f"one of Django or Databricks, with an operator in the key {key!r:.60}"
        return Suspicion("key", _refusal(dialect, _IF_REAL), key[: suffix.start()])
    if _KEY_EXPRESSION.search(key):
        dialect = f"one of Milvus, SQL or Chroma, with an expression in the key {key!r:.60}"
        return Suspicion("key", _refusal(dialect, _IF_REAL))
    if key in _EXPRESSION_KEYS and isinstance(value, str) and _EXPRESSION.search(value):
        return Suspicion("key", _refusal(_EXPRESSIONS, _IF_REAL))
    if key in ("must", "should", "must_not") and isinstance(value, list) and not value:
        return Suspicion("key", _refusal("an empty one of Qdrant or Elasticsearch", _IF_REAL))
    if _holds_dicts(value):
        return Suspicion("key", _refusal(f"another store's group, {key!r:.60}", _IF_REAL))
    return None


def item_suspicion(key: str) -> Suspicion:
    """For a test of equality, which some stores also apply to each item of a stored list."""
    return Suspicion(
        "item",
        f"The values of {key!r} are lists, which equal no single value. Pinecone and MongoDB "
        "compare their items; here write $contains or $any, or $not_contains.",
    )
