"""LlamaIndex's query modes and options, as a call to the core."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.vector_stores.colplug.conditions import of_documents, of_nodes, to_filter

from colplug import Collection, Hit
from colplug.adapters import SEARCH_OPTIONS, Mode, Query
from colplug.filters import FilterLike, all_of, parse_filter

logger = logging.getLogger(__name__)

# LlamaIndex's names and ours. With `None`, the core chooses.
_MODES: dict[str, Mode | None] = {
    "default": None,
    "mmr": None,
    "maxsim": "maxsim",
    "hybrid": "hybrid",
    "semantic_hybrid": "hybrid",
    "text": "text",
    "text_search": "text",
    "sparse": "text",
}
_LEAST_MMR_CANDIDATES = 20
_DEFAULT_MMR_THRESHOLD = 0.5


def plan(
    collection: Collection,
    query: VectorStoreQuery,
    *,
    mode: str | None = None,
    where: FilterLike | None = None,
    mmr_threshold: float | None = None,
    mmr_prefetch_k: int | None = None,
    mmr_prefetch_factor: float = 4,
    **options: Any,
) -> Callable[[Query], list[Hit]]:
    """The search that `query` describes, for any text or image.

    The keywords are `vector_store_kwargs`, and `options` are the core's search options.
    """
    if unknown := options.keys() - SEARCH_OPTIONS:
        raise TypeError(
            f"vector_store_kwargs has no {min(unknown)!r}. It takes where (a dict filter), "
            f"{', '.join(SEARCH_OPTIONS)}, mmr_threshold, mmr_prefetch_k and mmr_prefetch_factor."
        )
    options = {name: value for name, value in options.items() if value is not None}

    core_mode = _core_mode(mode, query.mode)
    k = _top_k(query, core_mode)
    if core_mode == "hybrid" and query.alpha is not None:
        core_mode = _mode_of_alpha(query.alpha)
    if core_mode is not None:
        options["mode"] = core_mode

    tree = all_of(
        of_nodes(query.node_ids),
        of_documents(query.doc_ids),
        to_filter(query.filters),
        parse_filter(where),
    )
    if "mmr" not in (mode, query.mode):
        return functools.partial(collection.search, k=k, filter=tree, **options)

    if mmr_threshold is None:
        mmr_threshold = query.mmr_threshold
    return functools.partial(
        collection.search_mmr,
        k=k,
        filter=tree,
        fetch_k=mmr_prefetch_k or max(_LEAST_MMR_CANDIDATES, math.ceil(k * mmr_prefetch_factor)),
        lambda_mult=_DEFAULT_MMR_THRESHOLD if mmr_threshold is None else mmr_threshold,
        **options,
    )


def _core_mode(mode: str | None, query_mode: str) -> Mode | None:
    """How to rank. One of the two names can ask for MMR, and the other then decides."""
    mode = mode or query_mode
    for name in (mode, query_mode):
        if name not in _MODES:
            raise ValueError(f"colplug has no query mode {name!r}. Use one of {', '.join(_MODES)}.")
    return _MODES[query_mode if mode == "mmr" else mode]


def _top_k(query: VectorStoreQuery, mode: Mode | None) -> int:
    """How many nodes. A mode that is asked for by name can have a count of its own."""
    if mode == "hybrid" and query.hybrid_top_k is not None:
        return query.hybrid_top_k
    if mode == "text" and query.sparse_top_k is not None:
        return query.sparse_top_k
    return query.similarity_top_k


@functools.lru_cache(16)  # So that it warns once.
def _mode_of_alpha(alpha: float) -> Mode:
    """The mode nearest to LlamaIndex's `alpha`, the weight of vectors against words."""
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha!r}.")
    if alpha == 0:
        return "text"
    if alpha == 1:
        return "maxsim"
    if alpha != 0.5:
        logger.warning(
            "alpha=%s is not used: hybrid search mixes MaxSim and BM25 in a fixed ratio.", alpha
        )
    return "hybrid"
