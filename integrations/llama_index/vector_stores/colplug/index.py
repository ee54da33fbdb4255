"""A `VectorStoreIndex` that needs no embedding model, and keeps its bookkeeping in the table."""

import asyncio
import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

from llama_index.core import StorageContext, VectorStoreIndex, chat_engine
from llama_index.core.callbacks import CallbackManager
from llama_index.core.data_structs.data_structs import IndexDict
from llama_index.core.data_structs.registry import INDEX_STRUCT_TYPE_TO_INDEX_STRUCT_CLASS
from llama_index.core.data_structs.struct_type import IndexStructType
from llama_index.core.indices.registry import INDEX_STRUCT_TYPE_TO_INDEX_CLASS
from llama_index.core.ingestion import run_transformations
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import BaseNode, Document, IndexNode, TransformComponent
from llama_index.core.storage.docstore.types import RefDocInfo
from llama_index.core.vector_stores import SimpleVectorStore
from llama_index.core.vector_stores.simple import DEFAULT_VECTOR_STORE
from llama_index.vector_stores.colplug import saving
from llama_index.vector_stores.colplug.base import NAMESPACE, ColplugVectorStore
from llama_index.vector_stores.colplug.embedding import ColplugEmbedding
from llama_index.vector_stores.colplug.nodes import to_passages

from colplug import Collection, Passage
from colplug.adapters import check_passages, in_our_names, say_unused
from colplug.errors import CollectionNotFoundError

if TYPE_CHECKING:
    from llama_index.retrievers.colplug import ColplugRetriever

_TYPE = cast(IndexStructType, "colplug")


@dataclass
class ColplugStruct(IndexDict):
    """All that the index store holds: which of the storage context's stores is this index's."""

    namespace: str = DEFAULT_VECTOR_STORE

    @classmethod
    def get_type(cls) -> IndexStructType:
        return _TYPE

    def delete(self, doc_id: str) -> None:
        """Unlike the stock struct, it lists no nodes: the table does."""


class ColplugIndex(VectorStoreIndex):
    """Takes `VectorStoreIndex`'s arguments, and `ColplugVectorStore`'s, such as `uri`.

    With no nodes, it opens what is at `uri`. `embed_model`, `use_async` and `insert_batch_size`
    are accepted so that an app need not change, and are not used.
    """

    index_struct_cls = ColplugStruct
    _vector_store: ColplugVectorStore

    def __init__(
        self,
        nodes: Sequence[BaseNode] | None = None,
        *,
        objects: Sequence[IndexNode] | None = None,
        index_struct: ColplugStruct | None = None,
        storage_context: StorageContext | None = None,
        callback_manager: CallbackManager | None = None,
        transformations: list[TransformComponent] | None = None,
        show_progress: bool = False,
        store_nodes_override: bool = False,
        embed_model: object = None,
        use_async: bool = False,
        insert_batch_size: int = 2_048,
        **store_options: Any,
    ) -> None:
        if isinstance(nodes, str) or not isinstance(nodes, Iterable | None):
            raise TypeError("The first argument is a list of nodes. Pass a folder as uri=.")
        if embed_model is not None and not isinstance(embed_model, ColplugEmbedding):
            say_unused(f"embed_model ({type(embed_model).__name__})")
        if storage_context is None:
            store = ColplugVectorStore(**store_options)
            storage_context = StorageContext.from_defaults(vector_store=store)
            store_options = {}
        namespace = _attach(storage_context, index_struct, store_options)
        super().__init__(
            index_struct=index_struct or ColplugStruct(namespace=namespace),
            storage_context=storage_context,
            callback_manager=callback_manager,
            transformations=transformations,
            show_progress=show_progress,
            store_nodes_override=store_nodes_override,
            embed_model=ColplugEmbedding(),
        )
        self._vector_store = cast(ColplugVectorStore, storage_context.vector_stores[namespace])
        self._vector_store.has_colplug_index = True
        if given := [*(nodes or ()), *(objects or ())]:
            with self._callback_manager.as_trace("index_construction"):
                self._insert(given)

    @classmethod
    def from_documents(
        cls,
        documents: Sequence[Document],
        storage_context: StorageContext | None = None,
        show_progress: bool = False,
        callback_manager: CallbackManager | None = None,
        transformations: list[TransformComponent] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Split and add documents. Each replaces what the table has under the same id."""
        index = cls(
            storage_context=storage_context,
            show_progress=show_progress,
            callback_manager=callback_manager,
            transformations=transformations,
            **kwargs,
        )
        index.insert_documents(documents)
        return index

    @property
    def collection(self) -> Collection:
        return self._vector_store.client

    def warm(self) -> None:
        """Load the model, the kernels and the indexes now, so that no search waits for them."""
        self.collection.warm()

    @property
    def ref_doc_info(self) -> dict[str, RefDocInfo]:
        sources = self.collection.sources()
        firsts = self.collection.get([source.ids[0] for source in sources.values()])
        return {
            first.source: RefDocInfo(sources[first.source].ids, first.metadata)
            for first in firsts
            if first.source in sources
        }

    def as_retriever(self, **kwargs: Any) -> "ColplugRetriever":
        """Takes `ColplugRetriever`'s arguments."""
        from llama_index.retrievers.colplug import ColplugRetriever  # It imports this module.

        if unknown := kwargs.keys() - ColplugRetriever.search_arguments() - _engine_arguments():
            raise TypeError(
                f"A ColplugIndex's retriever has no argument {min(unknown)!r}. Filter with "
                "filters=, set the number of nodes with similarity_top_k=, and cut off low scores "
                "with min_score=."
            )
        own = {name: kwargs[name] for name in ColplugRetriever.search_arguments() & kwargs.keys()}
        return ColplugRetriever(**self.retriever_arguments() | own)

    def retriever_arguments(self) -> dict[str, Any]:
        """What ties a `ColplugRetriever` to this index: its table, callbacks and live objects."""
        return {
            "collection": self.collection,
            "callback_manager": self._callback_manager,
            "object_map": self._object_map,
        }

    def insert_documents(self, documents: Sequence[Document], **kwargs: Any) -> None:
        """`insert` for many. A document's old nodes give way to its new ones in one commit."""
        documents = list(documents)
        versions = _versions(documents)  # Before any transformation can edit a document.
        by_document: dict[str, list[Passage]] = {document_id: [] for document_id in versions}
        of_no_document: list[Passage] = []  # A transformation can make such nodes.
        nodes: list[BaseNode] = []
        with self._callback_manager.as_trace("insert"):
            for node, known_document_id in self._split(documents, kwargs):
                nodes.append(node)
                [passage] = to_passages([node], self.collection)
                document_id = known_document_id or passage.source or passage.id
                if document_id in by_document:
                    source = {"source": document_id, "source_hash": versions[document_id]}
                    by_document[document_id].append(passage.model_copy(update=source))
                else:
                    of_no_document.append(passage)
            check_passages(list(itertools.chain(*by_document.values(), of_no_document)))
            self.collection.replace(by_document)
            self.collection.add_passages(of_no_document)
            for document_id in versions:
                self._delete_from_docstore(document_id)
            self._remember(nodes)

    def _split(
        self, documents: list[Document], kwargs: dict[str, Any]
    ) -> Iterator[tuple[BaseNode, str | None]]:
        """The documents' nodes, each with its document's id if that went through alone.

        A document that has a source of its own always does, since the splitters link its chunks
        to that source and not to it.
        """
        batches = [[document] for document in documents if document.source_node]
        batches.append([document for document in documents if not document.source_node])
        for batch in filter(None, batches):
            document_id = batch[0].node_id if len(batch) == 1 else None
            nodes = run_transformations(
                batch, self._transformations, show_progress=self._show_progress, **kwargs
            )
            for node in nodes:
                yield node, document_id

    def insert(self, document: Document, **insert_kwargs: Any) -> None:
        self.insert_documents([document], **insert_kwargs)

    def insert_nodes(self, nodes: Sequence[BaseNode], **_: Any) -> None:
        with self._callback_manager.as_trace("insert_nodes"):
            self._insert(nodes)

    def update_ref_doc(self, document: Document, **update_kwargs: Any) -> None:
        self.insert_documents([document], **update_kwargs.get("insert_kwargs", {}))

    def refresh_ref_docs(self, documents: Sequence[Document], **update_kwargs: Any) -> list[bool]:
        """Insert the documents that are new or changed, and say which those were."""
        documents = list(documents)
        versions = _versions(documents)
        sources = self.collection.sources(list(versions))
        stored = {document_id: source.hash for document_id, source in sources.items()}
        changed = [stored.get(each.node_id) != versions[each.node_id] for each in documents]
        kwargs = update_kwargs.get("insert_kwargs", {})
        self.insert_documents(list(itertools.compress(documents, changed)), **kwargs)
        return changed

    async def ainsert(self, document: Document, **insert_kwargs: Any) -> None:
        await asyncio.to_thread(self.insert, document, **insert_kwargs)

    async def ainsert_nodes(self, nodes: Sequence[BaseNode], **insert_kwargs: Any) -> None:
        await asyncio.to_thread(self.insert_nodes, nodes, **insert_kwargs)

    async def aupdate_ref_doc(self, document: Document, **update_kwargs: Any) -> None:
        await asyncio.to_thread(self.update_ref_doc, document, **update_kwargs)

    async def arefresh_ref_docs(
        self, documents: Sequence[Document], **update_kwargs: Any
    ) -> list[bool]:
        return await asyncio.to_thread(self.refresh_ref_docs, documents, **update_kwargs)

    def _insert(self, nodes: Sequence[BaseNode], **_: Any) -> None:
        nodes = list(nodes)
        self._vector_store.add(nodes)
        self._remember(nodes)

    def _remember(self, nodes: list[BaseNode]) -> None:
        """Keep what the table cannot: live objects, and on request copies in the docstore."""
        for i, node in enumerate(nodes):
            if isinstance(node, IndexNode) and node.obj is not None:
                self._object_map[node.index_id] = node.obj
                nodes[i] = node.model_copy(update={"obj": None})
        if self._store_nodes_override:
            self._docstore.add_documents(nodes, allow_update=True)


@functools.cache
def _engine_arguments() -> frozenset[str]:
    """The arguments of the query and chat engines, which send them all to `as_retriever` too."""
    makers: list[Callable[..., object]] = [
        RetrieverQueryEngine.from_args,
        chat_engine.CondensePlusContextChatEngine.from_defaults,
        chat_engine.CondenseQuestionChatEngine.from_defaults,
        chat_engine.ContextChatEngine.from_defaults,
        chat_engine.SimpleChatEngine.from_defaults,
    ]
    names = (name for maker in makers for name in inspect.signature(maker).parameters)
    return frozenset(["embed_model", *names])


def _versions(documents: list[Document]) -> dict[str, str]:
    """Each id's hash. Documents that share an id, such as a file's pages, count as one."""
    versions: dict[str, str] = {}
    for i, document in enumerate(documents):
        if not isinstance(document, BaseNode):
            raise TypeError(f"Item {i} must be a Document, not a {type(document).__name__}.")
        version = document.hash
        if earlier := versions.get(document.node_id):
            version = hashlib.sha256((earlier + version).encode()).hexdigest()
        versions[document.node_id] = version
    return versions


def _attach(context: StorageContext, struct: ColplugStruct | None, options: dict[str, Any]) -> str:
    """See that the context has the index's store, and return its namespace there.

    A default store of another kind is left alone, since a dense index may share the context.
    """
    stores = context.vector_stores
    namespace = struct.namespace if struct and struct.namespace in stores else DEFAULT_VECTOR_STORE
    present = stores.get(namespace)
    if isinstance(present, ColplugVectorStore):
        if options:
            raise ValueError(f"Give {min(options)}= to the storage context's ColplugVectorStore.")
        return namespace
    if (record := saving.record_in(present)) and "collection" not in options:
        stores[namespace] = ColplugVectorStore.from_dict(record, **options)
        return namespace

    options = in_our_names(options)
    names_a_table = "uri" in options or "collection" in options
    if not names_a_table and struct:
        raise CollectionNotFoundError(
            "The storage context lacks this index's store. Pass uri= or collection=."
        )
    if not names_a_table and not isinstance(present, SimpleVectorStore | None):
        raise TypeError(
            f"A ColplugIndex cannot keep its vectors in a {type(present).__name__}. "
            "Put a ColplugVectorStore in its place, or pass uri=."
        )
    namespace = struct.namespace if struct else _free_namespace(stores)
    options.setdefault("create", struct is None)
    stores[namespace] = ColplugVectorStore(**options)
    return namespace


def _free_namespace(taken: Container[str]) -> str:
    numbered = (f"{NAMESPACE}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([NAMESPACE], numbered) if name not in taken)


# This is how load_index_from_storage learns of a type of index. Other types are not touched.
INDEX_STRUCT_TYPE_TO_INDEX_STRUCT_CLASS[_TYPE] = ColplugStruct
INDEX_STRUCT_TYPE_TO_INDEX_CLASS[_TYPE] = ColplugIndex
