"""Saves and loads arrays that are derived from a table, such as a search index.

Slots differ from process to process, so a saved file names its rows by their stamps. A stamp is
never used twice, so whatever a file says about a stamp stays true, however the table changes.
"""

import contextlib
import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from colplug.snapshots.slots import Slots
from colplug.storage.backends.base import Backend
from colplug.utils.array_files import read_arrays, write_arrays
from colplug.utils.arrays import Array, Ints, Mask

logger = logging.getLogger(__name__)

FileKey = tuple[int, ...]
"""The numbers in a file's name. Of two files, the one with the greater key is the newer."""


class DerivedFiles:
    """The files of one kind, named `KIND-LAYOUT-KEY.npz`. Only the newest is kept.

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

    def newest(self) -> FileKey | None:
        """The newest file's key. Nothing is loaded."""
        matches = filter(None, map(self._pattern.fullmatch, self.sizes()))
        return max((tuple(map(int, match.groups())) for match in matches), default=None)

    def load(self, key: FileKey, slots: Slots) -> tuple[FileKey, dict[str, Array]] | None:
        """A file's key and arrays, or `None` if it is missing, damaged or another table's.

        If a writer has just replaced the file, its successor is loaded.
        """
        try:
            with (
                self._backend.translate_errors(f"read the {self._kind} file of"),
                self._backend.read_file(self._name(key)) as file,
            ):
                arrays = read_arrays(file, self._fingerprint(key, slots))
        except OSError:
            newer = self.newest()
            return self.load(newer, slots) if newer and newer != key else None
        return (key, arrays) if arrays else None

    def save(self, key: FileKey, slots: Slots, arrays: Mapping[str, Array]) -> None:
        """Write a file and remove the others. A failure is only logged: a reader may lack access."""
        try:
            with (
                self._backend.translate_errors(f"save the {self._kind} file of"),
                self._backend.write_file(self._name(key)) as file,
            ):
                write_arrays(file, self._fingerprint(key, slots), arrays)
        except OSError as error:
            logger.info("The %s is kept in memory only. %s", self._kind, error)
        else:
            self.remove(keep=key)

    def remove(self, keep: FileKey | None = None) -> None:
        """Remove every file of this kind but `keep`, as far as that is allowed."""
        with contextlib.suppress(OSError), self._backend.translate_errors("remove a file of"):
            for name in self.sizes():
                if keep is None or name != self._name(keep):
                    self._backend.delete_file(name)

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
    is_saved = np.isin(slots.stamps, saved_stamps, assume_unique=True)
    unsaved = np.flatnonzero(slots.live & ~is_saved)
    size = int(unsaved[0]) if len(unsaved) else slots.size
    is_used = np.isin(saved_stamps, slots.stamps[:size], assume_unique=True)
    return SavedRows(is_saved[:size], is_used)
