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
from llama_index.vector_stores.colplug.conditions import Filters, to_filter
from llama_index.vector_stores.colplug.nodes import to_node
from llama_index.vector_stores.colplug.query import plan

from colplug import Collection, limits
from colplug.adapters import open_collection
from colplug.collection import Uri
from colplug.encoding.resolver import Model
from colplug.passages import Highlight

_OPENING = {"self", "uri", "name", "collection", "model", "storage_options", "cache_bytes"}


class NodeWithHighlights(NodeWithScore):
    """The highlights sit beside the node: in its metadata they would change its hash."""

    highlights: tuple[Highlight, ...] = ()


class ColplugRetriever(BaseRetriever):
    """Retrieves from a table that exists, named by `uri` and `name` or given as `collection`.

    Args:
        scope: A filter that nothing done with this retriever can widen.
        mode: "maxsim", "hybrid", "text" or "mmr". LlamaIndex's own names work too, here or as
            `vector_store_query_mode`.
        highlights: Return `NodeWithHighlights`, with the spans that answer the query.
        node_ids, doc_ids: Search only these. An empty list matches nothing.

    The rest are as in `VectorIndexRetriever`, or as in `Collection` and its `search`.
    """

    def __init__(
        self,
        uri: Uri | None = None,
        name: str = "passages",
        *,
        collection: Collection | None = None,
        scope: Filters | None = None,
        model: Model | None = None,
        storage_options: Mapping[str, str] | None = None,
        cache_bytes: int | None = None,
        similarity_top_k: int = DEFAULT_SIMILARITY_TOP_K,
        filters: Filters | None = None,
        node_ids: list[str] | None = None,
        doc_ids: list[str] | None = None,
        mode: str | None = None,
        highlights: bool = False,
        exact: bool = False,
        effort: float = 1.0,
        vector_store_query_mode: str = "default",
        vector_store_kwargs: Mapping[str, Any] | None = None,
        alpha: float | None = None,
        sparse_top_k: int | None = None,
        hybrid_top_k: int | None = None,
        callback_manager: CallbackManager | None = None,
        object_map: dict[str, Any] | None = None,
        objects: list[IndexNode] | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(callback_manager, object_map, objects, verbose)
        if object_map is not None and objects is None:
            self.object_map = object_map  # Even while it is empty: its index may add to it.
        self.collection = open_collection(
            uri,
            name,
            collection,
            to_filter(scope),
            create=False,
            model=model,
            storage_options=storage_options,
            cache_bytes=cache_bytes,
        )
        self._query = VectorStoreQuery(
            filters=filters,  # type: ignore[arg-type]
            mode=vector_store_query_mode,  # type: ignore[arg-type]
            node_ids=node_ids,
            doc_ids=doc_ids,
            alpha=alpha,
            sparse_top_k=sparse_top_k,
            hybrid_top_k=hybrid_top_k,
        )
        self._options: dict[str, Any] = {
            "mode": mode,
            "highlights": highlights,
            "exact": exact,
            "effort": effort,
            **(vector_store_kwargs or {}),
        }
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
        return frozenset(inspect.signature(ColplugRetriever.__init__).parameters.keys() - _OPENING)

    @classmethod
    def _with_index(cls, kwargs: dict[str, Any]) -> tuple[ColplugIndex, Self]:
        """Both are made before anything is encoded, so that a bad argument wastes no work."""
        names = cls.search_arguments() - {"scope", "callback_manager", "objects"}
        own = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        index = ColplugIndex(**kwargs)
        index._object_map.update(own.pop("object_map", None) or {})
        return index, cls(
            collection=index.collection,
            callback_manager=index._callback_manager,
            object_map=index._object_map,
            **own,
        )

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._find(query_bundle)

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._find, query_bundle)

    def _find(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        # HyDE's text is only in embedding_strs. MaxSim can take all of them as one long query.
        hits = self._search("\n".join(query_bundle.embedding_strs) or query_bundle.query_str)
        if not self._options["highlights"]:
            return [NodeWithScore(node=to_node(hit), score=hit.score) for hit in hits]
        return [
            NodeWithHighlights(node=to_node(hit), score=hit.score, highlights=hit.highlights)
            for hit in hits
        ]
