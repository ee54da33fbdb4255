"""Chooses the backend that an address names."""

import os
import re
from collections.abc import Mapping

from colplug.storage.backends.base import Backend
from colplug.storage.backends.local import LocalBackend
from colplug.storage.backends.memory import MemoryBackend

IN_MEMORY = (None, "memory://", ":memory:")


def locate(
    uri: str | os.PathLike[str] | None, name: str, options: Mapping[str, str] | None
) -> Backend:
    """The backend that a user's arguments name."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-][\w.-]{0,199}", name, re.ASCII):
        raise ValueError(
            f"{name!r} cannot name a collection. Use up to 200 letters, digits, '_', '-' and '.'."
        )
    if uri in IN_MEMORY:
        return MemoryBackend(name)
    if not isinstance(uri, str | os.PathLike) or not os.fspath(uri).strip():
        given = repr(uri) if isinstance(uri, str) else f"a {type(uri).__name__}"
        raise ValueError(f"uri must be a folder, an s3:// address or None, not {given}.")
    if re.match(r"s3:[/\\](?!/)|\s+s3://", os.fspath(uri), re.IGNORECASE):  # As `Path` leaves it.
        raise ValueError("An address in a bucket must be a string that starts with s3://.")
    scheme = re.match(r"(\w[\w+-]+)://", os.fspath(uri))
    if scheme and scheme[1] != "file":
        from colplug.storage.backends.s3 import S3Backend

        return S3Backend(os.fspath(uri), name, options)
    return LocalBackend(uri, name)
