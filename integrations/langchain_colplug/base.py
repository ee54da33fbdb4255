"""LangChain's `VectorStore` interface over a collection. Inherited async methods use threads."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, get_args

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables import run_in_executor
from langchain_core.vectorstores import VectorStore
from numpy.typing import ArrayLike

from colplug import Collection, Encoder, Passage
from colplug.adapters import edited, over_stored
from colplug.collection import Uri
from colplug.passages import Mode
from colplug.writing.batches import passages_of
from langchain_colplug import arguments
from langchain_colplug.convert import DocumentFilter, to_document, to_passages, to_scored, to_tree

Embedding = Encoder | Embeddings | None
Ids = Iterable[str | None] | None
Metadatas = Iterable[Mapping[str, Any] | None] | None
Scored = list[tuple[Document, float]]


class StandardStore(VectorStore):
    """The part of `ColplugVectorStore` that LangChain itself defines."""

    def __init__(
        self,
        embedding: Embedding = None,
        *,
        uri: Uri | None = None,
        name: str | None = None,
        collection: Collection | None = None,
        scope: DocumentFilter | None = None,
        mode: Mode = "maxsim",
        **options: Any,
    ) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, not {mode!r}.")
        self.mode = mode
        place = {"uri": uri, "name": name, "collection": collection, "scope": scope}
        # Chroma's apps count with `store._collection.count()`, which works under this name.
        self._collection = arguments.open_table({"embedding": embedding, **place, **options})

    @property
    def collection(self) -> Collection:
        """The core's view of the same passages, within the same scope."""
        return self._collection

    def scoped(self, scope: DocumentFilter) -> Self:
        """A store through which nothing outside `scope` can be read, changed or deleted."""
        view = copy.copy(self)
        view._collection = self._collection.scoped(to_tree(scope) or {})
        return view

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._collection!r})"

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        embedding: Embedding = None,
        metadatas: Metadatas = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        """A store that holds these texts. Other arguments are the constructor's."""
        kwargs.pop("batch_size", None)
        store = cls(embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        embedding: Embedding = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        """A store that holds these documents. Other arguments are the constructor's."""
        kwargs.pop("batch_size", None)
        store = cls(embedding, **kwargs)
        store.add_documents(documents, ids=ids)
        return store

    @classmethod
    async def afrom_texts(
        cls,
        texts: Iterable[str],
        embedding: Embedding = None,
        metadatas: Metadatas = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        return await run_in_executor(
            None, cls.from_texts, texts, embedding, metadatas, ids, **kwargs
        )

    @classmethod
    async def afrom_documents(
        cls, documents: Iterable[Document], embedding: Embedding = None, **kwargs: Any
    ) -> Self:
        return await run_in_executor(None, cls.from_documents, documents, embedding, **kwargs)

    def add_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """Add texts, or replace those with the same ids. Returns the ids."""
        arguments.refuse_unknown(kwargs, arguments.ADD, "add_texts")
        return self._add(passages_of(texts, ids, metadatas))

    def add_documents(
        self, documents: Iterable[Document], ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """Add or replace documents. An id in `ids` comes before the document's own."""
        arguments.refuse_unknown(kwargs, arguments.ADD, "add_documents")
        return self._add(to_passages(documents, ids))

    def _add(
        self, passages: Iterable[Passage], vectors: list[ArrayLike] | None = None
    ) -> list[str]:
        """A document has only text and metadata, so a row's other parts outlast its replacement."""
        passages = over_stored(self._collection, passages, edited)
        return self._collection.add_passages(passages, vectors=vectors)

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        return [to_document(passage) for passage in self._collection.get(ids)]

    def delete(self, ids: Iterable[str] | None = None, **kwargs: Any) -> bool:
        """Delete what has these ids and matches `filter`, `where` and `where_document`."""
        arguments.refuse_unknown(kwargs, ("ids", "filter", "where", "where_document"), "delete")
        if (tree := _tree(kwargs)) is None and ids is None:
            raise ValueError(
                "delete needs ids or a filter. To delete everything, call reset_collection()."
            )
        self._collection.delete(ids, filter=tree)
        return True  # To LangChain, False is a failure, which an absent id is not.

    def similarity_search(
        self, query: str, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> list[Document]:
        """The best k documents, best first.

        Every search also takes `where`, `where_document`, `score_threshold`, and the core's
        `mode`, `exact`, `effort` and `highlights`.
        """
        return documents_of(self.similarity_search_with_score(query, k, filter, **kwargs))

    async def asimilarity_search(
        self, query: str, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> list[Document]:
        return await run_in_executor(None, self.similarity_search, query, k, filter, **kwargs)

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> Scored:
        """A score is a similarity, not a distance: higher is better."""
        return self._search(query, k=k, filter=filter, **kwargs)

    def similarity_search_many(self, queries: Iterable[str], **kwargs: Any) -> list[list[Document]]:
        """`similarity_search` for each query. They are encoded in batches."""
        found = self._collection.search_many(queries, **self._options(kwargs))
        threshold, highlights = kwargs.get("score_threshold"), kwargs.get("highlights", False)
        return [documents_of(to_scored(hits, threshold, highlights)) for hits in found]

    def similarity_search_by_vector(
        self, embedding: ArrayLike, k: int = 4, filter: DocumentFilter | None = None, **kwargs: Any
    ) -> list[Document]:
        """`embedding` is a (tokens, dimension) matrix, as `Encoder.encode_queries` gives."""
        return documents_of(self._search(embedding, k=k, filter=filter, **kwargs))

    def max_marginal_relevance_search(
        self,
        query: str | ArrayLike,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: DocumentFilter | None = None,
        **kwargs: Any,
    ) -> list[Document]:
        """k unlike documents out of the best `fetch_k`."""
        found = self._search(query, (fetch_k, lambda_mult), k=k, filter=filter, **kwargs)
        return documents_of(found)

    def max_marginal_relevance_search_by_vector(
        self, embedding: ArrayLike, *args: Any, **kwargs: Any
    ) -> list[Document]:
        return self.max_marginal_relevance_search(embedding, *args, **kwargs)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return _relevance(self.mode)

    def _similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Scored:
        mode = kwargs.get("mode")  # A call's own mode has its own scale.
        scale = _relevance(mode) if mode else self._select_relevance_score_fn()
        found = self.similarity_search_with_score(query, k, **kwargs)
        return [(document, scale(score)) for document, score in found]

    async def _asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Scored:
        search = self._similarity_search_with_relevance_scores
        return await run_in_executor(None, search, query, k, **kwargs)

    def _search(
        self, query: str | ArrayLike, mmr: tuple[int, float] | None = None, /, **given: Any
    ) -> Scored:
        options = self._options(given)
        if not isinstance(query, str):  # The store's mode is for text, which BM25 needs.
            options["mode"] = given.get("mode") or "maxsim"
        if mmr is None:
            hits = self._collection.search(query, **options)
        else:
            hits = self._collection.search_mmr(query, fetch_k=mmr[0], lambda_mult=mmr[1], **options)
        return to_scored(hits, given.get("score_threshold"), given.get("highlights", False))

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The core's arguments for a search. Filters come first, so it needs no `fetch_k`."""
        arguments.refuse_unknown(given, arguments.SEARCH, "A search")
        names = ("k", *arguments.CORE_SEARCH)
        options = {name: given[name] for name in names if given.get(name) is not None}
        return {"mode": self.mode, "filter": _tree(given), **options}


def documents_of(scored: Scored) -> list[Document]:
    return [document for document, _ in scored]


def _tree(given: Mapping[str, Any]) -> DocumentFilter | None:
    filters = map(given.get, ("filter", "where", arguments.QUERY_FILTER))
    return to_tree(*filters, where_document=given.get("where_document"))


def _relevance(mode: Mode) -> Callable[[float], float]:
    """LangChain wants 0 to 1. BM25 has no ceiling, and quantized MaxSim can overshoot a little."""
    if mode == "text":
        return lambda score: score / (1 + score)
    return lambda score: min(max(score, 0.0), 1.0)
