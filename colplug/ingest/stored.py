"""What a collection holds of each file, and which of those files are gone or have moved."""

import collections
import contextlib
import os
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from colplug.ingest import versions
from colplug.ingest.blocks import NotADocumentError
from colplug.ingest.documents import naming_faults
from colplug.ingest.finding import Found
from colplug.ingest.formats import format_of
from colplug.ingest.options import Options
from colplug.ingest.readers.records import Records, read_json
from colplug.ingest.text_files import composed, read_text
from colplug.ingest.versions import Version
from colplug.passages import Passage, Source

type Sources = dict[str, Source]  # Of one file: itself, or its records.


class Store(Protocol):
    """The part of `Collection` that indexing files needs."""

    @property
    def is_scoped(self) -> bool: ...

    @property
    def is_visual(self) -> bool: ...

    def sources(self) -> dict[str, Source]: ...

    def get(self, ids: Iterable[str]) -> list[Passage]: ...

    def add_passages(self, passages: Iterable[Passage]) -> list[str]: ...

    def replace(self, sources: Iterable[tuple[str, Iterable[Passage]]]) -> list[str]: ...


def by_file(store: Store, sources: Mapping[str, Source]) -> dict[str, Sources]:
    """The sources that were read from files, under each file's URL."""
    files: dict[str, Sources] = collections.defaultdict(dict)
    for name, source in sources.items():
        if not name.startswith("file:"):
            continue
        hashes = [source.hash]
        if source.hash is None:  # A stopped run leaves passages of two versions.
            hashes = [passage.source_hash for passage in store.get(source.ids[-1:])]
        if any(each and each.startswith(versions.PREFIX) for each in hashes):
            files[name.partition("#")[0]][name] = source
    return dict(files)


def whole_version(source: Source | None) -> Version | None:
    """The version of which the table has every passage, if there is one."""
    if source and (version := Version.parse(source.hash)) and version.passages == len(source.ids):
        return version
    return None


def path_of(url: str) -> Path:
    return Path(urllib.request.url2pathname(urllib.parse.urlparse(url).path))


def is_gone(path: Path) -> bool:
    """A file that merely cannot be reached is not gone."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def has_left(path: Path) -> bool:
    """Whether a file is gone, or is reached only by a link that stands where its folder was."""
    return is_gone(path) or Path(os.path.realpath(path.parent)) != path.parent


def is_watched(path: Path, found: Found, options: Options) -> bool:
    """Whether this run may remove the file's passages."""
    if options.prune == "folders":
        return any(map(path.is_relative_to, found.folders))
    return options.prune == "all"


def moved_files(
    store: Store, absent: Mapping[Path, Sources], new: Iterable[Path], options: Options
) -> set[Path]:
    """Those of the `absent` files that are now among the `new` ones, and the rest of their folder.

    A file has moved if it is gone, and a new one has its name and its content. Its folder has
    moved if that is gone too, and most of its files have moved. So a disk that is not mounted
    keeps its passages.
    """
    new_by_name = collections.defaultdict(list)
    for path in new:
        new_by_name[path.name].append(path)
    gone = [path for path in absent if path.name in new_by_name and has_left(path)]
    arrivals = {
        (name, fingerprint): path
        for name in {path.name for path in gone}
        for path in new_by_name[name]
        for fingerprint in _fingerprints_on_disk(path, options)
    }

    moved: set[Path] = set()
    votes: collections.Counter[Path] = collections.Counter()
    for old in gone:
        keys = ((old.name, each) for each in _stored_fingerprints(store, absent[old]))
        if arrival := next(filter(None, map(arrivals.get, keys)), None):
            moved.add(old)
            votes[_moved_folder(old, arrival)] += 1
    for folder, count in votes.items():
        if count > 1 and (is_gone(folder) or folder.resolve() != folder):
            inside = [path for path in absent if path.is_relative_to(folder)]
            if 2 * count > len(inside):
                moved.update(inside)
    return moved


def _moved_folder(old: Path, new: Path) -> Path:
    """The highest folder of `old` that is gone, and below which the two paths are the same."""
    folder = old.parent
    for other in new.parents:
        if folder.name != other.name or not is_gone(folder.parent):
            break
        folder = folder.parent
    return folder


def _fingerprints_on_disk(path: Path, options: Options) -> list[str]:
    """Digests of its bytes, of its first record, and of its text."""
    found = []
    kind = format_of(path.name)
    with contextlib.suppress(ValueError, NotADocumentError), naming_faults(path):
        if not os.path.isfile(path):  # noqa: PTH113  # Reading a pipe would never end.
            return []
        found.append(versions.content_digest(path))
        if kind in ("text", "markdown"):
            found.append(_text_digest([composed(read_text(path, options.encoding))]))
        elif kind in ("lines", "json"):
            records = Records(path, options) if kind == "lines" else read_json(path, options)
            if isinstance(records, Records) and (first := next(iter(records), None)):
                found += [first.digest, _text_digest([first.text])]
    return found


def _stored_fingerprints(store: Store, sources: Sources) -> Iterable[str]:
    for source in sources.values():
        if version := Version.parse(source.hash):
            yield version.content
        else:  # A hash that has only a digest covers the old path too, so the text must tell.
            yield _text_digest(passage.text for passage in store.get(source.ids))


def _text_digest(texts: Iterable[str]) -> str:
    return versions.digest("".join(word for text in texts for word in text.split()))
