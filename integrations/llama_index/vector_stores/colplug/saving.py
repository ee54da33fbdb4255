"""What `storage_context.persist()` writes for a store.

`StorageContext.from_defaults(persist_dir=...)` reads every store's file as a `SimpleVectorStore`,
and forgets the folder. So the file has that store's form, and holds all that is needed: the
address of a table that is on disk, or the whole of one that is in memory.
"""

import base64
import io
import json
import os
import shutil
import tempfile
import uuid
import zipfile
from pathlib import Path, PurePath
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from llama_index.core.vector_stores import SimpleVectorStore

from colplug import Collection
from colplug.adapters import STORE_RECORD, open_collection

_REFUSAL = "This is a colplug store. Pass vector_store=ColplugVectorStore.from_persist_dir(...)."


def write(
    record: dict[str, Any], path: str, fs: AbstractFileSystem | None, *, simple: bool
) -> None:
    """Write a store's record to `path`. The old file stays whole until the new one is.

    A stock index would take a `SimpleVectorStore` for its own, and find nothing in it. So unless
    the file must be `simple`, reading it as one fails, on a "number" that says what to do.
    """
    fs = fs or LocalFileSystem()
    data = {
        "embedding_dict": {} if simple else {"": [_REFUSAL]},
        "metadata_dict": {STORE_RECORD: record},
    }
    draft = f"{path}.{uuid.uuid4().hex}"
    fs.makedirs(os.path.dirname(path) or ".", exist_ok=True)  # noqa: PTH120  It may be a URL.
    try:
        fs.pipe_file(draft, json.dumps(data).encode())
        fs.mv(draft, path)
    finally:
        if fs.exists(draft):
            fs.rm_file(draft)


def read(path: str, fs: AbstractFileSystem | None) -> dict[str, Any] | None:
    """What `write` was given, or `None` if the file is missing or another store's."""
    files = fs or LocalFileSystem()
    if not files.exists(path):
        return None
    saved = json.loads(files.cat_file(path))
    record: dict[str, Any] | None = saved.get("metadata_dict", {}).get(STORE_RECORD)
    if record and record.get("beside") and fs is None:
        record["uri"] = str(Path(path).parent / record["beside"])
    return record


def record_in(store: object) -> dict[str, Any] | None:
    """What `write` was given, if `store` was read from its file."""
    return (
        store.data.metadata_dict.get(STORE_RECORD) if isinstance(store, SimpleVectorStore) else None
    )


def beside(uri: str, path: str) -> str | None:
    """The table's folder as seen from the file's, if it is inside that and so moves with it."""
    table = PurePath(uri)
    folder = Path(path).resolve().parent
    return table.relative_to(folder).as_posix() if table.is_relative_to(folder) else None


def pack(collection: Collection, onto: str | None) -> str:
    """The table as text. `onto` is an earlier one, which keeps what is outside the scope."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(Path(scratch, "table"))
        if onto is not None:
            _extract(onto, folder)
        with collection.copy(folder, overwrite=True) as saved:
            if onto is not None:
                saved.optimize()
        archive = Path(shutil.make_archive(folder, "zip", folder))
        return base64.b64encode(archive.read_bytes()).decode()


def unpack(packed: str, name: str, **options: Any) -> Collection:
    """A collection in memory again. No text is encoded."""
    options["create"] = False
    with tempfile.TemporaryDirectory() as folder:
        _extract(packed, folder)
        with open_collection(folder, name, **options) as saved:
            return saved.copy(None)


def _extract(packed: str, folder: str) -> None:
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(packed))) as archive:
        archive.extractall(folder)
