"""Writes one table from another, with the stored vectors wherever those will do."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import numpy as np

from colplug.encoding.encoder import Encoder
from colplug.filters.tree import Filter
from colplug.quantization.codec import Packed
from colplug.settings import Settings
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.backends.base import Backend
from colplug.storage.rows import Row, digest_of
from colplug.storage.table import Table
from colplug.writing.batches import Batch, Item
from colplug.writing.writer import Writer

_VECTORS = 250_000
_SAVED = "saved"  # Marks a saved copy. It holds the last stamp saved, or nothing during a save.
_FIDELITY = {"int2": 0, "int4": 1, "float16": 2}


def is_same_table(one: SnapshotTracker, other: SnapshotTracker) -> bool:
    """A table's id is not enough, as a copy of its folder has it too."""
    first, second = (
        (f.backend.uri, f.backend.name, f.current().table.settings.table_id) for f in (one, other)
    )
    return first == second


@contextlib.contextmanager
def claim(
    target: SnapshotTracker,
    overwrite: bool | Literal["saved"],
    source: SnapshotTracker,
    scope: Filter | None,
) -> Iterator[None]:
    """Refuse to copy over passages that the caller has not given up."""
    place, occupied = target.backend, target.current().count
    if occupied and not overwrite:
        raise FileExistsError(
            f"The collection {place} already holds passages. Pass overwrite=True."
        )
    if overwrite != "saved":
        yield
        return
    if occupied and not _holds_only_a_save(target, source, scope):
        raise FileExistsError(
            f"The collection {place} holds passages that no save put there, and saving would "
            "delete them. Save to another folder or name, add to it by opening it with uri=, or "
            "drop it first."
        )
    _mark(place, "")
    yield
    _mark(place, str(target.current().last_stamp))


def _mark(place: Backend, stamp: str) -> None:
    with place.translate_errors("write to"), place.write_file(_SAVED) as file:
        file.write(f"{stamp}\n".encode())


def _holds_only_a_save(
    target: SnapshotTracker, source: SnapshotTracker, scope: Filter | None
) -> bool:
    """Passages that were written since do not count if the source has their ids too."""
    with target.backend.translate_errors("read"):
        if _SAVED not in target.backend.files():
            return False
        with target.backend.read_file(_SAVED) as file:
            stamp = file.read().strip()
    if not stamp.isdigit():  # The last save was cut short.
        return True

    def newer(snapshot: Snapshot) -> list[str]:
        mask = snapshot.mask(scope) & (snapshot.stamps > int(stamp))
        return snapshot.column("id").values(np.flatnonzero(mask))

    ids = target.read(newer)
    return len(source.read(lambda snapshot: snapshot.find("id", ids, scope))) == len(ids)


def transfer(
    source: SnapshotTracker,
    chosen: Filter | None,
    target: Writer,
    scope: Filter | None,
    model: Encoder | None,
) -> list[str]:
    """Write the `chosen` passages within `scope`. `model` is the target's, if it may differ."""
    table = source.current().table
    same = _same_model(table.settings, target.settings(), model)
    if same and table.settings.dimension:
        target.adopt(table)
    total = source.read(lambda snapshot: int(np.count_nonzero(snapshot.mask(chosen))))
    items = _items(source, chosen, target, encode=not same)
    return target.write((Batch([item], []) for item in items), scope, total)


def _same_model(source: Settings, target: Settings, model: Encoder | None) -> bool:
    """Whether the source's vectors mean the same in the target. Weights count, not their folder."""
    if (source.window, source.overlap) != (target.window, target.overlap):
        return False
    if source.revision is None:  # Every vector is the user's own.
        return model is None or source.model == target.model
    return source.revision == (target.revision or (model.revision if model else source.revision))


def _items(
    source: SnapshotTracker, scope: Filter | None, target: Writer, *, encode: bool
) -> Iterator[Item]:
    """The passages in the order of writing. One that changes meanwhile comes again at the end."""
    after = -1
    while step := source.read(lambda snapshot: _step(snapshot, scope, after, target, encode)):  # noqa: B023
        after, items = step
        yield from items


def _step(
    snapshot: Snapshot, scope: Filter | None, after: int, target: Writer, encode: bool
) -> tuple[int, list[Item]] | None:
    slots = np.flatnonzero(snapshot.mask(scope) & (snapshot.stamps > after))[:5_000]
    if not len(slots):
        return None
    slots = slots[: 1 + np.searchsorted(np.cumsum(snapshot.lengths[slots]), _VECTORS)]
    rows, last = snapshot.rows(slots), int(snapshot.stamps[slots[-1]])
    if encode:
        return last, [
            Item(row._replace(digest=digest_of(row.text_to_encode)), None) for row in rows
        ]
    old, new = snapshot.table, target.snapshot().table
    packed = snapshot.vectors(slots)
    return last, [_converted(row, packed.passage(i), old, new) for i, row in enumerate(rows)]


def _converted(row: Row, packed: Packed, old: Table, new: Table) -> Item:
    was, now = old.settings, new.settings
    as_many = (was.pool_factor, was.dimension) == (now.pool_factor, now.dimension)
    if as_many and (was.storage, old.codec.signs) == (now.storage, new.codec.signs):
        return Item(row, packed)
    # Detail that storage has lost is encoded again, unless the vectors were the user's own.
    coarser = _FIDELITY[was.storage] < _FIDELITY[now.storage]
    if row.digest and (coarser or was.pool_factor not in (1, now.pool_factor)):
        return Item(row, None)
    vectors = old.codec.unrotate(old.codec.unpack(packed))
    return Item(row, new.codec.pack([vectors]) if as_many else vectors)  # Not pooled twice.
