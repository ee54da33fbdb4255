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
from colplug.storage.backends.base import DERIVED, Backend, VersionToken, manifest_name, version_of
from colplug.storage.backends.damage import is_damage, read_through
from colplug.storage.backends.disk import file_sizes, mirror, sync_to_disk, walk
from colplug.utils.locks import Lock

logger = logging.getLogger(__name__)

_LOCK_POLL = 0.003  # Seconds between tries for the lock file.
_MANIFEST_END = b"LANC"
_HINT = "latest_version_hint.json"  # LanceDB does without it if it is torn or out of date.
_UNFINISHED = re.compile(r"(#\d+|[/\\]\.tmp\w{6})$")  # A file that LanceDB has yet to rename.


class LocalBackend(Backend):
    """A table in a folder. Links in its path are followed anew each time, so they can be moved."""

    def __init__(self, uri: str | os.PathLike[str], name: str) -> None:
        self._root = _absolute(os.fspath(uri))
        super().__init__(str(self._root), name, None)
        self._folder = self._root / f"{name}.lance"
        self._versions = str(self._folder / "_versions")
        self._derived = self._folder / DERIVED
        self._marker = self._derived / "synced"  # Holds the last version known to be on disk.
        self._synced: set[tuple[str, int]] = set()  # The path and inode of each synced file.
        self._thread_lock = Lock()
        self._holder = 0  # The thread that holds the lock.
        self._checked = False  # Only a power cut tears a version, and no handle outlives one.
        self._stuck: int | None = None  # The last whole version, while torn ones follow it.

    def location(self) -> str:
        return str(self._folder.resolve())

    def open(self, *, fresh: bool = False) -> Any:
        """The newest whole version. The first call looks for what a power cut may have torn."""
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
        """The manifests' paths, newest first."""
        return sorted(Path(self._versions).glob("[0-9]" * 20 + ".manifest"))

    def _last_whole(self, manifests: list[Path]) -> tuple[Any, list[Path]]:
        """The newest version that a power cut has not torn, and the manifests after it."""
        synced = self._last_synced()
        for position, manifest in enumerate(manifests):
            version = version_of(manifest.name) or 0
            if not manifest.read_bytes().endswith(_MANIFEST_END):
                continue
            try:
                if position == 0:
                    table = self.connect(fresh=True).open_table(self.name)
                else:
                    table = self._as_of(manifest)
                if table.version > synced:
                    read_through(table, synced)
                return table, manifests[:position]
            except Exception as error:
                # Neither a passing error nor harm to a synced version is a reason to give it up.
                if version <= synced or not is_damage(error):
                    raise
        return super().open(fresh=True), []

    def _as_of(self, manifest: Path) -> Any:
        """An older version. LanceDB opens none beside a torn one, so it gets a folder of links."""
        links = Path(tempfile.mkdtemp(prefix="colplug-"))
        view = LocalBackend(links, self.name)
        Path(view._versions).mkdir(parents=True)
        shutil.copy(manifest, view._versions)
        try:
            for part in ("data", "_deletions", "_indices", "_transactions"):
                mirror(self._folder / part, view._folder / part)
            table = view.connect().open_table(self.name)
        except BaseException:
            _remove_links(links, os.getpid())
            raise
        weakref.finalize(table, _remove_links, links, os.getpid())
        return table

    def _set_aside(self, torn: list[Path], table: Any) -> Any:
        """A reader stays at the last whole version. Only a writer moves the torn ones away."""
        if torn and self._stuck != table.version:
            logger.warning(
                "The last %d commit(s) to %s never reached the disk whole, as after a power cut. "
                "It opens at version %d, the last whole one.",
                len(torn),
                self,
                table.version,
            )
        if torn and self._holder == threading.get_ident():
            for manifest in torn:
                manifest.rename(self._derived / f"torn-{uuid.uuid4().hex}-{manifest.name}")
            sync_to_disk([self._versions])
            self._synced = set()
            self.sync(table.version)
            table = super().open(fresh=True)
            torn = []
        self._checked = not torn
        self._stuck = table.version if torn else None
        return table

    def _last_synced(self) -> int:
        try:
            return int(self._marker.read_text())
        except OSError, ValueError:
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
            with contextlib.suppress(OSError):  # Windows does not rename over an empty folder.
                self._folder.rmdir()
            new.replace(self._folder)
        finally:
            shutil.rmtree(new, ignore_errors=True)
        root = self._root.resolve()
        for folder in (root, *root.parents):
            with contextlib.suppress(OSError):
                sync_to_disk([str(folder)])

    def drop(self) -> None:
        self._folder.rename(self._root / f".{self.name}.dropped-{uuid.uuid4().hex}")
        sync_to_disk([str(self._root)])
        self._sweep()

    def _sweep(self) -> None:
        """Remove dropped tables and half-made ones, also those that a killed process left."""
        name = re.escape(self.name)
        token = "[0-9a-f]{32}"
        for path in self._root.iterdir():
            if re.fullmatch(rf"{name}\.new-{token}\.lance|\.{name}\.dropped-{token}", path.name):
                shutil.rmtree(path)

    def version_token(self) -> VersionToken | None:
        try:
            folder = os.stat(self._versions)  # noqa: PTH116 - pathlib is slow for every search.
            names = sorted(os.listdir(self._versions))  # noqa: PTH208
        except OSError:
            return None
        version = next(filter(None, map(version_of, names)), 0)
        return VersionToken(version, self._fingerprint(version, folder), folder.st_mtime_ns)

    def fingerprint(self, version: int) -> object:
        try:
            return self._fingerprint(version, os.stat(self._versions))  # noqa: PTH116
        except OSError:
            return None

    def _fingerprint(self, version: int, folder: os.stat_result) -> object:
        """No program can keep a file's inode and ctime while it changes or replaces the file."""
        try:
            file = os.stat(f"{self._versions}/{manifest_name(version)}")  # noqa: PTH116
        except OSError:
            return None
        return folder.st_ino, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns

    def unchanged(self, token: VersionToken | None, version: int) -> bool:
        """Three system calls, and no listing. A folder's time is too coarse to show each commit."""
        following = f"{self._versions}/{manifest_name(version + 1)}"
        if token is None or (version != self._stuck and os.access(following, os.F_OK)):
            return False
        try:
            folder = os.stat(self._versions)  # noqa: PTH116
        except OSError:
            return False
        if folder.st_mtime_ns != token.activity:
            return False
        return self._fingerprint(token.version, folder) == token.fingerprint

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The lock file is outside the table, so that it outlasts a drop. A crash releases it."""
        file = filelock.FileLock(self._root / f".{self.name}.lock")
        with self._thread_lock:
            with self.translate_errors("write to"):
                self._root.mkdir(parents=True, exist_ok=True)
                file.acquire(poll_interval=_LOCK_POLL)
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
        files = {(entry.path, entry.inode()) for entry in walk(str(folder))}
        new = {path for path, _ in files - self._synced if not path.endswith(_HINT)}
        unfinished = {path for path in new if _UNFINISHED.search(path) and Path(path).is_file()}
        for path in unfinished:  # Their writer was killed: it would have held the lock.
            Path(path).unlink(missing_ok=True)
        folders = {os.path.dirname(path) for path in new}  # noqa: PTH120
        sync_to_disk(list((new - unfinished) | folders))
        self._synced = files

    def entries(self) -> list[str]:
        return [path.name for path in self._root.iterdir()]

    def table_bytes(self) -> int:
        return sum(file_sizes(str(self._folder)).values())

    def files(self) -> dict[str, int]:
        if not self._derived.is_dir():
            return {}
        return {Path(path).name: size for path, size in file_sizes(str(self._derived)).items()}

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


def _absolute(uri: str) -> Path:
    """The folder that an address names. Links are kept, but for those that a `..` follows."""
    if uri.startswith("file://"):
        uri = urllib.request.url2pathname(urllib.parse.urlparse(uri).path)
    path = Path()
    for part in Path(uri).expanduser().absolute().parts:
        path = path.resolve().parent if part == os.pardir else path / part
    return path


def _remove_links(links: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's alone.
        shutil.rmtree(links, ignore_errors=True)
