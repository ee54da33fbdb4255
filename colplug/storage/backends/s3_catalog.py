"""How LanceDB gets new keys for a table that is already open, even in the middle of a write.

Keys in a connection's options are fixed. Only those from a catalog, which LanceDB calls a
namespace, are asked for again. So a table in S3 is opened through a catalog in this process.
"""

import math
from collections.abc import Mapping
from typing import Any

from colplug.storage.backends.s3_credentials import Credentials


class Catalog:
    """The part of the Lance namespace protocol that opening and creating a table need."""

    def __init__(self, uri: str, options: Mapping[str, str], credentials: Credentials) -> None:
        self._uri = uri
        self._options = options
        self._credentials = credentials

    def namespace_id(self) -> str:
        return self._uri

    def describe_table(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Where a table is, and the options and keys that reach it."""
        (name,) = request["id"]
        keys = self._credentials.current()
        options = {**self._options, **keys.options()}
        if math.isfinite(keys.use_until):
            options["expires_at_millis"] = str(int(keys.use_until * 1000))
            options["refresh_offset_millis"] = "0"
        return {"location": f"{self._uri}/{name}.lance", "storage_options": options}

    declare_table = describe_table  # There is no list of tables to add one to.
