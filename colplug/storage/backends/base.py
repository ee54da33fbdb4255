"""Where a table lives. A backend adds what LanceDB lacks: a writers' lock, and derived files."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa

from colplug.errors import ColplugError, StorageError
from colplug.storage.runtime import prepare_lancedb
from colplug.utils.locks import Busy, threading_epoch

if TYPE_CHECKING:
    from lancedb import DBConnection, Session

DERIVED = "_colplug"  # A folder inside the table's, which LanceDB leaves alone.
_CACHE_BYTES = 128 << 20  # For each of LanceDB's two caches, which by default take gigabytes.
_LAST_VERSION = 2**64 - 1
_MANIFEST = re.compile(r"(\d{20})\.manifest")
_SECRET_OPTION = re.compile("access_key|secret|token|customer_key")
_SECRET_TEXT = re.compile(  # What a role or a proxy's address adds, which no option names.
    r"(://(?=[^/\s]*@)|security-token:|Credential=|<AWSAccessKeyId>|<Token-0>|Bytes>(?=\w\w ))"
    r"(?:(?:\w\w )+|[^\s<@]+)"
)
_S3_ANSWER = re.compile(r"<Code>(\w+)</Code>.*?<Message>([^<]*)</Message>", re.DOTALL)


def manifest_name(version: int) -> str:
    """LanceDB names a version's manifest so that the newest sorts first."""
    return f"{_LAST_VERSION - version:020}.manifest"


def version_of(manifest: str) -> int | None:
    """The version that a file's name stands for, if it is a manifest's."""
    found = _MANIFEST.fullmatch(manifest)
    return _LAST_VERSION - int(found[1]) if found else None


class VersionToken(NamedTuple):
    """What is known of a table's newest version without opening it."""

    version: int
    fingerprint: object  # That version's: see `Backend.fingerprint`.
    activity: object = None  # Whatever else the backend has that changes with each commit.


class Backend(ABC):
    """One table's address, and what can be done there."""

    sole_writer = True
    """Whether the lock is certain, so that files of unfinished commits can be removed."""

    def __init__(self, uri: str | None, name: str, options: Mapping[str, str] | None) -> None:
        self.uri = uri
        self.name = name
        self._options = dict(options or {})
        self._connection: DBConnection | None = None
        self._epoch: object = None  # A forked child must not use its parent's connection.

    def __repr__(self) -> str:
        return f"{self.name!r} in {self.uri or 'memory'}"

    def location(self) -> str | None:
        """The address, in the one form that all its spellings have at this moment."""
        return self.uri

    def options(self) -> dict[str, str]:
        """What another process needs to reach the table. It can hold keys."""
        return dict(self._options)

    def connect(self, *, fresh: bool = False) -> DBConnection:
        """With `fresh`, forget what LanceDB has cached: it assumes that versions never repeat."""
        prepare_lancedb()
        import lancedb

        if fresh or self._connection is None or self._epoch != threading_epoch():
            self._connection = self._new_connection(lancedb.Session(_CACHE_BYTES, _CACHE_BYTES))
            self._epoch = threading_epoch()
        return self._connection

    def _new_connection(self, session: Session) -> DBConnection:
        import lancedb

        return lancedb.connect(self.uri or "memory://", session=session)

    def open(self, *, fresh: bool = False) -> Any:
        """A LanceDB table that stays at the newest version as of now, or `None`."""
        try:
            return self.connect(fresh=fresh).open_table(self.name)
        except ValueError as error:
            if "was not found" in str(error):
                return None
            raise

    def create(self, schema: pa.Schema) -> None:
        """Make the table. The caller holds the lock, and has seen that there is none."""
        self._create(self.name, schema)

    def _create(self, name: str, schema: pa.Schema) -> None:
        options = self._options | {"new_table_enable_stable_row_ids": "true"}
        self.connect().create_table(name, schema=schema, storage_options=options)

    @abstractmethod
    def drop(self) -> None:
        """Remove the table and its derived files. The caller holds the lock."""

    @contextlib.contextmanager
    def translate_errors(self, doing: str) -> Iterator[None]:
        """Turn the storage libraries' many errors into one, which holds no credentials.

        Every call to those libraries is made in such a block, so a fork or an exit waits for it.
        """
        try:
            with Busy():
                yield
        except ColplugError:
            raise
        except Exception as error:
            failure = StorageError(f"Could not {doing} {self}: {self.scrub(str(error))}")
            try:
                raise failure from (None if self._options else error)
            finally:
                failure.__context__ = None  # Error trackers read it even when it is suppressed.

    def scrub(self, message: str) -> str:
        """A message without credentials. A store's answer can quote the request's keys."""
        if answer := _S3_ANSWER.search(message):
            message = f"the store answered {answer[1]}: {answer[2]}"
        for secret in sorted(self._secrets(), key=len, reverse=True):
            message = message.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return _SECRET_TEXT.sub(r"\1***", message.partition("\n\nDebug source:")[0])

    def _secrets(self) -> list[str]:
        return [v for key, v in self._options.items() if v and _SECRET_OPTION.search(key)]

    def entries(self) -> list[str]:
        """The names of the files and folders at the address, beside the table."""
        return []

    @abstractmethod
    def version_token(self) -> VersionToken | None:
        """The newest version, or `None` if there is no table. Take it before `open`."""

    @abstractmethod
    def fingerprint(self, version: int) -> object:
        """What identifies a version's manifest, or `None` if that is gone.

        The number alone does not: a backup that is put in the table's stead repeats numbers.
        """

    def unchanged(self, token: VersionToken | None, version: int) -> bool:
        """Whether `version`, opened after `token` was taken, is still the newest."""
        return self.version_token() == token

    @abstractmethod
    def lock(self) -> contextlib.AbstractContextManager[object]:
        """Keeps out every other writer, in any thread or process. It is not re-entrant."""

    @abstractmethod
    def sync(self, version: int) -> None:
        """Called under the lock after each commit. Makes it durable."""

    @abstractmethod
    def table_bytes(self) -> int:
        """The size of the table's own files."""

    @abstractmethod
    def files(self) -> dict[str, int]:
        """The names and sizes of the derived files."""

    @abstractmethod
    def read_file(self, name: str) -> IO[bytes]:
        """A derived file, open for reading."""

    @abstractmethod
    def write_file(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A derived file to write to. It appears whole or not at all."""

    @abstractmethod
    def delete_file(self, name: str) -> None:
        """Remove a derived file. One that is already gone is no error."""
