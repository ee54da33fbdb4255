"""The vector store: nodes, filters, queries, and life inside LlamaIndex's stock classes."""

import copy
import datetime
import http.server
import logging
import pickle
import random
import subprocess
import sys
import threading

import pytest
from llama_index.core import Settings, StorageContext, VectorStoreIndex
from llama_index.core.ingestion import DocstoreStrategy, IngestionPipeline
from llama_index.core.node_parser import HierarchicalNodeParser, SentenceSplitter, TokenTextSplitter
from llama_index.core.schema import (
    Document,
    ImageDocument,
    ImageNode,
    IndexNode,
    MediaResource,
    MetadataMode,
    Node,
    NodeRelationship,
    RelatedNodeInfo,
    TextNode,
)
from llama_index.core.storage.docstore import SimpleDocumentStore
from llama_index.core.vector_stores import (
    FilterOperator,
    MetadataFilter,
    MetadataFilters,
    VectorStoreQuery,
)
from llama_index.core.vector_stores.utils import build_metadata_filter_fn
from llama_index.retrievers.colplug import ColplugRetriever
from llama_index.tools.colplug import ColplugToolSpec
from llama_index.vector_stores.colplug import ColplugEmbedding, ColplugIndex, ColplugVectorStore

from colplug import Passage, limits
from colplug.errors import FilterError, ScopeError


class DefaultModelError(Exception):
    pass


@pytest.fixture(autouse=True)
def no_default_models(monkeypatch):
    """Asking `Settings` for a model, which would mean OpenAI, raises instead."""

    def refuse(_):
        raise DefaultModelError

    for name in ("embed_model", "llm"):
        monkeypatch.setattr(type(Settings), name, property(refuse))


@pytest.fixture
def server():
    """A local server that refuses every request, and keeps their paths."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            local.paths.append(self.path)
            self.send_error(403)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as local:
        local.paths, local.url = [], f"http://127.0.0.1:{local.server_port}"
        threading.Thread(target=local.serve_forever, args=[0.01], daemon=True).start()
        yield local
        local.shutdown()


def fruit():
    texts = {"a": "apple banana", "b": "cherry delta", "c": "eagle forest", "d": "apple glacier"}
    return [
        Document(id_=key, text=text, metadata={"n": i, "team": "xy"[i % 2]})
        for i, (key, text) in enumerate(texts.items())
    ]


def chunks():
    splitter = SentenceSplitter(id_func=lambda i, document: f"{document.id_}{i}")
    return splitter(fruit())


def hierarchy(documents, *sizes):
    levels = {f"{size}": TokenTextSplitter(chunk_size=size, chunk_overlap=0) for size in sizes}
    return HierarchicalNodeParser(node_parser_ids=list(levels), node_parser_map=levels)(documents)


def where(key, value, operator="=="):
    return MetadataFilters(filters=[MetadataFilter(key=key, value=value, operator=operator)])


def ids(nodes):
    return [node.node_id for node in nodes]


@pytest.fixture
def store(kb):
    store = ColplugVectorStore(collection=kb)
    store.add(chunks())
    return store


def ask(store, text, k=4, options=None, **fields):
    query = VectorStoreQuery(query_str=text, similarity_top_k=k, **fields)
    return store.query(query, **options or {}).ids


def test_nodes_round_trip_with_equal_hashes_and_no_url_is_fetched(kb, server):
    metadata = {
        "z": 1,
        "doc_id": "mine",
        "a": {"k": [2**70, (1,)]},
        "at": datetime.date(2024, 1, 2),
    }
    long = Document(text="apple banana cherry. " * 60, metadata=metadata)
    other = RelatedNodeInfo(node_id="o", node_type="odd", metadata=dict(reversed(metadata.items())))
    picture = MediaResource(url=f"{server.url}/a.png", mimetype="image/png")
    nodes = [
        *hierarchy([long], 256, 128),
        TextNode(
            text=" tiger\n",
            metadata=metadata,
            excluded_llm_metadata_keys=["z"],
            excluded_embed_metadata_keys=["a"],
            text_template="{content} | {metadata_str}",
            metadata_template="{key}={value}",
            metadata_separator=";",
            mimetype="text/markdown",
            start_char_idx=0,
            relationships={NodeRelationship.NEXT: other, NodeRelationship.CHILD: []},
        ),
        TextNode(),
        IndexNode(text="river", index_id="i", obj=TextNode(text="inner", metadata=metadata)),
        ImageNode(text="zebra", image_url=f"{server.url}/b.png", image="aGk="),
        Node(
            text_resource=MediaResource(text="violet"), audio_resource=MediaResource(data=b"\xff")
        ),
        Node(text_resource=MediaResource(path="a.txt"), image_resource=picture),
        ImageDocument(text="walnut", image_resource=picture),
        Document(),
        long,
    ]
    before = copy.deepcopy(nodes)
    store = ColplugVectorStore(collection=kb)
    assert store.add(nodes) == ids(nodes)
    assert nodes == before
    for stored, given in zip(store.get_nodes(ids(nodes)), nodes, strict=True):
        assert (type(stored), stored.hash) == (type(given), given.hash)
        assert stored.model_dump() == given.model_dump()
        assert stored.relationships == given.relationships
    assert len(ColplugRetriever(collection=kb, similarity_top_k=99).retrieve("zebra")) == len(nodes)
    assert server.paths == []


def test_the_embed_text_is_encoded_and_the_row_is_plain(kb, encoded):
    metadata = {"title": "tiger", "path": "/x"}
    node = TextNode(text="apple", metadata=metadata, excluded_embed_metadata_keys=["path"])
    ColplugVectorStore(collection=kb).add([node])
    assert encoded == ["title: tiger\n\napple"]
    [hit] = kb.search("tiger", filter={"path": "/x"})
    assert (hit.id, hit.text, hit.metadata) == (node.id_, "apple", metadata)


def test_rows_written_elsewhere_read_as_text_nodes(kb):
    kb.add(["apple"], ids=["plain"], metadatas=[{"id": 7}])
    kb.add_passages([Passage(id="part", text="tiger", source="f.md", extras={"other": 1})])
    store = ColplugVectorStore(kb.uri)
    plain, part = store.get_nodes()
    assert plain == TextNode(id_="plain", text="apple", metadata={"id": 7})
    assert (part.text, part.ref_doc_id) == ("tiger", "f.md")
    store.delete("part")  # That is a node of a document, not a document.
    store.delete("plain")
    assert ids(store.get_nodes()) == ["part"]


def test_langchain_and_llamaindex_share_a_table(store):
    from langchain_colplug import ColplugVectorStore as LangChainStore

    other = LangChainStore(uri=store.uri)
    [document] = other.similarity_search("cherry delta", k=1)
    assert (document.page_content, document.metadata) == ("cherry delta", {"n": 1, "team": "y"})
    other.add_texts(["zebra"], [{"n": 9}], ids=["z"])
    [found] = ColplugRetriever(store.uri, similarity_top_k=1).retrieve("zebra")
    assert found.node == TextNode(id_="z", text="zebra", metadata={"n": 9})


SCALARS = [0, 1, 2, 1.0, 2.5, "", "a", "A", "ab", "1", "İ", "2024-03-01"]
LISTS = [[], ["a"], ["a", "ab"], [1, 2], [2.5]]


def test_filters_agree_with_llamaindex_wherever_it_answers(kb):
    rng, stored = random.Random(0), [*SCALARS, *LISTS, None, True, False, {"a": 1}, [None, [1, 2]]]
    rows = {f"{i}": {"k": value, "$or": rng.choice(stored)} for i, value in enumerate(stored)}
    rows["bare"] = {}
    kb.add([""] * len(rows), ids=list(rows), metadatas=list(rows.values()))
    store, compared = ColplugVectorStore(collection=kb), 0

    def reference(filters, key):
        if isinstance(filters, MetadataFilter):
            return build_metadata_filter_fn(rows.get, MetadataFilters(filters=[filters]))(key)
        if not any(isinstance(part, MetadataFilters) for part in filters.filters):
            return build_metadata_filter_fn(rows.get, filters)(key)
        parts = [reference(part, key) for part in filters.filters]  # It refuses nested groups.
        return {"or": any(parts), "not": not any(parts)}.get(filters.condition, all(parts))

    def check(filters):
        nonlocal compared
        wanted = {}
        for key in rows:
            try:
                wanted[key] = reference(filters, key)
            except TypeError:
                continue
        try:
            found = set(ids(store.get_nodes(filters=filters)))
        except FilterError:  # Only where LlamaIndex raises for every value that is there.
            assert all(rows[key].get(filters.key) is None for key in wanted), filters
            return False
        assert {key: key in found for key in wanted} == wanted, filters
        compared += len(wanted)
        return True

    leaves = [
        MetadataFilter(key=key, operator=operator, value=value)
        for key in ("k", "$or")
        for operator in FilterOperator
        for value in [*SCALARS, *LISTS, None]
    ]
    leaves = list(filter(check, leaves))

    def group(depth):
        parts = [
            group(depth + 1) if depth < 2 and rng.random() < 0.3 else rng.choice(leaves)
            for _ in range(rng.randrange(4))
        ]
        return MetadataFilters(filters=parts, condition=rng.choice(["and", "or", "not", None]))

    assert all(check(group(0)) for _ in range(300))
    assert compared > 9_000


def test_filters_have_the_cores_limits(store):
    deep = where("n", 1)
    for _ in range(limits.FILTER_DEPTH - 1):
        deep = MetadataFilters(filters=[deep])
    wide = MetadataFilters(filters=where("n", 1).filters * limits.FILTER_CONDITIONS)
    assert ids(store.get_nodes(filters=deep)) == ids(store.get_nodes(filters=wide)) == ["b0"]
    wide.filters.append(wide.filters[0])
    circular = where("n", 1)
    circular.filters += [circular, circular]
    for filters in (MetadataFilters(filters=[deep]), wide, circular):
        with pytest.raises(FilterError, match="at most"):
            store.delete_nodes(filters=filters)


def test_a_document_id_can_be_filtered_on_as_in_other_stores(store):
    store.add([TextNode(id_="own", text="tiger", metadata={"doc_id": "b"})])
    assert ids(store.get_nodes(filters=where("doc_id", "b"))) == ["b0", "own"]
    assert ids(store.get_nodes(filters=where("ref_doc_id", ["a", "c"], "in"))) == ["a0", "c0"]


def test_query(store):
    result = store.query(VectorStoreQuery(query_str="apple banana", similarity_top_k=2))
    assert result.ids == ids(result.nodes) == ["a0", "d0"]
    assert result.similarities == [hit.score for hit in store.client.search("apple banana", 2)]
    assert ask(store, "apple banana", 1, filters=where("team", "y")) == ["d0"]
    assert ask(store, "apple banana", 1, {"where": {"team": "y"}}) == ["d0"]
    assert ask(store, "apple", doc_ids=["b"]) == ask(store, "apple", node_ids=["b0"]) == ["b0"]
    assert ask(store, "apple", doc_ids=[]) == []
    assert ask(store, " ", filters=where("n", 1, ">")) == ["c0", "d0"]
    with pytest.raises(ValueError, match="needs query_str"):
        store.query(VectorStoreQuery(query_embedding=[0.1, 0.2]))
    with pytest.raises(ValueError, match="no query mode 'svm'"):
        ask(store, "apple", mode="svm")
    with pytest.raises(TypeError, match="filtre"):
        ask(store, "apple", 1, {"filtre": {"team": "y"}})


def test_no_node_ids_means_any_in_a_query_and_none_elsewhere(store):
    assert len(ask(store, "apple", node_ids=[])) == 4
    assert store.get_nodes([]) == []
    store.delete_nodes([])
    store.delete_nodes([], where("team", "x"))
    assert store.client.count() == 4


def test_deleting(store):
    for arguments in ({}, {"filters": MetadataFilters(filters=[])}):
        with pytest.raises(ValueError, match="everything"):
            store.delete_nodes(**arguments)
    with pytest.raises(TypeError, match="not filter"):
        store.delete_nodes(["a0"], filter=where("team", "y"))
    with pytest.raises(TypeError, match="ref_doc_id"):
        store.delete(None)
    store.delete_nodes(["a0", "b0"], where("team", "x"))
    store.delete("c")
    assert ids(store.get_nodes(["d0", "a0", "c0", "b0"])) == ["d0", "b0"]
    store.clear()
    assert store.get_nodes() == []


def test_a_scope_cannot_be_widened(store):
    view = ColplugVectorStore(store.uri, scope=where("team", "x"))
    assert ask(view, "cherry", filters=where("team", "y")) == []
    assert ids(copy.deepcopy(view).get_nodes()) == ["a0", "c0"]
    with pytest.raises(ScopeError):
        view.add([TextNode(id_="b0", text="tiger", metadata={"team": "x"})])
    with pytest.raises(ScopeError, match="scope="):
        ColplugVectorStore.from_json(view.to_json())
    view.delete("b")
    view.clear()
    assert ids(ColplugVectorStore.from_json(store.to_json()).get_nodes()) == ["b0", "d0"]


def test_a_stock_index_works_given_the_placeholder(kb):
    store = ColplugVectorStore(collection=kb)
    context = StorageContext.from_defaults(vector_store=store)
    assert context.vector_store is store  # Though it is empty.
    with pytest.raises(DefaultModelError):
        VectorStoreIndex.from_documents(fruit(), context, embed_model=None)
    VectorStoreIndex.from_documents(fruit(), context, embed_model=ColplugEmbedding())
    index = VectorStoreIndex.from_vector_store(store, embed_model=ColplugEmbedding())
    assert index.as_retriever().retrieve("eagle forest")[0].node.ref_doc_id == "c"
    [found] = index.as_retriever(vector_store_query_mode="text_search").retrieve("cherry")
    assert found.node.ref_doc_id == "b"
    with pytest.raises(TypeError, match="dense model"):
        ColplugEmbedding().similarity([], [])


async def test_an_ingestion_pipeline_needs_only_the_placeholder(kb):
    store = ColplugVectorStore(collection=kb)
    IngestionPipeline(transformations=[SentenceSplitter()], vector_store=store).run(
        documents=fruit()
    )
    assert kb.count() == 0  # The pipeline drops nodes that have no embedding.
    steps = [SentenceSplitter(), ColplugEmbedding()]
    await IngestionPipeline(transformations=steps, vector_store=store).arun(documents=fruit())
    assert ColplugIndex.from_vector_store(store).refresh_ref_docs(fruit()) == [False] * 4


def test_an_ingestion_pipeline_with_a_docstore(kb, encoded):
    store = ColplugVectorStore(collection=kb)
    pipeline = IngestionPipeline(
        transformations=[SentenceSplitter(), ColplugEmbedding()],
        vector_store=store,
        docstore=SimpleDocumentStore(),
        docstore_strategy=DocstoreStrategy.UPSERTS_AND_DELETE,
    )
    pipeline.run(documents=fruit())
    encoded.clear()
    pipeline.run(documents=[fruit()[0], Document(id_="b", text="tiger")])
    assert encoded == ["tiger"]
    texts = [node.get_content(MetadataMode.NONE) for node in store.get_nodes()]
    assert texts == ["apple banana", "tiger"]


SECRET = "s3cr3t-do-not-show"


def test_credentials_are_not_kept_or_serialized(kb, tmp_path):
    options = {"storage_options": {"aws_secret_access_key": SECRET}}
    passed = []

    class Spy(SentenceSplitter):
        def __call__(self, nodes, **kwargs):
            passed.append(kwargs)
            return nodes

    index = ColplugIndex.from_documents(fruit(), transformations=[Spy()], uri=kb.uri, **options)
    index.storage_context.persist(tmp_path / "saved")
    store = index.vector_store
    parts = [index, store, ColplugRetriever(kb.uri, **options), ColplugToolSpec(kb.uri, **options)]
    shown = [store.to_json(), store.model_dump_json(), index.storage_context, passed, parts]
    shown += [*map(vars, parts), *(path.read_text() for path in (tmp_path / "saved").iterdir())]
    assert passed
    assert SECRET not in repr(shown)
    for part in parts:
        with pytest.raises((TypeError, AttributeError, pickle.PicklingError)):
            pickle.dumps(part)
    assert len(store.get_nodes()) == 4  # The attempt did it no harm.


@pytest.mark.parametrize("opener", [ColplugIndex, ColplugRetriever, ColplugToolSpec])
def test_credentials_are_in_no_error_or_log(opener, server, caplog):
    options = {"endpoint": server.url, "allow_http": "true", "region": "us-east-1"}
    options |= {"aws_access_key_id": "someone", "aws_secret_access_key": SECRET}
    with caplog.at_level(logging.DEBUG), pytest.raises(OSError) as refusal:
        opener(uri="s3://bucket/kb", storage_options=options)
    assert server.paths
    assert SECRET not in str(refusal.getrepr(style="native")) + caplog.text


def test_a_missing_extra_gives_its_install_command():
    code = """
import importlib, sys
sys.modules["llama_index.core"] = None
for kind in ("retrievers", "vector_stores", "postprocessor", "tools"):
    try:
        importlib.import_module(f"llama_index.{kind}.colplug")
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count('[llamaindex]"') == 4


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_saved_store_opens_with_the_default_uri_and_name_spelt_out(tmp_path, on_disk):
    store = ColplugVectorStore(tmp_path / "kb" if on_disk else None)
    store.client.add(["apple"], ids=["a"], vectors=[[[1.0, 0.0]]])
    store.persist(path := str(tmp_path / "store.json"))
    loaded = ColplugVectorStore.from_persist_path(path, uri=None, name="passages")
    assert [node.node_id for node in loaded.get_nodes()] == ["a"]


def test_a_call_cannot_name_another_namespace(tmp_path, tiny_model):
    store = ColplugVectorStore(tmp_path, model=tiny_model, index_name="docs", namespace="a")
    store.add([TextNode(text="apple")], namespace="a")
    with pytest.raises(ValueError, match="namespace"):
        store.add([TextNode(text="tiger")], namespace="b")
    with pytest.raises(ValueError, match="namespace"):
        store.delete("any", namespace="b")
    assert store.collection.count() == 1
