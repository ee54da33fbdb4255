"""The core's search, read and describe tools, as LangChain tools."""

from collections.abc import Mapping
from typing import Any, cast

from langchain_core.documents import Document
from langchain_core.tools import BaseTool, ToolException
from pydantic import Field

from colplug import Collection
from colplug.adapters import Uri, take
from colplug.tool import (
    TOOL_OPTIONS,
    Answer,
    Reading,
    Results,
    SearchTool,
    Tool,
    ToolInputError,
    all_tools,
)
from langchain_colplug import arguments
from langchain_colplug.convert import DocumentFilter
from langchain_colplug.images import image_fields
from langchain_colplug.vectorstore import ColplugVectorStore


class ColplugTool(BaseTool):
    """One of the core's tools. `create_search_tool` and `create_tools` make these."""

    core_tool: Tool[Any] = Field(exclude=True, repr=False)

    def _to_args_and_kwargs(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Pass the arguments on unchecked, since the core words its complaints for the model."""
        if isinstance(tool_input, str):  # A bare string is the first argument.
            tool_input = {next(iter(self.core_tool.arguments.model_fields)): tool_input}
        return (), {"given": tool_input}

    def _run(self, given: Mapping[str, Any]) -> tuple[str | list[dict[str, Any]], list[Document]]:
        try:
            answer = self.core_tool.run(given)
        except ToolInputError as error:
            raise ToolException(str(error)) from None
        return _content_of(answer), _documents_in(answer)


def create_search_tool(
    store: ColplugVectorStore | Collection | None = None,
    *,
    uri: Uri | None = None,
    name: str | None = None,
    collection: Collection | None = None,
    scope: DocumentFilter | None = None,
    tool_name: str | None = None,
    **options: Any,
) -> ColplugTool:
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
        **options: `SearchTool`'s options, such as `description` and `min_score`, and the store's,
            such as `cache_bytes`.
    """
    tool_options = take(options, TOOL_OPTIONS)
    if store is not None and collection is not None:
        raise ValueError("Pass a store or collection=, not both.")
    if isinstance(store, ColplugVectorStore):
        tool_options.setdefault("mode", store.mode)
        collection = store.collection
    elif isinstance(store, Collection):
        collection = store
    elif store is not None:
        raise TypeError(
            f"create_search_tool takes a ColplugVectorStore or a Collection, not a "
            f"{type(store).__name__}. Pass a folder as uri=, and a filter as scope=."
        )
    if collection is not None:
        tool_name = tool_name or name
        name = None

    options["create"] = options.get("create") or False
    table = {"uri": uri, "name": name, "collection": collection, "scope": scope}
    opened = arguments.open_table(table | options)
    return _for_langchain(SearchTool(opened, name=tool_name or "search", **tool_options))


def create_tools(
    store: ColplugVectorStore | Collection | None = None, **options: Any
) -> list[BaseTool]:
    """The search, read and describe tools. It takes the arguments of `create_search_tool`."""
    search = cast(SearchTool, create_search_tool(store, **options).core_tool)
    return [_for_langchain(tool) for tool in all_tools(search)]


def _for_langchain(tool: Tool[Any]) -> ColplugTool:
    return ColplugTool(
        core_tool=tool,
        name=tool.name,
        description=tool.description,
        args_schema=tool.arguments,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )


def _content_of(answer: Answer) -> str | list[dict[str, Any]]:
    """The answer's JSON, and after it a block for each of its images."""
    if not answer.attachments:
        return str(answer)
    return answer.blocks(
        lambda text: {"type": "text", "text": text},
        lambda image: {"type": "image", **image_fields(image)},
    )


def _documents_in(answer: object) -> list[Document]:
    """The passages that an answer shows the model."""
    documents = []
    if isinstance(answer, Results):
        for result in answer.results:
            metadata = {"source": result.source, "score": result.score, **result.metadata}
            documents.append(Document(result.text, id=result.id, metadata=metadata))
    elif isinstance(answer, Reading):
        for part in answer.passages:
            metadata = {"source": part.source, **part.metadata}
            documents.append(Document(part.text, id=part.id, metadata=metadata))
    return documents
