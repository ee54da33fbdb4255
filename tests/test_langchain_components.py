"""The adapters inside LangChain's own indexer, retrievers and agent."""

import datetime
import json

import jsonschema
import pytest
from langchain.agents import create_agent
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    ParentDocumentRetriever,
    SelfQueryRetriever,
    TimeWeightedVectorStoreRetriever,
)
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.indexing import InMemoryRecordManager, aindex, index
from langchain_core.language_models import FakeListLLM, GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.stores import InMemoryStore
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import CharacterTextSplitter

from colplug import Passage
from colplug.tool import HIDDEN_KEYS
from langchain_colplug import (
    ColplugReranker,
    ColplugTranslator,
    ColplugVectorStore,
    create_search_tool,
    create_tools,
)
from tests import checkpoints

ROWS = {
    "a": ("apple banana", {"team": "red", "n": 1, "day": datetime.date(2024, 1, 5)}),
    "b": ("cherry delta", {"team": "red", "n": 2, "day": "2024-03-01", "tags": ["x", "y"]}),
    "c": ("eagle forest", {"team": "blue", "n": 3, "at": datetime.datetime(2024, 1, 5, 9, 30)}),
    "d": ("glacier harbour", {"team": "Dark Blue", "source": "ice.md", "tags": ["y"]}),
}
DOCUMENTS = [Document(text, id=key, metadata=metadata) for key, (text, metadata) in ROWS.items()]


def ids(documents):
    return "".join(document.id for document in documents)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """With no query expansion, whose random vectors can outweigh a query of one word."""
    return checkpoints.pylate(tmp_path_factory.mktemp("tiny"), expansion=False)


@pytest.fixture(scope="module")
def full(tiny_model):
    return ColplugVectorStore.from_documents(DOCUMENTS, model=tiny_model)


@pytest.fixture
def empty(tiny_model):
    return ColplugVectorStore(model=tiny_model)


async def test_the_indexing_api(empty, encoded):
    records = InMemoryRecordManager("test")
    options = {"source_id_key": "source", "key_encoder": "sha256"}

    def files(**texts):
        return [Document(text, metadata={"source": name}) for name, text in texts.items()]

    index(files(a="apple", b="banana"), records, empty, cleanup="incremental", **options)
    done = index(files(a="apple", b="cherry"), records, empty, cleanup="incremental", **options)
    assert (done["num_added"], done["num_skipped"], done["num_deleted"]) == (1, 1, 1)
    assert empty.get()["documents"] == ["apple", "cherry"]
    await aindex(files(b="cherry", c="delta"), records, empty, cleanup="full", **options)
    assert empty.get()["documents"] == ["cherry", "delta"]
    assert sorted(encoded) == ["apple", "banana", "cherry", "delta"]


async def test_parent_documents(empty):
    splitter = CharacterTextSplitter(separator=". ", chunk_size=14, chunk_overlap=0)
    retriever = ParentDocumentRetriever(
        vectorstore=empty, docstore=InMemoryStore(), child_splitter=splitter, search_kwargs={"k": 1}
    )
    parents = [Document("apple banana. cherry delta"), Document("eagle forest. island jungle")]
    retriever.add_documents(parents, ids=["first", "second"])
    assert empty.similarity_search("island", 1)[0].metadata == {"doc_id": "second"}
    assert retriever.invoke("island") == parents[1:]
    assert await retriever.ainvoke("cherry") == parents[:1]


async def test_an_ensemble_merges_equal_documents(full):
    parts = [full.as_retriever(k=1), full.as_retriever(mode="text")]
    ensemble = EnsembleRetriever(retrievers=parts)
    assert ensemble.invoke("eagle") == DOCUMENTS[2:3]
    assert sorted(ids(await ensemble.ainvoke("eagle forest glacier"))) == ["c", "d"]


def test_time_weighting(empty):
    retriever = TimeWeightedVectorStoreRetriever(vectorstore=empty, decay_rate=0.5, k=1)
    then = datetime.datetime.now() - datetime.timedelta(days=9)
    retriever.add_documents([Document("apple", id="o")], current_time=then)
    retriever.add_documents([Document("apple banana", id="n"), Document("zebra", id="z")])
    assert empty.similarity_search("apple", 1)[0].metadata["created_at"] == then
    assert ids(retriever.invoke("apple")) == "n"


async def test_reranking_behind_another_store(tiny_model):
    dense = InMemoryVectorStore.from_documents(DOCUMENTS, DeterministicFakeEmbedding(size=8))
    reranker = ColplugReranker(model=tiny_model, top_n=2)
    retriever = ContextualCompressionRetriever(
        base_compressor=reranker, base_retriever=dense.as_retriever()
    )
    for document in DOCUMENTS:
        best, second = retriever.invoke(document.page_content)
        assert best.metadata.pop("relevance_score") > second.metadata["relevance_score"]
        assert best == document
    assert (await retriever.ainvoke("glacier"))[0].id == "d"
    reranker.top_n = None
    assert len(reranker.compress_documents(DOCUMENTS, "apple")) == 4
    assert not any("relevance_score" in document.metadata for document in DOCUMENTS)
    assert reranker.compress_documents([], "apple") == []
    for mistake in ({"top_n": 0}, {"top_k": 2}):
        with pytest.raises(ValueError, match="top_"):
            ColplugReranker(model=tiny_model, **mistake)


def self_query(store, filter, query="apple", limit=None, **options):
    reply = json.dumps({"query": query, "filter": filter, "limit": limit})
    names = ("team", "n", "day", "at", "tags")
    return SelfQueryRetriever.from_llm(
        FakeListLLM(responses=[reply]),
        store,
        "Words",
        [{"name": name, "description": name, "type": "string"} for name in names],
        structured_query_translator=ColplugTranslator(),
        enable_limit=True,
        **options,
    )


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ("NO_FILTER", "abcd"),
        ('and(eq("team", "red"), gt("n", 1))', "b"),
        ('or(lte("n", 1), gte("n", 3))', "ac"),
        ('not(lt("n", 2), ne("team", "red"))', "b"),
        ('in("n", [1, 3])', "ac"),
        ('gt("n", "1")', "bc"),
        ('in("n", ["1", "3"])', "ac"),
        ('nin("team", "red")', "cd"),
        ('contain("tags", "y")', "bd"),
        ('contain("tags", ["x", "y"])', "b"),
        ('like("team", "blue")', "cd"),
        ('like("team", "b%")', "c"),
        ('eq("day", "2024-01-05")', "a"),
        ('in("day", ["2024-01-05", "2024-03-01"])', "ab"),
        ('gt("day", "2024-01-01")', "ab"),
        ('lt("day", "2024-02-01")', "a"),
        ('eq("at", "2024-01-05T09:30:00")', "c"),
        ('gte("at", "2024-01-05T09:00:00Z")', "c"),
    ],
)
def test_self_query(full, filter, expected):
    assert "".join(sorted(ids(self_query(full, filter).invoke("?")))) == expected


async def test_self_query_with_only_a_filter_lists_what_matches(full):
    assert ids(await self_query(full, 'gt("n", 0)', query="", limit=2).ainvoke("?")) == "ab"


def test_self_query_cannot_replace_a_scope_or_the_apps_filter(full):
    red, wide = {"team": "red"}, 'or(eq("team", "blue"), gt("n", 1))'
    assert ids(self_query(full.scoped(red), wide).invoke("?")) == "b"
    for search_type in ("similarity", "mmr"):
        retriever = self_query(full, wide, search_kwargs={"filter": red}, search_type=search_type)
        assert ids(retriever.invoke("?")) == "b"


def test_self_query_leaves_blank_arguments_out(full):
    assert len(self_query(full, "", query=None, limit=0).invoke("?")) == 4


def test_a_hidden_key_looks_absent_to_self_query_but_not_to_the_app(empty):
    row = Passage(id="p", text="apple", metadata={"n": 41}, extras={HIDDEN_KEYS: ["n"]})
    empty.collection.add_passages([row])
    for probe in ('gt("n", 40)', 'gt("n", 42)', 'eq("n", 41)'):
        assert self_query(empty, probe).invoke("?") == []
    apps = {"search_kwargs": {"filter": {"n": 41}}}
    assert ids(self_query(empty, 'ne("n", 41)', **apps).invoke("?")) == "p"


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


def agent(tool, *calls):
    turns = [
        AIMessage("", tool_calls=[{"name": tool.name, "args": arguments, "id": str(i)}])
        for i, arguments in enumerate(calls)
    ]
    return create_agent(Scripted(messages=iter([*turns, AIMessage("Done.")])), [tool])


def test_an_agent_sees_sources_and_is_told_its_mistakes(full):
    calls = [
        {"query": "glacier", "k": 1},
        {"query": "glacier", "filter": {"team": "green"}},
        {"query": "glacier", "k": 1, "filter": '{"team": "blue"}', "mode": None},
        {"query": "glacier", "k": 999},
        {"query": "glacier", "filtr": {"team": "red"}},
        {"query": "glacier", "filter": {"n": {"$about": 2}}},
        {},
    ]
    messages = agent(create_search_tool(full), *calls).invoke({"messages": "?"})["messages"]
    found, nothing, lenient, *mistakes = [each for each in messages if each.type == "tool"]
    [result] = json.loads(found.content)["results"]
    assert (result["id"], result["source"], result["text"]) == ("d", "ice.md", "glacier harbour")
    assert [(each.id, each.metadata["source"]) for each in found.artifact] == [("d", "ice.md")]
    assert "No passage matches" in nothing.content
    assert ids(lenient.artifact) == "c"
    for message, cause in zip(mistakes, ["k: ", "filtr: ", "$about", "query: "], strict=True):
        assert message.status == "error"
        assert cause in message.content
    assert messages[-1].content == "Done."


async def test_an_agent_cannot_leave_its_scope(full):
    calls = [
        {"query": "eagle", "filter": {"$or": [{"team": "blue"}, {"n": 1}]}},
        {"query": "eagle", "scope": {"team": "blue"}},
    ]
    for tool in (
        create_search_tool(full.scoped({"team": "red"})),
        create_search_tool(collection=full.collection, scope=lambda m: m["team"] == "red"),
    ):
        messages = (await agent(tool, *calls).ainvoke({"messages": "?"}))["messages"]
        narrowed, refused = [each for each in messages if each.type == "tool"]
        assert ids(narrowed.artifact) == "a"
        assert refused.status == "error"


def test_an_agent_describes_searches_and_reads_two_collections(full, empty):
    empty.add_texts(["tiger", "zebra"], [{"source": "zoo.md"}] * 2, ids=["t", "z"])
    tools = [*create_tools(full, scope={"team": "red"}), *create_tools(empty, tool_name="zoo")]
    calls = [
        ("describe", {}),
        ("read", {"id": "c"}),
        ("zoo", {"query": "tiger", "k": 1}),
        ("zoo_read", {"id": "t", "around": 1}),
        ("zoo_describe", {}),
    ]
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": name}])
        for name, arguments in calls
    ]
    model = Scripted(messages=iter([*turns, AIMessage("Done.")]))
    messages = create_agent(model, tools).invoke({"messages": "?"})["messages"]
    described, outside, found, read, zoo = [each for each in messages if each.type == "tool"]
    assert {"key": "team", "passages": 2, "samples": ["red"]} in json.loads(described.content)[
        "keys"
    ]
    assert outside.status == "error" and "eagle" not in outside.content
    assert (ids(found.artifact), ids(read.artifact)) == ("t", "tz")
    assert json.loads(zoo.content)["documents"] == [{"source": "zoo.md", "passages": 2}]


def test_the_tools_take_a_filter_and_nulls_in_strict_mode(full):
    calls = [{"query": "apple", "k": 4, "filter": '{"n": {"$gte": "3"}}'}, {"id": "c"}, {}]
    for tool, call, shown in zip(create_tools(full), calls, ["eagle", "eagle", "ice"], strict=True):
        schema = convert_to_openai_tool(tool, strict=True)["function"]["parameters"]
        arguments = dict.fromkeys(schema["required"]) | call
        jsonschema.validate(arguments, schema)
        assert shown in tool.invoke(arguments) and "apple" not in tool.invoke(arguments)


def test_what_the_model_is_told_of_the_tool(full, tmp_path):
    store = ColplugVectorStore(collection=full.collection, mode="text")
    tool = create_search_tool(store, name="manuals", description="Our manuals.", max_k=7)
    function = convert_to_openai_tool(tool)["function"]
    assert (function["name"], function["description"]) == ("manuals", "Our manuals.")
    assert function["parameters"]["required"] == ["query"]
    assert list(function["parameters"]["properties"]) == ["query", "k", "filter", "mode"]
    assert function["parameters"]["properties"]["k"]["maximum"] == 7
    assert [each["id"] for each in json.loads(tool.invoke("eagle"))["results"]] == ["c"]
    full.save_local(tmp_path, "docs")
    assert create_search_tool(uri=tmp_path, name="docs").name == "search"
    assert create_search_tool(uri=tmp_path, name="docs", tool_name="find").name == "find"
    with pytest.raises(TypeError, match="scope="):
        create_search_tool(full.as_retriever(filter={"team": "red"}))
