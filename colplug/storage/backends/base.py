"""Where a table lives. A place supplies what LanceDB lacks: a writers' lock, and derived files."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

import pyarrow as pa

from colplug.errors import ColplugError, StorageError

if TYPE_CHECKING:
    from lancedb import DBConnection

DERIVED = "_colplug"  # A folder inside the table's, which LanceDB leaves alone.
_CACHE_BYTES = 128 << 20  # For each of LanceDB's two caches, which by default take gigabytes.
_SECRET_OPTION = re.compile("access_key|secret|token|customer_key")
_SECRET_TEXT = re.compile(  # What a role or a proxy's address adds, which no option names.
    r"(://(?=[^/\s]*@)|security-token:|Credential=|<AWSAccessKeyId>|<Token-0>|Bytes>(?=\w\w ))"
    r"(?:(?:\w\w )+|[^\s<@]+)"
)
_S3_ANSWER = re.compile(r"<Code>(\w+)</Code>.*?<Message>([^<]*)</Message>", re.DOTALL)


class Backend(ABC):
    """One table's address."""

    sole_writer = True
    """Whether the lock is certain, so that files of unfinished commits can be removed."""

    def __init__(self, uri: str | None, name: str, options: Mapping[str, str] | None) -> None:
        self.uri, self.name = uri, name
        self._options = dict(options or {})
        self._connection: DBConnection | None = None

    def __repr__(self) -> str:
        return f"{self.name!r} in {self.uri or 'memory'}"

    def options(self) -> dict[str, str]:
        """What another process needs to reach the table. It holds the credentials."""
        return dict(self._options)

    def connect(self, *, fresh: bool = False) -> "DBConnection":
        """With `fresh`, forget what LanceDB has cached: it assumes that versions never repeat."""
        import lancedb

        if fresh or self._connection is None:
            session = lancedb.Session(_CACHE_BYTES, _CACHE_BYTES)
            self._connection = lancedb.connect(
                self.uri or "memory://", storage_options=self._options or None, session=session
            )
        return self._connection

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

    def drop(self) -> None:
        self.connect().drop_table(self.name)

    @contextlib.contextmanager
    def translate_errors(self, doing: str) -> Iterator[None]:
        """Turn the storage libraries' many errors into one, which holds no credentials."""
        try:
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
        """A store's answer can quote the request, with its key and token."""
        if answer := _S3_ANSWER.search(message):
            message = f"the store answered {answer[1]}: {answer[2]}"
        secrets = [v for key, v in self._options.items() if v and _SECRET_OPTION.search(key)]
        for secret in sorted(secrets, key=len, reverse=True):
            message = message.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return _SECRET_TEXT.sub(r"\1***", message.partition("\n\nDebug source:")[0])

    def entries(self) -> list[str]:
        """The names of the files and folders at the address, beside the table."""
        return []

    @abstractmethod
    def version_token(self) -> object:
        """A cheap fingerprint of the table's versions, to be taken before `open`."""

    def unchanged(self, state: object, version: int) -> bool:
        """Whether `version`, opened after `state` was taken, is still the newest."""
        return self.version_token() == state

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
    def read_file(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def write_file(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """The file appears whole or not at all."""

    @abstractmethod
    def delete_file(self, name: str) -> None:
        """A file that is already gone is no error."""
