"""Checks what users add, and groups it into the batches that are committed.

A list is checked whole, before any of it is written. A stream is checked as it is read.
"""

import functools
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from colplug import limits
from colplug.images.inputs import ImageLike, checked_image
from colplug.images.stored import ImageShelf, StoredImage
from colplug.passages import Passage, new_id
from colplug.quantization.codec import Packed
from colplug.storage import metadata
from colplug.storage.rows import Row
from colplug.utils import foreign
from colplug.utils.arrays import Array

_BATCH_CHARACTERS = 250_000  # Of text to encode: the most work that a crash can lose.
_BATCH_VECTORS = 250_000
_BATCH_IMAGES = 16  # To encode.
_BATCH_BYTES = 16 << 20
_END = object()

type Sources = Mapping[str, Iterable[Passage]] | Iterable[tuple[str, Iterable[Passage]]]


class Item(NamedTuple):
    """A checked passage on its way into the table."""

    row: Row
    vectors: Array | Packed | None  # None if the text or the image is to be encoded.
    image: StoredImage | None = None  # None also if the row keeps an image that the table has.


class Batch(NamedTuple):
    """What is committed together."""

    items: list[Item]
    replaced: list[str]  # Sources whose other passages are deleted.


class _SeenIds:
    """Refuses one id on different passages of a call, as all but one of them would be lost.

    It keeps a 64-bit hash for each id, and none of the passage.
    """

    def __init__(self) -> None:
        self._hashes: dict[str, int] = {}

    def add(self, row: Row, vectors: Array | None = None) -> None:
        content = _content_hash(row, vectors)
        if self._hashes.setdefault(row.id, content) != content:
            of_source = "" if row.source is None else f", one of them in {row.source!r}"
            raise ValueError(
                f"The id {row.id!r} is given to different passages{of_source}, and only one could "
                "be kept. Give each passage an id of its own, or leave the ids out."
            )

    def forget(self, ids: Iterable[str]) -> None:
        for passage_id in ids:
            self._hashes.pop(passage_id, None)


def _content_hash(row: Row, vectors: Array | None) -> int:
    """Equal for exact repeats, within one process."""
    checksum = None
    if vectors is not None:
        checksum = zlib.crc32(np.ascontiguousarray(vectors, np.float32).ravel().data)
    dicts = map(metadata.with_sorted_keys, (row.metadata, row.extras))
    texts = row.text, row.encoded_text, row.source, row.source_hash
    return hash((*texts, row.image_digest, *dicts, checksum))


def passages_of(
    texts: Iterable[str],
    ids: Iterable[str | None] | None,
    metadatas: Iterable[Mapping[str, Any] | None] | None,
) -> Iterable[Passage]:
    """Unchecked passages: a list if `texts` is one, so that all can be checked at once."""
    given = _zip(limits.check_many(texts, "texts"), "texts", ids=ids, metadatas=metadatas)
    return _collected(itertools.starmap(_unchecked, given), texts, metadatas)


def like[T](original: Iterable[object], derived: Iterable[T]) -> Iterable[T]:
    """`derived` as a list if `original` is one, so that it can still be checked whole."""
    return list(derived) if isinstance(original, Sized) else derived


def _collected(
    passages: Iterable[Passage], contents: Iterable[object], metadatas: Iterable[object] | None
) -> Iterable[Passage]:
    is_metadata_streamed = isinstance(contents, Sized) and not isinstance(metadatas, Sized | None)
    return like(contents, detached(passages) if is_metadata_streamed else passages)


def image_passages_of(
    images: Iterable[ImageLike],
    texts: Iterable[str] | None,
    ids: Iterable[str | None] | None,
    metadatas: Iterable[Mapping[str, Any] | None] | None,
) -> Iterable[Passage]:
    """`passages_of` for images. One that is given by its path has that as its `source` key."""

    def passage_of(image: Any, text: Any, passage_id: Any, fields: Any) -> Passage:
        if image is None:
            raise TypeError("An image must be a path, bytes or a PIL image, not None.")
        passage = _unchecked("" if foreign.is_missing(text) else text, passage_id, fields)
        changes = {"image": image}
        if isinstance(image, str | os.PathLike) and isinstance(passage.metadata, Mapping):
            source = os.fsencode(image).decode(errors="replace")
            changes["metadata"] = {"source": source, **passage.metadata}
        return passage.model_copy(update=changes)

    limits.check_many(images, "images")
    given = _zip(images, "images", texts=texts, ids=ids, metadatas=metadatas)
    return _collected(itertools.starmap(passage_of, given), images, metadatas)


def _unchecked(text: Any, passage_id: Any, fields: Any) -> Passage:
    return Passage.model_construct(
        id=new_id() if foreign.is_missing(passage_id) else foreign.plain_scalar(passage_id),
        text=foreign.plain_scalar(text),
        metadata={} if foreign.is_missing(fields) else fields,
        extras={},
    )


def detached(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Each with metadata of its own, as a generator may fill one dict again and again."""
    for i, passage in enumerate(passages):
        saved = metadata.dump(passage.metadata, f"The metadata of passage {i}")
        yield passage.model_copy(update={"metadata": metadata.load(saved)})


def check_passages(passages: Iterable[Passage]) -> None:
    """Raise what adding these in one call would, for a caller that adds them in several."""
    seen = _SeenIds()
    for item in _checked(passages):
        seen.add(item.row)


def items_of(
    passages: Iterable[Passage], vectors: Iterable[Any] | None, dimension: int | None
) -> Iterable[Item]:
    """Checked items: a list if the passages and their vectors are lists, and else a stream."""
    if not isinstance(passages, Sized):
        return _with_vectors(_checked(passages), vectors, dimension, streamed=True)
    items = list(shelved(_checked(passages), functools.cache(ImageShelf)))
    if isinstance(vectors, Sized | None):
        return list(_with_vectors(items, vectors, dimension, streamed=False))
    seen = _SeenIds()
    for item in items:  # Only the vectors are a stream, so the rest is checked now.
        seen.add(item.row)
    return _with_vectors(items, vectors, dimension, streamed=True)


def shelved(items: Iterable[Item], shelf: Callable[[], ImageShelf]) -> Iterator[Item]:
    """The items, with their images out of memory. Text alone makes no shelf."""
    for item in items:
        yield item._replace(image=shelf().put(item.image)) if item.image else item


def _checked(passages: Iterable[Passage], where: str = "") -> Iterator[Item]:
    """Each passage as an item to encode. `where` follows a passage's number in an error."""

    def item_of(i: int, passage: Passage) -> Item:
        if not isinstance(passage, Passage):
            raise TypeError(f"Item {i}{where} must be a Passage, not a {type(passage).__name__}.")
        image = None
        if passage.image is not None:
            image = checked_image(passage.image, f"The image of passage {i}{where}")
            passage = passage.model_copy(update={"image_digest": image.digest})
        return Item(Row.of(passage, f"passage {i}{where}"), None, image)

    if isinstance(passages, Passage):  # It can be iterated, over its fields.
        raise TypeError(f"The passages{where} must be a list, not a single Passage.")
    return itertools.starmap(item_of, enumerate(limits.check_many(passages, "passages")))


def _with_vectors(
    items: Iterable[Item], vectors: Iterable[Any] | None, dimension: int | None, *, streamed: bool
) -> Iterator[Item]:
    seen = _SeenIds()
    for i, ((row, _, image), given) in enumerate(_zip(items, "passages", vectors=vectors)):
        array = None
        if vectors is not None:
            what = f"The vectors of passage {i}"
            array = limits.check_vectors(given, what, limits.PASSAGE_VECTORS, dimension)
            dimension = array.shape[1]
            row = row.with_given_vectors()
            if streamed:  # A generator may fill one buffer again and again.
                array = array.copy()
        seen.add(row, array)
        yield Item(row, array, image)


def replacements(sources: Sources) -> Iterable[Batch]:
    """A checked group for each source of `replace`: a list, unless `sources` is a stream."""
    pairs = sources.items() if isinstance(sources, Mapping) else sources
    groups = _checked_groups(limits.check_many(pairs, "sources"))
    if not isinstance(sources, Sized):
        return groups
    shelf = functools.cache(ImageShelf)
    return [Batch(list(shelved(items, shelf)), replaced) for items, replaced in groups]


def _checked_groups(pairs: Iterable[tuple[str, Iterable[Passage]]]) -> Iterator[Batch]:
    seen = _SeenIds()
    ids_by_source: dict[str, list[str]] = {}
    for group in map(_replacement, pairs):
        (source,) = group.replaced
        seen.forget(ids_by_source.get(source, ()))  # A source that comes again is replaced again.
        for item in group.items:
            seen.add(item.row)
        ids_by_source[source] = [item.row.id for item in group.items]
        yield group


def _replacement(pair: tuple[str, Iterable[Passage]]) -> Batch:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError("replace takes a dict from each source to its passages, or such pairs.")
    name, passages = pair
    source = limits.check_text(name, "A source", limits.ID_CHARACTERS)
    items = shelved(_checked(passages, f" of {source!r}"), functools.cache(ImageShelf))
    return Batch([item._replace(row=item.row._replace(source=source)) for item in items], [source])


def _zip(first: Iterable[Any], name: str, **others: Iterable[Any] | None) -> Iterator[list[Any]]:
    """`first` beside the others, which must be as long. One that is `None` gives `None`s."""
    given = {other: values for other, values in others.items() if values is not None}
    for other, values in given.items():
        limits.check_many(values, other)
        if isinstance(first, Sized) and isinstance(values, Sized) and len(first) != len(values):
            raise ValueError(f"There are {len(first):,} {name} but {len(values):,} {other}.")
    streams = {other: iter(values) for other, values in given.items()}
    for count, item in enumerate(itertools.chain(first, [_END])):
        beside = {other: next(stream, _END) for other, stream in streams.items()}
        for other, value in beside.items():
            if (value is _END) != (item is _END):
                short, long = (name, other) if item is _END else (other, name)
                raise ValueError(f"The {short} ended after {count:,}, but there are more {long}.")
        if item is not _END:
            yield [item, *map(beside.get, others)]


def batches_of(groups: Iterable[Batch]) -> Iterator[Batch]:
    """Join small groups into batches of a bounded size. No group is split."""
    pending = _PendingBatch()
    for group in groups:
        if not pending.sources.isdisjoint(group.replaced):  # The later replacement must win.
            yield pending.batch
            pending = _PendingBatch()
        pending.add(group)
        if pending.fullness >= 1:
            yield pending.batch
            pending = _PendingBatch()
    if pending.batch.items or pending.batch.replaced:
        yield pending.batch


class _PendingBatch:
    """A batch that is being filled."""

    def __init__(self) -> None:
        self.batch = Batch([], [])
        self.sources: set[str] = set()
        self.fullness = 0.0

    def add(self, group: Batch) -> None:
        self.batch.items.extend(group.items)
        self.batch.replaced.extend(group.replaced)
        self.sources.update(group.replaced)
        self.fullness += sum(map(_share_of_batch, group.items))


def _share_of_batch(item: Item) -> float:
    """How much of a batch an item fills, by its work or by its memory."""
    if item.vectors is None and item.row.image_digest:
        work = 1 / _BATCH_IMAGES
    elif item.vectors is None:
        work = len(item.row.text_to_encode) / _BATCH_CHARACTERS
    elif isinstance(item.vectors, Packed):
        work = int(item.vectors.lengths[0]) / _BATCH_VECTORS
    else:
        work = len(item.vectors) / _BATCH_VECTORS
    size = item.row.size + (item.image.size if item.image else 0)
    return max(work, size / _BATCH_BYTES)
