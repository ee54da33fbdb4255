"""Writes documents as they are read, under ids that nothing else has."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from colplug.ingest import versions
from colplug.ingest.documents import Document
from colplug.ingest.options import Options
from colplug.ingest.stored import Store
from colplug.passages import Passage, Source, new_id

LARGE_CHARACTERS = 250_000  # A document with more is saved in steps, so that a stopped run resumes.
LARGE_IMAGES = 16  # Likewise.
_LOOKUP_BYTES = 500_000  # The ids of passages of this total size are looked up at a time.
_FOREIGN = ""  # The owner of an id whose passage has no source.


class Saver:
    """Saves one run's documents.

    Args:
        sources: All that the table held when the run began.
        leaving: Sources that the run will remove. Their ids are free.
    """

    def __init__(
        self, store: Store, sources: Mapping[str, Source], leaving: set[str], options: Options
    ) -> None:
        self._store = store
        self._sources = sources
        self._leaving = leaving
        self._owners = {key: name for name, source in sources.items() for key in source.ids}
        self._displaced: dict[str, dict[str, str]] = {}  # By source: the id wanted, for each given.
        # A view cannot see which ids are taken outside it, so its own get a mark.
        self._view_mark = versions.metadata_digest(options) if store.is_scoped else None

    def save(self, documents: Iterable[Document]) -> None:
        runs = itertools.groupby(self._with_free_ids(documents), lambda d: _is_large(d.passages))
        for is_large, run in runs:
            if is_large:
                for document in run:
                    self._save_in_steps(document)
            else:
                self._store.replace((document.source, document.passages) for document in run)

    def remove(self, sources: list[str]) -> None:
        """Delete these sources. A record that has moved from one of them gets its id back."""
        if not sources:
            return
        self._store.replace((source, []) for source in sources)
        self._leaving.update(sources)
        self._store.replace(
            (source, [self._with_own_id(p, wanted) for p in self._store.get(list(wanted))])
            for source, wanted in self._displaced.items()
            if all(self._is_free(key, source) for key in wanted.values())
        )

    def _with_own_id(self, passage: Passage, wanted: Mapping[str, str]) -> Passage:
        self._owners[wanted[passage.id]] = passage.source or _FOREIGN
        return passage.model_copy(update={"id": wanted[passage.id]})

    def _save_in_steps(self, document: Document) -> None:
        source, passages, _ = document
        held = self._sources.get(source)
        if held is None or held.hash == passages[0].source_hash:
            self._store.add_passages(passages)  # It commits as it goes, and there is none to lose.
            return
        # The old passages stay until one commit replaces them. The new text is first added beside
        # them, so that this commit finds its vectors and has nothing left to encode.
        encoded = set(map(_what_is_encoded, self._store.get(held.ids)))
        new = [passage for passage in passages if _what_is_encoded(passage) not in encoded]
        if _is_large(new):
            self._store.add_passages([p.model_copy(update={"id": new_id()}) for p in new])
        self._store.replace([(source, passages)])

    def _with_free_ids(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Two folders can hold a README.md, and two files a record 1. Both must be kept."""
        for group in _groups(documents):
            wanted = (passage.id for document in group for passage in document.passages)
            unowned = [key for key in wanted if key not in self._owners]
            self._owners |= {passage.id: _FOREIGN for passage in self._store.get(unowned)}
            for source, passages, size in group:
                placed = [self._with_free_id(source, passage) for passage in passages]
                if placed[0].id != passages[0].id and not self._view_mark:
                    pairs = zip(placed, passages, strict=True)
                    self._displaced[source] = {given.id: own.id for given, own in pairs}
                yield Document(source, placed, size)

    def _with_free_id(self, source: str, passage: Passage) -> Passage:
        position = passage.extras["position"]
        choices = [passage.id, f"{source}#{position + 1}" if position else source]
        if self._view_mark:
            choices = [f"{passage.id}@{versions.digest(source, self._view_mark)[:8]}"]
        key = next((key for key in choices if self._is_free(key, source)), None) or new_id()
        self._owners[key] = source
        return passage if key == passage.id else passage.model_copy(update={"id": key})

    def _is_free(self, key: str, source: str) -> bool:
        owner = self._owners.get(key, source)
        return owner == source or owner in self._leaving


def _is_large(passages: list[Passage]) -> bool:
    if sum(passage.has_image for passage in passages) > LARGE_IMAGES:
        return True
    return sum(len(passage.text) for passage in passages) > LARGE_CHARACTERS


def _what_is_encoded(passage: Passage) -> str:
    return passage.image_digest or passage.text_to_encode


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    group: list[Document] = []
    size = 0
    for document in documents:
        group.append(document)
        size += document.size
        if size >= _LOOKUP_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group
