"""colplug's search, read and describe tools for LlamaIndex agents."""

from colplug.errors import require_extra

require_extra("llama_index.core", "llamaindex")

from llama_index.tools.colplug.base import ColplugToolSpec  # noqa: E402

__all__ = ["ColplugToolSpec"]
