"""One table's segments on this machine: the one copy that all processes search from.

A segment holds some rows' vectors or index, and names those rows by their stamps. So it means the
same in every process, and stays true however the table changes. What was written since is each
process's private *tail*. Whoever first finds a tail too long writes a segment, and the others then
map it. Segments are derived: any of them can be lost at any time, and is then made again.
"""

import contextlib
import logging
import os
import secrets
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np

from colplug.errors import StorageError
from colplug.snapshots import segment_store as store
from colplug.snapshots.segment_file import MappedSegment, write_segment
from colplug.snapshots.slots import Slots, StaleError, positions_in
from colplug.storage.table import Table
from colplug.utils.arrays import Array, Ints
from colplug.utils.locks import Busy

logger = logging.getLogger(__name__)

_LAYOUT = 1  # Raise it when any segment's arrays change their meaning.
_PRIVATE = 0o600
_LEAST_LIVE_SHARE = 3 / 4
_DELETED_SECONDS = 24 * 3_600  # Older segments keep no deleted row: `optimize` may run elsewhere.
RETRY_SECONDS = 60.0  # After a failure to write.
_LOCK_POLL = 0.05
_LOCK_PATIENCE = 120.0  # Seconds to wait for another builder that shows no progress.
_WATCHING_SHARE = 0.01  # Of the time, what looking for altered files may take.
_LONGEST_PAUSE = 0.1  # Seconds between two such looks.


def numbers_of(path: Path) -> list[int]:
    """A segment is named `KIND-NONCE-VERSION-KEY`. These are the table's version, and the key."""
    return [int(number) for number in path.stem.split("-")[2:] if number.isdecimal()]


class Segments:
    """Lists, maps, writes and erases one table's segments. A table in memory has none."""

    def __init__(self, table: Table) -> None:
        self._location = table.backend.location() or ""
        self._folder = store.folder_of(table.settings.table_id, self._location)
        self._owner = f"{_LAYOUT} {table.settings.table_id} {table.settings.storage}"
        self._mapped = weakref.WeakSet[MappedSegment]()
        self._writable_from = 0.0 if self._location else np.inf
        self._next_watch = 0.0
        self._is_swept = False

    @property
    def can_write(self) -> bool:
        """Whether it is worth trying."""
        return time.monotonic() >= self._writable_from

    def listed(self, kind: str) -> list[Path]:
        """The files of one kind, such as "passages"."""
        if not (self._location and store.is_private(self._folder.parent)):
            return []
        store.note_use(self._folder)
        store.remove_marked(self._folder)
        if not self._is_swept:
            self._is_swept = True
            store.sweep(self._folder)
        paths = store.files(self._folder, store.SEGMENT)
        return [path for path in paths if path.name.startswith(f"{kind}-")]

    def open(self, path: Path, *, growable: bool = False) -> MappedSegment | None:
        """Map a file, and check all of it. One that is damaged or foreign is removed."""
        try:
            segment = MappedSegment(path, self._owner + path.stem, private=growable)
        except FileNotFoundError:
            return None
        except (PermissionError, ValueError) as error:
            logger.warning("Rebuilding a damaged segment: %s.", str(error))
            store.remove(path)
            return None
        except OSError as error:  # There may be no memory to map it in. A copy would do no better.
            self._give_up_for_now(error)
            return None
        self._mapped.add(segment)
        return segment

    def was_altered(self) -> bool:
        """Whether a mapped file has been changed in place, so that it must be read no more."""
        if not self._mapped or (start := time.monotonic()) < self._next_watch:
            return False
        if any(segment.was_altered() for segment in self._mapped):
            return True
        pause = (time.monotonic() - start) / _WATCHING_SHARE
        self._next_watch = start + min(pause, _LONGEST_PAUSE)
        return False

    def discard(self, path: Path, slots: Slots) -> None:
        """Remove a file that does not suit this version, unless it is the version that is old."""
        if max(numbers_of(path)[:1], default=0) > slots.table.version:
            check_newest(slots)
        store.remove(path)

    def remove_others(self, kind: str, kept: Collection[MappedSegment]) -> None:
        """Remove the other files of one kind. Call it while `building`."""
        for path in set(self.listed(kind)) - {segment.path for segment in kept}:
            store.remove(path)

    @contextlib.contextmanager
    def building(self) -> Iterator[bool]:
        """Take turns with other processes, so that nothing is built twice.

        Gives whether the turn has come. A failure of this machine's disk ends the block quietly.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._surviving_failure())
            has_turn = False
            with self._surviving_failure():
                has_turn = self.can_write and self._wait_for_turn(stack)
            yield has_turn

    def _wait_for_turn(self, stack: contextlib.ExitStack) -> bool:
        store.create(self._folder, self._location)
        lock = filelock.FileLock(self._folder / "lock", blocking=False)
        start = time.time()
        while time.time() - max(start, self._folder.stat().st_mtime) < _LOCK_PATIENCE:
            with contextlib.suppress(filelock.Timeout), contextlib.ExitStack() as turn:
                turn.enter_context(Busy())  # No fork may inherit the lock.
                turn.enter_context(lock)
                for abandoned in store.files(self._folder, store.PARTIAL):
                    store.remove(abandoned)
                stack.enter_context(turn.pop_all())
                return True
            time.sleep(_LOCK_POLL)
        raise TimeoutError(f"A process that is stopped holds {lock.lock_file}.")

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError:  # That is the table's, not this machine's.
            raise
        except OSError as error:
            self._give_up_for_now(error)

    def _give_up_for_now(self, error: OSError) -> None:
        level = logging.DEBUG if self._writable_from else logging.WARNING
        reason = str(error)  # The error itself would keep a whole segment in memory.
        logger.log(level, "No segments can be kept, so workers share nothing: %s", reason)
        self._writable_from = time.monotonic() + RETRY_SECONDS

    def check_room(self, size: int) -> None:
        """Raise `OSError` if so many more bytes would crowd the disk."""
        store.check_room(self._folder, size)

    def write(
        self,
        kind: str,
        key: Collection[int],
        slots: Slots,
        arrays: Mapping[str, Array],
        growable: Collection[str] = (),
    ) -> MappedSegment:
        """Add a segment of rows that are live in `slots`. Call it while `building`.

        The file appears whole or not at all. It is begun before the table is looked at, so an
        `erase` either shows in the table by then, or finds the file and removes it.
        """
        self.check_room(sum(array.nbytes for array in arrays.values()))
        name = "-".join(map(str, [kind, secrets.token_hex(8), slots.table.version, *key]))
        partial = self._folder / (name + store.PARTIAL)
        try:
            with open(partial, "xb", opener=_private_opener) as file:
                _check_not_erased(slots)
                write_segment(file, self._owner + name, arrays, growable)
            path = partial.rename(partial.with_suffix(store.SEGMENT))
        except FileNotFoundError:
            raise StaleError("A segment was erased while it was being written.") from None
        finally:
            store.remove(partial)
        if written := self.open(path, growable=bool(growable)):
            return written
        check_newest(slots)
        raise OSError(f"{path} could not be read back.")

    def erase(self, live_stamps: Ints) -> bool:
        """Remove every file that holds any other row. Returns whether they are all gone."""
        folders = store.with_copies(self._folder) if self._location else []
        for folder in folders:
            for path in store.files(folder, store.PARTIAL):
                store.remove(path)
            for path in store.files(folder, store.SEGMENT):
                if not _holds_only(path, live_stamps):
                    store.remove(path)
        left = [folder for folder in folders if not store.remove_marked(folder)]
        if not (left or len(live_stamps)):
            for folder in folders:
                store.remove_folder(folder)
        return not left


def is_worn(segment: MappedSegment, slots: Slots) -> bool:
    """Whether so many of a segment's rows are deleted, or it is so old, that it is made again."""
    rows = len(segment.stamps)
    live = np.count_nonzero(slots.live[span_of(segment, slots)])
    is_old = time.time() - segment.status.st_mtime > _DELETED_SECONDS
    return bool(live < (rows if is_old else _LEAST_LIVE_SHARE * rows))


def lacks_rows(segment: MappedSegment, slots: Slots, *, from_start: bool = False) -> bool:
    """Whether it lacks a live row that lies among its own, as after a backup is restored.

    With `from_start`, the rows before its first count too.
    """
    span = span_of(segment, slots)
    span = slice(span.stop) if from_start else span
    live = slots.stamps[span][slots.live[span]]
    return not np.array_equal(live, segment.stamps) and positions_in(segment.stamps, live) is None


def span_of(segment: MappedSegment, slots: Slots) -> slice:
    """The slots from the segment's first row to its last."""
    first = np.searchsorted(slots.stamps, segment.first_stamp, "left")
    stop = np.searchsorted(slots.stamps, segment.last_stamp, "right")
    return slice(int(first), int(stop))


def check_newest(slots: Slots) -> None:
    """Raise `StaleError` if the table has moved on."""
    if _newest(slots).version > slots.table.version:
        raise StaleError(f"{slots.table.backend} has changed meanwhile.")


def _private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, _PRIVATE)


def _holds_only(path: Path, live_stamps: Ints) -> bool:
    with contextlib.suppress(Exception):  # Unchecked, a damaged file can raise almost anything.
        return positions_in(live_stamps, MappedSegment(path, None).stamps) is not None
    return False


def _newest(slots: Slots) -> Table:
    newest = Table.open(slots.table.backend, slots.table)
    if newest is None or newest.records != slots.table.records:
        raise StaleError(f"The table {slots.table.backend} was dropped.")
    return newest


def _check_not_erased(slots: Slots) -> None:
    """Refuse to go on if the table has since been dropped, cleared or optimized."""
    backend = slots.table.backend
    if not _newest(slots).count() or backend.fingerprint(slots.table.version) is None:
        raise StaleError(f"Version {slots.table.version} of {backend} was erased.")
