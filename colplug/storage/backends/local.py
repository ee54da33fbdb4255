"""A table in a local folder: locked with the operating system's help, and synced to disk."""

import contextlib
import logging
import os
import re
import shutil
import tempfile
import threading
import urllib.parse
import urllib.request
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import pyarrow as pa

from colplug.errors import IncompatibleTableError
from colplug.storage.backends.base import DERIVED, Backend
from colplug.storage.table import is_damage, read_through

logger = logging.getLogger(__name__)

_LAST = 2**64 - 1  # A manifest is named after this less its version, so the newest sorts first.
_HINT = "latest_version_hint.json"  # LanceDB does without it if it is torn or out of date.
_UNFINISHED = re.compile(r"(#\d+|[/\\]\.tmp\w{6})$")  # A file that LanceDB has yet to rename.


class LocalBackend(Backend):
    def __init__(self, uri: str | os.PathLike[str], name: str) -> None:
        if (path := os.fspath(uri)).startswith("file://"):
            path = urllib.request.url2pathname(urllib.parse.urlparse(path).path)
        self._root = Path(path).expanduser().resolve()
        super().__init__(str(self._root), name, None)
        self._folder = self._root / f"{name}.lance"
        self._versions = str(self._folder / "_versions")
        self._derived = self._folder / DERIVED
        self._marker = self._derived / "synced"  # Holds the last version known to be on disk.
        self._synced: set[tuple[str, int]] = set()
        self._threads, self._holder = threading.Lock(), 0
        self._checked = False  # Only a power cut tears a version, and no handle outlives one.
        self._stuck: int | None = None  # The last whole version, while torn ones follow it.

    def open(self, *, fresh: bool = False) -> Any:
        if not self._folder.is_dir():  # Connecting would make the folder of a mistyped path.
            return None
        if fresh:
            self._synced = set()  # A new table can repeat both a file's name and its inode.
        if self._checked:
            with contextlib.suppress(Exception):
                if (table := super().open(fresh=fresh)) is not None:
                    return table
        if not self._derived.is_dir():  # Someone else's table is never touched.
            return super().open(fresh=True)
        while True:
            manifests = self._manifests()
            try:
                table, torn = self._last_whole(manifests)
            except Exception:
                if manifests == self._manifests():
                    raise
                continue
            # Files also go missing when a writer cleans up, but then there is a newer version.
            if not torn or manifests == self._manifests():
                return self._set_aside(torn, table)

    def _manifests(self) -> list[Path]:
        """The newest comes first."""
        return sorted(Path(self._versions).glob("[0-9]" * 20 + ".manifest"))

    def _last_whole(self, manifests: list[Path]) -> tuple[Any, list[Path]]:
        """The newest version that a power cut has not torn, and the manifests after it."""
        synced = self._last_synced()
        for place, manifest in enumerate(manifests):
            version = _LAST - int(manifest.stem)
            if not manifest.read_bytes().endswith(b"LANC"):
                continue
            try:
                table = (
                    self._as_of(manifest)
                    if place
                    else self.connect(fresh=True).open_table(self.name)
                )
                if table.version > synced:
                    read_through(table, synced)
                return table, manifests[:place]
            except Exception as error:
                # Neither a passing error nor harm to a synced version is a reason to give it up.
                if version <= synced or not is_damage(error):
                    raise
        return super().open(fresh=True), []

    def _as_of(self, manifest: Path) -> Any:
        """LanceDB opens no version while the newest is torn, so it is shown a folder of links."""
        links = Path(tempfile.mkdtemp(prefix="colplug-"))
        view = LocalBackend(links, self.name)
        weakref.finalize(view, shutil.rmtree, links, ignore_errors=True)
        Path(view._versions).mkdir(parents=True)
        shutil.copy(manifest, view._versions)
        for part in ("data", "_deletions", "_indices", "_transactions"):
            (view._folder / part).symlink_to(self._folder / part, target_is_directory=True)
        table = view.connect().open_table(self.name)
        table.colplug_view = view  # The links last as long as the table does.
        return table

    def _set_aside(self, torn: list[Path], table: Any) -> Any:
        """A reader stays at the last whole version. Only a writer moves the torn ones away."""
        if torn and self._stuck != table.version:
            logger.warning(
                "The last %d commit(s) to %s never reached the disk whole, as after a power cut. "
                "It opens at version %d, the last whole one.",
                *(len(torn), self, table.version),
            )
        if torn and self._holder == threading.get_ident():
            for manifest in torn:
                manifest.rename(self._derived / f"torn-{uuid.uuid4().hex}-{manifest.name}")
            _fsync(self._versions)
            self._synced = set()
            self.sync(table.version)
            table, torn = super().open(fresh=True), []
        self._checked, self._stuck = not torn, table.version if torn else None
        return table

    def _last_synced(self) -> int:
        try:
            return int(self._marker.read_text())
        except (OSError, ValueError):
            return 0

    def create(self, schema: pa.Schema) -> None:
        """The table is made under another name and renamed, so it is never seen half made."""
        if self._folder.exists() and any(self._folder.iterdir()):
            raise IncompatibleTableError(f"{self._folder} is in the way, and is not a table.")
        self._sweep()
        name = f"{self.name}.new-{uuid.uuid4().hex}"
        new = self._root / f"{name}.lance"
        try:
            self._create(name, schema)
            (new / DERIVED).mkdir()
            self._sync(new)
            new.replace(self._folder)
        finally:
            shutil.rmtree(new, ignore_errors=True)
        for folder in (self._root, *self._root.parents):
            with contextlib.suppress(OSError):
                _fsync(str(folder))

    def drop(self) -> None:
        self._folder.rename(self._root / f".{self.name}.dropped-{uuid.uuid4().hex}")
        _fsync(str(self._root))
        self._sweep()

    def _sweep(self) -> None:
        """Remove dropped tables and half-made ones, also those that a killed process left."""
        name, token = re.escape(self.name), "[0-9a-f]{32}"
        for path in self._root.iterdir():
            if re.fullmatch(rf"{name}\.new-{token}\.lance|\.{name}\.dropped-{token}", path.name):
                shutil.rmtree(path)

    def version_token(self) -> object:
        try:
            status = os.stat(self._versions)  # noqa: PTH116 - this runs on every search.
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def unchanged(self, state: object, version: int) -> bool:
        """A folder's time is too coarse to show every commit, so the next one is looked for."""
        following = f"{self._versions}/{_LAST - version - 1:020}.manifest"
        newest = version == self._stuck or not os.access(following, os.F_OK)
        return newest and self.version_token() == state

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The lock file is outside the table, so that it outlasts a drop. A crash releases it."""
        file = filelock.FileLock(self._root / f".{self.name}.lock")
        with self._threads:
            with self.translate_errors("write to"):
                self._root.mkdir(parents=True, exist_ok=True)
                file.acquire(poll_interval=0.003)
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = 0
                file.release()

    def sync(self, version: int) -> None:
        self._sync(self._folder)
        with contextlib.suppress(OSError):  # Without the marker, more is checked on opening.
            self._derived.mkdir(exist_ok=True)
            with self._marker.open("r+" if self._marker.exists() else "w") as marker:
                marker.write(f"{version:020}")

    def _sync(self, folder: Path) -> None:
        """Sync every file that this handle has not synced yet, and the folders that hold them."""
        files = {(entry.path, entry.inode()) for entry in _walk(str(folder))}
        new = {path for path, _ in files - self._synced if not path.endswith(_HINT)}
        unfinished = {path for path in new if _UNFINISHED.search(path) and Path(path).is_file()}
        for path in unfinished:  # Their writer was killed: it would have held the lock.
            Path(path).unlink(missing_ok=True)
        for path in (new - unfinished) | {os.path.dirname(path) for path in new}:  # noqa: PTH120
            _fsync(path)
        self._synced = files

    def entries(self) -> list[str]:
        return [path.name for path in self._root.iterdir()]

    def table_bytes(self) -> int:
        return sum(_sizes(_walk(str(self._folder))).values())

    def files(self) -> dict[str, int]:
        entries = _walk(str(self._derived)) if self._derived.is_dir() else iter(())
        return {Path(path).name: size for path, size in _sizes(entries).items()}

    def read_file(self, name: str) -> IO[bytes]:
        return (self._derived / name).open("rb")

    @contextlib.contextmanager
    def write_file(self, name: str) -> Iterator[IO[bytes]]:
        self._derived.mkdir(exist_ok=True)
        partial = self._derived / f"{name}.{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(self._derived / name)
        finally:
            partial.unlink(missing_ok=True)

    def delete_file(self, name: str) -> None:
        (self._derived / name).unlink(missing_ok=True)


def _walk(folder: str) -> Iterator[os.DirEntry[str]]:
    """Every file and folder below one, but for the derived ones."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name != DERIVED:
                yield entry
                if entry.is_dir():
                    yield from _walk(entry.path)


def _sizes(entries: Iterator[os.DirEntry[str]]) -> dict[str, int]:
    sizes = {}
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            if entry.is_file():
                sizes[entry.path] = entry.stat().st_size
    return sizes


def _fsync(path: str) -> None:
    windows = os.name == "nt"  # It syncs only files, and only those open for writing.
    if not (windows and Path(path).is_dir()):
        descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
