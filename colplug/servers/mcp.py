"""Offers the search, read and describe tools to MCP clients."""

import importlib.metadata
from typing import Any

import anyio
import anyio.to_thread
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from colplug.errors import ColplugError
from colplug.images.stored import StoredImage
from colplug.tool import SearchTool, Tool, all_tools


def create_server(search: SearchTool) -> Server[Any]:
    """A server with this search tool, and with the tools that read and describe its collection.

    It is the low-level kind, since `MCPServer` drops unknown arguments: a misspelt filter, say.
    """
    tools: dict[str, Tool[Any]] = {tool.name: tool for tool in all_tools(search)}

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(map(_listing, tools.values())))

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name not in tools:
            return _failure(f"There is no such tool. Call {' or '.join(tools)}.")
        try:
            answer = await anyio.to_thread.run_sync(tools[call.name].run, call.arguments or {})
        except ColplugError as error:
            return _failure(str(error))
        return types.CallToolResult(
            content=answer.blocks(_text_block, _image_block),
            structured_content=answer.model_dump(mode="json"),
        )

    version = importlib.metadata.version("colplug")
    return Server("colplug", version=version, on_list_tools=list_tools, on_call_tool=call_tool)


def serve(search: SearchTool) -> None:
    """Answer on standard input and output until the client leaves."""

    async def run() -> None:
        server = create_server(search)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(run)


def _listing(tool: Tool[Any]) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.arguments.model_json_schema(),
        output_schema=tool.answer_type.model_json_schema(),
        annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )


def _failure(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[_text_block(message)], is_error=True)


def _text_block(text: str) -> types.ContentBlock:
    return types.TextContent(text=text)


def _image_block(image: StoredImage) -> types.ContentBlock:
    return types.ImageContent(data=image.base64, mime_type=image.mime_type)
