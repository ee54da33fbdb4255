"""The arguments that open a table. Every store, retriever, tool and server takes them from here."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from colplug.adapters.persist_folders import is_persist_folder
from colplug.collection import Collection, Uri
from colplug.encoding.resolver import Model
from colplug.errors import CollectionNotFoundError, IncompatibleTableError
from colplug.filters import FilterLike
from colplug.settings import Storage

DEFAULT_NAME = "passages"


class TableOptions(TypedDict, total=False):
    """`Collection`'s keyword arguments. One that is `None` counts as left out."""

    model: Model | None
    storage: Storage | None
    pool_factor: float | None
    storage_options: Mapping[str, str] | None
    cache_bytes: int | None
    create: bool | None


OPENING_ARGUMENTS = ("uri", "name", "collection", "scope", *TableOptions.__annotations__)


def open_collection(
    uri: Uri | None = None,
    name: str | None = None,
    collection: Collection | None = None,
    scope: FilterLike | None = None,
    **options: Unpack[TableOptions],
) -> Collection:
    """The table at `uri` under `name`, or else a ready `collection`, seen within `scope`."""
    refuse_unknown(options, OPENING_ARGUMENTS, "A colplug table")
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    create = given.pop("create", True)
    if collection is None:
        if uri is None and not create:
            raise ValueError("Pass uri= for a saved collection, or collection=.")
        collection = _open(uri, DEFAULT_NAME if name is None else name, create, given)
    elif not isinstance(collection, Collection):
        raise TypeError(
            f"collection must be a colplug Collection, not a {type(collection).__name__}."
        )
    elif uri is not None or given:
        raise ValueError(f"Pass collection= or {next(iter(given), 'uri')}=, not both.")
    return collection if scope is None else collection.scoped(scope)


def _open(uri: Uri | None, name: str, create: bool, options: dict[str, Any]) -> Collection:
    """Open a table, but never an empty one in place of what LlamaIndex saved in its folder."""
    if not is_persist_folder(uri):
        return Collection(uri, name, create=create, **options)
    with contextlib.suppress(CollectionNotFoundError):
        collection = Collection(uri, name, create=False, **options)
        if collection.count():
            return collection
    raise IncompatibleTableError(
        f"{uri} holds what LlamaIndex's persist() wrote, which is not a table. Load it with "
        "load_index_from_storage(StorageContext.from_defaults(persist_dir=...)). "
        "For a new table, choose another folder."
    )


def refuse_unknown(given: Iterable[str], known: Sequence[str], taker: str) -> None:
    """Raise for a name that is not `known`, so that a misspelt filter or path cannot pass for none.

    The error shows no value, as one may be a secret.
    """
    for name in given:
        if name not in known:
            raise TypeError(f"{taker} has no argument {name!r}. It takes {', '.join(known)}.")


def take(arguments: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove the arguments that have these names, and return them."""
    return {name: arguments.pop(name) for name in names if name in arguments}
