"""Gets a batch's vectors in stored form: copied where the table has them, and else encoded."""

from collections.abc import Callable, Mapping

import numpy as np

from colplug.encoding.resolver import SettingsResolver
from colplug.quantization.codec import Packed, even_parts
from colplug.quantization.pooling import pool
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.table import Table
from colplug.utils.arrays import Array
from colplug.utils.locks import Busy
from colplug.utils.parallel import cores, spread
from colplug.writing.batches import Item

_CORE_CHARACTERS = 30_000  # Encoded at a time by each core, between updates of the progress bar.
_GPU_CHARACTERS = 500_000

type Advance = Callable[[int], object]
"""Is told how many more passages are finished."""
type ByDigest = dict[str | None, Packed]


def stored_vectors(snapshot: Snapshot, items: list[Item]) -> ByDigest:
    """The vectors of those texts that the table has already encoded."""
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
    given = [item.vectors for item in items if isinstance(item.vectors, np.ndarray)]
    packed_given = _pack(given, table)
    if len(given) == len(items):
        advance(len(items))
        return packed_given
    texts = {
        row.digest: row.text_to_encode
        for row, vectors in items
        if vectors is None and row.digest not in stored
    }
    advance(len(items) - len(texts))
    by_digest = stored | _encode(texts, table, resolver, advance)
    next_given = map(packed_given.passage, range(len(given)))
    parts = []
    for row, vectors in items:
        if vectors is None:
            parts.append(by_digest[row.digest])
        elif isinstance(vectors, Packed):
            parts.append(vectors)
        else:
            parts.append(next(next_given))
    return Packed.join([part.compact() for part in parts])


def _encode(
    texts: Mapping[str | None, str], table: Table, resolver: SettingsResolver, advance: Advance
) -> ByDigest:
    """The stored form of each text's vectors. With no texts, no model is loaded."""
    if not texts:
        return {}
    with Busy():
        encoder = resolver.encoder_for_writing(table.settings, list(texts.values()))
    size = _CORE_CHARACTERS * cores() if encoder.device == "cpu" else _GPU_CHARACTERS
    digests = list(texts)
    encoded: ByDigest = {}
    for part in even_parts(np.array([len(text) for text in texts.values()]), size):
        with Busy():
            vectors = encoder.encode_documents([texts[digest] for digest in digests[part]])
        packed = _pack(vectors, table)
        encoded |= {digest: packed.passage(i) for i, digest in enumerate(digests[part])}
        advance(len(vectors))
    return encoded


def _pack(passages: list[Array], table: Table) -> Packed:
    """Pool and quantize, as the table's settings say."""
    factor = table.settings.pool_factor
    with Busy():
        if factor > 1:
            passages = spread(lambda vectors: pool(vectors, factor), passages)
        return table.codec.pack(passages)
