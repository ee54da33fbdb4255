"""Changing the table. The caller holds the backend's lock from reading a version to committing."""

import datetime
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import pyarrow as pa

from colplug.errors import CollectionNotFoundError, StorageError
from colplug.quantization.codec import Codec
from colplug.settings import Settings
from colplug.storage.backends.base import Backend
from colplug.storage.stamps import new_stamps
from colplug.storage.table import (
    IMAGE,
    RECORD,
    Contents,
    one_of,
    record_of,
    to_stream,
    vector_fields,
)
from colplug.utils.arrays import Ints
from colplug.utils.parallel import submit

RETENTION = 10.0  # Seconds for which an old version is kept. A reader that loses one starts again.
_FRAGMENT_ROWS = 256  # Routine compaction leaves larger files alone, so that it stays quick.
_FRAGMENTS = 30  # If it leaves more files than this, the smaller half is merged too.
_TIER = 8  # Into files this many times as large, so that a row is seldom written again.
_FEWEST_FRAGMENTS = 10  # No file is merged into more than this fraction of a large table.
_DELETED_SHARE = 0.25  # Routine compaction rewrites a file once this much of it is deleted.
_COMPACTION_MEMORY = {"batch_size": 256, "io_buffer_size": 128 << 20}
_COMPACTION_IMAGES = 16
_FOREVER = 1e9  # Seconds.
_SHORTEST_RETENTION = 0.001
_NO_COMPACTION = {"target_rows_per_fragment": 1, "materialize_deletions": False}


class Commits:
    """The changes that can be made to the newest version. Each is durable when it returns."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        with backend.translate_errors("open"):
            self._lance = backend.open()
        if self._lance is None:
            raise CollectionNotFoundError(f"The collection {backend} has been removed.")

    @property
    def version(self) -> int:
        return int(self._lance.version)

    def fragments(self) -> int:
        """The number of data files."""
        return int(self._fragment_stats()["num_fragments"])

    def _fragment_stats(self) -> Any:
        with self._backend.translate_errors("measure"):
            return self._lance.stats()["fragment_stats"]

    def record(self, settings: Settings) -> None:
        """Replace the table's settings."""
        self._record(record_of(settings))

    def prepare(self, codec: Codec) -> None:
        """Add the index of ids and the vector columns. If this is cut short, it can be repeated."""
        self._index_ids()
        self._commit("write to", lambda: self._lance.add_columns(vector_fields(codec)))

    def add_image_column(self) -> None:
        column = pa.field(IMAGE, pa.large_binary())
        self._commit("write to", lambda: self._lance.add_columns([column]))

    def drop_text_index(self) -> None:
        """Remove LanceDB's full-text index, which older tables have. It keeps deleted words."""
        with self._backend.translate_errors("list the indexes of"):
            indexes = self._lance.list_indices()
        for index in indexes:
            if list(index.columns) == ["text"]:
                self._commit("write to", functools.partial(self._lance.drop_index, index.name))

    def _index_ids(self) -> None:
        """Build LanceDB's index of ids afresh. Upserts need it to be quick."""
        from lancedb.index import BTree

        self._commit("index", lambda: self._lance.create_index("id", config=BTree(), replace=True))

    def upsert(
        self, contents: Contents, codec: Codec, after: int, remove: Ints, *, new: bool
    ) -> None:
        """In one commit, write rows with stamps above `after`, and delete those in `remove`.

        If no id of theirs can be in the table (`new`), they are appended, which needs no search.
        """
        stamps = new_stamps(self.version + 1, len(contents.rows), after)

        def merge() -> None:
            data = to_stream(contents, stamps, self._lance.schema, codec)
            if new and not len(remove):
                self._lance.add(data)
                return
            plan = self._lance.merge_insert("id")
            plan = plan.when_matched_update_all().when_not_matched_insert_all()
            if len(remove):
                plan = plan.when_not_matched_by_source_delete(one_of("stamp", remove))
            plan.execute(data)

        self._commit("write to", merge)

    def delete(self, stamps: Ints | None) -> None:
        """Delete the rows with these stamps, or all rows."""
        where = "true" if stamps is None else one_of("stamp", stamps)
        self._commit("delete from", lambda: self._lance.delete(where))

    def tidy(self, retention: float, *, thorough: bool = False) -> None:
        """Merge small files, update the index of ids, and remove versions older than `retention`.

        With `thorough`, no file that is left holds anything of a deleted row.
        """
        with self._backend.translate_errors("optimize"):
            record = self._lance.schema.field("text").metadata[RECORD.encode()].decode()
            has_index = "vectors" in self._lance.schema.names
        try:
            self.drop_text_index()
            self._merge_files(thorough=thorough)
            if thorough and has_index:
                self._index_ids()
        except StorageError:  # On a full disk, removing old versions makes room for the next try.
            self._commit("optimize", lambda: None)  # Syncs any step that did get through.
            self._optimize(_NO_COMPACTION, retention)
            raise
        # A step of its own: what compaction wrote must be on disk before what it replaced goes.
        self._optimize(_NO_COMPACTION, retention)
        if not retention:  # An empty commit, so that the table never hangs on a single manifest.
            self._record(record)

    def _merge_files(self, *, thorough: bool) -> None:
        """Compact in rounds, each into larger files, until few enough files are left."""
        with self._backend.translate_errors("optimize"):
            largest = max(_FRAGMENT_ROWS, self._lance.count_rows() // _FEWEST_FRAGMENTS)
        threshold = 0.0 if thorough else _DELETED_SHARE
        options = {"materialize_deletions_threshold": threshold, **_COMPACTION_MEMORY}
        if IMAGE in self._lance.schema.names:
            options["batch_size"] = _COMPACTION_IMAGES
        rows = largest if thorough else _FRAGMENT_ROWS
        self._optimize(options | {"target_rows_per_fragment": rows}, _FOREVER)
        # LanceDB merges no indexed file with an unindexed one, so a second round merges more.
        while True:
            stats = self._fragment_stats()
            if stats["num_fragments"] <= _FRAGMENTS and not thorough:
                return
            rows = min(largest, max(2 * rows, _TIER * stats["lengths"]["p50"]))
            self._optimize(options | {"target_rows_per_fragment": rows}, _FOREVER)
            if rows == largest:
                return

    def _optimize(self, compaction: dict[str, Any], retention: float) -> None:
        optimize = functools.partial(
            self._lance.optimize,
            cleanup_older_than=datetime.timedelta(seconds=max(retention, _SHORTEST_RETENTION)),
            delete_unverified=self._backend.sole_writer,
            compaction_options=compaction,
        )
        self._commit("optimize", optimize)

    def _record(self, record: str) -> None:
        change = {"path": "text", "metadata": {RECORD: record}}
        self._commit("write to", lambda: self._lance.update_field_metadata(change))

    def _commit(self, doing: str, change: Callable[[], object]) -> None:
        def commit() -> None:
            change()
            self._backend.sync(self._lance.version)

        with self._backend.translate_errors(doing):
            _uninterrupted(commit)


def _uninterrupted(work: Callable[[], None]) -> None:
    """Hold Ctrl-C back until `work` ends. A second Ctrl-C gets through.

    LanceDB commits on threads of its own. If the caller left and gave up the lock, the commit could
    still land, beside another writer's. Signals are raised only in the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        work()
        return
    permit: Future[None] = Future()  # Ctrl-C can come before `submit` has returned.

    def run() -> None:
        if permit.set_running_or_notify_cancel():
            try:
                work()
            finally:
                permit.set_result(None)

    try:
        submit(run).result()
    finally:
        if not permit.cancel():
            wait([permit])
