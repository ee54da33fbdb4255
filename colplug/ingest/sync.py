"""Brings a collection into line with some files, and reads and encodes only what has changed."""

import itertools
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from colplug.encoding.encoder import reads_only_text
from colplug.ingest import documents, stored, versions
from colplug.ingest.blocks import Content, NotADocumentError
from colplug.ingest.documents import Document
from colplug.ingest.finding import Found, Paths, find
from colplug.ingest.formats import Format, format_of
from colplug.ingest.options import Options
from colplug.ingest.readers.records import Records, read_json
from colplug.ingest.report import FileReport
from colplug.ingest.saving import Saver
from colplug.ingest.stored import Sources, Store
from colplug.ingest.text_files import check_size
from colplug.ingest.versions import Version

KEPT_BYTES = 16_000_000  # A file whose changed records take more than this is read a second time.


def add_files(store: Store, paths: Paths, options: Options) -> FileReport:
    """Index the files, and log those that were left out."""
    options = for_model(options, store)
    report = sync(store, find(paths, images=bool(options.pages)), options)
    report.log()
    return report


def for_model(options: Options, store: Store) -> Options:
    """The options, with `pages` settled by the table's model."""
    if options.pages is False:
        return options
    if options.pages and not store.is_visual:
        raise reads_only_text("This collection's model")
    return options.model_copy(update={"pages": store.is_visual})


def sync(store: Store, found: Found, options: Options) -> FileReport:
    """A file that cannot be read is reported, and keeps the passages that it had."""
    sources = store.sources()
    absent = stored.by_file(store, sources)
    files = {path: absent.pop(path.as_uri(), {}) for path in found.files}
    missing = {stored.path_of(url): held for url, held in absent.items()}

    report = FileReport(unreadable=dict(found.problems), skipped=dict(found.skipped))
    for path in list(missing):
        # What the table holds stays current, even under a name that is not picked up by default.
        is_skipped = not found.skipped.keys().isdisjoint([path, *path.parents])
        if is_skipped and not stored.has_left(path):
            files[path] = missing.pop(path)
            report.skipped.pop(path, None)

    gone = {p for p in missing if stored.is_watched(p, found, options) and stored.is_gone(p)}
    if options.prune == "folders":
        elsewhere = {path: held for path, held in missing.items() if path not in gone}
        new = (path for path, held in files.items() if not held)
        gone |= stored.moved_files(store, elsewhere, new, options)

    scanner = _Scanner(options, found.named, report)
    saver = Saver(store, sources, {name for path in gone for name in missing[path]}, options)
    saver.save(
        document
        for path in _with_progress(files)
        for document in scanner.changes(path, files[path])
    )

    # Removals come last, so that a renamed file's vectors are still there to be copied.
    read = {*report.indexed, *report.unchanged}
    for link, name in found.repeats.items():
        if link in missing and name in read and stored.is_watched(link, found, options):
            gone.add(link)
    report.removed = sorted(gone)
    saver.remove([*scanner.dropped, *(name for path in gone for name in missing[path])])
    return report


def _with_progress(paths: dict[Path, Sources]) -> Iterable[Path]:
    """A bar only where a person watches. Even a disabled one starts a thread."""
    if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        return tqdm(paths, unit=" files", delay=1, leave=False)
    return paths


class _Scanner:
    """Compares each file with what the table holds of it, and reports what it finds."""

    def __init__(self, options: Options, named: set[Path], report: FileReport) -> None:
        self._options = options
        self._options_digest = versions.options_digest(options)
        self._named = named
        self._report = report
        self.dropped: list[str] = []  # Sources that their files no longer have.

    def changes(self, path: Path, held: Sources) -> Iterator[Document]:
        """The file's documents that must be written. None comes unless all of it can be read."""
        try:
            with documents.naming_faults(path):
                changed, current = self._read(path, held)
                count = 0
                for document in changed:
                    count += 1
                    yield document
        except NotADocumentError as error:
            if path in self._named:
                self._report.unreadable[path] = f"{path}: {error}."
            else:
                self._report.skipped[path] = str(error)
            return
        except ValueError as error:
            self._report.unreadable[path] = str(error)
            return
        dropped = held.keys() - current
        self.dropped += dropped
        if count or dropped:
            self._report.indexed.append(path)
        elif current:
            self._report.unchanged.append(path)
        else:
            self._report.skipped[path] = "it has no text"

    def _read(self, path: Path, held: Sources) -> tuple[Iterable[Document], set[str]]:
        """The changed documents, and the sources of all."""
        kind = format_of(path.name) or "text"
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would never end.
            raise ValueError(f"{path}: it is not a regular file.")
        if kind == "lines":
            return self._read_records(path, kind, Records(path, self._options), held)

        url = path.as_uri()
        old = self._held_version(held, url)
        if old and old.status == versions.status_of(status):
            return [], {url}
        check_size(path, status.st_size)
        trusted_status = versions.status_of(status) if versions.is_settled(status) else ""
        version = Version(versions.content_digest(path), self._options_digest, trusted_status)
        if old and old.content == version.content:
            return [], {url}

        json_content = read_json(path, self._options) if kind == "json" else None
        if isinstance(json_content, Records):
            return self._read_records(path, kind, json_content, held)
        return self._read_document(path, kind, json_content, version)

    def _read_document(
        self, path: Path, kind: Format, content: Content | None, version: Version
    ) -> tuple[Iterable[Document], set[str]]:
        wary = path not in self._named
        content, parts = documents.read_parts(path, kind, self._options, wary=wary, content=content)
        if content.omitted:
            self._report.incomplete[path] = content.omitted
        if not parts:
            return [], set()
        document = documents.file_document(path, content.title, parts, version, self._options)
        return [document], {document.source}

    def _read_records(
        self, path: Path, kind: Format, records: Records, held: Sources
    ) -> tuple[Iterable[Document], set[str]]:
        current: set[str] = set()

        def changed() -> Iterator[Document]:
            for record in records:
                source = documents.record_source(path, record)
                current.add(source)
                old = self._held_version(held, source)
                if not old or old.content != record.digest:
                    version = Version(record.digest, self._options_digest)
                    yield documents.record_document(path, record, version, self._options)

        kept: list[Document] = []
        size = 0
        for document in changed():
            if kind == "json" and path not in self._named:
                documents.refuse_secrets(document)
            size += document.size
            if size <= KEPT_BYTES:
                kept.append(document)
        if records.omitted:
            self._report.incomplete[path] = records.omitted
        rest = itertools.islice(changed(), len(kept), None) if size > KEPT_BYTES else []
        return itertools.chain(kept, rest), current

    def _held_version(self, held: Sources, source: str) -> Version | None:
        """What the table holds of a source, if that is whole and was made with these options."""
        version = stored.whole_version(held.get(source))
        return version if version and version.options == self._options_digest else None
