"""A LlamaIndex vector store and index that rank by ColBERT."""

from colplug.errors import require_extra

require_extra("llama_index.core", "llamaindex")

from llama_index.vector_stores.colplug.auto_retrieval import mark_models_filters  # noqa: E402
from llama_index.vector_stores.colplug.base import ColplugVectorStore  # noqa: E402
from llama_index.vector_stores.colplug.embedding import ColplugEmbedding  # noqa: E402
from llama_index.vector_stores.colplug.index import ColplugIndex  # noqa: E402

mark_models_filters()

__all__ = ["ColplugEmbedding", "ColplugIndex", "ColplugVectorStore"]
