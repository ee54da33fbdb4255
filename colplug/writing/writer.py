"""Every change to a table. One writer at a time reads the newest version and commits the next."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from tqdm import tqdm

from colplug.encoding.resolver import SettingsResolver
from colplug.errors import CollectionNotFoundError, ColplugError, IncompatibleTableError, ScopeError
from colplug.filters.evaluate import matches
from colplug.filters.tree import Filter
from colplug.quantization.codec import Codec, Packed, new_rotation
from colplug.search.indexes import Indexes
from colplug.settings import Settings
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.commits import Commits
from colplug.storage.rows import Row
from colplug.storage.table import Table, new_schema
from colplug.utils.arrays import Ints, Mask
from colplug.writing.batches import Batch, Item, batches_of
from colplug.writing.maintenance import Maintenance
from colplug.writing.vectors import pack_items, stored_vectors

logger = logging.getLogger(__name__)

_NONE = np.zeros(0, np.int64)
_BAR_DELAY = 2.0  # Seconds of work before a progress bar appears.


class Writer:
    def __init__(
        self, tracker: SnapshotTracker, indexes: Indexes, resolver: SettingsResolver, create: bool
    ) -> None:
        self._tracker, self._indexes, self._resolver = tracker, indexes, resolver
        self._backend, self._create = tracker.backend, create
        self.maintenance = Maintenance(tracker)

    def snapshot(self) -> Snapshot:
        """The newest version, of a table that is made first if it is missing and may be."""
        try:
            return self._tracker.current()
        except CollectionNotFoundError:
            if not self._create:
                raise
        with self._backend.lock():
            if Table.open(self._backend) is None:
                with self._backend.translate_errors("create"):
                    self._backend.create(new_schema(self._resolver.new_settings()))
        return self._tracker.current()

    def settings(self) -> Settings:
        """Those under which the next write is stored."""
        return self._resolver.effective_settings(self.snapshot().table.settings)

    def write(
        self,
        groups: Iterable[Batch],
        scope: Filter | None,
        total: int | None,
        *,
        index: bool = True,
    ) -> list[str]:
        """Encode and commit batch by batch. Returns the ids in the order given."""
        ids: list[str] = []
        with _progress(total) as advance:
            for batch in batches_of(groups):
                ids += [item.row.id for item in batch.items]
                latest = list({item.row.id: item for item in batch.items}.values())
                advance(len(batch.items) - len(latest))
                self._write(Batch(latest, batch.replaced), scope, advance)
        self._finish(len(ids), index=index)
        return ids

    def delete(self, choose: Callable[[Snapshot], Mask]) -> int:
        with self._backend.lock():
            snapshot, mask = self._tracker.read(lambda snapshot: (snapshot, choose(snapshot)))
            count = self._delete(snapshot, snapshot.stamps[mask])
        self._finish(count)
        return count

    def rewrite(
        self, change: Callable[[Snapshot], tuple[Ints, list[Row]]], scope: Filter | None
    ) -> None:
        """Give some slots new rows, and keep their vectors."""

        def plan(snapshot: Snapshot) -> tuple[Snapshot, list[Row], Packed | None]:
            slots, rows = change(snapshot)
            check_scope(snapshot, rows, scope)
            return snapshot, rows, snapshot.vectors(slots) if rows else None

        with self._backend.lock():
            snapshot, rows, packed = self._tracker.read(plan)
            if packed is not None:
                self._upsert(snapshot, rows, packed.compact())
        self._finish(len(rows))

    def adopt(self, source: Table) -> None:
        """Have an empty table take another's model revision and layout, to hold its vectors."""
        codec = source.codec
        self._prepare(self.snapshot().table, codec.dimension, codec.signs, source.settings.revision)

    def optimize(self) -> None:
        with self._backend.lock():
            self.maintenance.optimize()
        self._tracker.read(lambda snapshot: self._indexes.after_write(snapshot, thorough=True))

    def drop(self) -> None:
        with self._backend.lock():
            self.maintenance.reset()
            self._tracker.current()  # Only a table of ours is ever removed.
            with self._backend.translate_errors("drop"):
                self._backend.drop()
        self._tracker.forget()

    def _write(self, batch: Batch, scope: Filter | None, advance: Callable[[int], object]) -> None:
        """Encode without the lock. If the table is made anew meanwhile, start again."""
        rows, packed = [item.row for item in batch.items], None
        table = self._table_for(batch.items)

        def reusable(snapshot: Snapshot) -> dict[object, Packed]:
            return stored_vectors(snapshot, batch.items) if _same(snapshot.table, table) else {}

        def plan(snapshot: Snapshot) -> tuple[Snapshot, Ints]:
            check_scope(snapshot, rows, scope)
            if not batch.replaced:
                return snapshot, _NONE
            old = snapshot.mask(scope, snapshot.having("source", batch.replaced))
            return snapshot, snapshot.stamps[old]

        if rows:
            known = self._tracker.read(reusable)
            packed = pack_items(
                batch.items, known, table, lambda: self._resolver.encoder(table.settings), advance
            )
        with self._backend.lock():
            snapshot, remove = self._tracker.read(plan)
            if same := _same(snapshot.table, table):
                if packed is None:
                    self._delete(snapshot, remove)
                else:
                    self._upsert(snapshot, rows, packed, remove)
        if not same:
            self._write(batch, scope, lambda _: None)

    def _table_for(self, items: list[Item]) -> Table:
        """The table, once it records the dimension and the model revision that the items need."""
        given = {item.vectors.shape[1] for item in items if isinstance(item.vectors, np.ndarray)}
        texts = any(item.vectors is None for item in items)
        while True:
            table = self.snapshot().table
            settings = table.settings
            if texts and settings.revision is None:
                encoder = self._resolver.encoder(settings)
                dimension, revision = encoder.dimension, encoder.revision
            elif given and settings.dimension is None:
                dimension, revision = min(given), None
            else:
                break
            self._prepare(table, dimension, new_rotation(dimension), revision)
        if given - {settings.dimension}:
            raise IncompatibleTableError(
                f"This collection holds vectors of {settings.dimension} dimensions, "
                f"not {' or '.join(map(str, given))}."
            )
        return table

    def _prepare(
        self, seen: Table, dimension: int, rotation: list[str], revision: str | None
    ) -> None:
        """Record these, unless another writer has recorded anything since `seen`."""
        with self._backend.lock():
            if (settings := self._tracker.current().table.settings) != seen.settings:
                return
            # The model comes first and its revision last, so that no crash between the commits
            # leaves vector columns under another's model, or a revision without those columns.
            if (settings := self._resolver.effective_settings(settings)) != seen.settings:
                Commits(self._backend).record(settings)
            if settings.dimension is None:
                Commits(self._backend).prepare(Codec(settings.storage, dimension, rotation))
            if settings.revision is None and revision is not None:
                Commits(self._backend).record(settings.model_copy(update={"revision": revision}))

    def _upsert(
        self, snapshot: Snapshot, rows: list[Row], packed: Packed, remove: Ints = _NONE
    ) -> None:
        ids, commits = [row.id for row in rows], Commits(self._backend)
        certain = self._backend.sole_writer and commits.version == snapshot.table.version
        new = certain and not snapshot.having("id", ids).any()
        commits.upsert(rows, packed, snapshot.last_stamp, remove, new=new)
        self.maintenance.after_commit(commits, snapshot.table.version, len(rows))

    def _delete(self, snapshot: Snapshot, stamps: Ints) -> int:
        if len(stamps):
            commits = Commits(self._backend)
            commits.delete(None if len(stamps) == snapshot.count else stamps)
            self.maintenance.after_commit(commits, snapshot.table.version, len(stamps))
        return len(stamps)

    def _finish(self, changed: int, *, index: bool = True) -> None:
        """The write is durable by now, so a failure here must not look like its failure."""
        try:
            if changed and index:
                self.maintenance.after_write(self._tracker.current().count)
                self._tracker.read(self._indexes.after_write)
        except ColplugError as error:
            logger.warning("The write is safe, but indexing it failed. %s", error)


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], object]]:
    """A bar only where a person watches. Even a disabled one starts a thread and a semaphore."""
    if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        with tqdm(total=total, unit=" passages", delay=_BAR_DELAY, leave=False) as bar:
            yield bar.update
    else:
        yield lambda _: None


def _same(table: Table, other: Table) -> bool:
    return table.settings.table_id == other.settings.table_id


def check_scope(snapshot: Snapshot, rows: list[Row], scope: Filter | None) -> None:
    """A write through a view must land inside it, and overwrite nothing outside it."""
    if scope is None or not rows:
        return
    if not (inside := matches(scope, rows)).all():
        raise ScopeError(
            f"The passage {rows[inside.argmin()].id!r} does not match this view's scope. "
            "Give it metadata that does."
        )
    existing = snapshot.having("id", [row.id for row in rows])
    if len(taken := np.flatnonzero(existing & ~snapshot.mask(scope, existing))):
        key = snapshot.column("id").values(taken[:1])[0]
        raise ScopeError(f"The id {key!r} is taken by a passage outside this view's scope.")
