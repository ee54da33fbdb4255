"""Images through LangChain, LlamaIndex and the agents' tools."""

import base64
import io
import json
from pathlib import Path

import mcp
import pytest
from langchain_core.documents import Document
from llama_index.core.llms import ChatMessage, ChatResponse, ImageBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import ImageDocument, ImageNode, NodeWithScore, QueryBundle, TextNode
from llama_index.postprocessor.colplug import ColplugRerank
from llama_index.retrievers.colplug import ColplugRetriever
from llama_index.tools.colplug import ColplugToolSpec
from llama_index.vector_stores.colplug import ColplugIndex
from PIL import Image

import langchain_colplug
from colplug import Reranker
from colplug.errors import ModelError
from colplug.servers.mcp import create_server
from colplug.tool import SearchTool, all_tools
from langchain_colplug import ColplugReranker, ColplugVectorStore, create_search_tool
from tests.visual_checkpoints import noise


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "images").mkdir()
    names = [str(tmp_path / "images" / f"{n}.png") for n in range(3)]
    for n, name in enumerate(names):
        noise(n).save(name)
    return names


@pytest.fixture
def filled(pages, paths):
    pages.add_images(paths, ids=["0", "1", "2"], texts=["refund policy", "delivery times", ""])
    pages.add(["a refund takes a week"], ids=["text"])
    return pages


def base64_of(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def test_langchain_follows_chromas_conventions(pages, paths):
    store = ColplugVectorStore(collection=pages, mode="hybrid")
    assert store.add_images(paths, [{"n": n} for n in range(3)], list("abc")) == list("abc")
    [found] = store.similarity_search_by_image(paths[1], k=1)
    assert (found.id, found.page_content) == ("b", base64_of(paths[1]))
    assert found.image_block == {"type": "image", "base64": found.base64, "mime_type": "image/png"}
    scored = store.similarity_search_by_image_with_relevance_score(paths[1], filter={"n": [1, 2]})
    assert [document.id for document, _ in scored] == ["b", "c"]
    assert scored[0][1] == pytest.approx(1, abs=0.02)
    assert len(store.as_retriever().invoke(paths[0])) == 3  # A string is text.


def test_langchains_edits_and_moves_keep_the_image(filled, paths, visual_model, tmp_path):
    store = ColplugVectorStore(collection=filled)
    store.add_images(paths[:1], ids=["chroma"])
    store.update_document("0", Document("new words"))
    documents = store.get_by_ids(["0", "chroma", "text"])
    assert [each.page_content for each in documents[:2]] == ["new words", base64_of(paths[0])]
    assert documents[0].base64 == base64_of(paths[0]) and type(documents[2]) is Document
    other = ColplugVectorStore.from_documents(documents, model=visual_model)
    other.save_local(tmp_path / "saved")
    loaded = ColplugVectorStore.load_local(tmp_path / "saved")
    assert loaded.get_by_ids(["0", "chroma", "text"]) == documents
    assert loaded.collection.get(["chroma"])[0].text == ""


def test_langchain_takes_chromas_documents_and_keeps_a_rows_hidden_keys(pages, paths):
    node = ImageNode(id_="a", image_path=paths[0], excluded_llm_metadata_keys=["secret"])
    ColplugIndex([node], collection=pages)
    store = ColplugVectorStore(collection=pages)
    store.add_images(paths[1:2], [{"secret": "x"}], ["a"])
    store.add_documents([Document(base64_of(paths[2]), id="b")])
    assert (pages.image("a"), pages.image("b")) == (noise(1), noise(2))
    assert "secret" not in str(SearchTool(pages).run({"query": "apple"}))
    assert store.get()["documents"] == [base64_of(path) for path in paths[1:]]


def test_both_rerankers_take_images(filled, paths, visual_model, tiny_model):
    contents = [Path(paths[0]), Path(paths[1]), "a refund"]
    expected = Reranker(visual_model).rerank("refund", contents)
    [page] = ColplugVectorStore(collection=filled).get_by_ids(["0"])
    assert isinstance(page, langchain_colplug.ImageDocument)
    documents = [page, Document(base64_of(paths[1]), id="1"), Document("a refund", id="2")]
    ranked = ColplugReranker(model=visual_model).compress_documents(documents, "refund")
    assert [(int(each.id), each.metadata["relevance_score"]) for each in ranked] == expected

    nodes = [
        ImageNode(id_="0", image_path=paths[0]),
        ImageDocument(id_="1", image=base64_of(paths[1])),
        TextNode(id_="2", text="a refund"),
    ]
    scored = [NodeWithScore(node=node) for node in nodes]
    ranked = ColplugRerank(model=visual_model).postprocess_nodes(scored, query_str="refund")
    assert [(int(each.node_id), each.score) for each in ranked] == expected

    for_text = ColplugReranker(model=tiny_model)
    assert for_text.compress_documents([page], "refund")[0].id == "0"  # By its text layer.
    with pytest.raises(ModelError, match='model="visual"'):
        for_text.compress_documents(documents, "refund")


async def test_llamaindex_has_the_multi_modal_retrievers_methods(filled, paths):
    retriever = ColplugRetriever(collection=filled, similarity_top_k=4)
    assert len(retriever.retrieve("refund")) == 4
    assert [each.node_id for each in await retriever.atext_retrieve("refund")] == ["text"]
    images = await retriever.atext_to_image_retrieve("refund policy")
    assert [type(each.node) for each in images] == [ImageNode] * 3
    assert (images[0].node.text, images[0].node.image) == ("refund policy", base64_of(paths[0]))
    assert (await retriever.aimage_to_image_retrieve(paths[2]))[0].node_id == "2"
    assert retriever.retrieve(QueryBundle("", image_path=paths[1]))[0].node_id == "1"


def test_llamaindex_indexes_image_documents_and_nodes(paths, visual_model, tiny_model):
    documents = [ImageDocument(image_path=p, metadata={"file_name": Path(p).name}) for p in paths]
    index = ColplugIndex.from_documents(documents, model=visual_model)
    [best, _] = index.as_retriever().image_to_image_retrieve(paths[1])
    assert best.metadata["file_name"] == "1.png"
    assert best.node.resolve_image().read() == Path(paths[1]).read_bytes()

    given = [ImageNode(id_="a", image=base64_of(paths[0])), ImageDocument(image_path=paths[2])]
    index.insert_nodes(given)
    assert base64_of(paths[0]) not in str(index.collection.get(["a"]))  # Rows are cached.
    for node in index.vector_store.get_nodes([node.node_id for node in given]):
        assert Image.open(node.resolve_image()).size == noise(0).size
    with pytest.raises(ValueError, match="downloads nothing"):
        index.insert_nodes([ImageNode(image_url="http://localhost/a.png")])

    captioned = ImageNode(text="tiger", image_path=paths[0])
    [hit] = ColplugIndex([captioned], model=tiny_model).as_retriever().retrieve("tiger")
    assert hit.node == captioned  # A text model reads the caption.


def test_a_multi_modal_query_engine_shows_the_model_the_pages(filled, paths):
    seen = []

    class Watching(MockFunctionCallingLLM):
        def chat(self, messages, **_):
            seen.extend(block for message in messages for block in message.blocks)
            return ChatResponse(message=ChatMessage("a week"))

    retriever = ColplugRetriever(collection=filled, similarity_top_k=4)
    llm = Watching(is_chat_model=True)
    engine = RetrieverQueryEngine.from_args(retriever, llm=llm, multimodal=True)
    assert str(engine.query("refund policy")) == "a week"
    images = {block.resolve_image().read() for block in seen if isinstance(block, ImageBlock)}
    assert images == {Path(path).read_bytes() for path in paths}


def test_the_frameworks_tools_return_image_blocks(filled):
    arguments = {"query": "policy", "mode": "text"}
    call = {"type": "tool_call", "id": "1", "name": "search", "args": arguments}
    answer, caption, image, *_ = create_search_tool(filled).invoke(call).content_blocks
    assert json.loads(answer["text"])["results"][0]["image"] == "attached"
    assert (caption["text"], image["type"]) == ("The image of 0:", "image")
    assert Image.open(io.BytesIO(base64.b64decode(image["base64"]))).size == noise(0).size

    _, read, _ = ColplugToolSpec(collection=filled).to_tool_list()
    *_, block = read.call(id="1").blocks
    assert Image.open(block.resolve_image()).size == noise(0).size


async def test_mcp_returns_images_within_the_budget(pages):
    images = [noise(n, (1_000, 1_300)) for n in range(5)]
    metadatas = [{"source": "a.pdf", "page": n + 1} for n in range(5)]
    pages.add_images(images, metadatas=metadatas, texts=["refund " * 2_000] * 5)
    tool = SearchTool(pages, k=5, max_image_bytes=300_000)
    async with mcp.Client(create_server(tool)) as client:
        answer = await client.call_tool("search", {"query": "refund"})
    states = [result["image"] for result in answer.structured_content["results"]]
    assert states == ["attached"] * 3 + ["left out"] * 2
    sizes = [len(base64.b64decode(part.data)) for part in answer.content if part.type == "image"]
    assert len(sizes) == 3 and 150_000 < sum(sizes) <= 300_000
    assert len(answer.content[0].text) <= tool.max_characters
    assert not SearchTool(pages, max_image_bytes=0).run({"query": "refund"}).attachments


def test_reading_goes_on_where_the_images_stop_fitting(pages):
    pages.add_images([noise(n) for n in range(3)], metadatas=[{"source": "a.pdf"}] * 3)
    _, read, _ = all_tools(SearchTool(pages, max_image_bytes=200_000))
    first = read.run({"source": "a.pdf"})
    rest = read.run({"source": "a.pdf", "cursor": first.cursor})
    assert (len(first.attachments), len(rest.attachments), rest.cursor) == (2, 1, None)
