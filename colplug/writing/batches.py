"""Checks what users add, and groups it into the batches that are committed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from colplug import limits
from colplug.passages import Passage, new_id
from colplug.quantization.codec import Packed
from colplug.storage.metadata import dump, load
from colplug.storage.rows import Row
from colplug.utils.arrays import Array

_BATCH_CHARACTERS = 250_000  # Of text to encode: the most work that a crash can lose.
_BATCH_VECTORS = 250_000
_BATCH_BYTES = 16 << 20
_END = object()


class Item(NamedTuple):
    row: Row
    vectors: Array | Packed | None  # None if the text is to be encoded.


class Batch(NamedTuple):
    """What is committed together."""

    items: list[Item]
    replaced: list[str]  # Sources whose other passages are deleted.


def passages_of(
    texts: Iterable[str],
    ids: Iterable[str | None] | None,
    metadatas: Iterable[Mapping[str, Any] | None] | None,
) -> Iterable[Passage]:
    """Unchecked passages: a list if `texts` is one, so that all can be checked at once."""
    passages = (
        Passage.model_construct(
            id=new_id() if key is None else key,
            text=text,
            metadata={} if metadata is None else metadata,
            extras={},
        )
        for text, key, metadata in _zip(texts, "texts", ids=ids, metadatas=metadatas)
    )
    if not isinstance(limits.check_many(texts, "texts"), Sized):
        return passages
    return list(passages if isinstance(metadatas, Sized | None) else detached(passages))


def detached(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Each with metadata of its own, as a generator may fill one dict again and again."""
    for i, passage in enumerate(passages):
        own = load(dump(passage.metadata, f"The metadata of passage {i}"))
        yield passage.model_copy(update={"metadata": own})


def items_of(
    passages: Iterable[Passage],
    vectors: Iterable[Any] | None,
    dimension: int | None,
    where: str = "",
) -> Iterable[Item]:
    """Checked items. A list is checked at once, and a stream as it is read.

    `where` follows an item's number in an error.
    """

    def row_of(i: int, passage: Passage) -> Row:
        if not isinstance(passage, Passage):
            raise TypeError(f"Item {i}{where} must be a Passage, not a {type(passage).__name__}.")
        return Row.of(passage, f"passage {i}{where}")

    def check(dimension: int | None) -> Iterator[Item]:
        for i, (row, given) in enumerate(_zip(rows, "passages", vectors=vectors)):
            if vectors is None:
                yield Item(row, None)
                continue
            what = f"The vectors of passage {i}"
            array = limits.check_vectors(given, what, limits.PASSAGE_VECTORS, dimension)
            dimension = array.shape[1]
            # A generator may fill one buffer again and again.
            yield Item(row._replace(digest=None), array.copy() if streamed else array)

    if isinstance(passages, Passage):  # It can be iterated, over its fields.
        raise TypeError(f"The passages{where} must be a list, not a single Passage.")
    rows: Iterable[Row]
    rows = itertools.starmap(row_of, enumerate(limits.check_many(passages, "passages")))
    if isinstance(passages, Sized):
        rows = list(rows)
    streamed = not isinstance(passages, Sized) or not isinstance(vectors, Sized | None)
    return check(dimension) if streamed else list(check(dimension))


def replacement(pair: tuple[str, Iterable[Passage]]) -> Batch:
    """The checked passages that are to take the place of a source's."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError("replace takes a dict from each source to its passages, or such pairs.")
    source, passages = pair
    limits.check_text(source, "A source", limits.ID_CHARACTERS)
    checked = items_of(passages, None, None, f" of {source!r}")
    return Batch([Item(row._replace(source=source), None) for row, _ in checked], [source])


def _zip(first: Iterable[Any], name: str, **others: Iterable[Any] | None) -> Iterator[list[Any]]:
    """`first` beside the others, which must be as long. One that is `None` gives `None`s."""
    limits.check_many(first, name)
    for other, values in others.items():
        limits.check_many(() if values is None else values, other)
        if isinstance(first, Sized) and isinstance(values, Sized) and len(first) != len(values):
            raise ValueError(f"There are {len(first):,} {name} but {len(values):,} {other}.")
    streams = {other: iter(values) for other, values in others.items() if values is not None}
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
    batch, filled, replaced = Batch([], []), 0.0, set[str]()
    for group in groups:
        if not replaced.isdisjoint(group.replaced):  # The later replacement must win.
            yield batch
            batch, filled, replaced = Batch([], []), 0.0, set()
        replaced.update(group.replaced)
        batch.items.extend(group.items)
        batch.replaced.extend(group.replaced)
        filled += sum(map(_share, group.items))
        if filled >= 1:
            yield batch
            batch, filled, replaced = Batch([], []), 0.0, set()
    if batch.items or batch.replaced:
        yield batch


def _share(item: Item) -> float:
    row, vectors = item
    if vectors is None:
        work = len(row.text_to_encode) / _BATCH_CHARACTERS
    else:
        work = (
            vectors.lengths[0] if isinstance(vectors, Packed) else len(vectors)
        ) / _BATCH_VECTORS
    return max(float(work), row.size / _BATCH_BYTES)
