"""The core's search, read and describe tools, as a tool spec."""

from typing import Any

from llama_index.core.llms import ImageBlock, TextBlock
from llama_index.core.tools import ToolMetadata
from llama_index.core.tools.tool_spec.base import SPEC_FUNCTION_TYPE, BaseToolSpec
from llama_index.vector_stores.colplug.conditions import Filters
from llama_index.vector_stores.colplug.opening import open_table

from colplug import Collection
from colplug.adapters import Uri, take
from colplug.tool import (
    TOOL_OPTIONS,
    Answer,
    Description,
    Reading,
    Results,
    SearchTool,
    Tool,
    all_tools,
)

type _Blocks = list[TextBlock | ImageBlock]


class ColplugToolSpec(BaseToolSpec):
    """Gives an agent the tools to search, read and describe a table that exists.

    A bad argument raises a `ToolInputError`, whose message an agent shows to its model.

    Args:
        uri, name: Where the table is. Or else give a ready `collection`.
        scope: A filter that no argument from a model can widen.
        tool_name: What the model calls the search tool. The others' names start with it.
        **options: `SearchTool`'s options, such as `description` and `min_score`, and the store's,
            such as `cache_bytes`.
    """

    spec_functions: list[SPEC_FUNCTION_TYPE] = ["search", "read", "describe"]  # noqa: RUF012

    def __init__(
        self,
        uri: Uri | None = None,
        name: str | None = None,
        *,
        collection: Collection | None = None,
        scope: Filters | None = None,
        tool_name: str = "search",
        **options: Any,
    ) -> None:
        tool_options = take(options, TOOL_OPTIONS)
        table = {"uri": uri, "name": name, "collection": collection, "scope": scope}
        self.collection = open_table(table | options, create=False)
        search = SearchTool(self.collection, name=tool_name, **tool_options)
        self._search, self._read, self._describe = all_tools(search)

    def search(self, /, query: str | None = None, **arguments: Any) -> Results | _Blocks:
        return _with_images(self._search.run({"query": query, **arguments}))

    def read(self, /, id: str | None = None, **arguments: Any) -> Reading | _Blocks:
        return _with_images(self._read.run({"id": id, **arguments}))

    def describe(self, /, source: str | None = None, **arguments: Any) -> Description:
        return self._describe.run({"source": source, **arguments})

    def get_metadata_from_fn_name(
        self, fn_name: str, spec_functions: list[SPEC_FUNCTION_TYPE] | None = None
    ) -> ToolMetadata | None:
        tools: dict[str, Tool[Any]] = {
            "search": self._search,
            "read": self._read,
            "describe": self._describe,
        }
        if (tool := tools.get(fn_name)) is None:
            return super().get_metadata_from_fn_name(fn_name, spec_functions)
        return ToolMetadata(tool.description, tool.name, tool.arguments)


def _with_images[Kind: Answer](answer: Kind) -> Kind | _Blocks:
    """The answer, or if it has images the blocks that show a model its JSON and then those."""
    if not answer.attachments:
        return answer
    return answer.blocks(
        lambda text: TextBlock(text=text),
        lambda image: ImageBlock(image=image.base64.encode(), image_mimetype=image.mime_type),
    )
