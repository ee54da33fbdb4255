"""A collection behind LlamaIndex's retriever interface."""

import asyncio
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.callbacks import CallbackManager
from llama_index.core.constants import DEFAULT_SIMILARITY_TOP_K
from llama_index.core.schema import BaseNode, Document, IndexNode, NodeWithScore, QueryBundle
from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.vector_stores.colplug import ColplugIndex
from llama_index.vector_stores.colplug.conditions import Filters
from llama_index.vector_stores.colplug.nodes import to_node
from llama_index.vector_stores.colplug.opening import open_table
from llama_index.vector_stores.colplug.query import plan

from colplug import Collection, limits
from colplug.adapters import SEARCH_OPTIONS, Highlight, Uri, take


class NodeWithHighlights(NodeWithScore):
    """A result with the spans that answer the query. In its metadata they would change its hash."""

    highlights: tuple[Highlight, ...] = ()


class ColplugRetriever(BaseRetriever):
    """Retrieves from a table that exists, named by `uri` and `name` or given as `collection`.

    Args:
        scope: A filter that nothing done with this retriever can widen.
        node_ids, doc_ids: Search only these. An empty list matches nothing.
        **options: The core's search options, such as `mode`, `min_score` and `per_source`, and the
            store's arguments, such as `cache_bytes`. `mode` also takes "mmr" and LlamaIndex's own
            names. With `highlights`, results are `NodeWithHighlights`.

    The rest are as in `VectorIndexRetriever`.
    """

    def __init__(
        self,
        uri: Uri | None = None,
        name: str | None = None,
        *,
        collection: Collection | None = None,
        scope: Filters | None = None,
        similarity_top_k: int = DEFAULT_SIMILARITY_TOP_K,
        filters: Filters | None = None,
        node_ids: list[str] | None = None,
        doc_ids: list[str] | None = None,
        vector_store_query_mode: str = "default",
        vector_store_kwargs: Mapping[str, Any] | None = None,
        alpha: float | None = None,
        sparse_top_k: int | None = None,
        hybrid_top_k: int | None = None,
        callback_manager: CallbackManager | None = None,
        object_map: dict[str, Any] | None = None,
        objects: list[IndexNode] | None = None,
        verbose: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(callback_manager, object_map, objects, verbose)
        if object_map is not None and objects is None:
            self.object_map = object_map  # Even while it is empty: its index may add to it.
        self._options = {**take(options, SEARCH_OPTIONS), **(vector_store_kwargs or {})}
        table = {"uri": uri, "name": name, "collection": collection, "scope": scope}
        self.collection = open_table(table | options, create=False)
        self._query = VectorStoreQuery(
            filters=filters,  # type: ignore[arg-type]
            mode=vector_store_query_mode,  # type: ignore[arg-type]
            node_ids=node_ids,
            doc_ids=doc_ids,
            alpha=alpha,
            sparse_top_k=sparse_top_k,
            hybrid_top_k=hybrid_top_k,
        )
        self.similarity_top_k = similarity_top_k

    @property
    def similarity_top_k(self) -> int:
        return self._query.similarity_top_k

    @similarity_top_k.setter
    def similarity_top_k(self, k: int) -> None:
        self._query.similarity_top_k = limits.check_count(k, "similarity_top_k")
        self._search = plan(self.collection, self._query, **self._options)

    @classmethod
    def from_documents(cls, documents: Sequence[Document], **kwargs: Any) -> Self:
        """Split and add documents. Takes this class's arguments and those of `ColplugIndex`."""
        index, retriever = cls._with_index(kwargs)
        index.insert_documents(documents)
        return retriever

    @classmethod
    def from_nodes(cls, nodes: Sequence[BaseNode], **kwargs: Any) -> Self:
        """Add nodes as they are. Takes this class's arguments and those of `ColplugIndex`."""
        index, retriever = cls._with_index(kwargs)
        index.insert_nodes(nodes)
        return retriever

    @staticmethod
    @functools.cache
    def search_arguments() -> frozenset[str]:
        """The constructor's arguments that say how to search, not which table to open."""
        named = inspect.signature(ColplugRetriever).parameters.keys()
        return frozenset(named - {"uri", "name", "collection", "options"}).union(SEARCH_OPTIONS)

    @classmethod
    def _with_index(cls, kwargs: dict[str, Any]) -> tuple[ColplugIndex, Self]:
        """An index and its retriever, made before any encoding so that a slip wastes no work."""
        own = take(kwargs, cls.search_arguments() - {"scope", "callback_manager", "objects"})
        index = ColplugIndex(**kwargs)
        of_index = index.retriever_arguments()
        of_index["object_map"].update(own.pop("object_map", None) or {})
        return index, cls(**of_index, **own)

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._find(query_bundle)

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._find, query_bundle)

    def _find(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        # HyDE's text is only in embedding_strs. MaxSim can take all of them as one long query.
        hits = self._search("\n".join(query_bundle.embedding_strs) or query_bundle.query_str)
        if not self._options.get("highlights"):
            return [NodeWithScore(node=to_node(hit), score=hit.score) for hit in hits]
        return [
            NodeWithHighlights(node=to_node(hit), score=hit.score, highlights=hit.highlights)
            for hit in hits
        ]
