"""When the index is trained, saved and loaded. Users never have to think of it.

Writers do the work, at the end of a write, so that searches seldom wait. A search trains an index
only when none is saved or the saved one is far out of date. All that a decision needs is in a saved
index's name, so a writer need not load it.
"""

import logging
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from colplug.index.budget import EXHAUSTIVE_VECTORS
from colplug.index.centroid_index import CentroidIndex
from colplug.index.centroids import Centroids
from colplug.snapshots.derived_files import DerivedFiles
from colplug.snapshots.snapshot import Snapshot, SnapshotCaches
from colplug.storage.backends.base import Backend
from colplug.utils.locks import Lock, RLock

logger = logging.getLogger(__name__)

_LAYOUT = 1
# The new vectors that call for training again, as a share of those that were trained on.
_OPTIMIZE_GROWTH = 0.1
_WRITER_GROWTH = 0.5
_READER_GROWTH = 3.0
_UNSAVED_VECTORS = 2_000_000  # What a process may have to assign to centroids on opening.
_UNSAVED_SHARE = 0.03  # Or this much of a large table, as a save writes the whole index.


class _Key(NamedTuple):
    """What a saved index's name says."""

    trained: int  # The last stamp at training.
    covered: int  # The last stamp at saving.
    vector_count: int  # At training.


@dataclass(frozen=True)
class _Loaded:
    """An index in memory, and its key when it was trained or loaded."""

    key: _Key
    index: CentroidIndex


class Indexer:
    """Keeps one table's centroid index current, in memory and in its saved file."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._files = DerivedFiles(backend, "index", _LAYOUT, len(_Key._fields))
        self._loaded = weakref.WeakKeyDictionary[SnapshotCaches, _Loaded]()
        self._loading = Lock()
        self._training = RLock()

    def index(self, snapshot: Snapshot) -> CentroidIndex:
        """An index that covers the snapshot."""
        loaded = self._loaded.get(snapshot.caches)
        if loaded is None or loaded.index.size < snapshot.size:
            with self._loading:
                loaded = self._loaded.get(snapshot.caches)
                if loaded is None or loaded.index.size < snapshot.size:
                    loaded = self._loaded[snapshot.caches] = self._choose(snapshot)
        loaded.index.catch_up(snapshot)
        return loaded.index

    def warm(self, snapshot: Snapshot) -> None:
        """Load or train the index now, if the table is large enough for one."""
        if snapshot.vector_count > EXHAUSTIVE_VECTORS:
            self.index(snapshot)

    def saved_bytes(self) -> int:
        return sum(self._files.sizes().values())

    def after_write(self, snapshot: Snapshot, *, thorough: bool = False) -> None:
        """Train or save the index if that is due; with `thorough`, if it is at all behind."""
        if snapshot.vector_count <= EXHAUSTIVE_VECTORS:
            self._files.remove()
            return
        with self._training:
            saved = self._newest()
            growth = _OPTIMIZE_GROWTH if thorough else _WRITER_GROWTH
            if saved is not None and not _outgrown(saved, snapshot, growth):
                allowed = max(_UNSAVED_VECTORS, _UNSAVED_SHARE * snapshot.vector_count)
                if not thorough and _vectors_after(snapshot, saved.covered) <= allowed:
                    return
                if loaded := self._load(saved, snapshot):
                    self._save(loaded, snapshot)
                    return
            self._loaded[snapshot.caches] = self._train(snapshot)

    def _choose(self, snapshot: Snapshot) -> _Loaded:
        """For a search: the index in memory, else the saved one, else one trained now."""
        own = self._loaded.get(snapshot.caches)
        if own and not _outgrown(own.key, snapshot, _WRITER_GROWTH):
            return own
        saved = self._newest()
        if saved is not None and not _outgrown(saved, snapshot, _READER_GROWTH):
            return self._load(saved, snapshot) or self._train(snapshot)
        if own and not _outgrown(own.key, snapshot, _READER_GROWTH):
            return own
        with self._training:  # A writer of this process may be at it.
            if self._newest() == saved:
                return self._train(snapshot)
        return self._choose(snapshot)

    def _newest(self) -> _Key | None:
        key = self._files.newest()
        return None if key is None else _Key(*key)

    def _load(self, saved: _Key, snapshot: Snapshot) -> _Loaded | None:
        """The saved index, or the one in memory if it has the same centroids."""
        own = self._loaded.get(snapshot.caches)
        if own and own.key.trained == saved.trained:
            return own
        found = self._files.load(saved, snapshot)
        if found is None:
            return None
        key, arrays = found
        return _Loaded(_Key(*key), CentroidIndex.from_arrays(arrays, snapshot, snapshot.cache))

    def _train(self, snapshot: Snapshot) -> _Loaded:
        logger.info("Indexing %d vectors of %s.", snapshot.vector_count, self._backend)
        key = _Key(snapshot.last_stamp, snapshot.last_stamp, snapshot.vector_count)
        centroids = Centroids.train(snapshot, snapshot.cache)
        trained = _Loaded(key, CentroidIndex(centroids, snapshot.cache))
        self._save(trained, snapshot)
        return trained

    def _save(self, loaded: _Loaded, snapshot: Snapshot) -> None:
        key = loaded.key._replace(covered=snapshot.last_stamp)
        self._files.save(key, snapshot, loaded.index.to_arrays(snapshot))


def _vectors_after(snapshot: Snapshot, stamp: int) -> int:
    """How many live vectors were written after a stamp."""
    first = np.searchsorted(snapshot.stamps, min(stamp, snapshot.last_stamp), "right")
    return int(snapshot.lengths[first:].sum(where=snapshot.live[first:]))


def _outgrown(key: _Key, snapshot: Snapshot, growth: float) -> bool:
    """Whether the table has grown, or shrunk, too much since that index was trained."""
    new_vectors = _vectors_after(snapshot, key.trained)
    grown = new_vectors > growth * max(key.vector_count, EXHAUSTIVE_VECTORS)
    shrunk = snapshot.vector_count * (1 + growth) ** 2 < key.vector_count
    return grown or shrunk
