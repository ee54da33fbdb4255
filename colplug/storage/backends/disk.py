"""Listing a table's files on a local disk, linking to them, and making them durable."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from colplug.storage.backends.base import DERIVED

_UNSUPPORTED = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY}


def walk(folder: str) -> Iterator[os.DirEntry[str]]:
    """Every file and folder below one, but for the derived ones."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name != DERIVED:
                yield entry
                if entry.is_dir():
                    yield from walk(entry.path)


def file_sizes(folder: str) -> dict[str, int]:
    """The size of each file that `walk` finds, by its path."""
    sizes = {}
    for entry in walk(folder):
        with contextlib.suppress(FileNotFoundError):
            if entry.is_file():
                sizes[entry.path] = entry.stat().st_size
    return sizes


def mirror(folder: Path, link: Path) -> None:
    """Make a folder's files appear at another path, if it has any.

    Windows lets few users make symbolic links. There the files get hard links, or else are copied.
    """
    with contextlib.suppress(OSError):
        link.symlink_to(folder, target_is_directory=True)
    if folder.is_dir() and not link.is_dir():
        shutil.copytree(folder, link, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # They are on different drives.
        shutil.copyfile(source, target)


def sync_to_disk(paths: Sequence[str]) -> None:
    """Return once these files and folders, all on one drive, would outlast a power cut."""
    windows = os.name == "nt"  # It syncs only files, and only those open for writing.
    if windows:
        paths = [path for path in paths if not Path(path).is_dir()]
    for number, path in enumerate(paths, 1):
        descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if number == len(paths) and not windows:
                _flush_drive(descriptor)
        finally:
            os.close(descriptor)


def _flush_drive(descriptor: int) -> None:
    """On macOS, `fsync` leaves data in the drive's cache. One call of this empties it all."""
    import fcntl

    command = getattr(fcntl, "F_FULLFSYNC", None)
    if command is None:
        return
    try:
        fcntl.fcntl(descriptor, command)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # Network file systems have no such call.
            raise
