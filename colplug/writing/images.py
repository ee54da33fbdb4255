"""What a write needs before its images can go in."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from colplug.filters.tree import Filter
from colplug.images.stored import ImageShelf, StoredImage
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.commits import Commits
from colplug.storage.table import Table
from colplug.utils.arrays import Ints
from colplug.writing.batches import Batch, Item, shelved

_READ_IMAGES = 16  # Read from the table at a time.


def need_visual_model(items: Iterable[Item]) -> bool:
    return any(item.vectors is None and item.row.image_digest for item in items)


def takes_images(table: Table) -> bool:
    """Whether the table has a column of images, and records the format that new pages need."""
    return bool(table.image_columns) and table.settings == table.settings.updated()


def prepare_for_images(tracker: SnapshotTracker) -> None:
    """Make `takes_images` true. The caller holds the lock.

    The record comes first, so that a version which knows no images never writes beside them.
    """
    settings = tracker.current().table.settings
    if (needed := settings.updated(images=True)) != settings:
        Commits(tracker.backend).record(needed)
    if not tracker.current().table.image_columns:
        Commits(tracker.backend).add_image_column()


def shelved_images(snapshot: Snapshot, slots: Ints) -> list[StoredImage | None]:
    """The images of any number of slots, kept out of memory."""
    shelf = functools.cache(ImageShelf)
    parts = (slots[first : first + _READ_IMAGES] for first in range(0, len(slots), _READ_IMAGES))
    return [image and shelf().put(image) for part in parts for image in snapshot.images(part)]


def with_kept_images(
    groups: Iterable[Batch], tracker: SnapshotTracker, scope: Filter | None
) -> Iterator[Batch]:
    """The groups, where each item that names a stored image by its digest has that image.

    A commit can delete the only row with an image that a later item keeps. So all are fetched
    first: for a list before any write, and for a stream once one such item is met.
    """
    remaining = iter(groups)
    is_needed = isinstance(groups, list) and any(map(_kept_digests, groups))
    for group in remaining:
        if is_needed or _kept_digests(group):
            yield from _filled(itertools.chain([group], remaining), tracker, scope)
        else:
            yield group


def _kept_digests(group: Batch) -> list[str]:
    return [digest for row, _, image in group.items if not image and (digest := row.image_digest)]


def _filled(groups: Iterable[Batch], tracker: SnapshotTracker, scope: Filter | None) -> list[Batch]:
    shelf = functools.cache(ImageShelf)
    held = [Batch(list(shelved(items, shelf)), replaced) for items, replaced in groups]
    wanted = {digest for group in held for digest in _kept_digests(group)}
    found: dict[str, StoredImage] = {}
    for some in itertools.batched(wanted, _READ_IMAGES, strict=False):
        images = tracker.read(functools.partial(Snapshot.find_images, digests=some, tree=scope))
        found |= {digest: shelf().put(image) for digest, image in images.items()}

    def with_image(item: Item) -> Item:
        if item.image or not (digest := item.row.image_digest):
            return item
        if digest not in found:
            raise ValueError(
                f"The passage {item.row.id!r} has an image that this collection does not hold. "
                "Give it one as image=, or take it from its own collection with add_from."
            )
        return item._replace(image=found[digest])

    return [Batch(list(map(with_image, items)), replaced) for items, replaced in held]
