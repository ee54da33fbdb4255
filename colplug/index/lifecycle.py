"""When the index is trained, saved and loaded. Users never have to think of it.

Writers do the work, at the end of a write, so that searches seldom wait. A search trains an index
only when none is saved or the saved one is far out of date. All that a decision needs is in a saved
index's name, so a writer need not load it.
"""

import logging
import weakref

from colplug.index import sharing
from colplug.index.budget import EXHAUSTIVE_VECTORS
from colplug.index.centroid_index import CentroidIndex
from colplug.index.centroids import Centroids
from colplug.index.sharing import IndexKey, KeyedIndex
from colplug.snapshots.derived_files import DerivedFiles
from colplug.snapshots.snapshot import Snapshot, SnapshotCaches
from colplug.snapshots.upkeep import Upkeep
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


class Indexer:
    """Keeps one table's centroid index current, in memory, in its segment and in its saved file."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._files = DerivedFiles(backend, "index", _LAYOUT, len(IndexKey._fields))
        self._loaded = weakref.WeakKeyDictionary[SnapshotCaches, KeyedIndex]()
        self._loading = Lock()
        self._training = RLock()
        self._upkeep = Upkeep()

    def index(self, snapshot: Snapshot) -> CentroidIndex:
        """An index that covers the snapshot."""
        loaded = self._covering(snapshot)
        if self._upkeep.is_time() and sharing.is_due(loaded, snapshot):
            self._upkeep.start(lambda: self._share(loaded, snapshot))
        return loaded.index

    def _covering(self, snapshot: Snapshot) -> KeyedIndex:
        loaded = self._loaded.get(snapshot.caches)
        if loaded is None or loaded.index.size < snapshot.size:
            with self._loading:
                loaded = self._loaded.get(snapshot.caches)
                if loaded is None or loaded.index.size < snapshot.size:
                    loaded = self._loaded[snapshot.caches] = self._choose(snapshot)
        loaded.index.catch_up(snapshot)
        return loaded

    def _share(self, loaded: KeyedIndex, snapshot: Snapshot) -> None:
        shared = sharing.share(loaded, snapshot)
        with self._loading:
            if self._loaded.get(snapshot.caches) is loaded:  # Unless one was trained meanwhile.
                self._loaded[snapshot.caches] = shared

    def warm(self, snapshot: Snapshot) -> None:
        """Load or train the index now, if the table is large enough for one."""
        if snapshot.vector_count > EXHAUSTIVE_VECTORS:
            loaded = self._covering(snapshot)
            if sharing.is_due(loaded, snapshot):
                self._share(loaded, snapshot)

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
                if not thorough and snapshot.vectors_after(saved.covered) <= allowed:
                    return
                if loaded := self._load(saved, snapshot):
                    self._save(loaded, snapshot)
                    return
            self._loaded[snapshot.caches] = self._train(snapshot)

    def _choose(self, snapshot: Snapshot) -> KeyedIndex:
        """For a search: the index in memory, else the shared, else the saved, else a new one."""
        own = self._loaded.get(snapshot.caches)
        if own and not _outgrown(own.key, snapshot, _WRITER_GROWTH):
            return own
        saved = self._newest()
        since = max(saved.trained if saved else 0, own.key.trained + 1 if own else 0)
        shared = sharing.open_shared(snapshot, since)
        if shared and not _outgrown(shared.key, snapshot, _READER_GROWTH):
            return shared
        if saved is not None and not _outgrown(saved, snapshot, _READER_GROWTH):
            return self._load(saved, snapshot) or self._train(snapshot)
        if own and not _outgrown(own.key, snapshot, _READER_GROWTH):
            return own
        with self._training:  # A writer of this process may be at it.
            if self._newest() == saved:
                return self._train(snapshot)
        return self._choose(snapshot)

    def _newest(self) -> IndexKey | None:
        key = self._files.newest()
        return None if key is None else IndexKey(*key)

    def _load(self, saved: IndexKey, snapshot: Snapshot) -> KeyedIndex | None:
        """The saved index, or the one in memory if it has the same centroids."""
        own = self._loaded.get(snapshot.caches)
        if own and own.key.trained == saved.trained:
            return own
        found = self._files.load(saved, snapshot)
        if found is None:
            return None
        key, arrays = found
        return KeyedIndex(
            IndexKey(*key), CentroidIndex.from_arrays(arrays, snapshot, snapshot.cache)
        )

    def _train(self, snapshot: Snapshot) -> KeyedIndex:
        logger.info("Indexing %d vectors of %s.", snapshot.vector_count, self._backend)
        key = IndexKey(snapshot.last_stamp, snapshot.last_stamp, snapshot.vector_count)
        centroids = Centroids.train(snapshot, snapshot.cache)
        trained = KeyedIndex(key, CentroidIndex(centroids, snapshot.cache))
        self._save(trained, snapshot)
        return trained

    def _save(self, loaded: KeyedIndex, snapshot: Snapshot) -> None:
        key = loaded.key._replace(covered=snapshot.last_stamp)
        self._files.save(key, snapshot, loaded.index.to_arrays(snapshot))


def _outgrown(key: IndexKey, snapshot: Snapshot, growth: float) -> bool:
    """Whether the table has grown, or shrunk, too much since that index was trained."""
    new_vectors = snapshot.vectors_after(key.trained)
    grown = new_vectors > growth * max(key.vector_count, EXHAUSTIVE_VECTORS)
    shrunk = snapshot.vector_count * (1 + growth) ** 2 < key.vector_count
    return grown or shrunk
