"""The indexes that searches use. They are derived from the table, and writers keep them current."""

from colplug.index.lifecycle import Indexer, index_files
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.backends.base import Backend


class Indexes:
    """One table's derived indexes."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.centroids = Indexer(backend)

    def after_write(self, snapshot: Snapshot, *, thorough: bool = False) -> None:
        """Update and save those that are due; with `thorough`, any that is at all behind."""
        self.centroids.after_write(snapshot, thorough=thorough)

    def saved_bytes(self) -> int:
        return sum(index_files(self._backend).values())
