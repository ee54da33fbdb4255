"""A collection behind LlamaIndex's retriever interface."""

import asyncio
import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from llama_index.core.base.base_multi_modal_retriever import MultiModalRetriever
from llama_index.core.callbacks import CallbackManager
from llama_index.core.constants import DEFAULT_SIMILARITY_TOP_K
from llama_index.core.schema import (
    BaseNode,
    Document,
    IndexNode,
    NodeWithScore,
    QueryBundle,
    QueryType,
)
from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.vector_stores.colplug import ColplugIndex
from llama_index.vector_stores.colplug.conditions import Filters
from llama_index.vector_stores.colplug.nodes import to_nodes
from llama_index.vector_stores.colplug.opening import open_table
from llama_index.vector_stores.colplug.query import plan

from colplug import Collection, limits
from colplug.adapters import SEARCH_OPTIONS, Highlight, Uri, take
from colplug.filters import HAS_IMAGE, Filter, Not, all_of, parse_filter


class NodeWithHighlights(NodeWithScore):
    """A result with the spans that answer the query. In its metadata they would change its hash."""

    highlights: tuple[Highlight, ...] = ()


class ColplugRetriever(MultiModalRetriever):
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

    def _find(self, query_bundle: QueryBundle, among: Filter | None = None) -> list[NodeWithScore]:
        # HyDE's text is only in embedding_strs. MaxSim can take all of them as one long query.
        text = "\n".join(query_bundle.embedding_strs) or query_bundle.query_str
        by_image = query_bundle.image_path is not None and not text.strip()
        options = self._options
        search = self._search
        if among is not None or by_image:
            options = options | {"where": all_of(parse_filter(options.get("where")), among)}
            if by_image:
                options |= {"mode": "maxsim", "highlights": None}
            search = plan(self.collection, self._query, **options)
        hits = search(Path(query_bundle.image_path or "") if by_image else text)
        found = zip(to_nodes(hits, self.collection), hits, strict=True)
        if not options.get("highlights"):
            return [NodeWithScore(node=node, score=hit.score) for node, hit in found]
        return [
            NodeWithHighlights(node=node, score=hit.score, highlights=hit.highlights)
            for node, hit in found
        ]

    # LlamaIndex's multi-modal retriever. `retrieve` ranks text and images together.

    def text_retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return self._find(_as_bundle(str_or_query_bundle), Not(HAS_IMAGE))

    def text_to_image_retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return self._find(_as_bundle(str_or_query_bundle), HAS_IMAGE)

    def image_to_image_retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        """A string is the image's path."""
        given = str_or_query_bundle
        path = given.image_path if isinstance(given, QueryBundle) else os.fspath(given)
        if not path:
            raise ValueError("A search by image needs the image's path, or a bundle's image_path.")
        return self._find(QueryBundle("", image_path=path), HAS_IMAGE)

    async def atext_retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return await asyncio.to_thread(self.text_retrieve, str_or_query_bundle)

    async def atext_to_image_retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return await asyncio.to_thread(self.text_to_image_retrieve, str_or_query_bundle)

    async def aimage_to_image_retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return await asyncio.to_thread(self.image_to_image_retrieve, str_or_query_bundle)

    # The base class demands each under two names.
    _text_to_image_retrieve: ClassVar[Any] = text_to_image_retrieve
    _image_to_image_retrieve: ClassVar[Any] = image_to_image_retrieve
    _atext_to_image_retrieve: ClassVar[Any] = atext_to_image_retrieve
    _aimage_to_image_retrieve: ClassVar[Any] = aimage_to_image_retrieve


def _as_bundle(query: QueryType) -> QueryBundle:
    return QueryBundle(query) if isinstance(query, str) else query
