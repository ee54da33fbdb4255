"""What a collection holds, as a language model may see it: documents, pages and metadata keys.

A key that a passage hides from models is absent from everything here. The table is read once, to
keep five numbers for each slot, and later questions are answered from those.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from colplug.filters import HIDDEN_KEYS, Filter, visible_metadata
from colplug.snapshots.slots import PerSlot, Slots
from colplug.snapshots.snapshot import Snapshot, SnapshotCaches
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage import metadata
from colplug.utils import foreign
from colplug.utils.arrays import GrowableArray, Ints, Mask
from colplug.utils.locks import Lock

_SOURCE_KEYS = ("source", "file_name", "file_path", "url", "title")
_PAGE_KEYS = ("page", "page_label")  # LlamaIndex's readers write only the second.
_POSITION = "position"  # In a passage's extras: its place within its document.
_ROWS_A_STEP = 2_000
_SAMPLED_ROWS = 200
_LONGEST_NUMBER = 9  # In digits, of a page or a position.
_NONE = -1
_ENTRY = np.dtype(
    [
        ("name", np.int32),  # The code of its `source_name`.
        ("document", np.int32),  # The code of its source, or else of its metadata["source"].
        ("keys", np.int32),  # The code of the tuple of its keys.
        ("page", np.int32),
        ("position", np.int32),
    ]
)


class Document(NamedTuple):
    """The passages that share one `source_name`."""

    name: str
    passages: int
    last_page: int | None
    first_id: str


class ReadingOrder(NamedTuple):
    """A document's passages from its start to its end."""

    ids: list[str]
    pages: list[int | None]


def source_name(visible: Mapping[str, Any], source: str | None) -> str | None:
    """What a passage's document is called in a citation, given its metadata and its source."""
    for key in _SOURCE_KEYS:
        if name := _as_name(visible.get(key)):
            return name
    return source


class Catalog:
    """Answers questions about the passages within a scope, each from the table's newest version."""

    def __init__(self, tracker: SnapshotTracker, scope: Filter | None) -> None:
        self._tracker = tracker
        self._scope = scope

    def names(self) -> list[str]:
        """Each document's name, in the order of writing."""

        def work(_: Snapshot, entries: _Entries, slots: Ints) -> list[str]:
            codes = entries.field("name", slots)
            in_order = dict.fromkeys(codes[codes != _NONE].tolist())
            return [entries.names.values[code] for code in in_order]

        return self._read(work)

    def documents(self, names: Sequence[str]) -> list[Document]:
        """A summary of each of these documents that has a passage."""

        def work(snapshot: Snapshot, entries: _Entries, slots: Ints) -> list[Document]:
            codes = {name: entries.names.find(name) for name in names}
            slots = slots[np.isin(entries.field("name", slots), list(codes.values()))]
            code_of_slot = entries.field("name", slots)
            found = []
            for name, code in codes.items():
                own = slots[code_of_slot == code]
                if code != _NONE and len(own):
                    last_page = _optional(int(entries.field("page", own).max()))
                    [first_id] = snapshot.column("id").values(own[:1])
                    found.append(Document(name, len(own), last_page, first_id))
            return found

        return self._read(work)

    def order_of_name(self, name: str) -> ReadingOrder:
        """The passages whose `source_name` is `name`. Documents that share it follow each other."""

        def work(snapshot: Snapshot, entries: _Entries, slots: Ints) -> ReadingOrder:
            code = entries.names.find(name)
            if code == _NONE:
                return ReadingOrder([], [])
            return _reading_order(snapshot, entries, slots[entries.field("name", slots) == code])

        return self._read(work)

    def order_around(self, passage_id: str) -> ReadingOrder:
        """The document that has this passage. A passage with no source stands alone."""

        def work(snapshot: Snapshot, entries: _Entries, slots: Ints) -> ReadingOrder:
            own = slots[snapshot.having("id", [passage_id])[slots]]
            if len(own) and (document := entries.field("document", own)[0]) != _NONE:
                own = slots[entries.field("document", slots) == document]
            return _reading_order(snapshot, entries, own)

        return self._read(work)

    def keys(self) -> dict[str, int]:
        """How many passages have each metadata key, from the most common key to the rarest."""

        def work(_: Snapshot, entries: _Entries, slots: Ints) -> dict[str, int]:
            codes, counts = np.unique(entries.field("keys", slots), return_counts=True)
            totals: collections.Counter[str] = collections.Counter()
            for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
                for key in entries.key_tuples.values[code]:
                    totals[key] += count
            return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))

        return self._read(work)

    def sample_metadata(self, keys: Sequence[str]) -> list[dict[str, Any]]:
        """The metadata of passages from all over the table, with one at least for each key."""

        def work(snapshot: Snapshot, entries: _Entries, slots: Ints) -> list[dict[str, Any]]:
            # At random, since even steps would keep meeting one value of a repeating pattern.
            size = min(len(slots), _SAMPLED_ROWS)
            chosen = set(np.random.default_rng(0).choice(slots, size, replace=False).tolist())
            unseen = set(keys)
            codes, firsts = np.unique(entries.field("keys", slots), return_index=True)
            for code, slot in zip(codes.tolist(), slots[firsts].tolist(), strict=True):
                if seen := unseen.intersection(entries.key_tuples.values[code]):
                    unseen -= seen
                    chosen.add(slot)
            batches = snapshot.batches(np.array(sorted(chosen), np.int64))
            return [visible_metadata(row.passage()) for rows in batches for row in rows]

        return self._read(work)

    def _read[T](self, work: Callable[[Snapshot, _Entries, Ints], T]) -> T:
        """Call `work` with the newest version, its entries, and the slots within the scope."""

        def on_snapshot(snapshot: Snapshot) -> T:
            slots = np.flatnonzero(snapshot.mask(self._scope))
            return work(snapshot, _entries_of(snapshot), slots)

        return self._tracker.read(on_snapshot)


class _Codes[Value: Hashable]:
    """Numbers distinct values as they come."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._codes: dict[Value, int] = {}

    def add(self, value: Value | None) -> int:
        if value is None:
            return _NONE
        if value not in self._codes:
            self.values.append(value)
            self._codes[value] = len(self.values) - 1
        return self._codes[value]

    def find(self, value: Value) -> int:
        return self._codes.get(value, _NONE)


class _Entries(PerSlot):
    """One `_ENTRY` for each slot, and the values that its codes stand for."""

    def __init__(self) -> None:
        super().__init__()
        self.names: _Codes[str] = _Codes()
        self.key_tuples: _Codes[tuple[str, ...]] = _Codes()
        self._entries = GrowableArray(np.zeros(0, _ENTRY))

    def field(self, name: str, slots: Ints) -> Ints:
        values: Ints = self._entries.values[name][slots]
        return values

    def _step_ends(self, slots: Slots) -> Iterator[int]:
        for start in range(self.size, slots.size, _ROWS_A_STEP):
            yield min(start + _ROWS_A_STEP, slots.size)

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        entries = np.zeros(len(live), _ENTRY)
        if len(which):
            names = ["metadata", "extras", "source"]
            data = slots.read(which, names)
            columns = [data[name].to_pylist() for name in names]
            entries[live] = np.array(list(map(self._entry, *columns, strict=True)), _ENTRY)
        self._entries.extend(entries)

    def _entry(self, saved_metadata: str, saved_extras: str, source: str | None) -> tuple[int, ...]:
        visible = metadata.load(saved_metadata)
        extras = metadata.load(saved_extras)
        if hidden := extras.get(HIDDEN_KEYS):
            visible = {key: value for key, value in visible.items() if key not in hidden}
        page = next((visible[key] for key in _PAGE_KEYS if key in visible), None)
        return (
            self.names.add(source_name(visible, source)),
            self.names.add(source or _as_name(visible.get("source"))),
            self.key_tuples.add(tuple(visible)),
            _as_number(page),
            _as_number(extras.get(_POSITION)),
        )


# An entry lasts as long as the numbering of slots that it follows.
_entries: weakref.WeakKeyDictionary[SnapshotCaches, _Entries] = weakref.WeakKeyDictionary()
_entries_lock = Lock()


def _entries_of(snapshot: Snapshot) -> _Entries:
    with _entries_lock:
        if snapshot.caches not in _entries:
            _entries[snapshot.caches] = _Entries()
        entries = _entries[snapshot.caches]
    entries.catch_up(snapshot)
    return entries


def _reading_order(snapshot: Snapshot, entries: _Entries, slots: Ints) -> ReadingOrder:
    """Ascending slots, put in order: by document, then by position, then as they were written."""
    documents = entries.field("document", slots)
    _, firsts, inverse = np.unique(documents, return_index=True, return_inverse=True)
    positions = entries.field("position", slots)
    slots = slots[np.lexsort((slots, positions, positions == _NONE, firsts[inverse]))]
    pages = entries.field("page", slots).tolist()
    return ReadingOrder(snapshot.column("id").values(slots), list(map(_optional, pages)))


def _as_name(value: Any) -> str | None:
    with contextlib.suppress(ValueError):  # Python refuses to print a huge integer.
        return str(value) if value and not foreign.is_missing(value) else None
    return None


def _as_number(value: Any) -> int:
    """A page or a position, which loaders also write as a string or a float."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) <= _LONGEST_NUMBER else _NONE
    if isinstance(value, int | float) and 0 <= value < 10**_LONGEST_NUMBER:
        return int(value)
    return _NONE


def _optional(number: int) -> int | None:
    return None if number == _NONE else number
