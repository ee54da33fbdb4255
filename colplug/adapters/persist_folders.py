"""Tells a folder that LlamaIndex's `persist()` wrote from one that holds tables.

The two are easily mixed up, and a new, empty table in the first would pass for what was saved.
"""

import json
import os
from pathlib import Path

STORE_RECORD = "colplug"
"""In the "metadata_dict" of a store's file: what a colplug store saved about itself."""

_STORE_FILES = "*vector_store.json"
_LARGEST_ADDRESS_FILE = 1 << 16  # In bytes. A larger file holds a table or dense vectors.


def is_persist_folder(uri: object) -> bool:
    """Whether `persist()` wrote to this folder, for stores that all keep their data elsewhere."""
    if not isinstance(uri, str | os.PathLike) or not os.fspath(uri):
        return False
    try:
        folder = Path(os.fspath(uri).removeprefix("file://")).expanduser()
        files = list(folder.glob(_STORE_FILES))
    except OSError, RuntimeError, ValueError:  # Opening it will say what is wrong.
        return False
    return bool(files) and not any(map(_is_beside_its_table, files))


def _is_beside_its_table(file: Path) -> bool:
    """Whether a store's file is ours, and lies in the very folder that is its table's `uri`."""
    try:
        if file.stat().st_size > _LARGEST_ADDRESS_FILE:
            return False
        return bool(json.loads(file.read_bytes())["metadata_dict"][STORE_RECORD]["beside"] == ".")
    except LookupError, OSError, TypeError, ValueError:  # It is another store's.
        return False
