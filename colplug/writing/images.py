"""What a write needs of a table before its images can go in."""

from collections.abc import Iterable

from colplug.filters.tree import Filter
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.commits import Commits
from colplug.writing.batches import Item


def need_visual_model(items: Iterable[Item]) -> bool:
    return any(item.vectors is None and item.row.image_digest for item in items)


def add_image_column(tracker: SnapshotTracker) -> None:
    """Give the table its column of images. The caller holds the lock.

    The record comes first, so that a version which knows no images never writes beside them.
    """
    table = tracker.current().table
    if not table.settings.images:
        Commits(tracker.backend).record(table.settings.updated(images=True))
    if not tracker.current().table.image_columns:
        Commits(tracker.backend).add_image_column()


def with_kept_images(snapshot: Snapshot, items: list[Item], scope: Filter | None) -> list[Item]:
    """The items, where each that names a stored image by its digest has that image."""
    wanted = {digest for row, _, image in items if not image and (digest := row.image_digest)}
    if not wanted:
        return items
    found = snapshot.find_images(wanted, scope)
    filled = []
    for item in items:
        if not item.image and (digest := item.row.image_digest):
            if digest not in found:
                raise ValueError(
                    f"The passage {item.row.id!r} has an image that this collection does not hold. "
                    "Give it one as image=, or take it from its own collection with add_from."
                )
            item = item._replace(image=found[digest])
        filled.append(item)
    return filled
