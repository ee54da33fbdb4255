"""The vector store: LangChain's interface, and the methods that other stores add to it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from langchain_core.documents import Document
from langchain_core.runnables import run_in_executor
from numpy.typing import ArrayLike

from colplug import Passage, limits
from colplug.adapters import (
    DEFAULT_NAME,
    IN_MEMORY,
    ImageLike,
    Uri,
    image_passages_of,
    like,
    passages_of,
)
from langchain_colplug.base import Embedding, Ids, Metadatas, Scored, StandardStore, documents_of
from langchain_colplug.convert import DocumentFilter, to_documents, to_tree
from langchain_colplug.images import AS_CHROMA

if TYPE_CHECKING:
    from langchain_colplug.retriever import ColplugRetriever


class ColplugVectorStore(StandardStore):
    """Documents in a LanceDB table, ranked by ColBERT. A missing table is created.

    Args:
        embedding: A colplug `Encoder`. A dense embedding is accepted, and never called.
        uri: A folder or an `s3://` address, or `None` for memory.
        name: The table's name there.
        collection: A ready `Collection`, in place of `uri`.
        scope: A filter that no call can read, change or delete outside of.
        mode: How searches rank unless they say otherwise: "hybrid", which is the default,
            "maxsim" or "text".
        **options: `Collection`'s keyword arguments, such as `model` and `cache_bytes`. Other
            stores' names work too: `persist_directory`, `path`, `collection_name`, `namespace`...
    """

    def as_retriever(self, **kwargs: Any) -> "ColplugRetriever":
        """Takes `search_type`, `search_kwargs`, `scope`, and any search's arguments directly."""
        from langchain_colplug.retriever import ColplugRetriever  # It imports this module.

        tags = kwargs.pop("tags", None) or self._get_retriever_tags()
        return ColplugRetriever(vectorstore=self, tags=tags, **kwargs)

    # From Chroma.

    def get(
        self,
        ids: str | Iterable[str] | None = None,
        where: DocumentFilter | None = None,
        limit: int | None = None,
        offset: int | None = None,
        where_document: Mapping[str, Any] | None = None,
        include: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """The matching "ids", "documents" and "metadatas", as parallel lists."""
        included = ["metadatas", "documents"] if include is None else list(include)
        if unknown := set(included) - {"metadatas", "documents"}:
            raise ValueError(
                f"get can include 'documents' and 'metadatas', not {min(unknown)!r}. For a text's "
                "token vectors, call store.collection.encoder.encode_documents([text])."
            )
        if isinstance(ids, str):
            ids = [ids]
        having_ids = None if ids is None else {"$id": list(ids)}
        tree = to_tree(having_ids, where, where_document=where_document)
        found = self._collection.find(tree, limit=limit, offset=offset or 0)
        return {
            "ids": [each.id for each in found],
            "documents": list(map(self._content, found)) if "documents" in included else None,
            "metadatas": [each.metadata for each in found] if "metadatas" in included else None,
            "embeddings": None,
            "uris": None,
            "data": None,
            "included": included,
        }

    def _content(self, passage: Passage) -> str:
        return passage.text or to_documents([passage], self._collection)[0].page_content

    def add_images(
        self, uris: Iterable[ImageLike], metadatas: Metadatas = None, ids: Ids = None
    ) -> list[str]:
        """Add images from their paths, or as bytes or PIL images. The model must be a visual one.

        As in Chroma, each comes back with its base64 as `page_content`.
        """
        passages = image_passages_of(uris, None, ids, metadatas)
        marked = (passage.model_copy(update={"extras": AS_CHROMA}) for passage in passages)
        return self._add(like(passages, marked))

    def similarity_search_by_image(
        self, uri: ImageLike, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> list[Document]:
        """The k documents that are most like the image at this path."""
        scored = self.similarity_search_by_image_with_relevance_score(uri, k, filter, **kwargs)
        return documents_of(scored)

    def similarity_search_by_image_with_relevance_score(
        self, uri: ImageLike, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> Scored:
        """A score is a similarity, not a distance: higher is better."""
        image = Path(uri) if isinstance(uri, str) else uri
        return self._search(image, k=k, filter=filter, **kwargs)

    def update_document(self, document_id: str, document: Document) -> None:
        self.update_documents([document_id], [document])

    def update_documents(self, ids: Sequence[str], documents: Sequence[Document]) -> None:
        """Replace documents that exist. Only text that has changed is encoded."""
        known = {passage.id for passage in self._collection.get(ids)}
        if missing := set(ids) - known:
            raise KeyError(f"There is no document with the id {min(missing)!r} to update.")
        self.add_documents(documents, ids=ids)

    def reset_collection(self) -> None:
        """Delete every document within the scope, and keep the table."""
        self._collection.clear()

    def delete_collection(self) -> None:
        """Remove the table. A scoped store cannot."""
        self._collection.drop()

    def persist(self) -> None:
        """Each write is saved as it is made, so this only refuses a store that is in memory."""
        if self._collection.uri is None:
            raise ValueError("This store is in memory. Make it with uri=, or call save_local().")

    # From FAISS.

    def save_local(
        self,
        folder_path: Uri,
        index_name: str = "index",
        *,
        storage_options: Mapping[str, str] | None = None,
    ) -> None:
        """Save the documents and their vectors, over an earlier save but over no other table."""
        table = _saved_at(folder_path, index_name)
        saved = self._collection.copy(**table, storage_options=storage_options, overwrite="saved")
        if saved is not self._collection:
            saved.close()

    @classmethod
    def load_local(
        cls,
        folder_path: Uri,
        embeddings: Embedding = None,
        index_name: str = "index",
        *,
        allow_dangerous_deserialization: bool = False,
        scope: DocumentFilter | None = None,
        **kwargs: Any,
    ) -> Self:
        """A copy in memory, as FAISS gives: what is saved changes only with `save_local`.

        To work on the saved table itself, with no copying, pass its folder to the constructor as
        `uri`. Nothing is unpickled, so `allow_dangerous_deserialization` has no effect.
        """
        table = _saved_at(folder_path, index_name)
        saved = cls(embeddings, **table, scope=scope, create=False, **kwargs)
        with saved.collection as on_disk:
            return cls(collection=on_disk.copy(None), scope=scope, mode=saved.mode)

    def merge_from(self, target: StandardStore) -> None:
        """Add another colplug store's documents. An id that both hold is an error."""
        if not isinstance(target, StandardStore):
            raise TypeError(
                f"Only a colplug store can be merged, not a {type(target).__name__}. "
                "Pass its documents to add_documents()."
            )
        if shared := self._collection.get(each.id for each in target.collection.find()):
            raise ValueError(f"Both stores hold the id {shared[0].id!r}, so nothing was merged.")
        self._collection.add_from(target.collection)

    def add_embeddings(
        self,
        text_embeddings: Iterable[tuple[str, ArrayLike]],
        metadatas: Metadatas = None,
        ids: Ids = None,
    ) -> list[str]:
        """Add texts, each with its own (tokens, dimension) matrix."""
        pairs = list(limits.check_many(text_embeddings, "text_embeddings"))
        texts = [text for text, _ in pairs]
        vectors = [matrix for _, matrix in pairs]
        return self._add(passages_of(texts, ids, metadatas), vectors)

    @classmethod
    def from_embeddings(
        cls,
        text_embeddings: Iterable[tuple[str, ArrayLike]],
        embedding: Embedding = None,
        metadatas: Metadatas = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        store = cls(embedding, **kwargs)
        store.add_embeddings(text_embeddings, metadatas, ids)
        return store

    def similarity_search_with_score_by_vector(
        self, embedding: ArrayLike, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> Scored:
        return self._search(embedding, k=k, filter=filter, **kwargs)

    async def asimilarity_search_with_score_by_vector(self, *args: Any, **kwargs: Any) -> Scored:
        search = self.similarity_search_with_score_by_vector
        return await run_in_executor(None, search, *args, **kwargs)

    def max_marginal_relevance_search_with_score_by_vector(
        self, embedding: ArrayLike, *, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> Scored:
        return self._search_mmr(embedding, fetch_k, lambda_mult, **kwargs)

    # From Qdrant and Pinecone.

    @classmethod
    def from_existing_collection(
        cls, collection_name: str, embedding: Embedding = None, **kwargs: Any
    ) -> Self:
        """Open a table that must exist. Other arguments are the constructor's."""
        return cls(embedding, collection_name=collection_name, create=False, **kwargs)

    @classmethod
    def from_existing_index(
        cls, index_name: str, embedding: Embedding = None, **kwargs: Any
    ) -> Self:
        """Open a table that must exist. Other arguments are the constructor's."""
        return cls(embedding, index_name=index_name, create=False, **kwargs)

    # The same under Chroma's and InMemoryVectorStore's names.

    similarity_search_by_vector_with_relevance_scores = similarity_search_with_score_by_vector

    def dump(self, path: Uri) -> None:
        """`save_local`: the path becomes a folder."""
        self.save_local(path)

    @classmethod
    def load(cls, path: Uri, embedding: Embedding = None, **kwargs: Any) -> Self:
        return cls.load_local(path, embedding, **kwargs)


def _saved_at(folder: Uri, index_name: str) -> dict[str, Any]:
    """The `uri` and `name` of a saved store.

    FAISS's default name stands for ours, so that `uri=folder` alone opens what was saved.
    """
    if folder in IN_MEMORY:
        raise ValueError(f"folder_path must be a folder or an s3:// address, not {folder!r}.")
    return {"uri": folder, "name": DEFAULT_NAME if index_name == "index" else index_name}
