"""The core's search tool, as a LangChain tool."""

from collections.abc import Mapping
from typing import Any

from langchain_core.documents import Document
from langchain_core.tools import BaseTool, ToolException
from pydantic import Field

from colplug import Collection
from colplug.adapters import OPENING_ARGUMENTS, Uri, refuse_unknown
from colplug.tool import SearchTool, ToolInputError
from langchain_colplug import arguments
from langchain_colplug.convert import DocumentFilter
from langchain_colplug.vectorstore import ColplugVectorStore

_TOOL = ("description", "k", "max_k", "max_characters", "mode")


class ColplugSearchTool(BaseTool):
    """Made by `create_search_tool`."""

    search: SearchTool = Field(exclude=True, repr=False)

    def _to_args_and_kwargs(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> tuple[tuple[str, ...], dict[str, Any]]:
        """The core checks the arguments, as it words its complaints for the model."""
        return (), {"given": {"query": tool_input} if isinstance(tool_input, str) else tool_input}

    def _run(self, given: Mapping[str, Any]) -> tuple[str, list[Document]]:
        try:
            answer = self.search.run(given)
        except ToolInputError as error:
            raise ToolException(str(error)) from None
        shown = [
            Document(
                result.text,
                id=result.id,
                metadata={"source": result.source, "score": result.score, **result.metadata},
            )
            for result in answer.results
        ]
        return str(answer), shown


def create_search_tool(
    store: ColplugVectorStore | Collection | None = None,
    *,
    uri: Uri | None = None,
    name: str | None = None,
    collection: Collection | None = None,
    scope: DocumentFilter | None = None,
    tool_name: str | None = None,
    **options: Any,
) -> BaseTool:
    """A tool with which a model searches a store, a collection, or an existing table at `uri`.

    The model gets JSON with ids, sources, scores and text. The message's artifact holds the same
    as documents.

    Args:
        store: A store or a collection. Its scope holds for the tool too.
        uri: A saved table's folder or address.
        name: With `uri`, the table's name. Without, the tool's.
        collection: The same as `store`.
        scope: A filter that the model cannot search outside of.
        tool_name: What the model calls the tool: "search" by default.
        **options: `description`, `k`, `max_k`, `max_characters` and `mode` for the tool, and
            `model`, `storage_options` and `cache_bytes` for the table.
    """
    refuse_unknown(options, (*_TOOL, *OPENING_ARGUMENTS), "create_search_tool")
    own = {option: options.pop(option) for option in _TOOL if option in options}
    if store is not None and collection is not None:
        raise ValueError("Pass a store or collection=, not both.")
    if isinstance(store, ColplugVectorStore):
        own.setdefault("mode", store.mode or "maxsim")
        store = store.collection
    if not isinstance(store, Collection | None):
        raise TypeError(
            f"create_search_tool takes a ColplugVectorStore or a Collection, not a "
            f"{type(store).__name__}. Pass a folder as uri=, and a filter as scope=."
        )
    if uri is None:
        tool_name, name = tool_name or name, None
    place = {"uri": uri, "name": name, "collection": collection if store is None else store}
    table = arguments.open_table({**place, "scope": scope, "create": False, **options})
    search = SearchTool(table, name=tool_name or "search", **own)
    return ColplugSearchTool(
        search=search,
        name=search.name,
        description=search.description,
        args_schema=search.arguments,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )
