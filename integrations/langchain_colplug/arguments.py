"""The arguments that apps and LangChain pass: which are used, which are harmless, which are not."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.embeddings import Embeddings

from colplug import Collection, Encoder
from colplug.adapters import open_collection
from langchain_colplug.convert import to_tree

logger = logging.getLogger(__name__)

DEFAULT_NAME = "passages"
QUERY_FILTER = "query_filter"
"""Self-query's filter comes under this name, so that it cannot replace the app's own."""

CORE_SEARCH = ("mode", "exact", "effort", "highlights")
SEARCH = (
    *("k", "filter", "where", "where_document", QUERY_FILTER, "score_threshold"),
    *(*CORE_SEARCH, "fetch_k", "lambda_mult", "verbose"),
)
ADD = ("ids", "batch_size", "current_time")  # index() and the time-weighted retriever send these.
TABLE = ("model", "storage", "pool_factor", "storage_options", "cache_bytes")

_ALIASES = {
    "persist_directory": "uri",
    "collection_name": "name",
    "embedding_function": "embedding",
    "embeddings": "embedding",
    "create_collection_if_not_exists": "create",
}
_DENSE_ONLY = (
    "collection_configuration",
    "collection_metadata",
    "distance_strategy",
    "normalize_L2",
    "relevance_score_fn",
)
_OPEN = ("uri", "name", "collection", "scope", "create", *TABLE)


def refuse_unknown(given: Iterable[str], known: tuple[str, ...], taker: str) -> None:
    """A misspelt filter or path must not pass for none. Values may be secret, and are not shown."""
    for name in given:
        if name not in known:
            takes = ", ".join(option for option in known if option != QUERY_FILTER)
            raise TypeError(f"{taker} has no argument {name!r}. It takes {takes}.")


def open_table(arguments: Mapping[str, Any]) -> Collection:
    """The collection that a constructor's arguments name, in our words, Chroma's or FAISS's."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for alias in _ALIASES.keys() & given.keys():
        _set(given, _ALIASES[alias], given.pop(alias), alias)
    for name in _DENSE_ONLY:
        if given.pop(name, None) is not None:
            _say_unused(name)
    if isinstance(embedding := given.pop("embedding", None), Encoder):
        _set(given, "model", embedding, "embedding")
    elif isinstance(embedding, Embeddings) or callable(embedding):
        _say_unused(f"The embedding {type(embedding).__name__}")
    elif embedding is not None:
        raise TypeError(
            f"embedding must be a colplug Encoder, not a {type(embedding).__name__}. Pass a "
            "folder as uri=, a table's name as name=, a checkpoint as model= and a Collection as "
            "collection=."
        )
    refuse_unknown(given, _OPEN, "A colplug store")
    return open_collection(
        given.pop("uri", None),
        given.pop("name", DEFAULT_NAME),
        given.pop("collection", None),
        to_tree(given.pop("scope", None)),
        create=given.pop("create", True),
        **given,
    )


def _set(given: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if given.setdefault(name, value) != value:
        raise ValueError(f"Pass {name}= or {alias}=, not both.")


@functools.cache
def _say_unused(what: str) -> None:
    logger.warning(
        "%s is not used: colplug encodes text with a ColBERT model, and ranks by MaxSim.", what
    )
