"""What else is at an address, which tells a slip in it from a table that is simply new."""

import contextlib
import fnmatch

from colplug.errors import IncompatibleTableError, StorageError
from colplug.storage.backends.base import Backend

_AGAIN = "whose vectors ColBERT cannot use. Add the documents again"
_OTHER_STORES = {
    "chroma.sqlite3": f"a Chroma database, {_AGAIN}",
    "*.faiss": f"a FAISS index, {_AGAIN}",
    "*vector_store.json": (
        "what LlamaIndex's persist() wrote, which is not a table. Load a saved ColplugIndex with "
        "load_index_from_storage(), or add the documents again"
    ),
}


def refuse_table_folder(place: Backend) -> None:
    if (uri := place.uri or "").endswith(".lance") and "_versions" in _entries(place):
        folder, _, name = uri.removesuffix(".lance").replace("\\", "/").rpartition("/")
        raise IncompatibleTableError(
            f"{uri} is a table's own folder. Use the address {folder!r} and the name {name!r}."
        )


def hints(place: Backend, *, tables: bool) -> list[str]:
    """Sentences on the other kinds of store that are there, and on the `tables`."""
    entries = _entries(place)
    found = [
        f"That folder holds {what}."
        for file, what in _OTHER_STORES.items()
        if fnmatch.filter(entries, file)
    ]
    names = [repr(name.removesuffix(".lance")) for name in fnmatch.filter(entries, "*.lance")]
    if tables and names:
        found.append(f"Tables there: {', '.join(names[:20])}{', …' * (len(names) > 20)}.")
    return found


def _entries(place: Backend) -> list[str]:
    with (
        contextlib.suppress(StorageError),
        place.translate_errors("list"),
    ):  # A hint is never worth an error.
        return sorted(place.entries())
    return []
