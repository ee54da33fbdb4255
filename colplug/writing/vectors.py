"""Gets a batch's vectors in stored form: copied where the table has them, and else encoded."""

from collections.abc import Callable

import numpy as np

from colplug.encoding.encoder import Encoder
from colplug.quantization.codec import Packed, even_parts
from colplug.quantization.pooling import pool
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.table import Table
from colplug.utils.arrays import Array
from colplug.utils.parallel import cores, spread
from colplug.writing.batches import Item

_CORE_CHARACTERS = 30_000  # Encoded at a time by each core, between updates of the progress bar.
_GPU_CHARACTERS = 500_000


def stored_vectors(snapshot: Snapshot, items: list[Item]) -> dict[object, Packed]:
    """By digest, the vectors of those texts that the table has already encoded."""
    digests = [item.row.digest for item in items if item.vectors is None and item.row.digest]
    slots = snapshot.find("digest", digests) if digests else {}
    if not slots:
        return {}
    packed = snapshot.vectors(np.array(list(slots.values())))
    return {digest: packed.passage(i) for i, digest in enumerate(slots)}


def pack_items(
    items: list[Item],
    known: dict[object, Packed],
    table: Table,
    encoder: Callable[[], Encoder],
    advance: Callable[[int], object],
) -> Packed:
    """Every item's vectors, compact and in order. `advance` is told of finished passages."""
    given = [item.vectors for item in items if isinstance(item.vectors, np.ndarray)]
    packed = _pack(given, table)
    if len(given) == len(items):
        advance(len(items))
        return packed
    unknown = (row for row, vectors in items if vectors is None and row.digest not in known)
    texts = {row.digest: row.text_to_encode for row in unknown}
    advance(len(items) - len(texts))
    if texts:
        model, digests = encoder(), list(texts)
        size = _CORE_CHARACTERS * cores() if model.device == "cpu" else _GPU_CHARACTERS
        for part in even_parts(np.array([len(text) for text in texts.values()]), size):
            new = _pack(model.encode_documents([texts[digest] for digest in digests[part]]), table)
            known |= {digest: new.passage(i) for i, digest in enumerate(digests[part])}
            advance(len(new.starts))
    others = (packed.passage(i) for i in range(len(given)))
    parts = [
        known[row.digest]
        if vectors is None
        else vectors
        if isinstance(vectors, Packed)
        else next(others)
        for row, vectors in items
    ]
    return Packed.join([part.compact() for part in parts])


def _pack(passages: list[Array], table: Table) -> Packed:
    if (factor := table.settings.pool_factor) > 1:
        passages = spread(lambda vectors: pool(vectors, factor), passages)
    return table.codec.pack(passages)
