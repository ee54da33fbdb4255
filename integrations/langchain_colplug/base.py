"""LangChain's `VectorStore` interface over a collection. Inherited async methods use threads."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, get_args

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables import run_in_executor
from langchain_core.vectorstores import VectorStore
from numpy.typing import ArrayLike

from colplug import Collection, Encoder, Hit, Passage
from colplug.adapters import (
    SEARCH_OPTIONS,
    Mode,
    Query,
    Uri,
    check_namespace,
    edited,
    over_stored,
    passages_of,
    refuse_unknown,
)
from langchain_colplug import arguments
from langchain_colplug.convert import (
    DocumentFilter,
    to_documents,
    to_passages,
    to_tree,
)

Embedding = Encoder | Embeddings | None
Ids = Iterable[str | None] | None
Metadatas = Iterable[Mapping[str, Any] | None] | None
type Scored = list[tuple[Document, float]]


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
        mode: Mode | None = None,
        **options: Any,
    ) -> None:
        if mode is not None and mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, not {mode!r}.")
        self.mode = mode
        self._namespace = options.get("namespace") or ""
        table = {"uri": uri, "name": name, "collection": collection, "scope": scope}
        # Chroma's apps count with `store._collection.count()`, which works under this name.
        self._collection = arguments.open_table({"embedding": embedding, **table, **options})

    @property
    def collection(self) -> Collection:
        """The core's view of the same passages, within the same scope."""
        return self._collection

    def warm(self) -> None:
        """Load the model, the kernels and the indexes now, so that no search waits for them."""
        self._collection.warm()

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
        self._check_arguments(kwargs, arguments.ADD, "add_texts")
        return self._add(passages_of(texts, ids, metadatas))

    def add_documents(
        self, documents: Iterable[Document], ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """Add or replace documents. An id in `ids` comes before the document's own."""
        self._check_arguments(kwargs, arguments.ADD, "add_documents")
        return self._add(to_passages(documents, ids, self._collection))

    def _add(
        self, passages: Iterable[Passage], vectors: list[ArrayLike] | None = None
    ) -> list[str]:
        """Write passages. A document has only text and metadata, so a row keeps its other parts."""
        passages = over_stored(self._collection, passages, edited)
        return self._collection.add_passages(passages, vectors=vectors)

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        return to_documents(self._collection.get(ids), self._collection)

    def delete(self, ids: Iterable[str] | None = None, **kwargs: Any) -> bool:
        """Delete what has these ids and matches `filter`, `where` and `where_document`."""
        self._check_arguments(kwargs, arguments.DELETE, "delete")
        tree = _filter_of(kwargs)
        names_nothing = ids is None and tree is None
        if kwargs.get("delete_all"):  # As Pinecone's apps ask for it.
            if not names_nothing:
                raise ValueError("Pass delete_all=True alone, or else ids or a filter.")
            self._collection.clear()
            return True
        if names_nothing:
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
        search options, such as `mode`, `min_score` and `per_source`.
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
        options = self._core_options(kwargs, self.mode)
        found = self._collection.search_many(queries, **options)
        return [documents_of(self._scored(hits, kwargs)) for hits in found]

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
        found = self._search_mmr(query, fetch_k, lambda_mult, k=k, filter=filter, **kwargs)
        return documents_of(found)

    def max_marginal_relevance_search_by_vector(
        self, embedding: ArrayLike, *args: Any, **kwargs: Any
    ) -> list[Document]:
        return self.max_marginal_relevance_search(embedding, *args, **kwargs)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return _relevance

    def _search(self, query: Query, /, **given: Any) -> Scored:
        options = self._core_options(given, self._default_mode(query))
        return self._scored(self._collection.search(query, **options), given)

    def _search_mmr(
        self, query: str | ArrayLike, fetch_k: int, lambda_mult: float, /, **given: Any
    ) -> Scored:
        options = self._core_options(given, self._default_mode(query))
        hits = self._collection.search_mmr(
            query, fetch_k=fetch_k, lambda_mult=lambda_mult, **options
        )
        return self._scored(hits, given)

    def _scored(self, hits: list[Hit], given: Mapping[str, Any]) -> Scored:
        """The hits as documents with their scores, and with highlights if the call asked."""
        scored = []
        for hit, document in zip(hits, to_documents(hits, self._collection), strict=True):
            if given.get("highlights"):
                document.metadata["highlights"] = [span.model_dump() for span in hit.highlights]
            scored.append((document, hit.score))
        return scored

    def _default_mode(self, query: Query) -> Mode | None:
        """The store's mode is for text. The core chooses for vectors and for images."""
        return self.mode if isinstance(query, str) else None

    def _core_options(self, given: Mapping[str, Any], mode: Mode | None) -> dict[str, Any]:
        """The core's arguments for a search. It filters first, so it needs no `fetch_k`."""
        self._check_arguments(given, arguments.SEARCH, "A search")
        options: dict[str, Any] = {"filter": _filter_of(given)}
        if mode is not None:
            options["mode"] = mode
        for name in ("k", *SEARCH_OPTIONS):
            if given.get(name) is not None:
                options[name] = given[name]
        if (threshold := given.get("score_threshold")) is not None:
            options["min_score"] = max(threshold, options.get("min_score", threshold))
        return options

    def _check_arguments(self, given: Mapping[str, Any], known: Sequence[str], taker: str) -> None:
        """Refuse an unknown argument, and a Pinecone namespace other than the store's own."""
        refuse_unknown(given, known, taker)
        check_namespace(given, self._namespace)


def documents_of(scored: Scored) -> list[Document]:
    return [document for document, _ in scored]


def _filter_of(given: Mapping[str, Any]) -> DocumentFilter | None:
    """All of a call's filters together."""
    filters = map(given.get, ("filter", "where", arguments.QUERY_FILTER))
    return to_tree(*filters, where_document=given.get("where_document"))


def _relevance(score: float) -> float:
    """The score itself, held within the 0 to 1 that LangChain wants. Only MaxSim can leave it."""
    return min(max(score, 0.0), 1.0)
