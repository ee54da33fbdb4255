"""When the index is trained, saved and loaded. Users never have to think of it.

Writers do the work, at the end of a write, so that searches seldom wait. A search trains an index
only when none is saved or the saved one is far out of date. All that a decision needs is in a saved
index's name, so a writer need not load it.
"""

import contextlib
import logging
import re
import threading
from typing import NamedTuple

import numpy as np

from colplug.index.centroids import Centroids, Index
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.backends.base import Backend
from colplug.utils.array_files import read_arrays, write_arrays

logger = logging.getLogger(__name__)

EXHAUSTIVE_VECTORS = 30_000  # Up to here, scoring everything is as quick as using an index.
_WRITER_GROWTH, _READER_GROWTH = 0.5, 3.0  # New vectors, as a share of those trained on.
_UNSAVED_VECTORS = 2_000_000  # What a process may have to assign to centroids on opening.
_UNSAVED_SHARE = 0.03  # Or this much of a large table, as a save writes the whole index.


class _Saved(NamedTuple):
    trained: int  # The last stamp at training.
    covered: int  # The last stamp at saving.
    tokens: int  # The vectors at training.

    @property
    def name(self) -> str:
        return f"index-1-{self.trained}-{self.covered}-{self.tokens}.npz"

    @staticmethod
    def parse(name: str) -> "_Saved | None":
        found = re.fullmatch(r"index-1-(\d{1,19})-(\d{1,19})-(\d{1,19})\.npz", name)
        return _Saved(*map(int, found.groups())) if found else None


def _vectors_after(snapshot: Snapshot, stamp: int) -> int:
    first = np.searchsorted(snapshot.stamps, min(stamp, snapshot.last_stamp), "right")
    return int(snapshot.lengths[first:].sum(where=snapshot.live[first:]))


def _outgrown(saved: _Saved | None, snapshot: Snapshot, growth: float) -> bool:
    if saved is None:
        return True
    new = _vectors_after(snapshot, saved.trained)
    shrunk = snapshot.vector_count * (1 + growth) ** 2 < saved.tokens
    return shrunk or new > growth * max(saved.tokens, EXHAUSTIVE_VECTORS)


class Indexer:
    def __init__(self, place: Backend) -> None:
        self._backend = place
        self._loading, self._training = threading.Lock(), threading.RLock()

    def index(self, snapshot: Snapshot) -> Index:
        """An index that covers the snapshot."""
        shared = snapshot.caches
        if shared.index is None or shared.index.size < snapshot.size:
            with self._loading:
                if shared.index is None or shared.index.size < snapshot.size:
                    shared.index = self._choose(snapshot)
        index: Index = shared.index
        index.catch_up(snapshot)
        return index

    def after_write(self, snapshot: Snapshot, *, thorough: bool = False) -> None:
        """Train or save the index if that is due; with `thorough`, if it is at all behind."""
        if snapshot.vector_count <= EXHAUSTIVE_VECTORS:
            self._remove_all_but(None)
            return
        with self._training:
            saved = self._newest()
            if not _outgrown(saved, snapshot, 0.1 if thorough else _WRITER_GROWTH):
                assert saved is not None
                allowed = max(_UNSAVED_VECTORS, _UNSAVED_SHARE * snapshot.vector_count)
                if not thorough and _vectors_after(snapshot, saved.covered) <= allowed:
                    return
                if index := self._load(saved, snapshot):
                    self._save(index, snapshot)
                    return
            snapshot.caches.index = self._train(snapshot)

    def _choose(self, snapshot: Snapshot) -> Index:
        index: Index | None = snapshot.caches.index
        own = _Saved.parse(index.name) if index else None
        if index and not _outgrown(own, snapshot, _WRITER_GROWTH):
            return index
        if (saved := self._newest()) is None or _outgrown(saved, snapshot, _READER_GROWTH):
            if index and not _outgrown(own, snapshot, _READER_GROWTH):
                return index
            with self._training:  # A writer of this process may be at it.
                if self._newest() == saved:
                    return self._train(snapshot)
            return self._choose(snapshot)
        return self._load(saved, snapshot) or self._train(snapshot)

    def _newest(self) -> _Saved | None:
        with self._backend.translate_errors("list the files of"):
            return max(filter(None, map(_Saved.parse, self._backend.files())), default=None)

    def _load(self, saved: _Saved, snapshot: Snapshot) -> Index | None:
        index: Index | None = snapshot.caches.index
        if index and (own := _Saved.parse(index.name)) and own.trained == saved.trained:
            return index
        try:
            with (
                self._backend.translate_errors("read the index of"),
                self._backend.read_file(saved.name) as file,
            ):
                arrays = read_arrays(file, _owner(snapshot, saved))
        except OSError:  # A writer may just have replaced it.
            newer = self._newest()
            return self._load(newer, snapshot) if newer and newer != saved else None
        return Index.from_arrays(saved.name, arrays, snapshot, snapshot.cache) if arrays else None

    def _train(self, snapshot: Snapshot) -> Index:
        logger.info("Indexing %d vectors of %s.", snapshot.vector_count, self._backend)
        name = _Saved(snapshot.last_stamp, snapshot.last_stamp, snapshot.vector_count).name
        index = Index(name, Centroids.train(snapshot, snapshot.cache), snapshot.cache)
        self._save(index, snapshot)
        return index

    def _save(self, index: Index, snapshot: Snapshot) -> None:
        own, arrays = _Saved.parse(index.name), index.to_arrays(snapshot)
        assert own is not None
        saved = own._replace(covered=snapshot.last_stamp)
        try:
            with (
                self._backend.translate_errors("save the index of"),
                self._backend.write_file(saved.name) as file,
            ):
                write_arrays(file, _owner(snapshot, saved), arrays)
            self._remove_all_but(saved)
        except OSError as error:  # A reader may have no write access.
            logger.info("The index is kept in memory only. %s", error)

    def _remove_all_but(self, saved: _Saved | None) -> None:
        with contextlib.suppress(OSError), self._backend.translate_errors("remove an index of"):
            for name in index_files(self._backend):
                if saved is None or name != saved.name:
                    self._backend.delete_file(name)


def index_files(place: Backend) -> dict[str, int]:
    """The names and sizes of saved indexes, half-written ones included."""
    return {name: size for name, size in place.files().items() if name.startswith("index-")}


def _owner(snapshot: Snapshot, saved: _Saved) -> str:
    return f"{snapshot.table.settings.table_id} {saved.name}"
