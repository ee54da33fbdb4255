"""Does on small tables all that a server may do, so that each kernel gets compiled.

It uses only the public interface and names no kernel. A test checks that it reaches them all.
"""

import tempfile
from typing import get_args

import numpy as np

from colplug.collection import CACHE_BYTES, Collection
from colplug.encoding.background_texts import BACKGROUND_TEXTS
from colplug.encoding.encoder import Encoder
from colplug.encoding.protocol import DEFAULT_OVERLAP, DEFAULT_WINDOW
from colplug.encoding.text_model import TextModel
from colplug.encoding.windows import WindowSize
from colplug.index.budget import EXHAUSTIVE_VECTORS
from colplug.passages import Mode
from colplug.reranking import Reranker
from colplug.settings import Storage

_TEXTS = [text[:200] for text in BACKGROUND_TEXTS[:4]]
_QUERIES = [_TEXTS[0][:30], _TEXTS[1]]  # One block of query tokens, and several.
_FILLER_TOKENS = 8
_FILLERS = 2 * EXHAUSTIVE_VECTORS // _FILLER_TOKENS  # Enough for both indexes to be saved.
_LEAST_EFFORT = 0.01  # It narrows a small table down by the steps that a very large one takes.
_POOL_FACTOR = 1.5
_EXCERPT_CHARACTERS = 80


def rehearse_model(model: TextModel) -> None:
    """Encode one text and many, which are shared among the cores in different ways."""
    size = WindowSize(DEFAULT_WINDOW, DEFAULT_OVERLAP)
    for texts in (_QUERIES[:1], BACKGROUND_TEXTS[:1], BACKGROUND_TEXTS[:8]):
        model.encode(texts, "query", size)
        model.encode(texts, "document", size)


def rehearse_tables(encoder: Encoder) -> None:
    """Write, search, change and tidy a table of each storage type."""
    Reranker(encoder).rerank(_QUERIES[0], _TEXTS)
    for storage in get_args(Storage):
        with tempfile.TemporaryDirectory(prefix="colplug-") as folder:
            with Collection(folder, model=encoder, storage=storage) as kb:
                _write_and_search(kb)
                kb.copy(None, pool_factor=_POOL_FACTOR).search(_QUERIES[0])
                _fill(kb, encoder.dimension)
                _search(kb)
                kb.delete(filter={"part": 0})
                _write_and_search(kb)
                kb.optimize()
            # The saved indexes, with the vectors in memory and with them left in the table.
            for cache_bytes in (1, CACHE_BYTES):
                with Collection(folder, model=encoder, cache_bytes=cache_bytes) as kb:
                    kb.warm()
                    _search(kb)
            kb.drop()


def _write_and_search(kb: Collection) -> None:
    for number, text in enumerate(_TEXTS):
        kb.add([text], ids=[str(number)], metadatas=[{"part": number}])
        kb.search(_QUERIES[0])
    _search(kb)


def _fill(kb: Collection, dimension: int) -> None:
    """Add random vectors, which need no encoding."""
    shape = _FILLERS, _FILLER_TOKENS, dimension
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32)
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    texts = [_TEXTS[i % len(_TEXTS)] for i in range(_FILLERS)]
    kb.add(texts, metadatas=[{"part": i % 10} for i in range(_FILLERS)], vectors=list(vectors))


def _search(kb: Collection) -> None:
    for mode in get_args(Mode):
        for query in _QUERIES:
            kb.search(query, mode=mode, highlights=True, per_source=1)
            kb.search(query, mode=mode, effort=_LEAST_EFFORT)
            kb.search(query, mode=mode, filter={"part": 1})
            kb.search_mmr(query, mode=mode)
            kb.explain(query, "0", mode=mode).best_part(_EXCERPT_CHARACTERS)
        kb.search_many(_QUERIES, mode=mode, exact=True)
