"""A table in an S3 bucket: locked with a lease, and durable as soon as the store answers."""

import contextlib
import logging
import math
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

from lance_namespace.errors import TableNotFoundError
from lancedb import DBConnection, Session
from lancedb.namespace import LanceNamespaceDBConnection

from colplug.errors import StorageError
from colplug.storage.backends.base import DERIVED, Backend, VersionToken, manifest_name, version_of
from colplug.storage.backends.bucket import Bucket
from colplug.storage.backends.lease import Lease, honours_conditions
from colplug.storage.backends.s3_catalog import Catalog
from colplug.storage.backends.s3_credentials import Credentials, Keys
from colplug.storage.backends.s3_options import complete_options, split_address
from colplug.utils.locks import Lock

logger = logging.getLogger(__name__)

_PART_BYTES = 16 << 20  # Fetched by one request, so that a large index never meets a timeout.
_SPOOL_BYTES = 128 << 20  # A larger derived file passes through the disk.


class S3Backend(Backend):
    """A table under a prefix of a bucket, on any store that speaks S3."""

    sole_writer = False  # A writer that lost its lease may still be uploading.

    def __init__(self, uri: str, name: str, options: Mapping[str, str] | None) -> None:
        bucket, prefix = split_address(uri)
        address = f"s3://{bucket}/{prefix}".rstrip("/")
        super().__init__(address, name, complete_options(options))
        self._credentials = Credentials(self._options)
        self._catalog = Catalog(address, self._options, self._credentials)
        self._folder = f"{name}.lance"
        self._derived = f"{self._folder}/{DERIVED}"
        self._versions = f"{self._folder}/_versions"
        self._thread_lock = Lock()
        self._holder = 0  # The thread that holds the lock.
        self._probed = False
        with self.translate_errors("use the storage_options of"):
            self._bucket = Bucket(bucket, prefix, self._options, self._credentials)
        self._lease = Lease(self._bucket, f".{name}.lock")  # Outside the table, to outlast a drop.

    def options(self) -> dict[str, str]:
        """Keys that can be renewed are left out: another process has to renew its own."""
        keys = self._keys()
        return self._options | (keys.options() if math.isinf(keys.use_until) else {})

    def _keys(self) -> Keys:
        with super().translate_errors("get credentials for"):
            return self._credentials.current()

    def _secrets(self) -> list[str]:
        return super()._secrets() + self._credentials.secrets()

    def _new_connection(self, session: Session) -> DBConnection:
        return LanceNamespaceDBConnection(self._catalog, session=session)

    def open(self, *, fresh: bool = False) -> Any:
        try:
            return super().open(fresh=fresh)
        except TableNotFoundError:
            return None
        except Exception:
            if self.version_token() is None:  # A drop or a create was cut short.
                return None
            raise

    def drop(self) -> None:
        """Old manifests go first, then the newest, then the data: the table is whole or gone."""
        manifests = sorted(self._bucket.sizes(self._versions))
        everything = list(self._bucket.sizes(self._folder))
        for paths in (manifests[1:], manifests[:1], everything):
            if paths:
                self._bucket.delete(paths)

    def version_token(self) -> VersionToken | None:
        """One request: manifests are named so that the newest is listed first."""
        with self.translate_errors("reach"):
            first = self._bucket.first(self._versions)
        if first is None:
            return None
        path, tag = first
        version = version_of(path.rpartition("/")[2])
        return None if version is None else VersionToken(version, tag.strip('"'))

    def fingerprint(self, version: int) -> object:
        with self.translate_errors("reach"), contextlib.suppress(FileNotFoundError):
            return self._bucket.tag(f"{self._versions}/{manifest_name(version)}").strip('"')
        return None

    @contextlib.contextmanager
    def translate_errors(self, doing: str) -> Iterator[None]:
        """Every step of a write passes through here, so none starts once the lease is lost."""
        self._keys()  # If they cannot be had, this says why more plainly than either client would.
        with super().translate_errors(doing):
            if self._holder == threading.get_ident() and not self._lease.is_held():
                raise StorageError(
                    f"Could not {doing} {self}: this writer stalled, and another has taken over "
                    "its lock. Try again."
                )
            yield

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with self._thread_lock, contextlib.ExitStack() as stack:
            with self.translate_errors("write to"):
                self._probe()
                stack.enter_context(self._lease.held(self._fence))
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = 0

    def _probe(self) -> None:
        self._probed = self._probed or honours_conditions(self._bucket, f".{self.name}.probe")
        if not self._probed:
            raise StorageError(
                f"Could not write to {self}: this store does not honour conditional writes "
                "(If-None-Match and If-Match), so writers would overwrite each other's commits. "
                "It can still be read."
            )

    def _fence(self) -> None:
        """Make a commit that the last holder has under way fail, should it be alive after all.

        LanceDB replays a commit over most that came between, but never over a restore. Restoring
        the newest version changes nothing else.
        """
        logger.warning("Taking over the lock of %s from a writer that has stopped.", self)
        lance = self.open(fresh=True)
        if lance is None:
            return
        newest = lance.version
        lance.restore(newest)
        if lance.version > newest + 1:  # That commit got in first, so it stays.
            lance.restore(lance.version - 1)

    def sync(self, version: int) -> None:
        """The store has already made it durable."""

    def entries(self) -> list[str]:
        return self._bucket.entries()

    def table_bytes(self) -> int:
        sizes = self._bucket.sizes(self._folder)
        return sum(size for path, size in sizes.items() if not path.startswith(self._derived))

    def files(self) -> dict[str, int]:
        sizes = self._bucket.sizes(self._derived)
        return {path.rpartition("/")[2]: size for path, size in sizes.items()}

    def read_file(self, name: str) -> IO[bytes]:
        path = f"{self._derived}/{name}"
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
            for start in range(0, self._bucket.size(path), _PART_BYTES):
                file.write(self._bucket.get_range(path, start, _PART_BYTES))
            file.seek(0)
            stack.pop_all()
        return file

    @contextlib.contextmanager
    def write_file(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as file:
            yield file
            self._bucket.put(f"{self._derived}/{name}", file)

    def delete_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._bucket.delete(f"{self._derived}/{name}")
