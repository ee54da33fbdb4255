"""How well a query's tokens match unrelated text: the zero of the hybrid score's scale."""

import cachetools

from colplug.encoding.protocol import TokenEncoder
from colplug.quantization import maxsim
from colplug.quantization.codec import Packed
from colplug.quantization.pooling import pool, pool_page
from colplug.storage.table import Table
from colplug.utils.arrays import Floats
from colplug.utils.locks import Lock

_KEPT = 16  # Combinations of a model and a storage type. Tables that have the same share one.


def background_similarity(
    query: maxsim.PreparedQuery, encoder: TokenEncoder, table: Table
) -> Floats:
    """Each query vector's best dot product in a background paragraph, averaged over them all."""
    best = maxsim.best_per_token(query, _stored_background(encoder, table), table.codec)
    similarity: Floats = best.mean(axis=0)
    return similarity


def _key(encoder: TokenEncoder, table: Table) -> tuple[object, ...]:
    settings = table.settings
    model = encoder.revision, encoder.precision
    return *model, settings.storage, settings.pool_factor, *table.codec.signs


@cachetools.cached(cachetools.LRUCache(_KEPT), key=_key, lock=Lock())
def _stored_background(encoder: TokenEncoder, table: Table) -> Packed:
    """The paragraphs as this table would store them, so that its storage type cancels out."""
    factor = table.settings.pool_factor
    codec = table.codec
    if encoder.is_visual_model:
        return codec.pack([pool_page(vectors, factor, codec) for vectors in encoder.background()])
    return codec.pack([pool(vectors, factor) for vectors in encoder.background()])
