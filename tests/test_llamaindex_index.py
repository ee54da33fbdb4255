"""The index: documents, engines, and saving and loading."""

import asyncio
import shutil
import subprocess
import sys
import threading

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from llama_index.core import (
    MockEmbedding,
    StorageContext,
    VectorStoreIndex,
    load_index_from_storage,
)
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.llms import MockLLM
from llama_index.core.node_parser import SentenceSplitter, TokenTextSplitter
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import Document, ImageNode, IndexNode, NodeRelationship, TextNode
from llama_index.core.vector_stores import VectorStoreQuery
from llama_index.postprocessor.colplug import ColplugRerank
from llama_index.retrievers.colplug import ColplugRetriever
from llama_index.tools.colplug import ColplugToolSpec
from llama_index.vector_stores.colplug import ColplugEmbedding, ColplugIndex, ColplugVectorStore

from colplug import Collection, Passage, Reranker
from colplug.errors import CollectionNotFoundError, IncompatibleTableError, ScopeError
from colplug.storage.commits import Commits
from tests.test_llamaindex_store import chunks, fruit, ids, no_default_models, where  # noqa: F401


def best(index, query):
    return index.as_retriever().retrieve(query)[0].node.ref_doc_id


def texts(index):
    return sorted(passage.text for passage in index.collection.find())


def load(folder, **options):
    return load_index_from_storage(StorageContext.from_defaults(persist_dir=folder), **options)


@pytest.fixture
def index(tiny_model):
    return ColplugIndex.from_documents(fruit(), model=tiny_model)


def test_inserting_updating_and_deleting(index):
    index.insert(Document(id_="e", text="tiger", metadata={"n": 4}))
    index.insert(Document(id_="e", text="zebra", metadata={"n": 5}))
    index.update_ref_doc(Document(id_="a", text="violet"))
    index.delete_ref_doc("b", delete_from_docstore=True)
    index.delete_nodes(index.ref_doc_info["c"].node_ids)
    assert texts(index) == ["apple glacier", "violet", "zebra"]
    assert best(index, "zebra") == "e"
    assert index.ref_doc_info.keys() == {"a", "d", "e"}
    assert index.ref_doc_info["e"].metadata == {"n": 5}
    assert VectorIndexRetriever(index).retrieve("violet")[0].text == "violet"


def test_refresh_after_reopening_encodes_only_changes_in_one_commit(kb, encoded, monkeypatch):
    split = {"transformations": [TokenTextSplitter(chunk_size=64, chunk_overlap=0)]}
    long = Document(id_="long", text=" ".join(f"Tiger number {i}." for i in range(40)))
    ColplugIndex.from_documents([*fruit(), long, Document(id_="empty")], collection=kb, **split)
    index = ColplugIndex(uri=kb.uri, **split)
    first, *others = index.vector_store.get_nodes(index.ref_doc_info["long"].node_ids)
    assert len(others) > 1
    encoded.clear()
    commits, upsert = [], Commits.upsert
    monkeypatch.setattr(Commits, "upsert", lambda *a, **k: commits.append(1) or upsert(*a, **k))
    monkeypatch.delattr(Commits, "delete")
    shorter = Document(id_="long", text=f"{long.text[: len(first.text) + 20]} the tigers.")
    documents = [*fruit(), shorter, Document(id_="empty"), Document(id_="new", text="violet")]
    assert index.refresh_ref_docs(documents) == [False] * 4 + [True, False, True]
    assert len(encoded) == 2  # Not the first chunk, which is as it was.
    assert encoded[0].endswith("the tigers.") and encoded[1] == "violet"
    assert len(commits) == 1
    assert len(index.ref_doc_info["long"].node_ids) == 2
    assert index.refresh_ref_docs(documents) == [False] * 7
    assert kb.count() == 8


def test_refresh_with_shared_ids_own_sources_and_edits_in_place(tiny_model):
    class Shouting(SentenceSplitter):
        def __call__(self, nodes, **_):
            for node in nodes:
                node.set_content(node.text.upper())
            return super().__call__(nodes)

    def documents(last):
        link = {NodeRelationship.SOURCE: Document(id_="book", text="all").as_related_node_info()}
        pages = [Document(id_="file", text=text) for text in ("apple", last)]
        return [*pages, Document(id_="part", text="tiger", relationships=link)]

    steps = [Shouting()]
    index = ColplugIndex.from_documents(documents("delta"), transformations=steps, model=tiny_model)
    assert index.refresh_ref_docs(documents("delta")) == [False] * 3
    assert index.refresh_ref_docs(documents("zebra")) == [True, True, False]
    assert texts(index) == ["APPLE", "TIGER", "ZEBRA"]


def test_the_end_of_a_default_chunk_is_found(tiny_model):
    documents = [Document(id_=end, text="apple banana. " * 250 + end) for end in ("tiger", "zebra")]
    index = ColplugIndex.from_documents(documents, model=tiny_model)
    assert index.collection.count() == 2
    assert [best(index, end) for end in ("tiger", "zebra")] == ["tiger", "zebra"]


def test_image_and_index_nodes_hide_nothing(index, tiny_model):
    inner = index.as_retriever(similarity_top_k=1, doc_ids=["c"])
    pointer = IndexNode(text="tiger", index_id="inner", obj=inner)
    outer = ColplugIndex([TextNode(text="violet")], model=tiny_model)
    retriever = outer.as_retriever(similarity_top_k=1)
    outer.insert_nodes([ImageNode(text="zebra", image="aGk="), pointer])
    found = [retriever.retrieve(query)[0].text for query in ("violet", "zebra", "tiger")]
    assert found == ["violet", "zebra", "eagle forest"]
    assert pointer.obj is inner
    only = ColplugIndex(objects=[pointer], model=tiny_model)
    assert best(only, "tiger") == "c"


def test_the_docstore_gets_nodes_on_request(tiny_model):
    index = ColplugIndex.from_documents(fruit(), model=tiny_model, store_nodes_override=True)
    index.update_ref_doc(Document(id_="a", text="tiger"))
    index.delete_ref_doc("b", delete_from_docstore=True)
    index.delete_nodes(index.ref_doc_info["c"].node_ids, delete_from_docstore=True)
    stored = sorted(node.text for node in index.docstore.docs.values())
    assert stored == texts(index) == ["apple glacier", "tiger"]


def test_arguments_of_a_stock_index(tiny_model, caplog):
    class Dense(MockEmbedding):
        def _get_text_embedding(self, text):
            pytest.fail("The dense model was called.")

    for _ in range(2):
        index = ColplugIndex(chunks(), embed_model=Dense(2), use_async=True, model=tiny_model)
    assert best(index, "cherry") == "b"
    assert caplog.text.count("embed_model (Dense) is not used") == 1
    with pytest.raises(TypeError, match="persist_dir"):
        ColplugIndex(persist_dir="x")
    with pytest.raises(TypeError, match="uri="):
        ColplugIndex("./kb")
    with pytest.raises(TypeError, match="must be a Document"):
        index.insert("text")
    with pytest.raises(TypeError, match="filters="):
        index.as_retriever(filter={"n": 1})
    with pytest.raises(ValueError, match="uri="):
        ColplugIndex(storage_context=index.storage_context, uri="elsewhere")


async def test_query_and_chat_engines(index, tiny_model):
    llm = MockLLM()  # It answers with its prompt.
    engine = index.as_query_engine(
        llm=llm,
        response_mode="compact",
        filters=where("team", "y"),
        node_postprocessors=[ColplugRerank(1, tiny_model)],
    )
    for answer in (engine.query("apple"), await engine.aquery("apple")):
        assert [node.text for node in answer.source_nodes] == ["apple glacier"]
        assert "apple glacier" in answer.response
    for mode in ("best", "context", "condense_question"):
        chat = index.as_chat_engine(mode, llm=llm, similarity_top_k=1)
        assert "eagle forest" in (await chat.achat("eagle")).response
    assert "cherry delta" in index.as_chat_engine(llm=llm).chat("cherry").response


async def test_no_async_method_works_on_the_event_loop(index, tiny_model, monkeypatch):
    threads = []

    def watch(kind, name):
        def spy(*args, original=getattr(kind, name), **kwargs):  # noqa: B008
            threads.append(threading.current_thread())
            return original(*args, **kwargs)

        monkeypatch.setattr(kind, name, spy)

    for name in ("search", "add_passages", "replace", "delete", "clear", "find", "sources"):
        watch(Collection, name)
    watch(Reranker, "rerank")
    watch(SentenceSplitter, "_parse_nodes")
    store, document = index.vector_store, Document(id_="e", text="tiger")
    tool, _, _ = ColplugToolSpec(collection=index.collection).to_tool_list()
    nodes = await index.as_retriever().aretrieve("apple")
    for call in (
        index.ainsert(document),
        index.ainsert_nodes(chunks()),
        index.aupdate_ref_doc(document),
        index.arefresh_ref_docs([document]),
        index.adelete_ref_doc("a"),
        index.adelete_nodes(["b0"]),
        index.as_retriever().aretrieve("apple"),
        ColplugRerank(model=tiny_model).apostprocess_nodes(nodes, query_str="apple"),
        tool.acall(query="apple"),
        store.async_add(chunks()),
        store.aquery(VectorStoreQuery(query_str="apple")),
        store.aget_nodes(["a0"]),
        store.adelete("a"),
        store.adelete_nodes(["b0"]),
        store.aclear(),
    ):
        threads.clear()
        await call
        assert threads, call
        assert threading.current_thread() not in threads, call


async def test_many_tasks_get_the_answers_of_one(index):
    retriever, queries = index.as_retriever(), ["apple", "cherry", "eagle", "glacier"] * 8
    assert await asyncio.gather(*map(retriever.aretrieve, queries)) == [
        retriever.retrieve(query) for query in queries
    ]


def test_an_index_in_memory_is_saved_whole(index, tmp_path, encoded):
    index.set_index_id("fruit")
    index.storage_context.persist(tmp_path / "first")
    shutil.move(tmp_path / "first", folder := tmp_path / "moved")
    loaded = load(folder, index_id="fruit")
    assert type(loaded) is ColplugIndex
    assert loaded.as_retriever().retrieve("apple") == index.as_retriever().retrieve("apple")
    assert loaded.refresh_ref_docs(fruit()) == [False] * 4
    assert encoded == []
    loaded.delete_ref_doc("a")
    loaded.insert(Document(text="tiger"))
    assert texts(load(folder)) == texts(index)  # As with the stock index, until it is saved again.
    loaded.storage_context.persist(folder)
    assert texts(load(folder)) == texts(loaded) != texts(index)


def test_another_process_loads_it(index, tmp_path):
    index.storage_context.persist(tmp_path)
    code = """
import sys
from llama_index.core import StorageContext, load_index_from_storage
import llama_index.vector_stores.colplug
index = load_index_from_storage(StorageContext.from_defaults(persist_dir=sys.argv[1]))
print(index.as_retriever(mode="text").retrieve("eagle")[0].text)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)  # noqa: PLW1510
    assert done.stdout == "eagle forest\n", done.stderr


def test_an_empty_index_and_another_file_system(tiny_model, index, tmp_path):
    ColplugIndex(model=tiny_model).storage_context.persist(tmp_path)
    (empty := load(tmp_path)).insert(fruit()[0])
    assert best(empty, "apple") == "a"
    fs, folder = MemoryFileSystem(), f"/{tmp_path.name}"
    index.storage_context.persist(folder, fs=fs)
    loaded = load_index_from_storage(StorageContext.from_defaults(persist_dir=folder, fs=fs))
    assert texts(loaded) == texts(index)
    assert ColplugVectorStore.from_persist_dir(folder, fs=fs).client.count() == 4


def test_an_index_on_disk_is_saved_as_its_address(tiny_model, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    index = ColplugIndex.from_documents(fruit(), uri=first / "kb", name="fruit", model=tiny_model)
    index.storage_context.persist(first)
    load(first).delete_ref_doc("a")
    assert index.collection.count() == 3
    index.collection.close()
    shutil.move(first, moved)
    with pytest.raises(CollectionNotFoundError):
        load(moved)
    store = ColplugVectorStore.from_persist_dir(moved)
    context = StorageContext.from_defaults(persist_dir=moved, vector_store=store)
    for loaded in (load(moved, uri=moved / "kb"), load_index_from_storage(context)):
        assert best(loaded, "apple") == "d"
    with pytest.raises(CollectionNotFoundError):
        ColplugVectorStore.from_persist_dir(first)


@pytest.mark.parametrize("on_disk", [True, False])
def test_loading_does_not_widen_a_scope(on_disk, kb, tiny_model, tmp_path):
    collection = kb if on_disk else Collection(model=tiny_model)
    ColplugIndex.from_documents(fruit(), collection=collection)
    ColplugIndex(collection=collection.scoped({"team": "x"})).storage_context.persist(tmp_path)
    with pytest.raises(ScopeError, match="scope="):
        load(tmp_path)
    assert load(tmp_path, scope={"team": "x"}).ref_doc_info.keys() == {"a", "c"}


def test_saving_a_view_keeps_what_was_saved_outside_it(index, tmp_path):
    index.storage_context.persist(tmp_path)
    view = load(tmp_path, scope={"team": "x"})
    view.delete_ref_doc("a")
    view.storage_context.persist(tmp_path)
    assert load(tmp_path, scope=None).ref_doc_info.keys() == {"b", "c", "d"}


def test_indexes_that_share_a_context_stay_apart(tiny_model, tmp_path):
    context, dense = StorageContext.from_defaults(), {"embed_model": MockEmbedding(2)}
    one, two = (ColplugIndex([n], storage_context=context, model=tiny_model) for n in chunks()[:2])
    stock = VectorStoreIndex(chunks()[2:3], storage_context=context, **dense)
    context.persist(tmp_path)
    for saved, wanted in ((one, "a0"), (two, "b0"), (stock, "c0")):
        loaded = load(tmp_path, index_id=saved.index_id, **dense)
        assert ids(loaded.as_retriever().retrieve("apple")) == [wanted]
    assert ids(ColplugVectorStore.from_persist_dir(tmp_path).get_nodes()) == ["a0"]


def test_a_stock_index_on_our_store_never_loads_as_empty(tiny_model, tmp_path):
    placeholder = {"embed_model": ColplugEmbedding()}
    context = StorageContext.from_defaults(vector_store=ColplugVectorStore(model=tiny_model))
    VectorStoreIndex(chunks(), storage_context=context, **placeholder)
    context.persist(tmp_path)
    with pytest.raises(ValueError, match="from_persist_dir"):
        load(tmp_path, **placeholder)
    store = ColplugVectorStore.from_persist_dir(tmp_path)
    context = StorageContext.from_defaults(persist_dir=tmp_path, vector_store=store)
    assert best(load_index_from_storage(context, **placeholder), "cherry") == "b"


def test_an_argument_that_would_do_nothing_is_refused(index):
    for slip in ("where", "top_k", "k", "score_threshold", "uri"):
        with pytest.raises(TypeError, match=f"no argument '{slip}'"):
            index.as_query_engine(llm=MockLLM(), **{slip: 1})
    with pytest.raises(TypeError, match=r"no 'filter'. It takes where"):
        index.as_retriever(vector_store_kwargs={"filter": {"team": "x"}})
    engine = index.as_chat_engine("context", MockLLM(), system_prompt="Hi", similarity_top_k=3)
    assert len(engine.chat("apple").source_nodes) == 3


@pytest.mark.parametrize("kind", ["in memory", "on disk", "dense"])
def test_a_persisted_folder_is_refused_as_a_uri(kind, index, kb, tmp_path):
    if kind == "on disk":
        index = ColplugIndex(chunks(), collection=kb)
    elif kind == "dense":
        index = VectorStoreIndex(chunks(), embed_model=MockEmbedding(2))
    index.storage_context.persist(folder := tmp_path / "storage")
    saved = sorted(folder.iterdir())
    with pytest.raises(IncompatibleTableError, match="load_index_from_storage"):
        ColplugIndex(uri=folder)
    assert sorted(folder.iterdir()) == saved
    Collection(folder)  # An empty table there is no more what was saved.
    with pytest.raises(IncompatibleTableError, match="load_index_from_storage"):
        ColplugIndex(uri=str(folder))


def test_a_folder_with_a_table_and_its_own_record_opens(kb):
    ColplugIndex(collection=kb).storage_context.persist(kb.uri)
    ColplugIndex(chunks(), uri=kb.uri)
    assert kb.count() == 4
    assert ColplugIndex(uri=kb.uri, name="second").collection.count() == 0


async def test_one_id_on_different_nodes_writes_nothing(index):
    before = index.collection.find()
    nodes = [TextNode(id_="same", text=text) for text in ("tiger", "zebra")]
    documents = [Document(id_="a", text="tiger"), Document(id_="new", text="zebra")]
    table = {"collection": index.collection}

    class Summarizing(SentenceSplitter):
        def __call__(self, given, **_):
            made = super().__call__(given)
            return [*made, TextNode(id_=made[0].id_, text="violet")]

    one_id = SentenceSplitter(id_func=lambda *_: "same")
    pipeline = IngestionPipeline(
        transformations=[one_id, ColplugEmbedding()], vector_store=index.vector_store
    )
    for write in (
        lambda: index.vector_store.add(nodes),
        lambda: index.insert_nodes(nodes),
        lambda: ColplugIndex(nodes, **table),
        lambda: ColplugRetriever.from_nodes(nodes, **table),
        lambda: pipeline.run(documents=documents),
        lambda: ColplugIndex.from_documents(documents, transformations=[one_id], **table),
        lambda: ColplugIndex(transformations=[one_id], **table).refresh_ref_docs(documents),
        lambda: ColplugIndex.from_documents(documents, transformations=[Summarizing()], **table),
    ):
        with pytest.raises(ValueError, match="is given to different passages"):
            write()
    with pytest.raises(ValueError, match="is given to different passages"):
        await index.ainsert_nodes(nodes)
    assert index.collection.find() == before


def test_persisting_leaves_a_live_table_in_that_folder_alone(index, kb):
    kb.add(["zebra"], ids=["z"])
    index.storage_context.persist(kb.uri)
    assert [passage.id for passage in kb.find()] == ["z"]
    assert texts(load(kb.uri)) == texts(index)
    assert texts(ColplugIndex(uri=kb.uri)) == ["zebra"]


def test_a_node_that_is_written_back_keeps_its_rows_other_parts(kb):
    row = Passage(id="r", text="tiger", source="doc", source_hash="1", extras={"theirs": 1})
    kb.add_passages([row])
    store = ColplugVectorStore(collection=kb)
    [node] = store.get_nodes(["r"])
    node.set_content("zebra")
    store.add([node])
    [new] = kb.find()
    assert (new.text, new.source, new.source_hash, new.extras["theirs"]) == ("zebra", "doc", "1", 1)
