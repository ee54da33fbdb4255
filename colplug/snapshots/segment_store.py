"""Where this machine keeps segments, a folder for each table, and how files are removed from it.

Windows cannot remove a file that some process has mapped. So there, a marker is put beside the
file: no one opens it again, those who have it let it go, and whoever comes next removes it.
"""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from colplug.utils.cache_folders import cache_folders

SEGMENT = ".segment"
PARTIAL = ".partial"  # Still being written, or left by a process that was killed.
_REMOVED = ".removed"
_LOCATION = "location"  # A file with the table's address. It is touched while the folder is in use.
_PRIVATE = 0o700
_FORGOTTEN_SECONDS = 14 * 24 * 3_600
_IDLE_SECONDS = 3_600  # A folder that has been unused for so long makes way on a crowded disk.


def roots() -> list[Path]:
    """Where the tables' folders can be, best first. Each user has their own."""
    named = os.environ.get("COLPLUG_SEGMENTS")
    name = f"segments-{os.geteuid()}" if hasattr(os, "geteuid") else "segments"
    parents = [Path(named)] if named else []
    return [parent.absolute() / name for parent in (*parents, *cache_folders())]


def folder_of(table_id: str, location: str) -> Path:
    """Copies of a table's folder have one id but go their own ways, so the address counts too."""
    parts = (xxhash.xxh3_64_hexdigest(os.fsencode(part)) for part in (table_id, location))
    return next(filter(_is_writable, roots()), roots()[0]) / "-".join(parts)


def _is_writable(folder: Path) -> bool:
    nearest = next(filter(os.path.exists, [folder, *folder.parents]), folder)
    return os.access(nearest, os.W_OK)


def with_copies(folder: Path) -> list[Path]:
    """The folders of this table at any address. It may have been moved, or mounted twice."""
    pattern = f"{folder.name.partition('-')[0]}-*"
    return [found for root in filter(is_private, roots()) for found in root.glob(pattern)]


def is_private(root: Path) -> bool:
    """Whether the folder is there, is this user's own, and does not let just anyone add a file."""
    try:
        status = root.stat()
    except OSError:
        return False
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH


def create(folder: Path, location: str) -> None:
    """Make a table's folder, if it is not there."""
    folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not is_private(folder.parent):
        raise PermissionError(f"{folder.parent} must be this user's, and not writable by others.")
    folder.mkdir(_PRIVATE, exist_ok=True)
    with contextlib.suppress(FileExistsError), (folder / _LOCATION).open("xb") as file:
        file.write(os.fsencode(location))


def note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder / _LOCATION)


def files(folder: Path, suffix: str) -> list[Path]:
    """The files of one type, but for those that are waiting to be removed."""
    try:
        names = set(os.listdir(folder))  # noqa: PTH208 - searches call this, and paths are slow.
    except OSError:
        return []
    stems = (name.removesuffix(suffix) for name in sorted(names) if name.endswith(suffix))
    return [folder / (stem + suffix) for stem in stems if stem + _REMOVED not in names]


def remove(path: Path) -> None:
    """Remove a file, or else mark it for removal."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        with contextlib.suppress(OSError):
            path.with_suffix(_REMOVED).touch()


def remove_marked(folder: Path) -> bool:
    """Try again to remove the marked files. Returns whether they are all gone."""
    for marker in _markers(folder):
        with contextlib.suppress(OSError):
            for suffix in (PARTIAL, SEGMENT, _REMOVED):
                marker.with_suffix(suffix).unlink(missing_ok=True)
    return not _markers(folder)


def _markers(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{_REMOVED}"))


def remove_folder(folder: Path) -> None:
    """Remove a table's folder, and the one that holds it if that is then empty."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()


def check_room(folder: Path, size: int) -> None:
    """Refuse to write so many bytes if that would take over half of the free disk."""
    if size > shutil.disk_usage(folder).free // 2:
        sweep(folder, _IDLE_SECONDS)
        if size > shutil.disk_usage(folder).free // 2:
            raise OSError(f"{size:,} bytes are over half of the free disk at {folder.parent}.")


def sweep(own: Path, unused_seconds: float = _FORGOTTEN_SECONDS) -> None:
    """Remove the other tables' folders, where the table is gone or has long been unused."""
    for folder in _others(own):
        with contextlib.suppress(OSError):
            record = folder / _LOCATION
            location = os.fsdecode(record.read_bytes()) if record.exists() else ""
            used = (record if location else folder).stat().st_mtime
            is_replaced = folder.name.partition("-")[2] == own.name.partition("-")[2]
            is_gone = Path(location).is_absolute() and (is_replaced or not Path(location).exists())
            if is_gone or time.time() - used > unused_seconds:
                shutil.rmtree(folder, ignore_errors=True)
            else:
                remove_marked(folder)


def _others(own: Path) -> Iterator[Path]:
    pattern = "-".join(["[0-9a-f]" * 16] * 2)  # As `folder_of` names them.
    return (folder for folder in own.parent.glob(pattern) if folder != own)
