"""LlamaIndex's query modes and options, as a call to the core."""

import functools
import logging
import math
from collections.abc import Callable

from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.vector_stores.colplug.conditions import of_documents, of_nodes, to_filter

from colplug import Collection, Hit
from colplug.filters import FilterLike, all_of, parse_filter
from colplug.passages import Mode

logger = logging.getLogger(__name__)

_MODES: dict[str, Mode] = {
    "default": "maxsim",
    "maxsim": "maxsim",
    "mmr": "maxsim",
    "hybrid": "hybrid",
    "semantic_hybrid": "hybrid",
    "text": "text",
    "text_search": "text",
    "sparse": "text",
}


def plan(
    collection: Collection,
    query: VectorStoreQuery,
    *,
    mode: str | None = None,
    where: FilterLike | None = None,
    exact: bool = False,
    effort: float = 1.0,
    highlights: bool = False,
    mmr_threshold: float | None = None,
    mmr_prefetch_k: int | None = None,
    mmr_prefetch_factor: float = 4,
    **others: object,
) -> Callable[[str], list[Hit]]:
    """The search that `query` describes, for any text. The keywords are `vector_store_kwargs`."""
    if others:
        raise TypeError(
            f"vector_store_kwargs has no {min(others)!r}. It takes where (a dict filter), mode, "
            "exact, effort, mmr_threshold, mmr_prefetch_k and mmr_prefetch_factor."
        )
    names = (mode or query.mode, query.mode)  # One can ask for MMR, and the other for hybrid.
    if unknown := [name for name in names if name not in _MODES]:
        raise ValueError(
            f"colplug has no query mode {unknown[0]!r}. Use one of {', '.join(_MODES)}."
        )
    chosen = _MODES[names[names[0] == "mmr"]]
    own_k = {"hybrid": query.hybrid_top_k, "text": query.sparse_top_k}.get(chosen)
    k = query.similarity_top_k if own_k is None else own_k
    if chosen == "hybrid" and query.alpha is not None:
        chosen = _weighted(query.alpha)
    tree = all_of(
        of_nodes(query.node_ids),
        of_documents(query.doc_ids),
        to_filter(query.filters),
        parse_filter(where),
    )
    search: Callable[..., list[Hit]] = collection.search
    if "mmr" in names:
        search = functools.partial(
            collection.search_mmr,
            fetch_k=mmr_prefetch_k or max(20, math.ceil(k * mmr_prefetch_factor)),
            lambda_mult=next(x for x in (mmr_threshold, query.mmr_threshold, 0.5) if x is not None),
        )
    return functools.partial(
        search, k=k, filter=tree, mode=chosen, exact=exact, effort=effort, highlights=highlights
    )


@functools.lru_cache(16)  # So that it warns once.
def _weighted(alpha: float) -> Mode:
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha!r}.")
    if alpha not in (0, 0.5, 1):
        logger.warning(
            "alpha=%s is not used: hybrid search mixes MaxSim and BM25 in a fixed ratio.", alpha
        )
    return "text" if alpha == 0 else "maxsim" if alpha == 1 else "hybrid"
