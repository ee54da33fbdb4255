"""The retriever, the reranker and the tool, alone and inside LlamaIndex's own components."""

import copy
import json

import pytest
from llama_index.core import StorageContext
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.indices.query.query_transform import HyDEQueryTransform
from llama_index.core.llms import ChatMessage, CompletionResponse, MockLLM
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.node_parser import get_leaf_nodes
from llama_index.core.query_engine import RetrieverQueryEngine, TransformQueryEngine
from llama_index.core.retrievers import (
    AutoMergingRetriever,
    QueryFusionRetriever,
    VectorIndexAutoRetriever,
    VectorIndexRetriever,
)
from llama_index.core.schema import Document, MetadataMode, NodeWithScore, TextNode
from llama_index.core.vector_stores.types import VectorStoreInfo
from llama_index.postprocessor.colplug import ColplugRerank
from llama_index.retrievers.colplug import ColplugRetriever
from llama_index.tools.colplug import ColplugToolSpec
from llama_index.vector_stores.colplug import ColplugIndex

from colplug.errors import CollectionNotFoundError
from tests.test_llamaindex_store import (  # noqa: F401
    DefaultModelError,
    chunks,
    hierarchy,
    ids,
    no_default_models,
    where,
)


@pytest.fixture
def index(kb):
    return ColplugIndex(chunks(), collection=kb)


def answering(text):
    class Scripted(MockLLM):
        def complete(self, *_, **__):
            return CompletionResponse(text=text)

    return Scripted()


def test_the_real_model_matches_by_meaning(colbert):
    texts = ["delivery takes three days by courier", "returns within thirty days if broken"]
    documents = [Document(text=text) for text in texts]
    retriever = ColplugRetriever.from_documents(documents, model=colbert, mode="maxsim")
    found = retriever.retrieve("refund window damaged")
    assert [node.text for node in found] == texts[::-1]
    given = [NodeWithScore(node=TextNode(text=text)) for text in texts]
    reranked = ColplugRerank(model=colbert).postprocess_nodes(
        given, query_str="refund window damaged"
    )
    assert [n.score for n in reranked] == pytest.approx([n.score for n in found], abs=0.02)


def test_building_and_reopening(tiny_model, tmp_path, encoded):
    with pytest.raises(ValueError, match="similarity_top_k"):
        ColplugRetriever.from_nodes(chunks(), model=tiny_model, similarity_top_k=0)
    assert encoded == []
    built = ColplugRetriever.from_nodes(
        chunks(), uri=tmp_path, model=tiny_model, similarity_top_k=3
    )
    opened = ColplugRetriever(tmp_path)
    assert opened.retrieve("apple") == built.retrieve("apple")[:2]
    opened.similarity_top_k = 3
    assert opened.retrieve("apple") == built.retrieve("apple")


@pytest.mark.parametrize("opener", [ColplugRetriever, ColplugToolSpec])
def test_a_missing_table_is_refused(opener, tmp_path):
    with pytest.raises(CollectionNotFoundError):
        opener(tmp_path / "mistyped")
    with pytest.raises(ValueError, match="uri="):
        opener()
    assert not (tmp_path / "mistyped").exists()


def test_restrictions_and_scope(index):
    def found(**options):
        return set(ids(index.as_retriever(similarity_top_k=9, **options).retrieve("apple")))

    assert found(node_ids=[]) == found(doc_ids=[]) == set()
    assert found(node_ids=["a0", "b0"], filters=where("team", "y")) == {"b0"}
    assert found(scope=where("team", "x"), filters={"n": {"$gt": 0}}) == {"c0"}
    assert ids(index.as_retriever(filters=where("n", 2)).retrieve("")) == ["c0"]
    with pytest.raises(ValueError, match="expected a list"):
        found(doc_ids="ab")


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, "hybrid"),
        ({"mode": "maxsim"}, "maxsim"),
        ({"mode": "hybrid"}, "hybrid"),
        ({"mode": "text"}, "text"),
        ({"vector_store_query_mode": "hybrid", "alpha": 0.7}, "hybrid"),
        ({"vector_store_query_mode": "hybrid", "alpha": 0}, "text"),
        ({"vector_store_query_mode": "hybrid", "alpha": 1}, "maxsim"),
        ({"vector_store_query_mode": "sparse", "similarity_top_k": 1, "sparse_top_k": 2}, "text"),
    ],
)
def test_modes_are_the_cores(index, options, mode):
    found = index.as_retriever(filters=where("n", 0, ">"), **options).retrieve("apple delta")
    hits = index.collection.search("apple delta", 2, mode=mode, filter={"n": {"$gt": 0}})
    assert [(node.id_, node.score) for node in found] == [(hit.id, hit.score) for hit in hits]
    assert set(ids(found)) == {"b0", "d0"}


def test_min_score_and_per_source(kb):
    pages = [Document(id_="file", text=text) for text in ("apple", "apple river")]
    index = ColplugIndex.from_documents(
        [*pages, Document(id_="other", text="tiger")], collection=kb
    )
    hits = kb.search("apple", mode="hybrid")
    floor = (hits[1].score + hits[2].score) / 2

    def stock(**options):
        return VectorIndexRetriever(index, similarity_top_k=9, vector_store_kwargs=options)

    def ours(**options):
        return index.as_retriever(similarity_top_k=9, **options)

    for make in (stock, ours):
        found = make(min_score=floor).retrieve("apple")
        assert [node.score for node in found] == [hit.score for hit in hits[:2]]
        found = make(per_source=1).retrieve("apple")
        assert [node.node.ref_doc_id for node in found] == ["file", "other"]
    assert len(ColplugToolSpec(collection=kb, per_source=1).search("apple").results) == 2


def auto_retriever(index, filters, query="apple", top_k=None, **options):
    """The stock class, with a model that asks for this."""
    request = json.dumps({"query": query, "filters": filters, "top_k": top_k})
    info = VectorStoreInfo(content_info="Words", metadata_info=[])
    return VectorIndexAutoRetriever(index, info, answering(request), similarity_top_k=9, **options)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"key": "n", "operator": ">", "value": "1"}, ["c0", "d0"]),
        ({"key": "n", "value": "1"}, ["b0"]),
        ({"key": "n", "operator": "in", "value": ["0", "3"]}, ["a0", "d0"]),
        ({"key": "n", "operator": "in", "value": "3"}, ["d0"]),
        ({"key": "", "value": ""}, ["a0", "b0", "c0", "d0"]),
    ],
)
def test_the_auto_retriever_takes_quoted_numbers_and_blanks(index, condition, expected):
    assert sorted(ids(auto_retriever(index, [condition], top_k=0).retrieve("?"))) == expected


async def test_a_hidden_key_looks_absent_to_the_auto_retriever_but_not_to_the_app(kb):
    node = TextNode(id_="p", text="apple", metadata={"pay": 41}, excluded_llm_metadata_keys=["pay"])
    index = ColplugIndex([node], collection=kb)
    for bound in (40, 42):
        probe = auto_retriever(index, [{"key": "pay", "operator": ">", "value": bound}])
        assert probe.retrieve("?") == await probe.aretrieve("?") == []
    unequal = [{"key": "pay", "operator": "!=", "value": 41}]
    assert ids(auto_retriever(index, unequal, extra_filters=where("pay", 41)).retrieve("?")) == [
        "p"
    ]
    assert ids(VectorIndexRetriever(index, filters=where("pay", 41)).retrieve("apple")) == ["p"]
    assert VectorIndexRetriever(index, filters=where("pay", "41")).retrieve("apple") == []


def test_mmr(kb):
    texts = ["apple banana", "apple banana", "apple tiger zebra"]
    index = ColplugIndex([TextNode(text=text) for text in texts], collection=kb)
    for threshold, second in ((1, texts[1]), (0.1, texts[2]), (0, texts[2])):
        retriever = index.as_retriever(
            vector_store_query_mode="mmr", vector_store_kwargs={"mmr_threshold": threshold}
        )
        assert [node.text for node in retriever.retrieve("apple banana")] == [texts[0], second]
    both = index.as_retriever(
        mode="hybrid", vector_store_query_mode="mmr", vector_store_kwargs={"mmr_threshold": 0}
    )
    hits = kb.search_mmr("apple banana", 2, mode="hybrid", lambda_mult=0)
    assert [node.score for node in both.retrieve("apple banana")] == [hit.score for hit in hits]


@pytest.mark.parametrize("template", ["{metadata_str}\n\n{content}", "{content} ({metadata_str})"])
def test_highlights_are_spans_of_the_text_not_of_what_was_encoded(kb, template):
    text = "\n café 😀 river tiger meadow \n"
    node = TextNode(text=text, metadata={"title": "zebra island"}, text_template=template)
    index = ColplugIndex([node], collection=kb)
    [found] = index.as_retriever(highlights=True).retrieve("tiger zebra")
    assert [(text[h.start : h.end], h.query_word) for h in found.highlights] == [("tiger", "tiger")]
    assert found.node == node
    answer = index.as_query_engine(MockLLM(), highlights=True).query("tiger zebra")
    assert answer.source_nodes[0].highlights == found.highlights


def test_hyde_searches_with_the_hypothetical_text(index):
    engine = RetrieverQueryEngine.from_args(index.as_retriever(similarity_top_k=1), llm=MockLLM())
    for text, wanted in (("eagle forest", "c0"), ("cherry delta", "b0")):
        hyde = TransformQueryEngine(engine, HyDEQueryTransform(answering(text)))
        assert ids(hyde.query("what").source_nodes) == [wanted]


async def test_fusion_merges_our_nodes_with_another_retrievers(kb):
    node = TextNode(text="apple", metadata={"z": 1, "a": 2})
    index = ColplugIndex([node, TextNode(text="tiger")], collection=kb)
    retrievers = [index.as_retriever(), index.as_retriever(mode="text", highlights=True)]
    with pytest.raises(DefaultModelError):
        QueryFusionRetriever(retrievers)
    fusion = QueryFusionRetriever(
        retrievers, answering("apple river"), mode="reciprocal_rerank", similarity_top_k=9
    )
    found = await fusion.aretrieve("apple")
    assert [each.text for each in found] == ["apple", "tiger"]
    assert found[0].node.hash == node.hash


def test_auto_merging(tiny_model):
    texts = [" ".join([words] * 30) for words in ("tiger river", "delta apple")]
    nodes = hierarchy([Document(text=text) for text in texts], 256, 24)
    context, leaves = StorageContext.from_defaults(), get_leaf_nodes(nodes)
    context.docstore.add_documents(nodes)
    k = sum(leaf.text in texts[0] for leaf in leaves)
    base = ColplugIndex(leaves, storage_context=context, model=tiny_model).as_retriever(
        similarity_top_k=k
    )
    assert len(base.retrieve("tiger river")) > 1
    merged = AutoMergingRetriever(base, context).retrieve("tiger river")
    assert [found.text for found in merged] == texts[:1]


def test_reranking_copies_and_remembers(tiny_model, encoded):
    given = [NodeWithScore(node=node, score=0.5) for node in chunks()]
    before = copy.deepcopy(given)
    rerank = ColplugRerank(2, tiny_model, keep_retrieval_score=True)
    best = rerank.postprocess_nodes(given, query_str="apple glacier")
    assert ids(best) == ["d0", "a0"]
    assert best[0].score > best[1].score
    assert best[0].metadata["retrieval_score"] == 0.5
    assert "retrieval_score" not in best[0].get_content(MetadataMode.LLM)
    assert ids(rerank.postprocess_nodes(given, query_str="eagle"))[0] == "c0"
    assert (given, len(encoded)) == (before, 4)
    assert rerank.postprocess_nodes([], query_str="apple") == []
    again = ColplugRerank.from_json(rerank.to_json())
    assert again.postprocess_nodes(given, query_str="apple glacier") == best
    with pytest.raises(ValueError, match="needs the query"):
        rerank.postprocess_nodes(given)
    with pytest.raises(ValueError, match="top_n"):
        ColplugRerank(0)


def test_the_tool_searches_for_the_bare_query_and_hides_what_the_node_hides(kb):
    metadata = {"file_name": "zoo.md", "price": "classified"}
    node = TextNode(text="tiger", metadata=metadata, excluded_llm_metadata_keys=["price"])
    ColplugIndex([node], collection=kb)
    spec = ColplugToolSpec(kb.uri, tool_name="zoo", description="Animals.")
    tool, read, describe = spec.to_tool_list()
    schema = tool.metadata.to_openai_tool()["function"]
    assert (schema["name"], schema["description"]) == ("zoo", "Animals.")
    assert schema["parameters"]["required"] == ["query"]
    [result] = json.loads(tool("tiger").content)["results"]
    assert result["score"] == round(kb.search("tiger")[0].score, 4)
    assert result["source"] == "zoo.md"
    assert "classified" not in str(result)
    assert (read.metadata.name, describe.metadata.name) == ("zoo_read", "zoo_describe")
    for content in (read(source="zoo.md").content, describe().content):
        assert "zoo.md" in content and "price" not in content and "classified" not in content


async def test_a_function_agent_recovers_from_bad_arguments_and_stays_in_scope(index):
    calls = [
        {"query": "apple", "filtre": {"n": 0}},
        {"k": 1},
        {"query": "cherry", "filter": {"team": "y"}},
        {"query": "apple", "mode": "text"},
    ]
    replies = []

    def model(messages, **_):
        replies[:] = [message.content for message in messages if message.role == "tool"]
        if len(replies) == len(calls):
            return ChatMessage(role="assistant", content="done")
        call = ToolCallBlock(
            tool_call_id=str(len(replies)), tool_name="search", tool_kwargs=calls[len(replies)]
        )
        return ChatMessage(role="assistant", blocks=[call])

    tools = ColplugToolSpec(collection=index.collection, scope=where("team", "x")).to_tool_list()
    agent = FunctionAgent(tools=tools, llm=MockFunctionCallingLLM(response_generator=model))
    assert str(await agent.run("Find apples.")) == "done"
    assert "filtre: there is no such argument" in replies[0]
    assert "query" in replies[1] and "Try again" in replies[1]
    assert "No passage matches" in replies[2]
    assert [result["id"] for result in json.loads(replies[3])["results"]] == ["a0"]
