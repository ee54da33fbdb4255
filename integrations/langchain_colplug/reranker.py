"""ColBERT as a document compressor, behind any retriever."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from pydantic import ConfigDict, Field, PrivateAttr

from colplug import Encoder, Reranker
from langchain_colplug.images import has_text_layer, image_in


class ColplugReranker(BaseDocumentCompressor):
    """Keeps the `top_n` best documents, as copies with `metadata["relevance_score"]`."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    model: str | Path | Encoder | None = Field(default=None, frozen=True)
    """A late-interaction checkpoint's name or folder, or an `Encoder`."""
    top_n: int | None = Field(default=3, ge=1)
    """With `None`, all are kept."""
    cache_bytes: int | None = Field(default=None, frozen=True)
    """The memory for recent documents' vectors, if not the core's default."""

    _reranker: Reranker = PrivateAttr()

    def model_post_init(self, _: Any, /) -> None:
        options = {} if self.cache_bytes is None else {"cache_bytes": self.cache_bytes}
        self._reranker = Reranker(self.model, **options)

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        documents = list(documents)
        ranked = self._reranker.rerank(query, list(map(self._content, documents)), self.top_n)
        return [_with_score(documents[index], score) for index, score in ranked]

    def _content(self, document: Document) -> str | bytes:
        """Its image, if it has one. A text model reads a page's text layer instead."""
        image = image_in(document)
        if image is None:
            return document.page_content
        if has_text_layer(document) and not self._reranker.encoder.is_visual_model:
            return document.page_content
        return image


def _with_score(document: Document, score: float) -> Document:
    metadata = document.metadata | {"relevance_score": score}
    return document.model_copy(update={"metadata": metadata})
