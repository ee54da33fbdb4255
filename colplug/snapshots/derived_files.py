"""Saves and loads arrays that are derived from a table, such as a search index.

Slots differ from process to process, so a saved file names its rows by their stamps. A stamp is
never used twice, so whatever a file says about a stamp stays true, however the table changes.
"""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from colplug.snapshots.slots import Slots
from colplug.storage.backends.base import Backend
from colplug.utils.array_files import read_arrays, write_arrays
from colplug.utils.arrays import Array, Ints, Mask

logger = logging.getLogger(__name__)

type FileKey = tuple[int, ...]
"""The numbers in a file's name. Of two files, the one with the greater key is the newer."""


class DerivedFiles:
    """The files of one kind, named `KIND-LAYOUT-KEY.npz`.

    Args:
        backend: Where the table is.
        kind: Such as "index". It is a plain word.
        layout: Raise it when the arrays change their meaning. Other layouts' files are ignored.
        key_length: How many numbers a key has.
    """

    def __init__(self, backend: Backend, kind: str, layout: int, key_length: int) -> None:
        self._backend = backend
        self._kind = kind
        self._prefix = f"{kind}-{layout}"
        self._pattern = re.compile(self._prefix + r"-(\d{1,19})" * key_length + r"\.npz")

    def sizes(self) -> dict[str, int]:
        """The names and sizes of all files of this kind, half-written ones included."""
        with self._backend.translate_errors("list the files of"):
            files = self._backend.files()
        return {name: size for name, size in files.items() if name.startswith(f"{self._kind}-")}

    def keys(self) -> list[FileKey]:
        """The keys of the files of this layout. Nothing is loaded."""
        matches = filter(None, map(self._pattern.fullmatch, self.sizes()))
        return [tuple(map(int, match.groups())) for match in matches]

    def read(self, key: FileKey, slots: Slots) -> dict[str, Array] | None:
        """A file's arrays, or `None` if it is missing, damaged or another table's."""
        with (
            contextlib.suppress(OSError),
            self._backend.translate_errors(f"read the {self._kind} file of"),
            self._backend.read_file(self._name(key)) as file,
        ):
            return read_arrays(file, self._fingerprint(key, slots))
        return None

    def write(self, key: FileKey, slots: Slots, arrays: Mapping[str, Array]) -> bool:
        """Write a file. Returns whether that worked: a reader may have no write access."""
        try:
            with (
                self._backend.translate_errors(f"save the {self._kind} file of"),
                self._backend.write_file(self._name(key)) as file,
            ):
                write_arrays(file, self._fingerprint(key, slots), arrays)
        except OSError as error:
            logger.info("The %s file is kept in memory only. %s", self._kind, error)
            return False
        return True

    def delete(self, key: FileKey) -> None:
        """Remove a file, if that is allowed."""
        with contextlib.suppress(OSError), self._backend.translate_errors("remove a file of"):
            self._backend.delete_file(self._name(key))

    def remove(self, keep: Collection[FileKey] = ()) -> None:
        """Remove every other file of this kind, if that is allowed. Half-written ones go too."""
        with contextlib.suppress(OSError), self._backend.translate_errors("remove a file of"):
            for name in self.sizes().keys() - set(map(self._name, keep)):
                self._backend.delete_file(name)

    def newest(self) -> FileKey | None:
        """The greatest key. This and the next two suit a kind that has one file at a time."""
        return max(self.keys(), default=None)

    def load(self, key: FileKey, slots: Slots) -> tuple[FileKey, dict[str, Array]] | None:
        """A file's key and arrays, or its successor's if a writer has just replaced it."""
        if arrays := self.read(key, slots):
            return key, arrays
        newer = self.newest()
        return self.load(newer, slots) if newer and newer != key else None

    def save(self, key: FileKey, slots: Slots, arrays: Mapping[str, Array]) -> None:
        """Write a file in the stead of all others."""
        if self.write(key, slots, arrays):
            self.remove(keep=[key])

    def _name(self, key: FileKey) -> str:
        return "-".join([self._prefix, *map(str, key)]) + ".npz"

    def _fingerprint(self, key: FileKey, slots: Slots) -> str:
        return f"{slots.table.settings.table_id} {self._name(key)}"


class SavedRows(NamedTuple):
    """How a file's rows line up with the first slots. Both masks have as many true values."""

    slots: Mask  # For each slot before the first live one that the file lacks: whether it is saved.
    rows: Mask  # For each saved row: whether it belongs to one of those slots.


def match_saved(saved_stamps: Ints, slots: Slots) -> SavedRows:
    """Which slots can be restored from a file whose rows have these ascending stamps."""
    if np.array_equal(saved_stamps, slots.stamps[: len(saved_stamps)]):
        return SavedRows(*np.ones((2, len(saved_stamps)), bool))
    rows = np.searchsorted(saved_stamps, slots.stamps).clip(max=len(saved_stamps) - 1)
    is_saved = saved_stamps[rows] == slots.stamps
    unsaved = np.flatnonzero(slots.live & ~is_saved)
    size = int(unsaved[0]) if len(unsaved) else slots.size
    is_used = np.zeros(len(saved_stamps), bool)
    is_used[rows[:size][is_saved[:size]]] = True
    return SavedRows(is_saved[:size], is_used)
