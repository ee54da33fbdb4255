"""Opens the table that the arguments of an index, a store, a retriever or a tool spec name."""

from collections.abc import Mapping
from typing import Any

from llama_index.vector_stores.colplug.conditions import to_filter

from colplug import Collection
from colplug.adapters import in_our_names, open_collection


def open_table(arguments: Mapping[str, Any], *, create: bool) -> Collection:
    """The collection that the arguments name, in our words or another store's.

    `create` says whether a missing table is made, unless the arguments do.
    """
    given = in_our_names(arguments)
    given.setdefault("create", create)
    given["scope"] = to_filter(given.get("scope"))
    return open_collection(**given)
