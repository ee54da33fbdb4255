"""The indexes that searches use. They are derived from the table, and writers keep them current."""

from colplug.index.lifecycle import Indexer
from colplug.lexical.lifecycle import Bm25Indexer
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.backends.base import Backend


class Indexes:
    """One table's two indexes: of token centroids for MaxSim, and of words for BM25."""

    def __init__(self, backend: Backend) -> None:
        self.centroids = Indexer(backend)
        self.words = Bm25Indexer(backend)

    def after_write(self, snapshot: Snapshot, *, thorough: bool = False) -> None:
        """Update and save those that are due; with `thorough`, any that is at all behind."""
        self.words.after_write(snapshot, thorough=thorough)
        self.centroids.after_write(snapshot, thorough=thorough)

    def warm(self, snapshot: Snapshot) -> None:
        """Load the vectors and both indexes now, so that the next search is at full speed."""
        snapshot.cache.load(snapshot)
        self.words.warm(snapshot)
        self.centroids.warm(snapshot)

    def saved_bytes(self) -> int:
        return self.centroids.saved_bytes() + self.words.saved_bytes()
