"""One version of a table, with the caches that it shares with other versions."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from colplug.filters.column import Column
from colplug.filters.evaluate import evaluate
from colplug.filters.keys import MISSING, Key
from colplug.filters.tree import Condition, Filter
from colplug.images.stored import StoredImage
from colplug.passages import Source
from colplug.quantization.codec import Packed
from colplug.snapshots.cache import Cache
from colplug.snapshots.columns import Columns
from colplug.snapshots.read_size import ReadSize
from colplug.snapshots.segments import Segments
from colplug.snapshots.slots import RowNumbers, Slots
from colplug.storage.rows import ENCODED_IMAGE, GIVEN_IMAGE, Row
from colplug.storage.table import Table, images_of
from colplug.utils.arrays import GrowableArray, Ints, Mask

_BATCH_ROWS = 1_000


class SnapshotCaches:
    """All that is kept by slot, which a table's versions share.

    It is replaced as a whole when the slots are numbered afresh. So an index keeps its own state
    in a `WeakKeyDictionary` with these as keys.
    """

    def __init__(self, table: Table, cache_bytes: int) -> None:
        self.segments = Segments(table)
        self.cache = Cache(self.segments, cache_bytes)
        self.columns = Columns(self.cache, cache_bytes)
        self.batch_size = ReadSize(_BATCH_ROWS)
        self._numbers = [GrowableArray(np.zeros(0, np.int64)) for _ in RowNumbers._fields]

    def number(self, first_slot: int, rows: RowNumbers) -> RowNumbers:
        """Give new rows the slots from `first_slot` on. Returns the numbers of all slots."""
        for numbers, more in zip(self._numbers, rows, strict=True):
            numbers.truncate(first_slot)  # An interrupted refresh may have left more.
            numbers.extend(more)
        return RowNumbers(*(numbers.values for numbers in self._numbers))


class Snapshot(Slots):
    """One version of a table: which rows it has, and the way to their contents.

    Args:
        table: That version.
        caches: Those of the version before, or new ones.
        live: For each slot that `caches` have numbered, whether its row is in this version.
        added: The rows that have no slot yet.
    """

    def __init__(self, table: Table, caches: SnapshotCaches, live: Mask, added: RowNumbers) -> None:
        numbers = caches.number(len(live), added)
        super().__init__(table, numbers, np.concatenate([live, np.ones(len(added.stamps), bool)]))
        self.caches = caches
        self.cache = caches.cache

    def column(self, field: str, key: Key = "") -> Column:
        """Every slot's value of one string column, or of one key of the field "metadata"."""
        return self.caches.columns.get(field, key, self)

    def load_if_worthwhile(self) -> None:
        """Call it for each search. Once there have been enough, every row and vector is loaded."""
        self.cache.searched(self)

    def is_loaded(self) -> bool:
        """Whether vectors and rows come from memory or segments, with no read of the table."""
        return self.cache.loaded(self) is not None

    def vectors(self, slots: Ints, *, remember: bool = False) -> Packed:
        """The stored vectors of distinct live slots. With `remember`, keep those that were read."""
        return self.cache.vectors(self, slots, remember=remember)

    def rows(self, slots: Ints) -> list[Row]:
        """The rows of distinct live slots."""
        return self.cache.rows(self, slots)

    def images(self, slots: Ints) -> list[StoredImage | None]:
        """The images of distinct live slots. They are read from the table, and never cached."""
        if not (len(slots) and self.table.image_columns):
            return [None] * len(slots)
        ascending = np.sort(slots)
        images = images_of(self.read(ascending, self.table.image_columns))
        return [images[i] for i in np.searchsorted(ascending, slots)]

    def find_images(self, digests: Collection[str], tree: Filter | None) -> dict[str, StoredImage]:
        """By digest, those of these images that some matching row has."""
        marked = [mark + digest for digest in digests for mark in (ENCODED_IMAGE, GIVEN_IMAGE)]
        slots = np.array(list(self.find("digest", marked, tree).values()), np.int64)
        return {image.digest: image for image in self.images(slots) if image}

    def batches(self, slots: Ints) -> Iterator[list[Row]]:
        """`rows`, a bounded amount at a time."""
        size = self.caches.batch_size
        start = 0
        while start < len(slots):
            rows = self.rows(slots[start : start + size.rows])
            size.observe(len(rows), sum(row.size for row in rows))
            start += len(rows)
            yield rows

    def mask(self, tree: Filter | None, among: Mask | None = None) -> Mask:
        """The live rows, or those of `among`, that match. The result must not be changed."""
        among = self.live if among is None else among
        return among if tree is None else evaluate(tree, self, among)

    def having(self, field: str, values: Sequence[str]) -> Mask:
        """The live rows whose string column `field` holds one of `values`."""
        return self.live & self.column(field).select(Condition("", "in", values), self.size)

    def find(self, field: str, values: Sequence[str], tree: Filter | None = None) -> dict[str, int]:
        """For each of `values` that a matching row holds in `field`, one such row's slot."""
        slots = np.flatnonzero(self.mask(tree, self.having(field, values)))
        return dict(zip(self.column(field).values(slots), slots.tolist(), strict=True))

    def sources(self, names: Sequence[str] | None, tree: Filter | None) -> dict[str, Source]:
        """The hash and the ids of the matching rows of these sources, or of all."""
        among = None if names is None else self.having("source", names)
        slots = np.flatnonzero(self.mask(tree, among))
        columns = (self.column(field).values(slots) for field in ("source", "source_hash", "id"))
        found: dict[str, Source] = {}
        for name, version, passage_id in zip(*columns, strict=True):
            if name is not MISSING:
                source = found.setdefault(name, Source(None if version is MISSING else version, []))
                source.ids.append(passage_id)
                if source.hash != version:
                    found[name] = source._replace(hash=None)
        return found
