"""Odd input works. Bad input gets an error that names it, before anything is written."""

import json
import socket

import huggingface_hub
import lancedb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from benchmarks.durability import WordHasher, vectors_of
from colplug import Collection, Encoder, Passage, limits
from colplug.errors import FilterError, IncompatibleTableError, ModelError, StorageError
from colplug.writing import batches
from tests.fixtures.folders import contents

ODD = ["", " \n\t", "?!...", "nul\0byte", "日本語", "مرحبا", "🙂", "it's", '"; --', "a\\b%_`"]
GOOD = vectors_of("apple pie")


@pytest.fixture
def hashed():
    return Collection(model=WordHasher())


@pytest.mark.parametrize("storage", ["int4", "float16"])
def test_odd_text_is_stored_and_displaces_no_match(tmp_path, tiny_model, storage):
    kb, keys = Collection(tmp_path, model=tiny_model, storage=storage), [f"<{t}>" for t in ODD]
    kb.add(ODD[:2], ids=keys[:2])
    assert len(kb.search("apple")) == 2
    kb.add(iter(ODD), ids=iter(keys), metadatas=({text: text} for text in ODD))
    kb.add(["apple"], ids=["real"])
    kb.optimize()
    assert [(p.text, p.metadata) for p in kb.get(keys)] == [(text, {text: text}) for text in ODD]
    for mode in ("maxsim", "hybrid"):
        hits = kb.search("apple", 1_000, mode=mode)
        assert (hits[0].id, len(hits)) == ("real", len(ODD) + 1)
    for text, key in zip(ODD, keys, strict=True):
        assert kb.search(text, mode="hybrid", filter={text: text})[0].id == key
        assert kb.delete([key]) == 1
    assert kb.count() == 1


def second(**fields):
    """Arguments of `add` for two passages, the second of which has these fields."""
    good = {"texts": "fine", "ids": "fine", "metadatas": {}, "vectors": GOOD}
    return {"texts": ["a", "b"]} | {name: [good[name], bad] for name, bad in fields.items()}


def nested(depth, wrap=lambda inner: [inner], core=0):
    for _ in range(depth):
        core = wrap(core)
    return core


BAD_ADDS = [
    ({"texts": "apple"}, "texts must be a list, not a single str"),
    ({"texts": None}, "texts must be a list"),
    ({"texts": ["a", "b"], "ids": "ab"}, "ids must be a list"),
    ({"texts": ["a"], "metadatas": {"a": 1}}, "metadatas must be a list"),
    ({"texts": ["a", "b"], "ids": ["a"]}, "2 texts but 1 ids"),
    ({"texts": ["a"], "metadatas": [{}, {}]}, "1 texts but 2 metadatas"),
    ({"texts": ["a", "b"], "vectors": [GOOD]}, "2 passages but 1 vectors"),
    ({"texts": ["a", "b"], "ids": iter("a")}, "ids ended after 1"),
    ({"texts": ["a", None], "vectors": iter([GOOD, GOOD])}, "text of passage 1"),
    (second(texts=b"bytes"), "text of passage 1 must be a string"),
    (second(texts=pd.NA), "text of passage 1 must be a string, not a missing value"),
    (second(texts=np.nan), "text of passage 1 must be a string, not a missing value"),
    (second(ids="fine"), "id 'fine' is given to different passages"),
    ({"texts": pd.DataFrame({"body": ["a"]})}, "texts must be a list, not a whole DataFrame"),
    ({"texts": pa.table({"body": ["a"]})}, "texts must be a list, not a whole Table"),
    ({"texts": ["a"], "ids": pd.DataFrame({"id": ["x"]})}, "ids must be a list, not a whole"),
    ({"texts": ["a"], "metadatas": pa.record_batch({"n": [1]})}, "metadatas .* not a whole"),
    (second(texts="x" * (limits.PASSAGE_CHARACTERS + 1)), "passage 1 .* limit is 2,000,000"),
    (second(ids=7), "id of passage 1 must be a string"),
    (second(ids=""), "id of passage 1 is empty"),
    (second(ids="\udfff"), "id of passage 1 has a lone surrogate"),
    (second(ids="x" * (limits.ID_CHARACTERS + 1)), "id of passage 1 .* limit"),
    (second(metadatas={1: 2}), "metadata of passage 1 must be a dict with string keys"),
    (second(metadatas={"f": print}), "metadata of passage 1 .* 'f' holds a builtin"),
    (second(metadatas=dict.fromkeys("\ud800\ud801")), "metadata of passage 1 .* lone surrogate"),
    (second(metadatas={"k": np.datetime64("30000-01-01")}), "'k' holds a datetime64"),
    (second(metadatas={"k": "x" * limits.METADATA_CHARACTERS}), "passage 1 .* over the limit"),
    (second(metadatas={"k": nested(limits.METADATA_DEPTH)}), "passage 1 .* nested over 64"),
    (second(vectors=GOOD * np.nan), "vectors of passage 1 hold NaN"),
    (second(vectors=GOOD * np.inf), "vectors of passage 1 hold NaN, infinity"),
    (second(vectors=GOOD * 1e30), "vectors of passage 1 .* longer than"),
    (second(vectors=GOOD[0]), r"vectors of passage 1 must have shape \(tokens, dimension\)"),
    (second(vectors=GOOD[:, :8]), "vectors of passage 1 have 8 dimensions, where 32"),
    (second(vectors=[[1.0], [1.0, 2.0]]), "vectors of passage 1 must be .* numbers"),
    (second(vectors=[["1"] * 32]), "vectors of passage 1 must be .* numbers"),
    (second(vectors=np.array([[None] * 32])), "vectors of passage 1 must be .* numbers"),
    (second(vectors=None), "vectors of passage 1 must be"),
]


@pytest.mark.parametrize(("arguments", "complaint"), BAD_ADDS, ids=[c for _, c in BAD_ADDS])
def test_a_bad_list_is_refused_before_any_of_it_is_written(
    hashed, monkeypatch, arguments, complaint
):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 1)  # Each passage would be a commit of its own.
    with pytest.raises((TypeError, ValueError), match=complaint):
        hashed.add(**arguments)
    assert hashed.count() == 0


BAD_CALLS = [
    (lambda kb: kb.search("a", 0), r"k\n.*greater than or equal to 1"),
    (lambda kb: kb.search("x" * (limits.QUERY_CHARACTERS + 1)), "query .* limit is 50,000"),
    (lambda kb: kb.search(GOOD * np.nan), "query hold NaN"),
    (lambda kb: kb.search(GOOD[:, :8]), "query have 8 dimensions"),
    (lambda kb: kb.search_many("apple"), "queries must be a list"),
    (lambda kb: kb.get("a"), "ids must be a list"),
    (lambda kb: kb.find(limit=0), "limit must be"),
    (lambda kb: kb.find(offset=-1), "offset must be"),
    (lambda kb: kb.delete(), "needs ids or a filter"),
    (lambda kb: kb.delete("a"), "ids must be a list"),
    (lambda kb: kb.delete(["a", None]), "id at index 1"),
    (lambda kb: kb.delete(filter={}), "filter is empty"),
    (lambda kb: kb.delete(["a"], filter={}), "filter is empty"),
    (lambda kb: kb.add(["b"], vectors=[GOOD[:, :8]]), "8 dimensions, where 32"),
    (lambda kb: kb.add_passages(["b"]), "Item 0 must be a Passage"),
    (lambda kb: kb.add_passages(Passage(text="b")), "must be a"),
    (lambda kb: kb.replace("s"), "sources must be a list"),
    (lambda kb: kb.replace({"s": [], "t": ["b"]}), "Item 0 of 't' must be a Passage"),
    (lambda kb: kb.update_metadata([{"n": 1}]), "must be a dict from each id"),
    (lambda kb: kb.update_metadata({"a": {"f": print}}), "metadata of 'a'"),
    (lambda kb: kb.copy(None, pool_factor=0), "pool_factor"),
]


def test_a_bad_call_changes_nothing(hashed):
    hashed.add_passages(before := [Passage(id="a", text="apple", source="s")])
    for call, complaint in BAD_CALLS:
        with pytest.raises((TypeError, ValueError), match=complaint):
            call(hashed)
    assert hashed.find() == before


@pytest.mark.parametrize(
    "argument",
    [
        {"name": "../up"},
        {"storage": "int3"},
        {"pool_factor": 0.5},
        {"model": 3},
        {"cache_bytes": 0},
    ],
)
def test_a_bad_setting_makes_no_table(tmp_path, argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        Collection(tmp_path / "kb", **argument)
    assert not any(tmp_path.iterdir())


def test_input_at_the_limits_works(hashed):
    text, key = "x" * limits.PASSAGE_CHARACTERS, "k" * limits.ID_CHARACTERS
    metadata = {
        "long": "x" * (limits.METADATA_CHARACTERS - 1_000),
        "deep": nested(limits.METADATA_DEPTH - 1, lambda inner: (inner,)),
        "n": 1,
    }
    hashed.add([text], ids=[key], metadatas=[metadata])
    wide = {"n": {"$in": list(range(limits.FILTER_VALUES - 1))}}
    many = {"$or": [{"n": {"$gt": -n}} for n in range(limits.FILTER_CONDITIONS // 2 - 1)]}
    deep = nested(limits.FILTER_DEPTH - 2, lambda inner: {"$not": inner}, {"n": 1})
    for filter in (wide, many, deep):
        (hit,) = hashed.search("q" * limits.QUERY_CHARACTERS, filter=filter)
        assert (hit.id, hit.text, hit.metadata) == (key, text, metadata)


def test_a_filter_past_the_limits_is_refused(hashed):
    for filter in [
        {"n": {"$in": list(range(limits.FILTER_VALUES + 1))}},
        {"$or": [{"n": {"$gt": n}} for n in range(limits.FILTER_CONDITIONS + 1)]},
        nested(100_000, lambda inner: {"$not": inner}, {"n": 1}),
    ]:
        with pytest.raises(FilterError):
            hashed.count(filter)


@pytest.mark.parametrize("newer_names", ["true", "false"])
@pytest.mark.parametrize("torn", [False, True])
def test_someone_elses_table_is_left_alone(tmp_path, hashed, newer_names, torn):
    options = {"new_table_enable_v2_manifest_paths": newer_names}
    theirs = lancedb.connect(tmp_path, storage_options=options)
    theirs.create_table("passages", [{"id": "1", "text": "theirs"}]).add([{"id": "2", "text": ""}])
    manifests = sorted(tmp_path.glob("*/_versions/*.manifest"), reverse=newer_names == "true")
    assert (manifests[-1].name == "2.manifest") == (newer_names == "false")
    if torn:
        manifests[-1].write_bytes(b"")
    before = contents(tmp_path)
    for call in (lambda: Collection(tmp_path), lambda: hashed.copy(tmp_path, overwrite=True)):
        with pytest.raises(StorageError if torn else IncompatibleTableError, match="passages"):
            call()
    assert contents(tmp_path) == before


def test_other_files_in_the_way_are_left_alone(tmp_path):
    (notes := tmp_path / "passages.lance/notes.txt").parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(IncompatibleTableError, match="in the way"):
        Collection(tmp_path)
    with pytest.raises(StorageError, match="notes"):
        Collection(notes)
    assert notes.read_text() == "mine"


def with_record(folder, **changes):
    table = lancedb.connect(folder).open_table("passages")
    record = json.loads(table.schema.field("text").metadata[b"colplug"]) | changes
    table.update_field_metadata({"path": "text", "metadata": {"colplug": json.dumps(record)}})


def test_a_newer_format_is_refused_even_by_an_open_handle(tmp_path):
    kb = Collection(tmp_path, model=WordHasher())
    with_record(tmp_path, format=99, storage="something new")
    for call in (lambda: Collection(tmp_path), lambda: kb.add(["a"]), kb.optimize, kb.drop):
        with pytest.raises(IncompatibleTableError, match=r"format 99.*Upgrade"):
            call()


def test_a_table_cannot_turn_on_remote_code(tmp_path):
    Collection(tmp_path)
    with_record(tmp_path, trust_remote_code=True)
    assert Collection(tmp_path).encoder.settings.trust_remote_code is False


def test_a_model_that_cannot_be_downloaded_is_named(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    kb = Collection(model="nobody/no-such-model")
    with pytest.raises(ModelError, match=r"nobody/no-such-model.*could not be downloaded"):
        kb.add(["apple"])
    assert kb.count() == 0


@pytest.mark.parametrize("cached", [["config.json"], ["config.json", "tokenizer.json"]])
def test_a_download_that_was_cut_short_is_named(monkeypatch, tmp_path, cached):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    commit = "a" * 40
    (folder := tmp_path / "models--nobody--half" / "snapshots" / commit).mkdir(parents=True)
    for name in cached:
        (folder / name).write_text(
            json.dumps({"architectures": ["HF_ColBERT"] * (len(cached) - 1)})
        )
    with pytest.raises(ModelError, match=r"nobody/half.*could not be downloaded whole"):
        Encoder("nobody/half", revision=commit, precision="float32").encode_queries(["apple"])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda kb: Collection(model=""), "name is empty"),
        (lambda kb: Encoder(None), "name or folder"),
        (lambda kb: kb.add_passages(Passage(text="a")), "single Passage"),
        (lambda kb: kb.replace({"file": Passage(text="a")}), "'file'.*single Passage"),
        (lambda kb: kb.replace([Passage(text="a")]), "each source to its passages"),
        (lambda kb: kb.add_from("folder"), "takes a Collection"),
    ],
)
def test_a_wrong_kind_of_argument_is_named(hashed, call, complaint):
    with pytest.raises((TypeError, ModelError), match=complaint):
        call(hashed)
