"""Offers the search tool to MCP clients."""

import importlib.metadata
from typing import Any

import anyio
import anyio.to_thread
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from colplug.errors import ColplugError
from colplug.tool import Results, SearchTool


def create_server(tool: SearchTool) -> Server[Any]:
    """The low-level server, as `MCPServer` drops unknown arguments: a misspelt filter, say."""
    offer = types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.arguments.model_json_schema(),
        output_schema=Results.model_json_schema(),
        annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[offer])

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name != tool.name:
            return _answer(f"There is no such tool. Call {tool.name}.", is_error=True)
        try:
            results = await anyio.to_thread.run_sync(tool.run, call.arguments or {})
        except ColplugError as error:
            return _answer(str(error), is_error=True)
        return _answer(str(results), structured_content=results.model_dump(mode="json"))

    version = importlib.metadata.version("colplug")
    return Server("colplug", version=version, on_list_tools=list_tools, on_call_tool=call_tool)


def serve(tool: SearchTool) -> None:
    """Answer on standard input and output until the client leaves."""

    async def run() -> None:
        server = create_server(tool)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(run)


def _answer(text: str, **fields: Any) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], **fields)
