"""A passage's `source_hash`, which lets a later run tell whether its file has changed."""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from colplug.ingest.options import Options
from colplug.storage import metadata

PREFIX = "colplug-index:"  # Tells the sources that were read from files from all others.
_READERS = 2  # Raise it when files that are already indexed should be read again.
_CLOCK_TICK_NS = 2_000_000_000  # The coarsest of any file system.


class Version(NamedTuple):
    """One state of a document, as it was read with some options."""

    content: str  # A digest of the file's bytes, or of the record.
    options: str
    status: str = ""  # While the file's `status_of` is this, its bytes need not be read.
    passages: int = 0  # If the table has fewer, a run was stopped.

    def __str__(self) -> str:
        return PREFIX + ":".join(map(str, self))

    @classmethod
    def parse(cls, source_hash: str | None) -> Version | None:
        """`None` for a hash that another program wrote, or that has only a digest."""
        if source_hash is None or not source_hash.startswith(PREFIX):
            return None
        match source_hash.removeprefix(PREFIX).split(":"):
            case [content, options, status, passages] if passages.isdecimal():
                return cls(content, options, status, int(passages))
        return None


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def options_digest(options: Options) -> str:
    shaping = options.model_dump(exclude={"prune", "metadata"})
    return digest(_READERS, shaping, metadata_digest(options))[:12]


def metadata_digest(options: Options) -> str:
    return digest(metadata.dump(dict(sorted(options.metadata.items())), "metadata"))


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def status_of(status: os.stat_result) -> str:
    """It changes with every write, even one that puts the old size and time back."""
    return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def is_settled(status: os.stat_result) -> bool:
    """A file that was written just now could be written again within the same tick of its clock."""
    return time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _CLOCK_TICK_NS
