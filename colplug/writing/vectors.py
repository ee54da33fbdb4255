"""Gets a batch's vectors in stored form: copied where the table has them, and else encoded."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from colplug.encoding.resolver import SettingsResolver
from colplug.quantization.codec import Packed, even_parts
from colplug.quantization.pages import pack_page
from colplug.quantization.pooling import page_rows, pool
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.rows import Row
from colplug.storage.table import Table
from colplug.utils.arrays import Array, TokenVectors
from colplug.utils.cores import cores
from colplug.utils.locks import Busy
from colplug.utils.parallel import spread
from colplug.writing.batches import Item

_CORE_CHARACTERS = 30_000  # Encoded at a time by each core, between updates of the progress bar.
_GPU_CHARACTERS = 500_000
_GPU_IMAGES = 16

type Advance = Callable[[int], object]
"""Is told how many more passages are finished."""
type ByDigest = dict[str | None, Packed]


def stored_vectors(snapshot: Snapshot, items: list[Item]) -> ByDigest:
    """The vectors of those texts and images that the table has already encoded."""
    digests = [item.row.digest for item in items if item.vectors is None and item.row.digest]
    slots = snapshot.find("digest", digests) if digests else {}
    if not slots:
        return {}
    packed = snapshot.vectors(np.array(list(slots.values())))
    return {digest: packed.passage(i) for i, digest in enumerate(slots)}


def pack_items(
    items: list[Item], stored: ByDigest, table: Table, resolver: SettingsResolver, advance: Advance
) -> Packed:
    """Every item's vectors, compact and in order."""
    given = [(row, vectors) for row, vectors, _ in items if isinstance(vectors, np.ndarray)]
    packed_given = _pack(given, table)
    if len(given) == len(items):
        advance(len(items))
        return packed_given
    unknown = (item for item in items if item.vectors is None and item.row.digest not in stored)
    distinct = list({item.row.digest: item for item in unknown}.values())
    advance(len(items) - len(distinct))
    by_digest = stored.copy()
    for rows, encoded in _encode(distinct, table, resolver):
        packed = _pack(list(zip(rows, encoded, strict=True)), table)
        by_digest |= {row.digest: packed.passage(i) for i, row in enumerate(rows)}
        advance(len(rows))
    next_given = map(packed_given.passage, range(len(given)))
    parts = []
    for row, vectors, _ in items:
        if vectors is None:
            parts.append(by_digest[row.digest])
        elif isinstance(vectors, Packed):
            parts.append(vectors)
        else:
            parts.append(next(next_given))
    return Packed.join([part.compact() for part in parts])


def _encode(
    items: list[Item], table: Table, resolver: SettingsResolver
) -> Iterator[tuple[list[Row], list[TokenVectors]]]:
    """The items' rows with their vectors, a part at a time. With no items, no model is loaded."""
    if not items:
        return
    rows = [item.row for item in items if not item.image]
    texts = [row.text_to_encode for row in rows]
    with Busy():
        encoder = resolver.encoder_for_writing(table.settings, texts)
    on_cpu = encoder.device == "cpu"
    if texts:
        size = _CORE_CHARACTERS * cores() if on_cpu else _GPU_CHARACTERS
        for part in even_parts(np.array(list(map(len, texts))), size):
            with Busy():
                vectors = encoder.encode_documents(texts[part])
            yield rows[part], vectors
    pages = [(item.row, item.image) for item in items if item.image]
    for some in itertools.batched(pages, 1 if on_cpu else _GPU_IMAGES, strict=False):
        with Busy():
            vectors = encoder.encode_images([image for _, image in some])
        yield [row for row, _ in some], vectors


def _pack(passages: list[tuple[Row, Array]], table: Table) -> Packed:
    """Pool and quantize, as the table's settings say."""
    factor = table.settings.pool_factor
    codec = table.codec

    def packed_alone(passage: tuple[Row, Array]) -> Packed:
        row, vectors = passage
        if row.image_digest:
            return pack_page(vectors, page_rows(len(vectors), factor, codec), codec)
        return codec.pack([pool(vectors, factor)])

    with Busy():
        if any(row.image_digest for row, _ in passages):
            return Packed.join(spread(packed_alone, passages))
        texts = [vectors for _, vectors in passages]
        if factor > 1:
            texts = spread(lambda vectors: pool(vectors, factor), texts)
        return codec.pack(texts)
