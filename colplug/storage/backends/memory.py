"""A table in memory."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from colplug.storage.backends.base import Backend, VersionToken
from colplug.storage.runtime import prepare_lancedb
from colplug.utils.locks import Lock

if TYPE_CHECKING:
    from lancedb import DBConnection


class MemoryBackend(Backend):
    """A table that lasts as long as its collection."""

    def __init__(self, name: str) -> None:
        super().__init__(None, name, None)
        self._lock = Lock()
        self._version = 0
        self._commits = 0
        self._drops = 0
        self._files: dict[str, bytes] = {}

    def connect(self, *, fresh: bool = False) -> DBConnection:
        """The connection holds the data, so it is never replaced."""
        prepare_lancedb()
        return super().connect() if self._connection is None else self._connection

    def drop(self) -> None:
        self._connection = None
        self._files = {}
        self._drops += 1

    def version_token(self) -> VersionToken:
        return VersionToken(self._version, self._drops, self._commits)

    def fingerprint(self, version: int) -> object:
        return self._drops

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._commits += 1  # Also for a commit that was interrupted.

    def sync(self, version: int) -> None:
        self._version = version
        self._commits += 1

    def table_bytes(self) -> int:
        return int(self.open().stats()["total_bytes"])

    def files(self) -> dict[str, int]:
        return {name: len(data) for name, data in self._files.copy().items()}

    def read_file(self, name: str) -> IO[bytes]:
        return io.BytesIO(self._files[name])

    @contextlib.contextmanager
    def write_file(self, name: str) -> Iterator[IO[bytes]]:
        file = io.BytesIO()
        yield file
        self._files[name] = file.getvalue()

    def delete_file(self, name: str) -> None:
        self._files.pop(name, None)
