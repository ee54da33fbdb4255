"""What else is at an address, which tells a slip in it from a table that is simply new."""

import contextlib
import fnmatch

from colplug.errors import IncompatibleTableError, StorageError
from colplug.storage.backends.base import Backend

_TABLES_SHOWN = 20
_AGAIN = "whose vectors ColBERT cannot use. Add the documents again"
_OTHER_STORES = {
    "chroma.sqlite3": f"a Chroma database, {_AGAIN}",
    "*.faiss": f"a FAISS index, {_AGAIN}",
    "*vector_store.json": (
        "what LlamaIndex's persist() wrote, which is not a table. Load a saved ColplugIndex with "
        "load_index_from_storage(), or add the documents again"
    ),
}


def refuse_table_folder(backend: Backend) -> None:
    """Refuse an address that names a table's own folder, and not the one that holds it."""
    uri = backend.uri or ""
    if uri.endswith(".lance") and "_versions" in _entries(backend):
        folder, _, name = uri.removesuffix(".lance").replace("\\", "/").rpartition("/")
        raise IncompatibleTableError(
            f"{uri} is a table's own folder. Use the address {folder!r} and the name {name!r}."
        )


def hints(backend: Backend, *, tables: bool) -> list[str]:
    """Sentences on the other kinds of store that are there, and on the `tables`."""
    entries = _entries(backend)
    found = [
        f"That folder holds {what}."
        for file, what in _OTHER_STORES.items()
        if fnmatch.filter(entries, file)
    ]
    names = [repr(name.removesuffix(".lance")) for name in fnmatch.filter(entries, "*.lance")]
    if tables and names:
        shown = names if len(names) <= _TABLES_SHOWN else [*names[:_TABLES_SHOWN], "…"]
        found.append(f"Tables there: {', '.join(shown)}.")
    return found


def _entries(backend: Backend) -> list[str]:
    """The names at the address, or none if it cannot be listed: a hint is not worth an error."""
    with contextlib.suppress(StorageError), backend.translate_errors("list"):
        return sorted(backend.entries())
    return []
