"""Lets the store tell a model's filters from the app's, under `VectorIndexAutoRetriever`.

That class joins the two in one list before the store sees them, and has no hook for a store. Yet
they must differ: a key that is hidden from models has to look absent to the model's filter, while
the app's filter may well test such a key. So the method that joins them is wrapped, to mark the
model's first. For any other store the wrapper changes nothing.
"""

import functools

from llama_index.core import QueryBundle
from llama_index.core.retrievers import BaseRetriever, VectorIndexAutoRetriever
from llama_index.core.vector_stores.types import VectorStoreQuerySpec
from llama_index.vector_stores.colplug.base import ColplugVectorStore
from llama_index.vector_stores.colplug.conditions import ModelFilter


def mark_models_filters() -> None:
    """Wrap the auto-retriever's method. The package does this once, when it is imported."""
    build = VectorIndexAutoRetriever._build_retriever_from_spec

    @functools.wraps(build)
    def build_marked(
        self: VectorIndexAutoRetriever, spec: VectorStoreQuerySpec
    ) -> tuple[BaseRetriever, QueryBundle]:
        if isinstance(getattr(self._index, "vector_store", None), ColplugVectorStore):
            spec = _marked(spec)
        return build(self, spec)

    VectorIndexAutoRetriever._build_retriever_from_spec = build_marked  # type: ignore[method-assign]


def _marked(spec: VectorStoreQuerySpec) -> VectorStoreQuerySpec:
    """The model's request with its filters marked, and with its blank parts left out."""
    return VectorStoreQuerySpec(
        query=spec.query.strip(),
        filters=[ModelFilter(**dict(each)) for each in spec.filters if each.key.strip()],
        top_k=spec.top_k if spec.top_k and spec.top_k > 0 else None,
    )
