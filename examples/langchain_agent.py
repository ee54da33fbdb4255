"""Give an agent the tools to search and read, limited to the pages that customers may see."""

from pathlib import Path

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langchain_colplug import ColplugVectorStore, create_tools


class QuotingModel(BaseChatModel):
    """Stands in for a model with tools, and needs no API key: it searches, reads and quotes."""

    _llm_type = "quoting"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        if last.type == "human":
            call = {"name": "search", "args": {"query": last.content, "k": 1}, "id": "1"}
            reply = AIMessage("", tool_calls=[call])
        elif last.name == "search":
            call = {"name": "read", "args": {"id": last.artifact[0].id}, "id": "2"}
            reply = AIMessage("", tool_calls=[call])
        else:
            best = last.artifact[0]
            reply = AIMessage(f"From {best.metadata['source']}:\n{best.page_content}")
        return ChatResult(generations=[ChatGeneration(message=reply)])


pages = sorted((Path(__file__).parent / "sample").glob("*.md"))
store = ColplugVectorStore.from_texts(
    [page.read_text("utf-8") for page in pages],
    metadatas=[{"source": page.name, "audience": "customers"} for page in pages],
)
store.add_texts(["Refund a damaged bicycle only after a manager agrees."], [{"audience": "staff"}])

tools = create_tools(
    store, scope={"audience": "customers"}, description="Search the bicycle shop's help pages."
)
agent = create_agent(QuotingModel(), tools)
for message in agent.invoke({"messages": "Can I get a refund for a damaged bicycle?"})["messages"]:
    message.pretty_print()
