"""From queries to hits: checking and encoding them, ranking, and fetching the rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from colplug import limits
from colplug.encoding.resolver import SettingsResolver
from colplug.explain.explanation import Explanation, explain
from colplug.filters import FilterLike, all_of, parse_filter
from colplug.filters.tree import Filter
from colplug.passages import Hit, Mode
from colplug.search.indexes import Indexes
from colplug.search.mmr import diversify
from colplug.search.options import Mmr, SearchOptions, checked_k, checked_options
from colplug.search.ranking import FUSION_DEPTH, Ranking, Search
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.utils.arrays import Ints
from colplug.utils.parallel import in_background, spread

_QUERIES = 256  # Encoded and searched at a time.
_BLANK = np.zeros((0, 0), np.float32)


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, title="search")

    k: Annotated[int, Field(ge=1)]
    mode: Mode
    exact: bool
    effort: Annotated[float, Field(ge=0.01, le=1_000)]
    highlights: bool
    fetch_k: Annotated[int, Field(ge=1)] = 1
    lambda_mult: Annotated[float, Field(ge=0, le=1)] = 1


class Searcher:
    def __init__(
        self, tracker: SnapshotTracker, indexes: Indexes, resolver: SettingsResolver
    ) -> None:
        self._tracker, self._indexer, self._resolver = tracker, indexes.centroids, resolver

    def search(
        self,
        queries: Sequence[Any],
        k: int,
        scope: Filter | None,
        filter: FilterLike | None,
        options: SearchOptions,
        mmr: Mmr | None = None,
    ) -> list[list[Hit]]:
        request = Request(k=checked_k(k), **checked_options(options), **dict(mmr or {}))
        tree = all_of(scope, parse_filter(filter))
        found: list[list[Hit]] = []
        for first in range(0, len(queries), _QUERIES):
            some = {i: queries[i] for i in range(first, min(first + _QUERIES, len(queries)))}
            found += self._tracker.read(functools.partial(self._search, some, tree, request))
        return found

    def explain(self, query: str, key: str, scope: Filter | None) -> Explanation:
        limits.check_text(query, "The query", limits.QUERY_CHARACTERS)

        def work(snapshot: Snapshot) -> Explanation:
            if key not in (found := snapshot.find("id", [key], scope)):
                raise KeyError(f"There is no passage with the id {key!r}.")
            return self._explain(snapshot, query, np.array([found[key]]))[0]

        return self._tracker.read(work)

    def _search(
        self, queries: dict[int, Any], tree: Filter | None, request: Request, snapshot: Snapshot
    ) -> list[list[Hit]]:
        settings, texts, vectors = snapshot.table.settings, {}, {}
        for i, query in queries.items():
            what = f"query {i}" if i or len(queries) > 1 else "the query"
            if isinstance(query, str) or query is None:
                texts[i] = limits.check_text(query, what.capitalize(), limits.QUERY_CHARACTERS)
            elif isinstance(query, list | tuple) and query and isinstance(query[0], str):
                raise TypeError("A query is one string. For several, call search_many.")
            elif not (isinstance(query, list | tuple) or hasattr(query, "__array__")):
                raise TypeError(
                    f"A query is a string or its token vectors, not a {type(query).__name__}."
                )
            elif request.mode != "maxsim" or request.highlights:
                raise ValueError(
                    "Hybrid search, text search and highlights need the query as text."
                )
            else:
                what = f"The vectors of {what}"
                vectors[i] = limits.check_vectors(
                    query, what, limits.QUERY_VECTORS, settings.dimension
                )
        search = Search(snapshot, self._indexer, snapshot.mask(tree), request.exact, request.effort)
        if not snapshot.count or (tree is not None and not search.mask.any()):
            return [[] for _ in queries]
        spoken = {i: text for i, text in texts.items() if text.strip()}
        diverse = request.lambda_mult < 1
        k = min(max(request.k, request.fetch_k) if diverse else request.k, snapshot.count)

        def hits(i: int) -> list[Hit]:
            if i in by_text:
                ranking = search.by_both(by_text[i], vectors[i], k)
            elif i in spoken and request.mode == "text":
                ranking = search.by_text(spoken[i], k)
            else:
                ranking = search.by_maxsim(vectors.get(i, _BLANK), k)
            if diverse:
                ranking = diversify(snapshot, ranking, request.k, request.lambda_mult)
            return self._hits(snapshot, ranking, spoken.get(i) if request.highlights else None)

        by_text = _text_searches(search, spoken, k) if request.mode == "hybrid" else {}
        if spoken and request.mode != "text":
            encoded = self._resolver.encoder(settings).encode_queries(spoken.values())
            vectors.update(zip(spoken, encoded, strict=True))
        return spread(hits, list(queries))

    def _hits(self, snapshot: Snapshot, ranking: Ranking, highlight: str | None) -> list[Hit]:
        rows = snapshot.rows(ranking.slots)
        hits = [row.hit(score) for row, score in zip(rows, ranking.scores.tolist(), strict=True)]
        if not (highlight and hits):
            return hits
        pairs = zip(hits, self._explain(snapshot, highlight, ranking.slots), strict=True)
        return [hit.model_copy(update={"highlights": why.highlights}) for hit, why in pairs]

    def _explain(self, snapshot: Snapshot, query: str, slots: Ints) -> list[Explanation]:
        table, packed = snapshot.table, snapshot.vectors(slots, remember=True)
        encoder, pooled = self._resolver.encoder(table.settings), table.settings.pool_factor > 1
        return explain(query, snapshot.rows(slots), packed, table.codec, encoder, pooled=pooled)


def _text_searches(
    search: Search, texts: dict[int, str], k: int
) -> dict[int, Callable[[], Ranking]]:
    """A lone query's BM25 runs while it is encoded and scored. A batch fills the cores anyway."""
    start = in_background if len(texts) == 1 else functools.partial
    return {i: start(search.by_text, text, max(k, FUSION_DEPTH)) for i, text in texts.items()}
