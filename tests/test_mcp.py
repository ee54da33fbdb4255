import json
import os
import sys

import mcp

from colplug.servers.mcp import create_server
from colplug.tool import SearchTool


async def test_a_real_client_searches_within_the_scope(kb):
    tenants = [{"tenant": "one"}, {"tenant": "one"}, {"tenant": "two"}]
    kb.add(["apple river", "tiger", "apple"], ids=["a", "b", "other"], metadatas=tenants)
    options = ["--scope", '{"tenant": "one"}', "--tool-name", "docs", "--max-k", "5"]
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", "colplug", "mcp", kb.uri, *options],
        env=dict(os.environ),
    )
    async with mcp.Client(server) as client:
        tool, *others = (await client.list_tools()).tools
        assert [other.name for other in others] == ["docs_read", "docs_describe"]
        assert (tool.name, tool.input_schema["required"]) == ("docs", ["query"])
        assert tool.input_schema["properties"]["k"]["maximum"] == 5
        assert tool.annotations.read_only_hint

        answer = await client.call_tool("docs", {"query": "apple"})
        assert [result["id"] for result in answer.structured_content["results"]] == ["a", "b"]
        assert json.loads(answer.content[0].text)["results"][0]["text"] == "apple river"

        answer = await client.call_tool("docs", {"query": "apple", "filter": {"tenant": "two"}})
        assert not answer.is_error and "No passage matches" in answer.content[0].text

        answer = await client.call_tool("docs", {"query": "apple", "filters": {"tenant": "two"}})
        assert answer.is_error and "filters: there is no such argument" in answer.content[0].text

        answer = await client.call_tool("docs_read", {"id": "a"})
        assert answer.structured_content["passages"][0]["text"] == "apple river"
        assert (await client.call_tool("docs_read", {"id": "other"})).is_error
        answer = await client.call_tool("docs_describe")
        tenant = {"key": "tenant", "passages": 2, "samples": ["one"]}
        assert answer.structured_content["keys"] == [tenant]

        kb.add(["zebra"], ids=["new"], metadatas=tenants[:1])
        answer = await client.call_tool("docs", {"query": "zebra", "k": 1})
        assert answer.structured_content["results"][0]["id"] == "new"


async def test_failures_are_answers_that_a_model_can_read(kb):
    async with mcp.Client(create_server(SearchTool(kb))) as client:
        answer = await client.call_tool("find", {"query": "apple"})
        assert answer.is_error and "Call search" in answer.content[0].text
        answer = await client.call_tool("search")
        assert answer.is_error and "query: Field required" in answer.content[0].text
        kb.drop()
        answer = await client.call_tool("search", {"query": "apple"})
        assert answer.is_error and "passages" in answer.content[0].text
