"""The tools that agents get, whichever framework offers them: search, read and describe."""

from colplug.filters import HIDDEN_KEYS
from colplug.tool.base import Answer, Tool, ToolInputError
from colplug.tool.budget import plain_metadata
from colplug.tool.describe import DescribeTool, Description
from colplug.tool.read import Reading, ReadTool
from colplug.tool.search import TOOL_OPTIONS, Results, SearchTool

__all__ = [
    "HIDDEN_KEYS",
    "TOOL_OPTIONS",
    "Answer",
    "DescribeTool",
    "Description",
    "ReadTool",
    "Reading",
    "Results",
    "SearchTool",
    "Tool",
    "ToolInputError",
    "all_tools",
    "plain_metadata",
]


def all_tools(search: SearchTool) -> tuple[SearchTool, ReadTool, DescribeTool]:
    """A search tool, with the tools that read and describe the same passages in the same budget.

    Beside a tool named "docs" they are "docs_read" and "docs_describe", so that one agent can have
    the tools of several collections.
    """
    prefix = "" if search.name == "search" else f"{search.name}_"
    collection = search.collection
    budget = search.max_characters
    return (
        search,
        ReadTool(collection, f"{prefix}read", search.name, budget, search.max_image_bytes),
        DescribeTool(collection, f"{prefix}describe", search.name, budget),
    )
