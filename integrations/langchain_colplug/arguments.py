"""The arguments that apps and LangChain pass: which are used, which are harmless, which are not."""

from collections.abc import Mapping
from typing import Any

from langchain_core.embeddings import Embeddings

from colplug import Collection, Encoder
from colplug.adapters import (
    SEARCH_OPTIONS,
    in_our_names,
    open_collection,
    say_unused,
    set_once,
    take,
)
from langchain_colplug.convert import to_tree

QUERY_FILTER = "query_filter"
"""Self-query's filter comes under this name, so that it cannot replace the app's own."""

FILTERS = ("filter", "where", "where_document")
SEARCH = (
    "k",
    *FILTERS,
    *SEARCH_OPTIONS,
    "score_threshold",
    "fetch_k",
    "lambda_mult",
    "namespace",
    "verbose",
    QUERY_FILTER,
)
DELETE = ("ids", *FILTERS, "delete_all", "namespace")
# The last four change nothing here. index(), the time-weighted retriever and Pinecone's apps
# send them.
ADD = ("ids", "namespace", "batch_size", "current_time", "embedding_chunk_size", "async_req")

_EMBEDDING_ALIASES = ("embedding_function", "embeddings")


def open_table(arguments: Mapping[str, Any]) -> Collection:
    """The collection that a constructor's arguments name, in our words or another store's."""
    given = in_our_names(arguments)
    for alias, value in take(given, _EMBEDDING_ALIASES).items():
        set_once(given, "embedding", value, alias)

    embedding = given.pop("embedding", None)
    if isinstance(embedding, Encoder):
        set_once(given, "model", embedding, "embedding")
    elif isinstance(embedding, Embeddings) or callable(embedding):
        say_unused(f"The embedding {type(embedding).__name__}")
    elif embedding is not None:
        raise TypeError(
            f"embedding must be a colplug Encoder, not a {type(embedding).__name__}. Pass a "
            "folder as uri=, a table's name as name=, a checkpoint as model= and a Collection as "
            "collection=."
        )
    given["scope"] = to_tree(given.get("scope"))
    return open_collection(**given)
