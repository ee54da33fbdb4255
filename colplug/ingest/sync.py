"""Brings a collection into line with some files, and encodes only what has changed."""

import collections
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from colplug.collection import Collection
from colplug.ingest.documents import HASH_PREFIX, Document, Found, Reader
from colplug.passages import Passage, new_id
from colplug.storage.rows import Row

Prune = Literal["folders", "all", "none"]


@dataclass
class Report:
    problems: list[str]
    indexed: int = 0
    unchanged: int = 0
    removed: int = 0


def index(kb: Collection, found: Found, reader: Reader, prune: Prune) -> Report:
    """A file that cannot be read is reported, and keeps the passages that it had."""
    report = Report(list(found.problems))
    stored: dict[str, dict[str, str | None]] = collections.defaultdict(dict)  # Hashes, by file.
    owners: dict[str, str] = {}  # The source of each id.
    for name, source in kb.sources().items():
        owners |= dict.fromkeys(source.ids, name)
        if (source.hash or "").startswith(HASH_PREFIX):
            stored[name.partition("#")[0]][name] = source.hash

    changed: dict[str, list[Passage]] = {}
    gone: set[str] = set()
    read: set[Path] = set()
    for path in tqdm(found.files, "Reading", unit=" files", delay=1, leave=False, disable=None):
        old = stored.pop(path.as_uri(), {})
        try:
            documents = reader.documents(path)
            new = {
                document.source: _checked_passages(reader, document)
                for document in documents
                if old.get(document.source) != reader.hash(document)
            }
        except (OSError, ValueError) as error:
            named = f"{path}: {error.strerror}." if isinstance(error, OSError) else str(error)
            report.problems.append(named)
            continue
        read.add(path)
        dropped = old.keys() - {document.source for document in documents}
        changed.update(new)
        gone.update(dropped)
        report.indexed += bool(new or dropped)
        report.unchanged += not (new or dropped)

    for url, old in stored.items():
        path = Path(urllib.request.url2pathname(urllib.parse.urlparse(url).path))
        watched = prune == "all" or any(map(path.is_relative_to, found.folders))
        if prune != "none" and watched and (found.repeats.get(path) in read or _is_gone(path)):
            gone.update(old)
            report.removed += 1

    _make_ids_unique(kb, changed, owners, gone)
    # Removals come last, so that a renamed file's vectors are still there to be copied.
    kb.replace(changed | {source: [] for source in gone})
    return report


def _checked_passages(reader: Reader, document: Document) -> list[Passage]:
    """Checked now, since one passage that the table refuses would stop all the files."""
    try:
        passages = reader.passages(document)
        for passage in passages:
            Row.of(passage, "the record")
    except ValueError as error:
        raise ValueError(f"{document.where}: {error}") from None
    return passages


def _is_gone(path: Path) -> bool:
    """A file that merely cannot be reached is not gone."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _make_ids_unique(
    kb: Collection, changed: dict[str, list[Passage]], owners: dict[str, str], gone: set[str]
) -> None:
    """Two folders can hold a README.md, and two files a record 1. Neither may replace the other."""
    unowned = [p.id for passages in changed.values() for p in passages if p.id not in owners]
    owners = {key: source for key, source in owners.items() if source not in gone}
    owners |= {passage.id: "" for passage in kb.get(unowned)}
    for source, passages in changed.items():
        for i, passage in enumerate(passages):
            choices = passage.id, f"{source}#{i + 1}" if i else source, new_id()
            key = next(key for key in choices if owners.setdefault(key, source) == source)
            passages[i] = passage.model_copy(update={"id": key})
