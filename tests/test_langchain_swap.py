"""What apps written for Chroma, FAISS, InMemoryVectorStore, Qdrant and Pinecone call."""

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore

from colplug import Collection, Passage
from colplug.errors import CollectionNotFoundError
from langchain_colplug import ColplugRetriever, ColplugVectorStore
from tests import checkpoints

DENSE = DeterministicFakeEmbedding(size=8)
DOCUMENTS = [
    Document("apple banana", id="a", metadata={"team": "red"}),
    Document("cherry delta", id="b", metadata={"team": "red"}),
    Document("eagle forest", id="c", metadata={"team": "blue"}),
]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """With no query expansion, whose random vectors can outweigh a query of one word."""
    return checkpoints.pylate(tmp_path_factory.mktemp("tiny"), expansion=False)


@pytest.fixture
def store(tiny_model):
    return ColplugVectorStore.from_documents(DOCUMENTS, DENSE, model=tiny_model)


def test_chromas_constructor_saves_where_it_says(tmp_path, tiny_model):
    place = {"persist_directory": str(tmp_path), "collection_name": "docs"}
    ColplugVectorStore.from_documents(
        documents=DOCUMENTS,
        embedding=DENSE,
        collection_metadata={"hnsw:space": "cosine"},
        model=tiny_model,
        **place,
    ).persist()
    again = ColplugVectorStore(embedding_function=DENSE, **place)
    assert again.similarity_search("cherry", 1, {"team": "red"}) == DOCUMENTS[1:2]
    assert again._collection.count() == Collection(tmp_path, "docs", create=False).count() == 3
    again.delete_collection()
    with pytest.raises(CollectionNotFoundError):
        ColplugVectorStore(create_collection_if_not_exists=False, **place)
    with pytest.raises(ValueError, match="not both"):
        ColplugVectorStore(uri=tmp_path / "other", **place)
    with pytest.raises(TypeError, match=r"no argument 'client'.*uri"):
        ColplugVectorStore(client=object())


def test_an_old_chroma_folder_is_not_silently_empty(tmp_path, tiny_model, caplog):
    (tmp_path / "chroma.sqlite3").touch()
    ColplugVectorStore.from_documents(DOCUMENTS, persist_directory=tmp_path, model=tiny_model)
    ColplugVectorStore(persist_directory=tmp_path)
    assert caplog.text.count("holds a Chroma database") == 1


def test_get(store):
    everything = store.get()
    assert everything["ids"] == ["a", "b", "c"]
    assert everything["documents"] == [each.page_content for each in DOCUMENTS]
    assert everything["metadatas"] == [each.metadata for each in DOCUMENTS]
    assert store.get("b")["ids"] == store.get(limit=1, offset=1)["ids"] == ["b"]
    assert store.get(["b", "c", "absent"], where={"team": "red"})["ids"] == ["b"]
    assert store.get(where_document={"$contains": "eagle"})["ids"] == ["c"]
    assert store.get([])["ids"] == []
    assert store.get(include=[])["documents"] is None
    with pytest.raises(ValueError, match="not 'embeddings'"):
        store.get(include=["embeddings"])


def test_update_encodes_only_changed_text(store, encoded):
    store.update_document("a", Document("apple banana", id="ignored", metadata={"team": "green"}))
    store.update_documents(["b"], [Document("zebra")])
    with pytest.raises(KeyError, match="'absent'"):
        store.update_documents(["c", "absent"], [Document("tiger"), Document("tiger")])
    assert encoded == ["zebra"]
    assert store.get_by_ids(["a", "b", "c", "ignored"]) == [
        Document("apple banana", id="a", metadata={"team": "green"}),
        Document("zebra", id="b"),
        DOCUMENTS[2],
    ]


def test_a_reset_store_is_empty_and_usable(store):
    store.reset_collection()
    assert store.similarity_search("apple") == []
    store.add_documents(DOCUMENTS[:1])
    assert store.similarity_search("apple") == DOCUMENTS[:1]


def test_nothing_pretends_to_save(store):
    with pytest.raises(ValueError, match="in memory"):
        store.persist()
    with pytest.raises(ValueError, match="folder_path"):
        store.save_local(None)


def test_saving_twice_from_memory_and_loading(store, tmp_path, encoded):
    store.save_local(tmp_path)
    store.delete(["a"])
    store.add_texts(["zebra"], ids=["z"])
    store.save_local(str(tmp_path))
    loaded = ColplugVectorStore.load_local(tmp_path, DENSE, allow_dangerous_deserialization=True)
    assert loaded.get() == store.get()
    search = ColplugVectorStore.similarity_search_with_score
    assert search(loaded, "zebra") == search(store, "zebra")
    assert ColplugRetriever(uri=tmp_path, k=1).invoke("zebra") == [Document("zebra", id="z")]
    assert encoded == ["zebra"]


def test_a_loaded_store_changes_the_folder_only_when_it_is_saved(store, tmp_path):
    store.save_local(tmp_path, index_name="docs")
    loaded = ColplugVectorStore.load_local(tmp_path, index_name="docs")
    on_disk = ColplugVectorStore(uri=tmp_path, name="docs")
    loaded.delete(["a"])
    on_disk.save_local(tmp_path, "docs")  # Onto itself.
    assert on_disk.get()["ids"] == ["a", "b", "c"]
    loaded.save_local(tmp_path, "docs")
    assert on_disk.get()["ids"] == ["b", "c"]
    with pytest.raises(CollectionNotFoundError):
        ColplugVectorStore.load_local(tmp_path)


def test_an_empty_store_can_be_saved(tiny_model, tmp_path):
    ColplugVectorStore(model=tiny_model).save_local(tmp_path)
    loaded = ColplugVectorStore.load_local(tmp_path)
    loaded.add_documents(DOCUMENTS)
    loaded.save_local(tmp_path)
    assert ColplugVectorStore(uri=tmp_path).similarity_search("eagle", 1) == DOCUMENTS[2:]


def test_saving_a_scoped_store_leaves_other_tenants_alone(store, tmp_path):
    store.save_local(tmp_path)
    red = ColplugVectorStore.load_local(tmp_path, scope={"team": "red"})
    assert red.get()["ids"] == ["a", "b"]
    red.delete(["a"])
    red.save_local(tmp_path)
    assert sorted(ColplugVectorStore(uri=tmp_path).get()["ids"]) == ["b", "c"]


def test_merging_keeps_vectors(store, tiny_model, encoded):
    [vectors] = store.collection.encoder.encode_documents(["zebra"])
    pairs = [("a striped horse", vectors)]
    other = ColplugVectorStore.from_embeddings(pairs, DENSE, ids=["z"], model=tiny_model)
    other.add_texts(["tiger"], [{"n": 1}], ["t"])
    encoded.clear()
    store.merge_from(other)
    assert encoded == []
    assert store.similarity_search("zebra", 1) == [Document("a striped horse", id="z")]
    assert store.similarity_search("tiger", 1) == [Document("tiger", id="t", metadata={"n": 1})]
    assert other.get()["ids"] == ["z", "t"]


def test_what_cannot_be_merged_or_added(store):
    with pytest.raises(ValueError, match="Both stores hold the id 'a'"):
        store.merge_from(store)
    with pytest.raises(TypeError, match="add_documents"):
        store.merge_from(InMemoryVectorStore(DENSE))
    with pytest.raises(ValueError, match="one vector for each token"):
        store.add_embeddings([("tiger", DENSE.embed_query("tiger"))])


def test_an_in_memory_app_gives_the_same_answers(tmp_path, tiny_model):
    def app(store, path):
        store.add_documents(DOCUMENTS, ["x", "y", "z"])
        store.delete(["x"])
        store.dump(path)
        store = type(store).load(path, DENSE)
        search = {"k": 2, "filter": lambda document: document.metadata["team"] == "red"}
        retriever = store.as_retriever(search_type="mmr", search_kwargs=search)
        return retriever.invoke("cherry"), store.get_by_ids(["z", "x"])

    before = app(InMemoryVectorStore(DENSE), str(tmp_path / "before.json"))
    assert app(ColplugVectorStore(DENSE, model=tiny_model), str(tmp_path / "after.json")) == before


def test_qdrants_arguments_and_filters(tmp_path, tiny_model):
    table = {"path": str(tmp_path), "collection_name": "docs"}
    options = {"retrieval_mode": "hybrid", "force_recreate": False, "batch_size": 64}
    ColplugVectorStore.from_documents(DOCUMENTS, DENSE, model=tiny_model, **table, **options)
    store = ColplugVectorStore.from_existing_collection(embedding=DENSE, **table)
    blue = {"must": [{"key": "metadata.team", "match": {"value": "blue"}}]}
    assert store.similarity_search("apple", filter=blue) == DOCUMENTS[2:]
    assert ColplugVectorStore(location=":memory:").collection.uri is None
    with pytest.raises(CollectionNotFoundError):
        ColplugVectorStore.from_existing_collection("mistyped", path=tmp_path)


def test_each_pinecone_namespace_has_its_own_ids(tmp_path, tiny_model):
    index = {"uri": tmp_path, "index_name": "docs"}
    texts = {"": "apple", "ann": "cherry", "Ann": "eagle", "ann@shop/../é": "tiger"}
    for namespace, text in texts.items():
        ColplugVectorStore.from_texts(
            [text], ids=["1"], namespace=namespace, model=tiny_model, **index
        )
    assert len({path.name.lower() for path in tmp_path.glob("*.lance")}) == 4
    for namespace, text in texts.items():
        retriever = ColplugRetriever(namespace=namespace, **index)
        assert retriever.invoke("apple") == [Document(text, id="1")]

    ann = ColplugVectorStore.from_existing_index(embedding=DENSE, namespace="ann", **index)
    for call in (
        lambda: ann.similarity_search("apple", namespace="Ann"),
        lambda: ann.as_retriever(search_kwargs={"namespace": ""}).invoke("apple"),
        lambda: ann.add_texts(["zebra"], namespace="Ann"),
        lambda: ann.delete(delete_all=True, namespace="Ann"),
    ):
        with pytest.raises(ValueError, match="Open a store for it"):
            call()
    with pytest.raises(ValueError, match="alone"):
        ann.delete(["1"], delete_all=True)
    ann.delete(delete_all=True, namespace="ann")
    assert ann.get()["ids"] == []
    assert ColplugVectorStore(namespace="Ann", **index).get()["ids"] == ["1"]


def test_an_old_faiss_folder_is_named(tmp_path):
    (tmp_path / "index.faiss").touch()
    with pytest.raises(CollectionNotFoundError, match="holds a FAISS index"):
        ColplugVectorStore.load_local(tmp_path)


@pytest.mark.parametrize("save", ["save_local", "dump"])
def test_saving_never_replaces_a_live_table(store, tmp_path, tiny_model, save):
    live = ColplugVectorStore.from_texts(["zebra"], ids=["z"], uri=tmp_path, model=tiny_model)
    for _ in range(2):
        with pytest.raises(FileExistsError, match="no save put there"):
            getattr(store, save)(tmp_path)
    assert live.get()["ids"] == ["z"]


def test_saving_again_never_deletes_what_was_added_to_the_folder(store, tmp_path):
    store.save_local(tmp_path)
    (live := ColplugVectorStore(uri=tmp_path)).add_texts(["zebra"], ids=["z"])
    with pytest.raises(FileExistsError, match="no save put there"):
        store.save_local(tmp_path)
    (loaded := ColplugVectorStore.load_local(tmp_path)).delete(["a"])
    loaded.save_local(tmp_path)
    assert set(live.get()["ids"]) == {*store.get()["ids"], "z"} - {"a"}


@pytest.mark.parametrize("kind", [list, iter])
def test_a_generator_may_yield_one_dict_again_and_again(store, kind):
    def metadatas(shared):
        for tenant in "xyz":
            shared["tenants"][0] = tenant
            yield shared

    added = store.add_texts(kind(["tiger"] * 3), metadatas({"tenants": [None]}))
    assert [each.metadata["tenants"] for each in store.get_by_ids(added)] == [["x"], ["y"], ["z"]]


def test_metadata_that_is_removed_is_no_longer_encoded(store, encoded):
    old = Passage(id="r", text="tiger", encoded_text="zoo: apple\ntiger", metadata={"zoo": "apple"})
    store.collection.add_passages([old])
    store.update_document("r", Document("tiger"))
    assert store.collection.get(["r"]) == [Passage(id="r", text="tiger")]
    assert encoded[-1] == "tiger"


@pytest.mark.parametrize(
    "write",
    [
        lambda store, new: store.update_document("r", new),
        lambda store, new: store.add_documents(iter([new])),
        lambda store, new: store.add_texts([new.page_content], [new.metadata], ["r"]),
    ],
)
def test_an_edit_keeps_what_a_document_cannot_carry(store, write, encoded):
    parts = {"id": "r", "source": "doc", "source_hash": "1", "extras": {"theirs": ["x"]}}
    store.collection.add_passages([Passage(text="tiger", encoded_text="Zoo\ntiger", **parts)])
    [document] = store.get_by_ids(["r"])
    document.metadata["n"] = 1
    write(store, document)
    document.page_content = "zebra"
    write(store, document)
    wanted = Passage(text="zebra", encoded_text="Zoo\nzebra", metadata={"n": 1}, **parts)
    assert store.collection.get(["r"]) == [wanted]
    assert encoded == ["Zoo\ntiger", "Zoo\nzebra"]
