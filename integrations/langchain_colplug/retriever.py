"""The retriever: LangChain's own, but no argument is ignored, and a batch is one search."""

import contextlib
from collections.abc import Iterable
from typing import Any, Self

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    CallbackManagerForRetrieverRun,
)
from langchain_core.documents import Document
from langchain_core.runnables import RunnableConfig, get_config_list, run_in_executor
from langchain_core.vectorstores import VectorStoreRetriever
from pydantic import ConfigDict, Field

from colplug.adapters import refuse_unknown, take
from langchain_colplug import arguments
from langchain_colplug.base import Embedding, Metadatas
from langchain_colplug.vectorstore import ColplugVectorStore

_Configs = RunnableConfig | list[RunnableConfig] | None
_FOUND = "_found"  # Hands `invoke` its share of a batch, so that each query still has its own run.


class ColplugRetriever(VectorStoreRetriever):
    """Retrieves from `uri` and `name`, a `collection` or a `vectorstore`. The table must exist.

    Any argument of a search (`k`, `filter`, `mode`, `min_score`, `per_source`...) can be given
    here, in `search_kwargs`, or to `invoke`, where it replaces the retriever's. A `scope` is a
    filter that no call can replace. The other arguments are the store's.
    """

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    vectorstore: ColplugVectorStore
    k: int = Field(default=4, ge=1)
    """How many documents, unless `search_kwargs` or the call says otherwise."""

    def __init__(self, **kwargs: Any) -> None:
        fields = take(kwargs, type(self).model_fields)
        has_store = "vectorstore" in fields
        search = dict(fields.get("search_kwargs") or {})
        for name, value in take(kwargs, arguments.SEARCH).items():
            if name in search:
                raise ValueError(f"Pass {name} directly or in search_kwargs, not both.")
            search[name] = value
        refuse_unknown(search, arguments.SEARCH, "A search")

        if has_store:
            known = (*arguments.SEARCH, "search_type", "search_kwargs", "scope")
            refuse_unknown(kwargs, known, "A store's retriever")
            if kwargs.get("scope") is not None:
                fields["vectorstore"] = fields["vectorstore"].scoped(kwargs["scope"])
        else:
            # To LangChain `name` labels runs, which it goes on doing where it names no table.
            if kwargs.get("collection") is None:
                kwargs["name"] = fields.pop("name", None)
            kwargs["namespace"] = search.get("namespace")
            kwargs["create"] = kwargs.get("create") or False
            fields["vectorstore"] = ColplugVectorStore(**kwargs)
        super().__init__(**fields | {"search_kwargs": search})

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], embedding: Embedding = None, **kwargs: Any
    ) -> Self:
        """Adds the documents to a store. Takes the store's arguments and the retriever's."""
        own = cls._take_own(kwargs)
        store = ColplugVectorStore.from_documents(documents, embedding, **kwargs)
        return cls(vectorstore=store, **own)

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        embedding: Embedding = None,
        metadatas: Metadatas = None,
        **kwargs: Any,
    ) -> Self:
        own = cls._take_own(kwargs)
        store = ColplugVectorStore.from_texts(texts, embedding, metadatas, **kwargs)
        return cls(vectorstore=store, **own)

    @classmethod
    def _take_own(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Remove the retriever's arguments, and leave the store's."""
        return take(kwargs, {*cls.model_fields, *arguments.SEARCH} - {"name", "namespace"})

    def batch(
        self,
        inputs: list[str],
        config: _Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[list[Document]]:
        if (found := self._search_many(inputs, kwargs)) is None:
            return super().batch(inputs, config, return_exceptions=return_exceptions, **kwargs)
        runs = zip(inputs, get_config_list(config, len(inputs)), found, strict=True)
        return [self.invoke(query, own, **kwargs, **{_FOUND: docs}) for query, own, docs in runs]

    async def abatch(
        self,
        inputs: list[str],
        config: _Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[list[Document]]:
        if (found := await run_in_executor(None, self._search_many, inputs, kwargs)) is None:
            return await super().abatch(
                inputs, config, return_exceptions=return_exceptions, **kwargs
            )
        runs = zip(inputs, get_config_list(config, len(inputs)), found, strict=True)
        return [await self.ainvoke(q, own, **kwargs, **{_FOUND: docs}) for q, own, docs in runs]

    def _search_many(self, queries: list[str], call: dict[str, Any]) -> list[list[Document]] | None:
        """Each query's documents, from one search of them all.

        Returns `None` where each must take the usual path, which a subclass may have changed.
        """
        plain = type(self) is ColplugRetriever and type(self.vectorstore) is ColplugVectorStore
        if plain and self.search_type == "similarity":
            # One by one, a failure is raised again and reported for the query that caused it.
            with contextlib.suppress(Exception):
                return self.vectorstore.similarity_search_many(queries, **self._arguments(call))
        return None

    def _arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        return {"k": self.k, **self.search_kwargs, **call}

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        if _FOUND in kwargs:
            return list(kwargs[_FOUND])
        return self.vectorstore.search(query, self.search_type, **self._arguments(kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        if _FOUND in kwargs:
            return list(kwargs[_FOUND])
        return await self.vectorstore.asearch(query, self.search_type, **self._arguments(kwargs))
