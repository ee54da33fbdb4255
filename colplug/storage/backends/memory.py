"""A table in memory."""

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from colplug.storage.backends.base import Backend

if TYPE_CHECKING:
    from lancedb import DBConnection


class MemoryBackend(Backend):
    """A table that lasts as long as its collection."""

    def __init__(self, name: str) -> None:
        super().__init__(None, name, None)
        self._lock, self._commits = threading.Lock(), 0
        self._files: dict[str, bytes] = {}

    def connect(self, *, fresh: bool = False) -> "DBConnection":
        return super().connect()  # The connection holds the data.

    def drop(self) -> None:
        self._connection, self._files = None, {}
        self._commits += 1

    def version_token(self) -> object:
        return self._commits

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._commits += 1  # Also for a commit that was interrupted.

    def sync(self, version: int) -> None:
        self._commits += 1

    def table_bytes(self) -> int:
        return int(self.open().stats()["total_bytes"])

    def files(self) -> dict[str, int]:
        return {name: len(data) for name, data in self._files.copy().items()}

    def read_file(self, name: str) -> IO[bytes]:
        return io.BytesIO(self._files[name])

    @contextlib.contextmanager
    def write_file(self, name: str) -> Iterator[IO[bytes]]:
        yield (file := io.BytesIO())
        self._files[name] = file.getvalue()

    def delete_file(self, name: str) -> None:
        self._files.pop(name, None)
