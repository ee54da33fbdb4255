"""Every change to a table. One writer at a time reads the newest version and commits the next."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from colplug.encoding.resolver import SettingsResolver
from colplug.errors import (
    CollectionNotFoundError,
    ColplugError,
    IncompatibleTableError,
    ScopeError,
    StorageError,
)
from colplug.filters.evaluate import matches
from colplug.filters.tree import Filter
from colplug.quantization.codec import Codec, new_rotation
from colplug.search.indexes import Indexes
from colplug.settings import Settings
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.commits import Commits
from colplug.storage.rows import Row
from colplug.storage.table import Contents, Table, new_schema, record_of
from colplug.utils.arrays import Ints, Mask
from colplug.writing.batches import Batch, Item, batches_of
from colplug.writing.images import (
    need_visual_model,
    prepare_for_images,
    shelved_images,
    takes_images,
    with_kept_images,
)
from colplug.writing.maintenance import Maintenance
from colplug.writing.vectors import Advance, ByDigest, pack_items, stored_vectors

logger = logging.getLogger(__name__)

_NO_STAMPS = np.zeros(0, np.int64)
_BAR_DELAY = 2.0  # Seconds of work before a progress bar appears.


class _Terms(NamedTuple):
    """The arguments of `Writer.write` that hold for each of its batches."""

    scope: Filter | None
    replaceable: Ints | None
    packed_for: Table | None


class _Plan(NamedTuple):
    """What a batch does to the newest version."""

    snapshot: Snapshot
    spared: set[str]  # The batch's ids that are not written, as their rows may not be replaced.
    remove: Ints  # The stamps of the replaced sources' rows.


class Writer:
    """Makes a table, and commits changes to it. Text is encoded outside the writers' lock."""

    def __init__(
        self, tracker: SnapshotTracker, indexes: Indexes, resolver: SettingsResolver, create: bool
    ) -> None:
        self.tracker = tracker
        self.maintenance = Maintenance(tracker)
        self._backend = tracker.backend
        self._indexes = indexes
        self._resolver = resolver
        self._create = create

    def snapshot(self) -> Snapshot:
        """The newest version, of a table that is made first if it is missing and may be."""
        try:
            return self.tracker.current()
        except CollectionNotFoundError:
            if not self._create:
                raise
        schema = new_schema(self._resolver.new_settings())
        with self._backend.lock():
            if Table.open(self._backend, fresh=True) is None:
                with self._backend.translate_errors("create"):
                    self._backend.create(schema)
        return self.tracker.current()

    def settings(self) -> Settings:
        """The settings under which the next write is stored."""
        return self._resolver.effective_settings(self.snapshot().table.settings)

    def check(self, items: list[Item], scope: Filter | None) -> None:
        """Raise now what would otherwise stop a write of these items part of the way."""
        if scope is not None:
            rows = [item.row for item in items]
            self.tracker.read(lambda snapshot: check_scope(snapshot, rows, scope))
        if need_visual_model(items):
            self.check_visual()

    def check_visual(self) -> None:
        """Refuse to go on unless the table's model reads images."""
        self._resolver.check_visual(self.settings())

    def write(
        self,
        groups: Iterable[Batch],
        scope: Filter | None,
        total: int | None,
        *,
        index: bool = True,
        replaceable: Ints | None = None,
        packed_for: Table | None = None,
    ) -> list[str]:
        """Encode and commit batch by batch. Returns the ids written, in the order given.

        Args:
            groups: Each is committed whole.
            scope: What every item must match, and every row that it replaces.
            total: The number of items, for the progress bar.
            index: Whether the indexes are brought up to date afterwards.
            replaceable: If given, only rows with these stamps are replaced. An item whose id
                another row has is left out.
            packed_for: The table in whose stored form some items' vectors are.
        """
        terms = _Terms(scope, replaceable, packed_for)
        ids: list[str] = []
        with _progress(total) as advance:
            for batch in batches_of(with_kept_images(groups, self.tracker, scope)):
                distinct = list({item.row.id: item for item in batch.items}.values())
                advance(len(batch.items) - len(distinct))
                spared = self._write(Batch(distinct, batch.replaced), terms, advance)
                ids += [item.row.id for item in batch.items if item.row.id not in spared]
        self._finish(len(ids), index=index)
        return ids

    def delete(self, choose: Callable[[Snapshot], Mask]) -> int:
        """Delete the live rows that `choose` picks from the newest version. Returns how many."""
        with self._backend.lock():
            snapshot, mask = self.tracker.read(lambda snapshot: (snapshot, choose(snapshot)))
            count = self._delete(snapshot, snapshot.stamps[mask])
        del snapshot  # It keeps the segments mapped, and Windows could then not erase them.
        self._finish(count)
        return count

    def rewrite(
        self, change: Callable[[Snapshot], tuple[Ints, list[Row]]], scope: Filter | None
    ) -> None:
        """Give some slots new rows, and keep their vectors and their images."""

        def plan(snapshot: Snapshot) -> tuple[Snapshot, Contents | None]:
            slots, rows = change(snapshot)
            check_scope(snapshot, rows, scope)
            if not rows:
                return snapshot, None
            packed = snapshot.vectors(slots).compact()
            return snapshot, Contents(rows, packed, shelved_images(snapshot, slots))

        with self._backend.lock():
            snapshot, contents = self.tracker.read(plan)
            if contents is None:
                return
            self._upsert(snapshot, contents)
        self._finish(len(contents.rows))

    def adopt(self, source: Table) -> None:
        """Have an empty table take another's model revision and layout, to hold its vectors."""
        table = self.snapshot().table
        settled = self._resolver.settled_by_copy(table.settings, source.settings)
        self._settle(table, settled, source.codec.signs)

    def optimize(self) -> None:
        with self._backend.lock():
            self.maintenance.optimize()
        self.tracker.read(lambda snapshot: self._indexes.after_write(snapshot, thorough=True))

    def drop(self) -> None:
        with self._backend.lock():
            self.maintenance.drop()
        self.tracker.forget()

    def _write(self, batch: Batch, terms: _Terms, advance: Advance) -> set[str]:
        """Encode and commit one batch. Returns the ids that were spared."""
        rows = [item.row for item in batch.items]
        table = self._table_for(batch.items)
        if terms.packed_for is not None and not table.stores_like(terms.packed_for):
            raise StorageError(f"The collection {self._backend} was replaced during the copy.")

        def reusable(snapshot: Snapshot) -> ByDigest:
            same_table = snapshot.table.records == table.records
            return stored_vectors(snapshot, batch.items) if same_table else {}

        packed = None
        if rows:
            stored = self.tracker.read(reusable)
            packed = pack_items(batch.items, stored, table, self._resolver, advance)
        with self._backend.lock():
            plan = self.tracker.read(lambda snapshot: _plan(snapshot, batch, terms))
            if plan.snapshot.table.records == table.records:
                written = [i for i, row in enumerate(rows) if row.id not in plan.spared]
                if packed is None or not written:
                    self._delete(plan.snapshot, plan.remove)
                    return plan.spared
                contents = Contents(rows, packed, [item.image for item in batch.items])
                if plan.spared:
                    contents = contents.pick(written)
                self._upsert(plan.snapshot, contents, plan.remove)
                return plan.spared
        # The table was made anew while the batch was encoded.
        return self._write(batch, terms, lambda _: None)

    def _table_for(self, items: list[Item]) -> Table:
        """The table, once it has the dimension, the model revision and the columns for these."""
        given = {item.vectors.shape[1] for item in items if isinstance(item.vectors, np.ndarray)}
        needs_model = any(item.vectors is None for item in items)
        has_images = any(item.image for item in items)
        if has_images and need_visual_model(items):
            self.check_visual()
        while True:
            table = self.snapshot().table
            settings = table.settings
            if needs_model and settings.revision is None:
                self._settle(table, self._resolver.settled_by_model(settings))
            elif given and settings.dimension is None:
                self._settle(table, self._resolver.settled_by_vectors(settings, min(given)))
            elif has_images and not takes_images(table):
                with self._backend.lock():
                    prepare_for_images(self.tracker)
            else:
                break
        if given - {settings.dimension}:
            raise IncompatibleTableError(
                f"This collection holds vectors of {settings.dimension} dimensions, "
                f"not {' or '.join(map(str, given))}."
            )
        return table

    def _settle(self, seen: Table, settled: Settings, rotation: list[str] | None = None) -> None:
        """Record what a first write decides, unless another has recorded anything since `seen`.

        The model comes first and its revision last, so that no crash between the commits leaves
        vector columns under another's model, or a revision without those columns.
        """
        assert settled.dimension is not None
        with self._backend.lock():
            if self.tracker.current().table.settings != seen.settings:
                return
            if seen.settings.dimension is None:
                if record_of(settled.unpinned()) != record_of(seen.settings):
                    Commits(self._backend).record(settled.unpinned())
                rotation = rotation or new_rotation(settled.dimension)
                Commits(self._backend).prepare(Codec(settled.storage, settled.dimension, rotation))
            if settled.revision != seen.settings.revision:
                Commits(self._backend).record(settled)

    def _upsert(self, snapshot: Snapshot, contents: Contents, remove: Ints = _NO_STAMPS) -> None:
        commits = Commits(self._backend)
        ids = [row.id for row in contents.rows]
        all_new = self._is_newest(snapshot, commits) and not snapshot.having("id", ids).any()
        codec = snapshot.table.codec
        commits.upsert(contents, codec, snapshot.last_stamp, remove, new=all_new)
        self._after_commit(snapshot, commits, len(ids))

    def _delete(self, snapshot: Snapshot, stamps: Ints) -> int:
        if len(stamps):
            commits = Commits(self._backend)
            everything = len(stamps) == snapshot.count and commits.version == snapshot.table.version
            commits.delete(None if everything else stamps)
            self._after_commit(snapshot, commits, len(stamps))
        return len(stamps)

    def _is_newest(self, snapshot: Snapshot, commits: Commits) -> bool:
        """Whether it is certain that no other commit comes between the snapshot and ours."""
        return self._backend.sole_writer and commits.version == snapshot.table.version

    def _after_commit(self, snapshot: Snapshot, commits: Commits, rows: int) -> None:
        self.tracker.committed(snapshot.table.version, commits.version)
        self.maintenance.after_commit(commits, snapshot.table.version, rows)

    def _finish(self, changed: int, *, index: bool = True) -> None:
        """Update the indexes. The write is durable, so a failure here must not look like its."""
        try:
            if changed and index:
                self.maintenance.after_write(self.tracker.current().count)
                self.tracker.read(self._indexes.after_write)
        except ColplugError as error:
            logger.warning("The write is safe, but indexing it failed. %s", error)


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Advance]:
    """A progress bar, only where a person watches: even a disabled one starts a thread."""
    if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        with tqdm(total=total, unit=" passages", delay=_BAR_DELAY, leave=False) as bar:
            yield bar.update
    else:
        yield lambda _: None


def _plan(snapshot: Snapshot, batch: Batch, terms: _Terms) -> _Plan:
    scope, replaceable, _ = terms
    rows = [item.row for item in batch.items]
    check_scope(snapshot, rows, scope)
    spared: set[str] = set()
    if replaceable is not None:
        existing = snapshot.find("id", [row.id for row in rows])
        may_go = np.isin(snapshot.stamps[list(existing.values())], replaceable)
        spared = {passage_id for passage_id, go in zip(existing, may_go, strict=True) if not go}
    remove = _NO_STAMPS
    if batch.replaced:
        remove = snapshot.stamps[snapshot.mask(scope, snapshot.having("source", batch.replaced))]
    return _Plan(snapshot, spared, remove)


def check_scope(snapshot: Snapshot, rows: list[Row], scope: Filter | None) -> None:
    """Refuse a write through a view unless it lands inside, and overwrites nothing outside."""
    if scope is None or not rows:
        return
    inside = matches(scope, rows)
    if not inside.all():
        raise ScopeError(
            f"The passage {rows[inside.argmin()].id!r} does not match this view's scope. "
            "Give it metadata that does."
        )
    existing = snapshot.having("id", [row.id for row in rows])
    taken = np.flatnonzero(existing & ~snapshot.mask(scope, existing))
    if len(taken):
        passage_id = snapshot.column("id").values(taken[:1])[0]
        raise ScopeError(f"The id {passage_id!r} is taken by a passage outside this view's scope.")
