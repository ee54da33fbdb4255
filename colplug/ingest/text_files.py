"""Reads users' files, however they were saved."""

import gzip
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

logger = logging.getLogger(__name__)

CODE_PAGE = "cp1252"
_ANY_BYTES = "latin-1"  # It never fails, so the decoder never goes on to guess.
_EMPTY = {b"", *("\ufeff".encode(f"utf-{form}") for form in ("8", "16le", "16be", "32le", "32be"))}


def read_text(path: Path, code_page: str = CODE_PAGE) -> str:
    """The text, with plain line feeds. A byte-order mark decides, then UTF-8, then `code_page`."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (OSError, EOFError, zlib.error):
        raise ValueError(f"{path}: it is not a whole gzip file.") from None
    if data in _EMPTY:  # The decoder takes no text for a failure.
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", code_page, _ANY_BYTES])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    if "\0" in text:
        raise ValueError(
            f"{path}: it has a NUL byte. Is it binary, or UTF-16 with no byte-order mark?"
        )
    if not encoding.startswith("utf"):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        remedy = f"Check line {line} and save it as UTF-8, or index it with the right --encoding."
        if encoding == _ANY_BYTES:
            raise ValueError(f"{path}: it is neither UTF-8 nor {code_page}. {remedy}")
        logger.warning("%s is not UTF-8, so it was read as %s. %s", path, encoding, remedy)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_records(path: Path, code_page: str = CODE_PAGE) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file, each with its line number."""
    for number, line in enumerate(read_text(path, code_page).split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # Files that were joined have several marks.
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path}, line {number}: it is not JSON ({error}).") from None
            if not isinstance(record, dict):
                raise ValueError(f"{path}, line {number}: expected a JSON object.")
            yield number, record
