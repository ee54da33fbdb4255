"""A collection behind LlamaIndex's vector store interface."""

import asyncio
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from fsspec import AbstractFileSystem
from llama_index.core.schema import BaseNode
from llama_index.core.vector_stores.types import (
    BasePydanticVectorStore,
    VectorStoreQuery,
    VectorStoreQueryResult,
)
from llama_index.vector_stores.colplug import saving
from llama_index.vector_stores.colplug.conditions import Filters, of_documents, of_nodes, to_filter
from llama_index.vector_stores.colplug.nodes import to_nodes, to_passages, with_others_extras
from llama_index.vector_stores.colplug.opening import open_table
from llama_index.vector_stores.colplug.query import plan
from pydantic import Field, PrivateAttr

from colplug import Collection, limits
from colplug.adapters import DEFAULT_NAME, Uri, check_namespace, over_stored
from colplug.errors import CollectionNotFoundError, ScopeError
from colplug.filters import all_of

NAMESPACE = "colplug"
"""Where an index puts its store in a storage context whose default store is of another kind."""


class ColplugVectorStore(BasePydanticVectorStore):
    """Stores nodes whole, encodes their text itself, and ranks them by MaxSim and BM25.

    Give `uri` and `name`, or a ready `collection`. With neither, the table is in memory. No call
    can read, change or delete a node outside `scope`. `options` are `Collection`'s keyword
    arguments. Other stores' names work too: `collection_name`, `path`, `index_name`, `namespace`.
    """

    # It has no __len__: StorageContext would take an empty store for none, and put in its own.
    stores_text: bool = True
    is_embedding_query: bool = False
    uri: str | None = Field(None, frozen=True)
    name: str = Field(DEFAULT_NAME, frozen=True)
    scoped: bool = Field(False, frozen=True)
    has_colplug_index: bool = Field(False, exclude=True, repr=False)
    """Set by a `ColplugIndex`, which can load the store from what `persist` writes."""
    _collection: Collection = PrivateAttr()
    _namespace: str = PrivateAttr()

    def __init__(
        self,
        uri: Uri | None = None,
        name: str | None = None,
        *,
        collection: Collection | None = None,
        scope: Filters | None = None,
        **options: Any,
    ) -> None:
        table = {"uri": uri, "name": name, "collection": collection, "scope": scope}
        opened = open_table(table | options, create=True)
        fields: dict[str, Any] = {
            "uri": opened.uri,
            "name": opened.name,
            "scoped": opened.is_scoped,
        }
        super().__init__(**fields)
        self._collection = opened
        self._namespace = options.get("namespace") or ""

    @classmethod
    def class_name(cls) -> str:
        return "ColplugVectorStore"

    @property
    def collection(self) -> Collection:
        """The core's view of the same nodes, within the same scope."""
        return self._collection

    @property
    def client(self) -> Collection:
        """`collection`, under the name that LlamaIndex requires."""
        return self._collection

    def warm(self) -> None:
        """Load the model, the kernels and the indexes now, so that no search waits for them."""
        self._collection.warm()

    def add(self, nodes: Sequence[BaseNode], **kwargs: Any) -> list[str]:
        """Add nodes, or replace those with the same ids. Their embeddings are not used."""
        check_namespace(kwargs, self._namespace)
        passages = to_passages(nodes, self._collection)
        merged = over_stored(self._collection, passages, with_others_extras)
        return self._collection.add_passages(merged)

    def delete(self, ref_doc_id: str, **kwargs: Any) -> None:
        """Delete a document's nodes."""
        check_namespace(kwargs, self._namespace)
        limits.check_text(ref_doc_id, "ref_doc_id", limits.ID_CHARACTERS)
        self._collection.delete(filter=of_documents([ref_doc_id]))

    def delete_nodes(
        self, node_ids: list[str] | None = None, filters: Filters | None = None, **unknown: Any
    ) -> None:
        """Delete the nodes that have these ids and match these filters. One must be given."""
        if unknown:  # A misspelt filter must not widen a deletion.
            raise TypeError(f"delete_nodes takes node_ids and filters, not {min(unknown)}.")
        self._collection.delete(node_ids, filter=to_filter(filters))

    def clear(self) -> None:
        self._collection.clear()

    def get_nodes(
        self, node_ids: list[str] | None = None, filters: Filters | None = None
    ) -> list[BaseNode]:
        """The nodes that match, in the order of `node_ids` if it is given."""
        passages = self._collection.find(all_of(of_nodes(node_ids), to_filter(filters)))
        if node_ids is not None:
            found = {passage.id: passage for passage in passages}
            passages = [found[key] for key in dict.fromkeys(node_ids) if key in found]
        return to_nodes(passages, self._collection)

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        """Search by `query.query_str`. A blank one lists the nodes that match the filters."""
        if query.query_str is None:
            raise ValueError(
                "colplug needs query_str. ColBERT compares one vector for each token of the text, "
                "so it cannot search by query_embedding."
            )
        if kwargs.get("highlights"):
            raise ValueError("For highlights, use ColplugRetriever or ColplugIndex.as_retriever().")
        # The stock index sends an empty list to mean any node.
        query_of_any = dataclasses.replace(query, node_ids=query.node_ids or None)
        hits = plan(self._collection, query_of_any, **kwargs)(query.query_str)
        return VectorStoreQueryResult(
            nodes=to_nodes(hits, self._collection),
            similarities=[hit.score for hit in hits],
            ids=[hit.id for hit in hits],
        )

    async def async_add(self, nodes: Sequence[BaseNode], **kwargs: Any) -> list[str]:
        return await asyncio.to_thread(self.add, nodes, **kwargs)

    async def adelete(self, ref_doc_id: str, **kwargs: Any) -> None:
        await asyncio.to_thread(self.delete, ref_doc_id, **kwargs)

    async def adelete_nodes(
        self, node_ids: list[str] | None = None, filters: Filters | None = None, **kwargs: Any
    ) -> None:
        await asyncio.to_thread(self.delete_nodes, node_ids, filters, **kwargs)

    async def aclear(self) -> None:
        await asyncio.to_thread(self.clear)

    async def aget_nodes(
        self, node_ids: list[str] | None = None, filters: Filters | None = None
    ) -> list[BaseNode]:
        return await asyncio.to_thread(self.get_nodes, node_ids, filters)

    async def aquery(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        return await asyncio.to_thread(self.query, query, **kwargs)

    def persist(self, persist_path: str, fs: AbstractFileSystem | None = None) -> None:
        """Save a table that is in memory. Any other is saved already, so this notes where it is."""
        record = self.to_dict()
        path = os.fspath(persist_path)
        if self.uri is None:
            # A view replaces only its own part of what was saved here.
            before = saving.read(path, fs) if self.scoped else None
            record["table"] = saving.pack(self._collection, (before or {}).get("table"))
        elif fs is None:
            record["beside"] = saving.beside(self.uri, path)
        saving.write(record, path, fs, simple=self.has_colplug_index)

    @classmethod
    def from_persist_path(
        cls, persist_path: Uri, fs: AbstractFileSystem | None = None, **options: Any
    ) -> Self:
        """The store that `persist` saved. `options` are the constructor's."""
        path = os.fspath(persist_path)
        if (record := saving.read(path, fs)) is None:
            raise CollectionNotFoundError(f"No colplug store was saved at {path}.")
        return cls.from_dict(record, **options)

    @classmethod
    def from_persist_dir(
        cls,
        persist_dir: Uri = "./storage",
        namespace: str | None = None,
        fs: AbstractFileSystem | None = None,
        **options: Any,
    ) -> Self:
        """The store that `storage_context.persist` saved. `options` are the constructor's."""
        for each in [namespace] if namespace else ["default", NAMESPACE]:
            if record := saving.read(f"{os.fspath(persist_dir)}/{each}__vector_store.json", fs):
                return cls.from_dict(record, **options)
        raise CollectionNotFoundError(f"No colplug store was saved in {persist_dir}.")

    @classmethod
    def from_dict(cls, data: dict[str, Any], **kwargs: Any) -> Self:
        """Open a store again. Its `storage_options` and its `scope` were not saved: pass them."""
        if data["scoped"] and "scope" not in kwargs:
            raise ScopeError(
                "This store had a scope, which is not saved. Pass scope= again, "
                "or scope=None to reach the whole table."
            )
        uri = kwargs.pop("uri", None) or data["uri"]
        name = kwargs.pop("name", None) or kwargs.pop("collection_name", None) or data["name"]
        if uri is None and "table" in data:
            scope = kwargs.pop("scope", None)
            return cls(collection=saving.unpack(data["table"], name, **kwargs), scope=scope)
        if uri is None:
            raise ValueError("This store was in memory. Save such a store with persist().")
        kwargs.setdefault("create", False)
        return cls(uri, name, **kwargs)

    def __getstate__(self) -> NoReturn:
        """The inherited method would drop the table in silence, and the scope with it."""
        raise TypeError("A ColplugVectorStore cannot be pickled. Use persist(), or open its uri.")
