"""Writes one table from one version of another, with the stored vectors wherever those will do."""

from typing import Literal

import numpy as np

from colplug.encoding.protocol import TokenEncoder
from colplug.filters.tree import Filter
from colplug.images.stored import StoredImage
from colplug.quantization.codec import Packed
from colplug.quantization.pages import pack_page
from colplug.quantization.pooling import page_rows
from colplug.quantization.specs import STORAGE_SPECS
from colplug.settings import Settings
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.rows import Row
from colplug.storage.table import Table
from colplug.utils.arrays import Array, Ints
from colplug.writing.batches import Batch, Item
from colplug.writing.save_mark import SaveMark
from colplug.writing.spool import Spool
from colplug.writing.writer import Writer

Overwrite = bool | Literal["saved"]


def is_same_table(one: SnapshotTracker, other: SnapshotTracker) -> bool:
    """Whether two handles have one table. Its id is not enough: a copy of its folder has it too."""

    def identity(tracker: SnapshotTracker) -> object:
        backend = tracker.backend
        return backend.location(), backend.name, tracker.current().table.settings.table_id

    return identity(one) == identity(other)


def copy_table(
    source: SnapshotTracker,
    target: Writer,
    scope: Filter | None,
    model: TokenEncoder | None,
    overwrite: Overwrite,
) -> None:
    """Make the target hold the source's passages within `scope`.

    Only rows that the target had at the start are replaced or deleted. What other writers commit
    meanwhile stays, as if it had been written just after the copy.
    """
    tracker = target.tracker
    backend = tracker.backend

    def claim(snapshot: Snapshot) -> tuple[Ints, SaveMark | None]:
        mark = _check_overwrite(snapshot, overwrite, source, scope)
        return snapshot.stamps[snapshot.mask(scope)], mark

    old_stamps, mark = tracker.read(claim)
    with Spool(source, scope) as spool:
        if mark is not None:
            before = mark
            mark = tracker.read(lambda snapshot: before.before_save(snapshot, spool.ids))
            mark.write(backend)
        ids = transfer(spool, target, scope, model, replaceable=old_stamps)
    if len(old_stamps):
        target.delete(lambda snapshot: snapshot.live & np.isin(snapshot.stamps, old_stamps))
    if mark is not None:
        tracker.read(lambda snapshot: mark.after_save(snapshot, ids)).write(backend)


def _check_overwrite(
    target: Snapshot, overwrite: Overwrite, source: SnapshotTracker, scope: Filter | None
) -> SaveMark | None:
    """Refuse to copy over passages that the caller has not given up. Returns a save's mark."""
    backend = target.table.backend
    if target.count and not overwrite:
        raise FileExistsError(
            f"The collection {backend} already holds passages. Pass overwrite=True."
        )
    if overwrite != "saved":
        return None
    if not target.count:
        return SaveMark()
    mark = SaveMark.read(backend)
    if mark is not None:
        # Passages that others added do not count if the source has their ids too.
        unsaved = target.mask(scope, mark.unsaved(target))
        ids = target.column("id").values(np.flatnonzero(unsaved))
        if len(source.read(lambda snapshot: snapshot.find("id", ids, scope))) == len(ids):
            return mark
    raise FileExistsError(
        f"The collection {backend} holds passages that no save put there, and saving would "
        "delete them. Save to another folder or name, add to it by opening it with uri=, or "
        "drop it first."
    )


def transfer(
    spool: Spool,
    target: Writer,
    scope: Filter | None,
    model: TokenEncoder | None,
    replaceable: Ints | None = None,
) -> list[str]:
    """Write a version's passages within `scope`. Returns the ids of those that were written.

    `model` is the target's, if it may differ from the source's. `replaceable` is as for `write`.
    """
    source = spool.table
    same_model = _same_model(source.settings, target.settings(), model)
    if spool.has_images and not same_model:
        target.check_visual()
    if same_model and source.settings.dimension:
        target.adopt(source)
    table = target.snapshot().table

    def item_of(row: Row, packed: Packed, image: StoredImage | None) -> Item:
        if same_model:
            return Item(row, _converted(row, packed, source, table), image)
        return Item(row.to_encode(), None, image)

    groups = (Batch([item_of(*passage)], []) for passage in spool)
    packed_for = table if same_model else None
    return target.write(groups, scope, len(spool), replaceable=replaceable, packed_for=packed_for)


def _same_model(source: Settings, target: Settings, model: TokenEncoder | None) -> bool:
    """Whether the source's vectors mean the same in the target. Weights count, not their folder."""
    if (source.window, source.overlap) != (target.window, target.overlap):
        return False
    if source.revision is None:  # Every vector is the user's own.
        return model is None or source.model == target.model
    if target.revision is not None:
        revision, digest = target.revision, target.model_digest
    elif model is not None:
        revision, digest = model.revision, model.model_digest
    else:
        return True
    return revision == source.revision or (digest is not None and digest == source.model_digest)


def _converted(row: Row, packed: Packed, source: Table, target: Table) -> Array | Packed | None:
    """One passage's vectors in the best form for the target, or `None` to encode it again."""
    old = source.settings
    new = target.settings
    same_shape = (old.pool_factor, old.dimension) == (new.pool_factor, new.dimension)
    if same_shape and source.stores_like(target):
        return packed
    # Detail that storage has lost is encoded again, unless the vectors were the user's own.
    coarser = STORAGE_SPECS[old.storage].fidelity < STORAGE_SPECS[new.storage].fidelity
    is_pooled = old.pool_factor > 1 or (row.image_digest and source.codec.spec.quantized)
    pooled_otherwise = is_pooled and old.pool_factor != new.pool_factor
    if row.is_encoded and (coarser or pooled_otherwise):
        return None
    vectors = source.codec.unrotate(source.codec.vectors_of(packed, 0))
    if not same_shape:
        return vectors
    # They are packed here, so that `pool_factor` does not act a second time.
    if row.image_digest:
        return pack_page(vectors, page_rows(int(packed.lengths[0]), 1, target.codec), target.codec)
    return target.codec.pack([vectors])
