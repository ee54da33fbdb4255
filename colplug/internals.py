"""The seams of a `Collection`, for colplug's own modules, its tests and its benchmarks."""

import dataclasses

from colplug.encoding.protocol import TokenEncoder
from colplug.filters import Filter
from colplug.passages import Passage
from colplug.search.indexes import Indexes
from colplug.search.searcher import Searcher
from colplug.snapshots.loaded import LoadedPassages
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.backends.base import Backend
from colplug.writing.batches import items_of
from colplug.writing.maintenance import Maintenance
from colplug.writing.writer import Writer


@dataclasses.dataclass(frozen=True, repr=False)
class CollectionSpec:
    """What another process needs to open a collection. It holds credentials, so it has no repr."""

    uri: str | None
    name: str
    storage_options: dict[str, str]
    scope: Filter | None
    table_id: str
    encoder: TokenEncoder


@dataclasses.dataclass(frozen=True)
class Internals:
    """A collection's parts. They are not public, and may change."""

    backend: Backend
    tracker: SnapshotTracker
    indexes: Indexes
    searcher: Searcher
    writer: Writer
    scope: Filter | None

    @property
    def maintenance(self) -> Maintenance:
        return self.writer.maintenance

    @property
    def cache_bytes(self) -> int:
        return self.tracker.cache_bytes

    def snapshot(self) -> Snapshot:
        """The table's newest version. The scope does not narrow it."""
        return self.tracker.current()

    def check(self, passages: list[Passage]) -> None:
        """Raise what writing these through the scope would."""
        self.writer.check(list(items_of(passages, None, None)), self.scope)

    def loaded(self) -> LoadedPassages | None:
        """Where the rows and vectors are cached, if they are."""
        return self.snapshot().cache.store
