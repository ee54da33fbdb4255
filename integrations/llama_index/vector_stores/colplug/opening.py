"""Opens the table that the arguments of an index, a store, a retriever or a tool spec name."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llama_index.vector_stores.colplug import saving
from llama_index.vector_stores.colplug.conditions import to_filter

from colplug import Collection
from colplug.adapters import in_our_names, open_collection
from colplug.errors import CollectionNotFoundError, IncompatibleTableError


def open_table(arguments: Mapping[str, Any], *, create: bool) -> Collection:
    """The collection that the arguments name, in our words or another store's.

    `create` says whether a missing table is made, unless the arguments do.
    """
    given: dict[str, Any] = {"create": create, **in_our_names(arguments)}
    scope = to_filter(given.pop("scope", None))
    if _is_persist_folder(given.get("uri")):
        collection = _open_in_persist_folder(given)
    else:
        collection = open_collection(**given)
    return open_collection(collection=collection, scope=scope)


def _is_persist_folder(uri: object) -> bool:
    """Whether `persist()` wrote to this folder, for stores that all keep their data elsewhere."""
    if not isinstance(uri, str | os.PathLike) or not os.fspath(uri):
        return False
    folder = Path(os.path.expanduser(os.fspath(uri).removeprefix("file://")))  # noqa: PTH111
    if not os.path.isdir(folder):  # noqa: PTH112  Unlike Path's, this never raises.
        return False
    files = list(folder.glob(saving.STORE_FILES))
    return bool(files) and not any(map(saving.is_beside_its_table, files))


def _open_in_persist_folder(given: dict[str, Any]) -> Collection:
    """Open a table that shares the folder, but never an empty one in place of what was saved."""
    with contextlib.suppress(CollectionNotFoundError):
        collection = open_collection(**given | {"create": False})
        if collection.count():
            return collection
    raise IncompatibleTableError(
        f"{given['uri']} holds what LlamaIndex's persist() wrote, which is not a table. Load it "
        "with load_index_from_storage(StorageContext.from_defaults(persist_dir=...)). "
        "For a new table, pass another folder as uri=."
    )
