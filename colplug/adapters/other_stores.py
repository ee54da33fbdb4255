"""The constructor arguments of Chroma, FAISS, Qdrant and Pinecone, in either framework.

Each is mapped to one of ours, or is harmless to drop, or is refused with its remedy. None that
says where data is kept is ever dropped: the table would be in memory, and the data lost at exit.
"""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

from colplug.adapters.opening import DEFAULT_NAME, take

logger = logging.getLogger(__name__)

_ALIASES = {
    "persist_directory": "uri",
    "path": "uri",
    "location": "uri",
    "collection_name": "name",
    "index_name": "name",
    "create_collection_if_not_exists": "create",
}
# How another store batches its requests and checks its set-up. Results do not depend on these.
_HARMLESS = (
    "async_req",
    "batch_size",
    "embeddings_chunk_size",
    "max_retries",
    "parallel",
    "pool_threads",
    "validate_collection_config",
    "validate_embeddings",
)
# How another store makes, lays out and compares its vectors.
_UNUSED = (
    "add_sparse_vector",
    "collection_configuration",
    "collection_metadata",
    "distance",
    "distance_strategy",
    "enable_hybrid",
    "fastembed_sparse_model",
    "normalize_L2",
    "relevance_score_fn",
    "retrieval_mode",
    "sparse_embedding",
    "sparse_vector_name",
    "text_key",
    "vector_name",
)
_OF_A_SERVER = (
    "aclient",
    "api_key",
    "client",
    "environment",
    "grpc_port",
    "host",
    "https",
    "index",
    "pinecone_api_key",
    "pinecone_index",
    "port",
    "prefer_grpc",
    "url",
)
_NO_SERVER = (
    "colplug has no server or client. Pass a folder or an s3:// address as uri=, "
    "and the table's name as name=."
)


def in_our_names(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments as `open_collection` names them, less those that are `None`."""
    given = {name: value for name, value in arguments.items() if value is not None}
    _refuse_what_cannot_work(given)
    take(given, _HARMLESS)
    for name in take(given, _UNUSED):
        say_unused(name)

    names_a_hosted_index = "index_name" in given
    for alias, value in take(given, _ALIASES).items():
        set_once(given, _ALIASES[alias], value, alias)
    if names_a_hosted_index and "uri" not in given:
        raise ValueError(
            "index_name= names a table, but not where it is kept. Pass a folder or an s3:// "
            'address as uri= too, or uri=":memory:" for a table that is not saved.'
        )

    if (namespace := given.pop("namespace", "")) != "":
        if "collection" in given:
            raise ValueError("Pass collection= or namespace=, not both.")
        given["name"] = _table_of_namespace(given.get("name", DEFAULT_NAME), namespace)
    return given


def set_once(arguments: dict[str, Any], name: str, value: Any, alias: str) -> None:
    """Set an argument that came under `alias`, unless its own name gave another value."""
    if arguments.setdefault(name, value) != value:
        raise ValueError(f"Pass {name}= or {alias}=, not both.")


def check_namespace(given: Mapping[str, Any], own: str) -> None:
    """Refuse a call whose arguments name a Pinecone namespace other than its store's `own`."""
    if given.get("namespace") not in (None, own):
        raise ValueError(
            "A call cannot change the namespace, as each one is a table of its own. Open a "
            "store for it: ColplugVectorStore(uri=..., index_name=..., namespace=...)."
        )


@functools.cache
def say_unused(what: str) -> None:
    """Warn, once in a process, of a setting that only a store of dense vectors needs."""
    logger.warning(
        "%s is not used: colplug encodes text with its own model, and ranks by MaxSim and BM25.",
        what,
    )


def _refuse_what_cannot_work(given: dict[str, Any]) -> None:
    for name in _OF_A_SERVER:
        if name in given:
            raise TypeError(f"There is no argument {name!r}: {_NO_SERVER}")
    if given.get("location", ":memory:") != ":memory:":
        raise ValueError(f'location= can only be ":memory:": {_NO_SERVER}')
    if given.pop("force_recreate", False):
        raise TypeError(
            "There is no argument 'force_recreate': opening a table never empties it. "
            "Open the store, call reset_collection(), and then add the documents."
        )


def _table_of_namespace(index_name: str, namespace: object) -> str:
    """The name of the table that holds a Pinecone namespace, whose ids are its own.

    Capitals are escaped too, since some file systems would give "Ann" and "ann" one table.
    """
    if not isinstance(namespace, str):
        raise TypeError(f"namespace must be a string, not {type(namespace).__name__}.")
    escaped = re.sub(r"[^a-z0-9-]", lambda found: f"_{found[0].encode().hex()}_", namespace)
    return f"{index_name}.{escaped}"
