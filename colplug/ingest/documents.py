"""Finds files, and reads them as documents: a text file is one, and so is each JSON record."""

import hashlib
import json
import logging
import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from colplug.ingest.splitting import split
from colplug.ingest.text_files import read_records, read_text
from colplug.passages import Passage

logger = logging.getLogger(__name__)

HASH_PREFIX = "colplug-index:"  # Tells the sources that were read from files from all others.
_MARKDOWN, _RECORDS = (".md", ".markdown", ".mdx"), (".jsonl", ".ndjson", ".jsonl.gz")
SUFFIXES = (".txt", ".text", ".rst", *_MARKDOWN, *_RECORDS)
_TEXT_KEYS = ("text", "content", "contents", "page_content")


@dataclass
class Found:
    files: list[Path] = field(default_factory=list)  # Each is here under one name.
    repeats: dict[Path, Path] = field(default_factory=dict)  # Links, each with its name in files.
    folders: list[Path] = field(default_factory=list)
    others: set[Path] = field(default_factory=set)  # In those folders, of other formats.
    problems: list[str] = field(default_factory=list)


def find(paths: Iterable[Path]) -> Found:
    found = Found()
    for given in paths:
        path = Path(os.path.realpath(given.expanduser()))
        if path.is_dir():
            _walk(path, found)
        elif not path.exists():
            found.problems.append(f"{given}: there is no such file or folder.")
        elif _is_known(given):
            found.files.append(given.expanduser().parent.resolve() / given.name)
        else:
            found.problems.append(
                f"{given}: only {', '.join(SUFFIXES)} files are read. "
                "For other formats, use a LangChain or LlamaIndex loader."
            )
    # A link goes by its own path, so that removing it is seen, unless its file is here anyway.
    names: dict[str, Path] = {}
    for path in sorted(found.files, key=os.path.islink):
        if (name := names.setdefault(os.path.realpath(path), path)) != path:
            found.repeats[path] = name
    found.files = list(names.values())
    return found


def _walk(top: Path, found: Found) -> None:
    def failed(error: OSError) -> None:
        found.problems.append(f"{error.filename}: {error.strerror}.")

    found.folders.append(top)
    for folder, below, names in os.walk(top, onerror=failed):
        below[:] = sorted(name for name in below if not _is_skipped(Path(folder, name)))
        for name in sorted(name for name in names if not name.startswith(".")):
            if _is_known(path := Path(folder, name)):
                found.files.append(path)
            else:
                found.others.add(path)


def _is_known(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def _is_skipped(folder: Path) -> bool:
    """Hidden folders, LanceDB's tables and installed packages hold none of a user's documents."""
    named = folder.name.startswith(".") or folder.suffix == ".lance"
    return named or folder.name == "node_modules" or os.access(folder / "pyvenv.cfg", os.F_OK)


class Document(NamedTuple):
    source: str  # The file's URL, and for a record "#" and its id.
    key: str  # What its passages' ids start with, unless another source has those.
    text: str
    title: str | None
    metadata: dict[str, Any]
    where: str  # For messages.


@dataclass(frozen=True)
class Reader:
    chunk_size: int
    code_page: str
    text_key: str | None

    def documents(self, path: Path) -> list[Document]:
        """Those that have any text. A fault anywhere in the file raises an error that names it."""
        if not path.is_file():  # Reading a pipe would never end.
            raise ValueError(f"{path}: it is a broken link, or not a regular file.")
        shown = os.fsencode(path).decode(errors="replace")
        name = Path(shown).name
        if not name.lower().endswith(_RECORDS):
            lines = read_text(path, self.code_page).split("\n")
            text = _clean("\n".join(line.rstrip() for line in lines))
            whole = Document(path.as_uri(), name, text, None, {"source": shown}, shown)
            return [whole] if text else []
        documents: dict[str, Document] = {}
        blank: list[int] = []
        for number, record in read_records(path, self.code_page):
            where = f"{shown}, line {number}"
            key, text, metadata = self._parts(record, where)
            key = key or f"{name}#{_digest(text, metadata)[:12]}"
            title = metadata["title"] if isinstance(metadata.get("title"), str) else None
            if not text:
                text, title = _clean(title or ""), None
            if not text:
                blank.append(number)
            metadata.setdefault("source", shown)
            new = Document(f"{path.as_uri()}#{key}", key, text, title, metadata, where)
            old = documents.setdefault(key, new)
            if (old.text, old.metadata) != (text, metadata):
                raise ValueError(f"{where}: the id {key!r} is also that of {old.where}.")
        if blank:
            message = "%s: skipped %d record(s) with no text or title, the first on line %d."
            logger.warning(message, shown, len(blank), blank[0])
        return [document for document in documents.values() if document.text]

    def _parts(self, record: dict[str, Any], where: str) -> tuple[str, str, dict[str, Any]]:
        """A record's id, text and metadata."""
        keys = [self.text_key] if self.text_key else _TEXT_KEYS
        present = [key for key in keys if key in record]
        key, text = keys[0], ""
        for key in present:  # An export can have several of these, with all but one blank.
            value = record.pop(key)
            if not isinstance(text := "" if value is None else value, str) or text.strip():
                break
        if not present or not isinstance(text, str):
            raise ValueError(
                f'{where}: expected a string under "{key}". '
                "Name the key that holds the text with --text-key."
            )
        given = record.get("id", record.get("_id"))
        if not isinstance(given, str | int | float | None):
            raise ValueError(f"{where}: the id must be a string or a number.")
        if isinstance(given, float) and given.is_integer():  # As data frames write them.
            given = int(given)
        nested = record.pop("metadata") if isinstance(record.get("metadata"), dict) else {}
        return "" if given is None else str(given).strip(), _clean(text), nested | record

    def hash(self, document: Document) -> str:
        return HASH_PREFIX + _digest(document.text, document.metadata, self.chunk_size)

    def passages(self, document: Document) -> list[Passage]:
        markdown = document.source.lower().endswith(_MARKDOWN)
        texts = split(document.text, self.chunk_size, markdown=markdown)
        version = self.hash(document)
        return [
            Passage(
                id=f"{document.key}#{number}" if number > 1 else document.key,
                text=text,
                encoded_text=f"{document.title}\n{text}" if document.title else None,
                metadata=document.metadata,
                source=document.source,
                source_hash=version,
            )
            for number, text in enumerate(texts, 1)
        ]


def _clean(text: str) -> str:
    """Accents are composed, as keyboards type them, so that BM25 finds the words."""
    return unicodedata.normalize("NFC", text.strip())


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
