"""The vector store and its retriever, called as LangChain defines them."""

import copy
import datetime
import logging
import pickle
import subprocess
import sys
import threading

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.load import dumps
from langchain_core.runnables import ConfigurableField
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_core.vectorstores import VectorStoreRetriever

from colplug import Collection, Encoder, Passage
from colplug.errors import CollectionNotFoundError, FilterError, ScopeError, StorageError
from langchain_colplug import ColplugRetriever, ColplugVectorStore, create_search_tool
from tests import checkpoints, s3

DOCUMENTS = [
    Document("apple banana", id="a", metadata={"team": "red", "year": 2020}),
    Document("apple banana cherry", id="b", metadata={"team": "red", "year": 2021}),
    Document("apple eagle forest", id="c", metadata={"team": "blue", "year": 2022}),
    Document("glacier harbour", id="d", metadata={"tags": ["cold", "wet"]}),
    Document("island jungle XK-4471", id="e", metadata={"team": "blue"}),
]


def ids(found):
    return "".join((each[0] if isinstance(each, tuple) else each).id for each in found)


def scores(found):
    return [score for _, score in found]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """With no query expansion, whose random vectors can outweigh a query of one word."""
    return checkpoints.pylate(tmp_path_factory.mktemp("tiny"), expansion=False)


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_model):
    """For tests that only read."""
    uri = tmp_path_factory.mktemp("store")
    return ColplugVectorStore.from_documents(DOCUMENTS, uri=uri, model=tiny_model)


@pytest.fixture
def store(tiny_model):
    return ColplugVectorStore.from_documents(DOCUMENTS, model=tiny_model)


def test_the_real_model_ranks_by_meaning_and_highlights(colbert):
    texts = ["delivery takes three days by courier", "returns within thirty days if broken"]
    store = ColplugVectorStore.from_texts(texts, colbert)
    [best] = store.as_retriever(k=1, highlights=True).invoke("refund window damaged")
    assert best.page_content == texts[1]
    spans = {h["query_word"]: texts[1][h["start"] : h["end"]] for h in best.metadata["highlights"]}
    assert spans["damaged"] == "broken"
    assert store.similarity_search("refund window damaged", 1)[0].metadata == {}


def test_a_missing_extra_gives_the_install_command():
    code = "import sys; sys.modules['langchain_core'] = None; import langchain_colplug"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert 'pip install ".[langchain]"' in result.stderr


async def test_a_dense_embedding_is_never_called_and_is_mentioned_once(tiny_model, caplog):
    class Dense(Embeddings):
        def embed_documents(self, texts):
            pytest.fail("The dense embedding was called.")

        embed_query = embed_documents

    make, texts = ColplugVectorStore, [each.page_content for each in DOCUMENTS]
    stores = [
        make.from_texts(texts, Dense(), model=tiny_model),
        make.from_documents(DOCUMENTS, Dense(), model=tiny_model),
        await make.afrom_texts(texts, Dense(), model=tiny_model),
        await make.afrom_documents(DOCUMENTS, model=tiny_model),
    ]
    for store in stores:
        assert store.similarity_search("glacier", 1)[0].page_content == "glacier harbour"
    assert caplog.text.count("Dense is not used") == 1


def test_an_encoder_in_the_embeddings_place_is_used(tiny_model):
    encoder = Encoder(tiny_model)
    assert ColplugVectorStore.from_texts(["apple"], encoder).collection.encoder is encoder
    with pytest.raises(ValueError, match="not both"):
        ColplugVectorStore(encoder, model="another")
    with pytest.raises(TypeError, match="uri="):
        ColplugVectorStore("a-folder-or-a-name")


def test_adding_takes_generators_and_missing_ids(store):
    texts, metadatas = iter(["kettle", "lantern"]), iter([{"n": 1}, None])
    given, made = store.add_texts(texts, metadatas, ids=iter(["a", None]))
    assert store.get_by_ids([given, made]) == [
        Document("kettle", id="a", metadata={"n": 1}),
        Document("lantern", id=made),
    ]
    documents = [Document("meadow", id="own"), Document("nickel", id="lost"), Document("pepper")]
    added = store.add_documents(iter(documents), ids=[None, "given", None])
    assert added[:2] == ["own", "given"]
    assert store.add_documents(documents[:1], ids=None) == ["own"]
    assert documents[2].id is None
    assert store.collection.count() == 9


@pytest.mark.parametrize(
    ("documents", "keys", "message"),
    [
        ([Document("tiger"), "text"], None, "Item 1 must be a Document"),
        (Document("tiger"), None, "not a single Document"),
        ([Document("tiger")], ["x", "y"], "1 documents but 2 ids"),
        ([Document("tiger")], "x", "ids must be a list"),
        ([Document("tiger"), Document("", metadata={"f": object()})], None, "passage 1"),
    ],
)
def test_a_bad_list_writes_nothing(shared, documents, keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shared.add_documents(documents, ids=keys)
    assert shared.collection.count() == len(DOCUMENTS)


PAGES = [Document("tiger", id="file"), Document("zebra", id="file")]
SAME_ID = {"texts": ["tiger", "zebra"], "ids": ["a", "a"]}


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.add_texts(**SAME_ID),
        lambda store: store.add_texts(["tiger"] * 2, [{"page": 1}, {"page": 2}], ["x", "x"]),
        lambda store: store.add_documents(PAGES),
        lambda store: store.add_documents(iter(PAGES)),
        lambda store: store.update_documents(["a", "a"], PAGES),
        lambda store: store.add_embeddings(
            [("a", [[1.0] * 96]), ("b", [[1.0] * 96])], ids=["x", "x"]
        ),
        lambda store: store.as_retriever().add_documents(PAGES),
        lambda store: ColplugVectorStore.from_texts(**SAME_ID, collection=store.collection),
        lambda store: ColplugRetriever.from_documents(PAGES, collection=store.collection),
    ],
)
def test_one_id_on_different_documents_writes_nothing(store, write):
    with pytest.raises(ValueError, match="is given to different passages"):
        write(store)
    assert store.get()["documents"] == [each.page_content for each in DOCUMENTS]


def test_documents_come_back_exactly_as_stored(store):
    metadata = {"z": None, "id": "mine", "at": datetime.datetime(2024, 5, 6), "a": {"n": [2**70]}}
    document = Document("zebra", id="z", metadata=metadata)
    store.add_documents([document])
    found = store.similarity_search("zebra", k=99)
    assert found[0] == document
    assert list(found[0].metadata) == list(metadata)
    assert sorted(found[1:], key=lambda each: each.id) == DOCUMENTS  # Unrelated ones come too.
    found[0].metadata["a"]["n"].clear()
    assert store.get_by_ids(["z"]) == [document]


def test_a_passage_from_another_writer_shows_its_stored_text(kb):
    kb.add_passages([Passage(id="n", text="river", encoded_text="quartz river", extras={"x": 1})])
    assert ColplugRetriever(uri=kb.uri).invoke("quartz") == [Document("river", id="n")]


def test_delete(store):
    assert store.delete(["absent"]) is store.delete([]) is True
    with pytest.raises(ValueError, match="reset_collection"):
        store.delete()
    for empty in ({"filter": {}}, {"where": {}}, {"where_document": {}}):
        with pytest.raises(FilterError, match="empty"):
            store.delete(**empty)
    store.delete(["a", "c"], filter={"team": "red"})
    store.delete(where={"team": "blue"}, where_document={"$contains": "island"})
    store.delete(filter=lambda document: "glacier" in document.page_content)
    assert store.get()["ids"] == ["b", "c"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"filter": {}}, "abcde"),
        ({"filter": {"year": [2020, 2022]}, "fetch_k": 1}, "ac"),
        ({"filter": {"team": {"$neq": "red"}, "year": {"$exists": True}}}, "c"),
        ({"filter": {"$not": [{"year": {"$between": [2020, 2021]}}]}}, "cde"),
        ({"filter": {"team": {"$ilike": "R%"}}}, "ab"),
        ({"filter": lambda metadata: metadata.get("year", 0) > 2020}, "bc"),
        ({"filter": lambda metadata: "tags" in metadata and len(metadata) == 1}, "d"),
        ({"filter": lambda document: document.metadata.get("team") == "blue"}, "ce"),
        ({"filter": lambda document: document.id == "a" or "XK" in document.page_content}, "ae"),
        ({"where": {"team": "blue"}, "filter": {"year": {"$gt": 0}}}, "c"),
        ({"where_document": {"$contains": "banana"}, "filter": {"year": 2021}}, "b"),
        ({"where_document": {"$or": [{"$regex": r"\d+"}, {"$not_contains": "n"}]}}, "cde"),
    ],
)
def test_each_stores_filter_dialect(shared, arguments, expected):
    for search_type in ("similarity", "mmr", "similarity_score_threshold"):
        found = shared.search("apple", search_type, k=9, **arguments)
        assert "".join(sorted(ids(found))) == expected


def test_unknown_arguments_are_refused(shared):
    calls = [
        lambda: ColplugVectorStore(filtr="x"),
        lambda: ColplugVectorStore.from_texts(["apple"], filtr="x"),
        lambda: shared.add_texts(["apple"], filtr="x"),
        lambda: shared.add_documents(DOCUMENTS, filtr="x"),
        lambda: shared.delete(["a"], filtr="x"),
        lambda: shared.similarity_search("apple", filtr="x"),
        lambda: shared.as_retriever(filtr="x"),
        lambda: shared.as_retriever(search_kwargs={"filtr": "x"}),
        lambda: shared.as_retriever().invoke("apple", filtr="x"),
        lambda: shared.as_retriever().batch(["apple"], filtr="x"),
        lambda: create_search_tool(shared, filtr="x"),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="no argument 'filtr'"):
            call()
    with pytest.raises(FilterError, match="Unknown filter operator"):
        shared.similarity_search("apple", where_document={"$has": "apple"})


def test_scores_and_thresholds(shared):
    found = shared.similarity_search_with_score("apple banana", 5)
    assert scores(found) == [hit.score for hit in shared.collection.search("apple banana", 5)]
    cut = (found[1][1] + found[2][1]) / 2
    retriever = shared.as_retriever(search_type="similarity_score_threshold", score_threshold=cut)
    assert retriever.invoke("apple banana") == [document for document, _ in found[:2]]
    assert shared.similarity_search_with_score("apple banana", score_threshold=cut) == found[:2]


@pytest.mark.filterwarnings("error:Relevance scores")
@pytest.mark.parametrize("mode", ["maxsim", "hybrid", "text"])
async def test_relevance_is_between_0_and_1_and_keeps_the_order(shared, mode):
    query = "banana cherry glacier harbour"
    found = shared.similarity_search_with_relevance_scores(query, 3, mode=mode)
    assert ids(found) == ids(shared.collection.search(query, 3, mode=mode))
    assert 1 >= found[0][1] > found[1][1] > found[2][1] >= 0
    default = ColplugVectorStore(collection=shared.collection, mode=mode)
    assert await default.asimilarity_search_with_relevance_scores(query, 3) == found


def test_mode_reaches_the_core(shared):
    assert ids(shared.as_retriever(mode="text").invoke("XK-4471")) == "e"
    hybrid = shared.similarity_search_with_score("XK-4471", mode="hybrid")
    assert scores(hybrid) == [h.score for h in shared.collection.search("XK-4471", mode="hybrid")]
    with pytest.raises(ValueError, match="mode must be one of"):
        ColplugVectorStore(mode="dense")


def test_hybrid_is_the_default_and_the_cores_options_reach_it(store):
    store.add_texts(["apple", "apple apple"], [{"source": "one.md"}] * 2, ids=["x", "y"])
    hybrid = store.collection.search("apple", 9, mode="hybrid")
    found = store.similarity_search_with_relevance_scores("apple", 9)
    assert scores(found) == [hit.score for hit in hybrid]

    floor = (hybrid[2].score + hybrid[3].score) / 2
    for search_type in ("similarity", "mmr"):
        above = store.as_retriever(search_type=search_type, k=9, min_score=floor).invoke("apple")
        assert sorted(ids(above)) == sorted(ids(hybrid[:3]))
    capped = store.as_retriever(k=9, per_source=1)
    for documents in (capped.invoke("apple"), *capped.batch(["apple"])):
        assert len(documents) == 6 and len({"x", "y"} & set(ids(documents))) == 1
    assert (
        len(
            create_search_tool(store, k=9, min_score=floor)
            .core_tool.run({"query": "apple"})
            .results
        )
        == 3
    )


async def test_mmr_passes_over_a_duplicate(store):
    query = "glacier harbour"
    store.add_texts([query], ids=["D"])
    assert ids(store.similarity_search(query, 2)) == "dD"
    first, second = await store.amax_marginal_relevance_search(query, 2, lambda_mult=0.2)
    assert first.id == "d"
    assert second.id != "D"
    assert ids(store.max_marginal_relevance_search(query, 2, 2, 0.2)) == "dD"


async def test_searches_by_vector_take_a_token_matrix(shared):
    [matrix] = shared.collection.encoder.encode_queries(["eagle forest"])
    expected = shared.similarity_search_with_score("eagle forest", 2, mode="maxsim")
    hybrid = ColplugVectorStore(collection=shared.collection, mode="hybrid")
    assert await hybrid.asimilarity_search_with_score_by_vector(matrix, 2) == expected
    assert ids(shared.similarity_search_by_vector(matrix.tolist(), 2)) == ids(expected)
    assert ids(shared.max_marginal_relevance_search_by_vector(matrix, 1)) == "c"
    assert shared.max_marginal_relevance_search_with_score_by_vector(matrix, k=1) == expected[:1]
    for search in (
        shared.similarity_search_by_vector,
        shared.max_marginal_relevance_search_by_vector,
    ):
        with pytest.raises(ValueError, match="one vector for each token"):
            search(matrix[0].tolist())


async def test_async_calls_leave_the_event_loop_free(shared):
    threads = set()

    def note(_):
        threads.add(threading.current_thread())
        return False

    await shared.asimilarity_search("apple", 1, note)
    await shared.asimilarity_search_with_relevance_scores("apple", filter=note)
    await shared.adelete(filter=note)
    await shared.as_retriever(search_type="mmr").ainvoke("apple", filter=note)
    await shared.as_retriever().abatch(["apple"], filter=note)
    assert threads
    assert threading.current_thread() not in threads


async def test_a_retriever_honours_its_arguments_wherever_they_are_given(shared):
    retriever = shared.as_retriever(k=1, filter={"team": "blue"})
    assert isinstance(retriever, VectorStoreRetriever)
    assert ids(retriever.invoke("apple banana", verbose=False)) == "c"
    assert ids(await retriever.ainvoke("apple banana", k=2)) == "ce"
    assert ids(await retriever.ainvoke("apple", filter={"year": 2021})) == "b"
    retriever.search_kwargs["k"] = 2
    assert ids(retriever.invoke("apple")) == "ce"
    flexible = retriever.configurable_fields(search_kwargs=ConfigurableField(id="search"))
    config = {"configurable": {"search": {"filter": {"year": 2020}}}}
    assert ids(flexible.invoke("apple", config)) == "a"
    with pytest.raises(ValueError, match="not both"):
        shared.as_retriever(filter={"team": "red"}, search_kwargs={"filter": {"year": 2022}})


def test_a_retriever_opens_a_table_by_name_and_creates_none(tmp_path, tiny_model):
    options = {"uri": tmp_path, "name": "docs"}
    made = ColplugRetriever.from_documents(DOCUMENTS, model=tiny_model, k=1, **options)
    assert ids(made.invoke("glacier")) == ids(ColplugRetriever(k=1, **options).invoke("glacier"))
    assert ColplugRetriever(collection=made.vectorstore.collection, name="run").get_name() == "run"
    texts = ColplugRetriever.from_texts(["apple", "zebra"], model=tiny_model, mode="text")
    assert [each.page_content for each in texts.invoke("zebra")] == ["zebra"]
    for make in (ColplugRetriever, create_search_tool):
        with pytest.raises(CollectionNotFoundError):
            make(uri=tmp_path / "mistyped")
        with pytest.raises(ValueError, match="uri="):
            make()
    assert not (tmp_path / "mistyped").exists()


async def test_a_batch_is_one_search_and_still_a_run_for_each_query(shared, monkeypatch):
    queries = ["glacier", "eagle", "glacier"]
    retriever = shared.as_retriever(k=2, highlights=True, filter={"$id": {"$ne": "a"}})
    expected = [retriever.invoke(query) for query in queries]
    mixed = retriever.batch(["glacier", None], return_exceptions=True)
    assert mixed[0] == expected[0]
    assert isinstance(mixed[1], TypeError)
    monkeypatch.setattr(Collection, "search", lambda *_, **__: pytest.fail("One at a time."))
    runs = RunCollectorCallbackHandler()
    assert retriever.batch(queries, {"callbacks": [runs]}) == expected
    assert [run.inputs["query"] for run in runs.traced_runs] == queries
    assert [run.outputs["documents"] for run in runs.traced_runs] == expected
    assert await retriever.abatch(queries) == expected
    assert retriever.batch([]) == []


def test_a_batch_respects_a_subclass(shared):
    class Rewriting(ColplugRetriever):
        def _get_relevant_documents(self, query, *, run_manager, **kwargs):
            return super()._get_relevant_documents("glacier", run_manager=run_manager, **kwargs)

    assert ids(Rewriting(vectorstore=shared, k=1).batch(["apple"])[0]) == "d"


def test_no_call_widens_a_scope(store):
    red = ColplugVectorStore(collection=store.collection, scope={"team": "red"})
    everything = {"$or": [{"team": "blue"}, {"team": {"$ne": "blue"}}]}
    for retriever in (
        red.as_retriever(),
        red.as_retriever(scope=everything, search_type="mmr"),
        store.as_retriever(scope=lambda document: document.metadata.get("team") == "red"),
        ColplugRetriever(collection=store.collection, scope={"team": "red"}, mode="hybrid"),
    ):
        for wider in (None, everything, lambda _: True):
            assert sorted(ids(retriever.invoke("eagle", k=9, filter=wider))) == ["a", "b"]
            assert sorted(ids(retriever.batch(["eagle"], k=9, filter=wider)[0])) == ["a", "b"]
    assert red.get_by_ids(["c"]) == red.get("c")["ids"] == []
    for write in (
        lambda: red.add_texts(["tiger"], [{"team": "blue"}]),
        lambda: red.add_texts(["tiger"], [{"team": "red"}], ids=["c"]),
        red.delete_collection,
    ):
        with pytest.raises(ScopeError):
            write()
    for empty in ({}, None):
        with pytest.raises(FilterError):
            store.scoped(empty)
    red.delete(["c"])
    red.reset_collection()
    assert store.get_by_ids(list("abcde")) == DOCUMENTS[2:]


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    with s3.server(tmp_path) as port:
        gateway = s3.Gateway(port)
        for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, gateway.options["endpoint"])  # Nothing can leave loopback.
        yield gateway
        gateway.stop()


def test_credentials_are_shown_nowhere(shared, gateway, caplog):
    caplog.set_level(logging.DEBUG)
    secret, runs = gateway.options["secret_access_key"], RunCollectorCallbackHandler()
    uri, options = f"s3://{s3.BUCKET}/docs", gateway.options
    shared.save_local(uri, storage_options=options)
    assert ColplugVectorStore.load_local(uri, storage_options=options).get() == shared.get()
    place = {"uri": uri, "storage_options": options}
    store, shown = ColplugVectorStore(**place), []
    runnables = [ColplugRetriever(**place), store.as_retriever(), create_search_tool(**place)]
    for runnable in runnables:
        assert "glacier harbour" in str(runnable.invoke("glacier", {"callbacks": [runs]}))
        shown += [runnable, vars(runnable), runnable.model_dump(), dumps(runnable)]
        shown.append(copy.deepcopy(runnable))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(store)
    for make in (ColplugVectorStore, ColplugRetriever, create_search_tool, store.as_retriever):
        for mistake in ({"k": "many"}, {"search_type": "best"}, {"options": options}):
            with pytest.raises((TypeError, ValueError)) as error:
                make(**place, **mistake)
            shown.append(str(error.value))
    gateway.before = lambda request: (403, f"<Error>Wrong key {secret}</Error>".encode())
    for runnable in runnables:
        with pytest.raises(StorageError):
            runnable.invoke("glacier", {"callbacks": [runs]})
    assert [bool(run.error) for run in runs.traced_runs] == [False] * 3 + [True] * 3
    traces = [vars(run) for run in runs.traced_runs]
    assert secret not in repr([store, vars(store), shown, traces, caplog.text])
