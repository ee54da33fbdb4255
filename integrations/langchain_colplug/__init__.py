"""ColBERT retrieval for LangChain: a vector store, a retriever, a reranker and agents' tools."""

from colplug.errors import require_extra

require_extra("langchain_core", "langchain")

from langchain_colplug.images import ImageDocument  # noqa: E402
from langchain_colplug.reranker import ColplugReranker  # noqa: E402
from langchain_colplug.retriever import ColplugRetriever  # noqa: E402
from langchain_colplug.tool import create_search_tool, create_tools  # noqa: E402
from langchain_colplug.translator import ColplugTranslator  # noqa: E402
from langchain_colplug.vectorstore import ColplugVectorStore  # noqa: E402

__all__ = [
    "ColplugReranker",
    "ColplugRetriever",
    "ColplugTranslator",
    "ColplugVectorStore",
    "ImageDocument",
    "create_search_tool",
    "create_tools",
]
