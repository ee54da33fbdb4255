"""The core's search tool as a tool spec."""

from collections.abc import Mapping
from typing import Any

from llama_index.core.tools import ToolMetadata
from llama_index.core.tools.tool_spec.base import SPEC_FUNCTION_TYPE, BaseToolSpec
from llama_index.vector_stores.colplug.conditions import Filters, to_filter

from colplug import Collection
from colplug.adapters import Model, Uri, open_collection
from colplug.tool import Results, SearchTool


class ColplugToolSpec(BaseToolSpec):
    """Gives an agent one tool, which searches a table that exists.

    Name the table by `uri` and `name`, or give a `collection`. No argument that a model sends can
    widen `scope`. `tool_name` is what the model calls it. The rest are `SearchTool`'s:
    `description`, `k`, `max_k`, `max_characters` and `mode`.
    """

    spec_functions: list[SPEC_FUNCTION_TYPE] = ["search"]  # noqa: RUF012

    def __init__(
        self,
        uri: Uri | None = None,
        name: str = "passages",
        *,
        collection: Collection | None = None,
        scope: Filters | None = None,
        model: Model | None = None,
        storage_options: Mapping[str, str] | None = None,
        tool_name: str = "search",
        **tool_options: Any,
    ) -> None:
        self.collection = open_collection(
            uri,
            name,
            collection,
            to_filter(scope),
            create=False,
            model=model,
            storage_options=storage_options,
        )
        self._tool = SearchTool(self.collection, name=tool_name, **tool_options)

    def search(self, /, query: str | None = None, **arguments: Any) -> Results:
        """A bad argument raises a `ToolInputError`, whose message an agent shows to its model."""
        return self._tool.run({"query": query, **arguments})

    def get_metadata_from_fn_name(
        self, fn_name: str, spec_functions: list[SPEC_FUNCTION_TYPE] | None = None
    ) -> ToolMetadata | None:
        if fn_name != "search":
            return super().get_metadata_from_fn_name(fn_name, spec_functions)
        return ToolMetadata(self._tool.description, self._tool.name, self._tool.arguments)
