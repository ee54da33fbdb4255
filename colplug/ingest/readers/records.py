"""Reads JSON Lines and JSON arrays, in which each object is a document with its own metadata."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from colplug.ingest.blocks import Content, NotADocumentError, Row, Table, one_line
from colplug.ingest.options import Options
from colplug.ingest.text_files import composed, not_json, parse_records, read_records, read_text
from colplug.ingest.versions import digest

_TEXT_KEYS = ("text", "content", "contents", "page_content")
_MOST_COLUMNS = 1_000

Objects = Iterable[tuple[str, dict[str, Any]]]  # Each after where it is, such as "line 3".


class Record(NamedTuple):
    """One JSON object, which is a document of its own."""

    key: str  # What its passages' ids start with, unless another source has those.
    text: str
    title: str | None
    metadata: dict[str, Any]
    digest: str  # Of the text and the metadata.
    where: str  # For messages.


class Records:
    """A file's records. They can be read again, so that a large file need not stay in memory."""

    def __init__(self, path: Path, options: Options, objects: Objects | None = None) -> None:
        self._path = path
        self._options = options
        self._objects = objects
        self._name = os.fsencode(path.name).decode(errors="replace")
        self.omitted: str | None = None  # Set once all have been read.

    def __iter__(self) -> Iterator[Record]:
        """Those that have any text, each once. One id on two different records is an error."""
        objects = self._objects
        if objects is None:
            objects = _by_line(read_records(self._path, self._options.encoding))
        seen: dict[str, tuple[str, str]] = {}  # By key: the digest, and where it is.
        blank: list[str] = []
        for where, fields in objects:
            record = self._record(dict(fields), f"{self._path}, {where}")
            key = record.key
            if not record.text:
                blank.append(where)
            if key not in seen:
                seen[key] = record.digest, where
                if record.text:
                    yield record
            elif seen[key][0] != record.digest:
                raise ValueError(
                    f"{record.where}: the id {record.key!r} is also that of {seen[key][1]}."
                )
        if blank:
            self.omitted = (
                f"skipped {len(blank)} record(s) with no text or title, the first on {blank[0]}."
            )

    def _record(self, fields: dict[str, Any], where: str) -> Record:
        text = composed(self._pop_text(fields, where).strip())
        given = fields.get("id", fields.get("_id"))
        if isinstance(given, dict) and list(given) == ["$oid"]:  # As MongoDB exports them.
            given = given["$oid"]
        if not isinstance(given, str | int | float | None):
            raise ValueError(f"{where}: the id must be a string or a number.")
        if isinstance(given, float) and given.is_integer():  # As data frames write them.
            given = int(given)
        nested = fields.pop("metadata") if isinstance(fields.get("metadata"), dict) else {}
        metadata = nested | fields

        content = digest(text, metadata)
        key = "" if given is None else str(given).strip()
        title = metadata["title"] if isinstance(metadata.get("title"), str) else None
        if not text:
            text = composed((title or "").strip())
            title = None
        return Record(key or f"{self._name}#{content[:12]}", text, title, metadata, content, where)

    def _pop_text(self, fields: dict[str, Any], where: str) -> str:
        keys = _text_keys(self._options)
        present = [key for key in keys if key in fields]
        key = keys[0]
        text: object = None
        for key in present:  # An export can have several of these, with all but one blank.
            value = fields.pop(key)
            text = "" if value is None else value
            if not isinstance(text, str) or text.strip():
                break
        if not isinstance(text, str):
            raise ValueError(
                f'{where}: expected a string under "{key}". '
                "Name the key that holds the text with --text-key."
            )
        return text


def read_json(path: Path, options: Options) -> Records | Content:
    """An array's records, or if they have no key for a text, one table with a row for each."""
    text = read_text(path, options.encoding)
    if not text.strip():
        return Content([])
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise not_json(path, error.lineno, error) from None
        objects = list(_by_line(parse_records(text, path)))  # JSON Lines under another name.
    else:
        items = enumerate(_array_in(value, options), 1)
        objects = [(f"item {number}", _as_object(item, options)) for number, item in items]

    if any(_has_text(fields, options) for _, fields in objects):
        return Records(path, options, objects)
    columns = list(dict.fromkeys(key for _, fields in objects for key in fields))
    if len(columns) > _MOST_COLUMNS:
        raise NotADocumentError(f"its objects have no text, and over {_MOST_COLUMNS:,} keys")
    rows = (Row([_cell(fields.get(key)) for key in columns]) for _, fields in objects)
    return Content([Table(list(map(one_line, columns)), rows)] if columns else [], path.stem)


def _array_in(value: Any, options: Options) -> list[Any]:
    """The array itself, or the one that an object wraps, as in {"data": [...]}."""
    if isinstance(value, list) and all(isinstance(item, dict | str | None) for item in value):
        return [item for item in value if item is not None]
    if isinstance(value, dict):
        if _has_text(value, options):
            return [value]
        arrays = [
            array
            for array in value.values()
            if isinstance(array, list) and array and all(isinstance(x, dict) for x in array)
        ]
        if len(arrays) == 1 and (len(value) == 1 or _has_text(arrays[0][0], options)):
            return arrays[0]
    raise NotADocumentError("it is JSON, but not an array of objects or texts")


def _as_object(item: dict[str, Any] | str, options: Options) -> dict[str, Any]:
    return {_text_keys(options)[0]: item} if isinstance(item, str) else item


def _by_line(records: Iterable[tuple[int, dict[str, Any]]]) -> Objects:
    return ((f"line {number}", fields) for number, fields in records)


def _text_keys(options: Options) -> tuple[str, ...]:
    return (options.text_key,) if options.text_key else _TEXT_KEYS


def _has_text(fields: dict[str, Any], options: Options) -> bool:
    return any(isinstance(fields.get(key), str) for key in _text_keys(options))


def _cell(value: object) -> str:
    if value is None:
        return ""
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
