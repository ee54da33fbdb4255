"""Reads a file as documents, and makes their passages. A JSON record is a document of its own."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from colplug.ingest import clutter
from colplug.ingest.blocks import Code, Content, NotADocumentError, one_line
from colplug.ingest.formats import Format, read_content
from colplug.ingest.options import Options
from colplug.ingest.pages import read_pages
from colplug.ingest.readers.markup import plain_blocks
from colplug.ingest.readers.records import Record
from colplug.ingest.splitting import Part, split_blocks
from colplug.ingest.text_files import composed
from colplug.ingest.versions import Version
from colplug.passages import Passage
from colplug.storage.rows import Row

logger = logging.getLogger(__name__)

HEADING_SEPARATOR = " > "
_LONGEST_TITLE = 500
# A record's metadata is copied into each of its passages, unless it is over both of these.
_COPIED_CHARACTERS = 4_000
_ALL_COPIES_CHARACTERS = 1_000_000


class Document(NamedTuple):
    """One source's passages. Their ids are not yet known to be free."""

    source: str  # The file's URL, and for a record "#" and its id.
    passages: list[Passage]
    size: int  # Roughly the bytes that they take in memory.


def readable(name: str | Path) -> str:
    """A name that can be stored, even if its bytes on disk are not Unicode."""
    return os.fsencode(name).decode(errors="replace")


@contextlib.contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Whatever a reader raises becomes a `ValueError` whose message starts with the path."""
    try:
        yield
    except KeyboardInterrupt, SystemExit, GeneratorExit, NotADocumentError:
        raise
    except BaseException as error:  # A panic in a library that is written in Rust is no Exception.
        if isinstance(error, ValueError) and str(error).startswith(str(path)):
            raise
        if isinstance(error, OSError) and error.strerror:
            cause = f"{error.strerror}."
        elif isinstance(error, ImportError):
            cause = str(error)
        elif isinstance(error, MemoryError | RecursionError):
            cause = "it is too large, or nested too deeply."
        else:
            cause = f"it is damaged, or not what its name says ({one_line(str(error))[:200]})."
        raise ValueError(f"{path}: {cause}") from error


def read_parts(
    path: Path, kind: Format, options: Options, *, wary: bool, content: Content | None = None
) -> tuple[Content, list[Part]]:
    """Read and split a file that is one document. If `wary`, refuse secrets and generated code."""
    if kind == "image" or (kind == "pdf" and options.pages):
        return read_pages(path, kind)
    content = content or read_content(path, kind, options)
    code = content.blocks[0] if kind == "code" else None
    if wary and isinstance(code, Code) and (reason := clutter.reason_in_code(code.text)):
        raise NotADocumentError(reason)
    parts = split_blocks(content.blocks, options)
    if wary and (reason := clutter.reason_in_text((part.text for part in parts), kind)):
        raise NotADocumentError(reason)
    return content, parts


def file_document(
    path: Path, title: str | None, parts: list[Part], version: Version, options: Options
) -> Document:
    source = path.as_uri()
    name = readable(path.name)
    shared = {"source": readable(path)}
    if title:
        title = shared["title"] = composed(title)[:_LONGEST_TITLE]
    source_hash = str(version._replace(passages=len(parts)))
    passages = []
    for position, part in enumerate(parts):
        text = composed(part.text)
        headings = [composed(heading) for heading in part.headings]
        citation = part.location._asdict() | {"heading": HEADING_SEPARATOR.join(headings)}
        metadata = shared | {key: value for key, value in citation.items() if value}
        passages.append(
            Passage(
                id=_passage_id(name, position),
                text=text,
                encoded_text=_in_context(text, title, headings),
                metadata=metadata | options.metadata,
                source=source,
                source_hash=source_hash,
                extras={"position": position},
                image=part.image,
                image_digest=part.image.digest if part.image else None,
            )
        )
    return _checked(source, passages, str(path))


def record_document(path: Path, record: Record, version: Version, options: Options) -> Document:
    source = record_source(path, record)
    parts = split_blocks(plain_blocks(record.text), options)
    metadata = {"source": readable(path)} | record.metadata
    later_metadata = _without_bulk(metadata, len(parts), record.where)
    title = record.title[:_LONGEST_TITLE] if record.title else None
    source_hash = str(version._replace(passages=len(parts)))
    passages = [
        Passage(
            id=_passage_id(record.key, position),
            text=part.text,
            encoded_text=f"{title}\n{part.text}" if title else None,
            metadata=(later_metadata if position else metadata) | options.metadata,
            source=source,
            source_hash=source_hash,
            extras={"position": position},
        )
        for position, part in enumerate(parts)
    ]
    return _checked(source, passages, record.where)


def refuse_secrets(record: Document) -> None:
    """For a record that was not asked for by name. Its other keys are stored too."""
    fields = (json.dumps(passage.metadata, default=str) for passage in record.passages[:1])
    if reason := clutter.reason_in_text(fields, "json"):
        raise NotADocumentError(reason)


def record_source(path: Path, record: Record) -> str:
    return f"{path.as_uri()}#{record.key}"


def _passage_id(key: str, position: int) -> str:
    return f"{key}#{position + 1}" if position else key


def _in_context(text: str, title: str | None, headings: list[str]) -> str | None:
    """The text under its title and headings, but for those that it opens with anyway."""
    names = list(dict.fromkeys(filter(None, [title, *headings])))
    opening = text[: sum(map(len, names)) + 20 * len(names)]
    shown = {one_line(line.strip("#* ")) for line in opening.split("\n")}
    context = HEADING_SEPARATOR.join(name for name in names if name not in shown)
    return f"{context}\n{text}" if context else None


def _without_bulk(metadata: dict[str, Any], copies: int, where: str) -> dict[str, Any]:
    """Without the largest values, such as a page's raw HTML, if their copies would fill memory."""
    if copies < 2:
        return metadata
    sizes = {key: len(json.dumps(value)) for key, value in metadata.items()}
    excess = sum(sizes.values()) - max(_COPIED_CHARACTERS, _ALL_COPIES_CHARACTERS // copies)
    kept = dict(metadata)
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess <= 0:
            break
        excess -= sizes[key]
        del kept[key]
    if dropped := ", ".join(map(repr, sorted(metadata.keys() - kept.keys()))):
        logger.warning("%s: only its first passage has the large key(s) %.200s.", where, dropped)
    return kept


def _checked(source: str, passages: list[Passage], where: str) -> Document:
    """Checked now, since one passage that the table refuses would stop all the files."""
    try:
        size = sum(Row.of(passage, "the document").size for passage in passages)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return Document(source, passages, size + sum(p.image.size for p in passages if p.image))
