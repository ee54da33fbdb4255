"""Reads text files, however they were saved, and refuses those that would not fit in memory."""

import contextlib
import gzip
import io
import json
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from colplug.ingest.options import CODE_PAGE
from colplug.limits import replace_surrogates

logger = logging.getLogger(__name__)

FILE_BYTES = 256_000_000  # Unpacked. JSON Lines is streamed, so there it bounds only a line.
BLOCK_BYTES = 32_000_000  # Of JSON Lines, decoded at a time.
_ANY_BYTES = "latin-1"  # It never fails, so the decoder never goes on to guess.
_EMPTY = {b"", *("\ufeff".encode(f"utf-{form}") for form in ("8", "16le", "16be", "32le", "32be"))}
_FILLED_LINE = re.compile(r"[^\s\ufeff].*")  # Files that were joined have several byte-order marks.


def check_size(path: Path, size: int) -> None:
    if size > FILE_BYTES:
        raise ValueError(f"{path}: unpacked, it is over the limit of {FILE_BYTES // 10**6} MB.")


def read_bytes(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    with _opened(path) as file:
        data = file.read(FILE_BYTES + 1) if isinstance(file, gzip.GzipFile) else file.read()
    check_size(path, len(data))
    return data


def read_text(path: Path, code_page: str = CODE_PAGE) -> str:
    return decode(read_bytes(path), path, code_page)


def decode(data: bytes, path: Path, code_page: str, first_line: int = 1) -> str:
    """The text, with plain line feeds. A byte-order mark decides, then UTF-8, then `code_page`."""
    from bs4.dammit import UnicodeDammit

    if data in _EMPTY:  # UnicodeDammit treats an empty result as a decoding failure.
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", code_page, _ANY_BYTES])
    text = decoded.unicode_markup or ""
    encoding = decoded.original_encoding or ""
    if "\0" in text:
        raise ValueError(
            f"{path}: it has a NUL byte. Is it binary, or UTF-16 with no byte-order mark?"
        )
    if not encoding.startswith("utf"):
        line = first_line + data.decode(errors="replace").partition("\ufffd")[0].count("\n")
        remedy = f"Check line {line} and save it as UTF-8, or index it with the right --encoding."
        if encoding == _ANY_BYTES:
            raise ValueError(f"{path}: it is neither UTF-8 nor {code_page}. {remedy}")
        logger.warning("%s is not UTF-8, so it was read as %s. %s", path, encoding, remedy)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def composed(text: str) -> str:
    """Valid Unicode, with accents composed, as keyboards type them."""
    return unicodedata.normalize("NFC", replace_surrogates(text))


def read_records(path: Path, code_page: str = CODE_PAGE) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file of any size, each with its line number."""
    first_line = 1
    with _opened(path) as file:
        while block := file.read(BLOCK_BYTES):
            rest = file.readline(FILE_BYTES + 1)
            if len(rest) > FILE_BYTES:
                raise ValueError(f"{path}: a line is over the limit of {FILE_BYTES // 10**6} MB.")
            text = decode(block + rest, path, code_page, first_line)
            yield from parse_records(text, path, first_line)
            first_line += text.count("\n")


def parse_records(
    text: str, path: Path, first_line: int = 1
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank."""
    number = first_line
    counted = 0
    for line in _FILLED_LINE.finditer(text):
        number += text.count("\n", counted, line.start())
        counted = line.end()
        if line[0].startswith("["):
            raise ValueError(
                f"{path}, line {number}: expected a JSON object, not an array. "
                "If the whole file is one array, give it a name that ends in .json."
            )
        try:
            record = json.loads(line[0].rstrip(), strict=False)
        except json.JSONDecodeError as error:
            raise not_json(path, number, error) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: it is not JSON ({error}).") from None
        if not isinstance(record, dict):
            raise ValueError(f"{path}, line {number}: expected a JSON object.")
        yield number, record


def not_json(path: Path, line: int, error: json.JSONDecodeError) -> ValueError:
    """The error to raise, with the file's line in place of the parser's own count."""
    return ValueError(f"{path}, line {line}: it is not JSON ({error.msg}, column {error.colno}).")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise ValueError(f"{path}: it is not a whole gzip file.") from None
