"""What a collection does with one user: writing, reading back, reopening and tidying up."""

import copy
import gc
import io
import os
import pickle
import random
import shutil
import sys
import tracemalloc

import lancedb
import numpy as np
import pytest

from benchmarks.durability import WordHasher, check_scores, stored, vectors_of, words
from colplug import Collection, Encoder, Passage
from colplug.errors import CollectionNotFoundError, IncompatibleTableError, ModelError, StorageError
from colplug.writing import batches, maintenance, writer
from tests.fixtures.folders import read_only


@pytest.fixture(params=["folder", "memory"])
def kb(request, tmp_path):
    with Collection(tmp_path if request.param == "folder" else None, model=WordHasher()) as kb:
        yield kb


@pytest.fixture
def disk(tmp_path):
    with Collection(tmp_path, model=WordHasher()) as kb:
        yield kb


def ids(passages):
    return [passage.id for passage in passages]


def lance(kb):
    return lancedb.connect(kb.uri).open_table(kb.name)


def test_an_empty_collection_answers_everything(kb):
    for mode in ("maxsim", "text", "hybrid"):
        assert kb.search("apple", mode=mode) == []
    assert (kb.add([]), kb.get(["a"]), kb.find(), kb.sources()) == ([], [], [], {})
    assert (kb.count(), kb.delete(["a"]), kb.clear(), kb.replace({"s": []})) == (0, 0, 0, [])
    kb.optimize()
    assert (kb.info().passages, kb.settings.dimension) == (0, None)


def test_add_is_an_upsert_and_the_last_call_wins(kb):
    assert kb.add(["three", "two", "three"], ids=["a", "b", "a"]) == ["a", "b", "a"]
    kb.add(["four"], ids=["b"], metadatas=[{"n": 4}])
    kb.add(["five"], ids=["b"], metadatas=[{"n": 5}])
    assert kb.get(["b", "nobody", "a", "b"]) == [
        Passage(id="b", text="five", metadata={"n": 5}),
        Passage(id="a", text="three"),
    ]
    assert kb.count() == 2
    assert ids(kb.search("five", 1)) == ["b"]


def test_missing_ids_are_made_up(kb):
    made = kb.add(["same", "same"]) + kb.add(["same", "same"], ids=[None, "given"])
    assert len(set(made)) == 4
    assert ids(kb.find()) == made
    assert ids(kb.find(limit=2, offset=1)) == made[1:3]


def test_a_delete_shifts_no_id(kb):
    texts = ["apple", "", "cherry", "delta", "eagle"]
    kb.add(texts, ids=list("abcde"), metadatas=[{"odd": i % 2} for i in range(5)])
    assert kb.delete(["a", "nobody"]) == 1
    assert kb.delete(["c", "d"], filter={"odd": 1}) == 1
    assert kb.delete([]) == 0
    assert [kb.search(text, 1)[0].id for text in ("cherry", "eagle")] == ["c", "e"]
    assert kb.delete(filter={"odd": 0}) == 2
    assert ids(kb.find()) == ["b"]


def test_text_that_the_table_holds_is_not_encoded_again(disk):
    disk.add(["apple pie", "apple pie", "banana"], ids=["a", "b", "c"])
    assert disk.encoder.encoded == ["apple pie", "banana"]
    reopened = Collection(disk.uri, model=WordHasher())
    titled = Passage(id="e", text="shown", encoded_text="banana")
    reopened.add_passages([Passage(id="d", text="apple pie"), titled, Passage(text="new")])
    assert reopened.encoder.encoded == ["new"]
    hits = reopened.search("apple", 3)
    assert ids(hits) == ["a", "b", "d"]
    assert len({hit.score for hit in hits}) == 1
    assert ids(reopened.search("banana", 2)) == ["c", "e"]


def test_a_users_vectors_are_never_taken_for_the_texts(kb):
    kb.add(["apple"], ids=["own"], vectors=[vectors_of("zebra")])
    kb.add(["apple"], ids=["encoded"])
    assert [kb.search(word, 1, mode="maxsim")[0].id for word in ("zebra", "apple")] == [
        "own",
        "encoded",
    ]


def test_vectors_in_and_out_load_no_model(tmp_path):
    kb = Collection(tmp_path, model=tmp_path / "no-such-model")
    kb.add(["a", "b"], ids=["a", "b"], vectors=[vectors_of("a"), vectors_of("b")])
    kb.update_metadata({"a": {"n": 1}})
    assert ids(Collection(tmp_path).copy(None).search(vectors_of("b"))) == ["b", "a"]


def test_a_stream_is_committed_as_it_is_read(kb, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 64)
    behind = []

    def texts():
        for i in range(24):
            behind.append(i - kb.count())
            yield f"text {i:03}"

    assert kb.add(texts(), ids=map(str, range(24))) == ids(kb.find())
    assert max(behind) == 7


def test_a_stream_may_fill_one_buffer_again_and_again(kb):
    def vectors():
        buffer = vectors_of("x")
        for word in "ab":
            buffer[:] = vectors_of(word)
            yield buffer

    kb.add(["a", "b"], ids=["a", "b"], vectors=vectors())
    check_scores("a", kb.search("a", mode="maxsim"))


@pytest.mark.parametrize("terminal", [True, False])
def test_a_progress_bar_shows_only_in_a_terminal(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    kb = Collection(model=WordHasher())
    monkeypatch.setattr(writer, "_BAR_DELAY", 600)
    kb.add(["quick"])
    assert screen.getvalue().strip() == ""
    monkeypatch.setattr(writer, "_BAR_DELAY", 0)
    kb.add(["a", "b", "c"])
    assert ("/3 " in screen.getvalue()) == terminal


def test_replace_leaves_a_source_with_just_its_new_passages(kb):
    def chunks(version, *texts):
        return [Passage(id=text, text=text, source_hash=version) for text in texts]

    kb.add(["loose"], ids=["loose"])
    kb.replace({"one": chunks("1", "a", "b"), "two": chunks("1", "c"), "three": chunks("1", "d")})
    kb.replace({"one": chunks("2", "b", "e"), "three": []})
    assert kb.sources() == {"two": ("1", ["c"]), "one": ("2", ["b", "e"])}
    assert kb.encoder.encoded == ["loose", *"abcde"]
    kb.replace(iter([("two", chunks("2", "f")), ("two", chunks("3", "g"))]))
    kb.replace({"one": []})
    assert kb.sources(["two", "one"]) == {"two": ("3", ["g"])}
    assert ids(kb.find()) == ["loose", "g"]


def test_replacing_a_source_is_one_commit_however_large(disk, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 1)
    disk.replace({"s": [Passage(text="old")]})
    before = lance(disk).version
    disk.replace({"s": [Passage(text=f"new {i}") for i in range(5)]})
    assert (lance(disk).version, disk.count()) == (before + 1, 5)


def test_metadata_changes_without_encoding(kb):
    kb.add(["apple", "banana", ""], ids=["a", "b", "c"], metadatas=[{"old": 1}] * 3)
    before = kb.search("apple")[0].score
    kb.update_metadata({"c": {}, "a": {"new": 2}})
    with pytest.raises(KeyError, match="nobody"):
        kb.update_metadata({"b": {}, "nobody": {}})
    assert [passage.metadata for passage in kb.get(["a", "b", "c"])] == [{"new": 2}, {"old": 1}, {}]
    assert [(hit.id, hit.score) for hit in kb.search("apple", filter={"new": 2})] == [("a", before)]
    assert kb.encoder.encoded == ["apple", "banana", ""]


def test_clear_keeps_the_table_and_drop_removes_it(kb):
    kb.add(["apple", "banana"])
    settings = kb.settings
    assert (kb.clear(), kb.count(), kb.settings) == (2, 0, settings)
    kb.drop()
    with pytest.raises(CollectionNotFoundError):
        kb.count()
    kb.add(["cherry"], ids=["c"], vectors=[np.ones((2, 8))])
    assert ids(kb.search(np.ones((1, 8)))) == ["c"]
    assert kb.settings.table_id != settings.table_id


def test_names_and_memory_tables_are_apart(disk):
    others = [Collection(disk.uri, "other", model=WordHasher()), Collection(), Collection()]
    disk.add(["apple"])
    others[1].add(["apple"], vectors=[vectors_of("apple")])
    assert [other.count() for other in others] == [0, 1, 0]
    others[0].drop()
    assert disk.count() == 1


@pytest.mark.parametrize("mode", ["text", "hybrid"])
def test_word_search_follows_every_change(kb, mode):
    def found(word):
        hits = kb.search(word, 9, mode=mode)
        return sorted(hit.id for hit in hits if word in hit.text or mode == "text")

    kb.add(["apple pie", "apple tart", "plum"], ids=["a", "b", "c"])
    for _ in range(2):  # Before the table is compacted, and after.
        assert found("apple") == ["a", "b"]
        kb.optimize()
    kb.add(["pear tart"], ids=["b"])
    kb.delete(["a"])
    for _ in range(2):
        assert (found("apple"), found("pear"), found("tart")) == ([], ["b"], ["b"])
        kb.optimize()
    assert "b" in ids(kb.search('"pear"', mode=mode))
    kb.clear()
    kb.add(["apple"], ids=["d"])
    assert (found("apple"), found("plum")) == (["d"], [])


def test_a_name_that_is_spelt_like_a_stop_word_is_found(kb):
    kb.add(["apple pie", "ask the WHO"], ids=["a", "b"])
    assert ids(kb.search("WHO", mode="text")) == ["b"]
    assert ids(kb.search("WHO", mode="hybrid")) == ["b", "a"]


def test_reopening_needs_only_the_uri(tmp_path, tiny_model):
    with Collection(tmp_path, model=tiny_model, storage="int2", pool_factor=2) as kb:
        kb.add(["apple banana cherry", "tiger zebra walnut"], ids=["a", "b"])
        hits = kb.search("zebra")
    assert Collection(tmp_path).settings == kb.settings
    assert Collection(f"file://{tmp_path}", create=False).search("zebra") == hits


@pytest.mark.parametrize(
    "argument",
    [
        {"storage": "float16"},
        {"pool_factor": 2},
        {"model": "someone/else"},
        {"model": Encoder("word-hasher", window=64)},
    ],
    ids=["storage", "pool_factor", "model", "window"],
)
def test_an_argument_that_contradicts_the_table_is_refused(disk, request, argument):
    name = request.node.callspec.id
    if name == "pool_factor":  # The first write settles the others.
        with pytest.raises(IncompatibleTableError, match=rf"made with {name}=.*drop\(\)"):
            Collection(disk.uri, **argument)
    disk.add(["apple"])
    with pytest.raises(IncompatibleTableError, match=rf"made with {name}=.*copy\(\)"):
        Collection(disk.uri, **argument)
    assert disk.count() == 1


@pytest.mark.parametrize("first", ["text", "vectors", "copy"])
def test_the_first_write_settles_the_model(tmp_path, first):
    mistaken = Collection(tmp_path, model=Encoder(tmp_path / "typo", window=64))
    with pytest.raises(ModelError, match="typo"):
        mistaken.add(["apple"])
    kb = Collection(tmp_path, model=WordHasher())
    late = Collection(tmp_path, model=WordHasher("another"))
    assert (kb.settings.model, kb.search("apple")) == ("word-hasher", [])
    assert Collection(tmp_path).settings.model == Encoder().settings.model  # Nor does a slip bind.
    writer = Collection(model=WordHasher()) if first == "copy" else kb
    writer.add(["apple"], vectors=None if first == "text" else [vectors_of("secret")])
    writer.copy(tmp_path)
    saved = Collection(tmp_path).settings
    assert (saved.model, saved.window) == ("word-hasher", 512)
    assert kb.search("apple" if first == "text" else "secret", mode="maxsim")[0].score > 0.95
    with pytest.raises(IncompatibleTableError, match="made with"):
        late.add(["banana"], vectors=[vectors_of("banana")])


def test_an_empty_table_keeps_its_model_for_a_writer_that_names_none(tmp_path, tiny_model):
    Collection(tmp_path, model=Encoder(tiny_model, window=64))
    Collection(tmp_path).add(["apple"], vectors=[vectors_of("apple")])
    saved = Collection(tmp_path).settings
    assert (saved.model, saved.window) == (str(tiny_model), 64)


def test_another_revision_of_the_model_can_neither_write_nor_search(disk):
    disk.add(["apple"])
    newer = Collection(disk.uri, model=WordHasher(revision="2"))
    for call in (lambda: newer.add(["banana"]), lambda: newer.search("apple")):
        with pytest.raises(IncompatibleTableError, match=r"revision 1 .* revision 2"):
            call()
    assert disk.count() == 1


def test_a_mistyped_path_is_an_error_and_makes_no_folder(tmp_path):
    with pytest.raises(CollectionNotFoundError, match="typo"):
        Collection(tmp_path / "typo", create=False)
    assert not any(tmp_path.iterdir())


def test_a_read_only_folder_can_be_searched(tmp_path):
    rng = random.Random(0)
    texts = [words(rng, 200) for _ in range(200)]
    with Collection(tmp_path, model=WordHasher()) as kb:
        kb.add(texts)
        expected = [kb.search(texts[0][:99], mode=mode) for mode in ("maxsim", "text")]
    shutil.rmtree(tmp_path / "passages.lance/_colplug")
    with read_only(tmp_path) as folder, Collection(folder, model=WordHasher()) as kb:
        assert [kb.search(texts[0][:99], mode=mode) for mode in ("maxsim", "text")] == expected
        for write in (lambda: kb.add(["new"]), kb.clear, kb.optimize, kb.drop):
            with pytest.raises(StorageError, match="Permission denied"):
                write()
        assert kb.count() == 200


def test_a_handle_is_shared_by_copies_and_never_pickled(kb):
    copy.deepcopy(kb).add(["apple"])
    kb.close()
    assert copy.copy(kb).count() == kb.count() == 1
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(kb)


def test_a_hundred_thousand_scattered_rows_can_be_deleted(disk):
    count = 105_000
    vectors = np.zeros((count, 0, 32), np.float32)
    disk.add([""] * count, ids=map(str, range(count)), vectors=vectors)
    assert disk.delete(str(i) for i in range(count) if i % 21) == 100_000
    assert stored(disk.uri).keys() == set(map(str, range(0, count, 21)))


def test_many_small_commits_are_compacted_unasked(disk, monkeypatch):
    monkeypatch.setattr(maintenance, "RETENTION", 0.001)
    for i in range(110):
        disk.add([f"text {i}"], ids=[str(i)])
    assert lance(disk).stats()["fragment_stats"]["num_fragments"] < 35
    assert len(lance(disk).list_versions()) < 40
    assert {tuple(index.columns) for index in lance(disk).list_indices()} == {("id",)}
    assert ids(disk.find()) == list(map(str, range(110)))


@pytest.mark.parametrize("how", ["pause", "close", "optimize"])
def test_old_versions_go_once_writing_stops(disk, monkeypatch, how):
    rng = random.Random(0)
    texts = [words(rng, 50) for _ in range(300)]
    disk.add(texts, ids=map(str, range(300)))
    fresh = disk.info().table_bytes
    for _ in range(3):
        disk.add(texts, ids=map(str, range(300)))
    assert disk.info().table_bytes > 3 * fresh
    if how == "pause":
        monkeypatch.setattr(maintenance, "RETENTION", 0.5)
        disk.delete(["0"])
        disk.internals.maintenance.pending.join()
    else:
        getattr(disk, how)()
        assert not disk.internals.maintenance.pending.is_waiting
    assert disk.info().table_bytes < 1.5 * fresh
    assert disk.search(texts[7], 1)[0].id == "7"


def test_upkeep_spares_a_table_that_took_ours_place(disk):
    disk.add(list(map(str, range(300))))
    shutil.rmtree(f"{disk.uri}/passages.lance")
    theirs = lancedb.connect(disk.uri).create_table("passages", [{"text": "theirs"}])
    theirs.add([{"text": "too"}])
    disk.close()
    with pytest.raises(IncompatibleTableError):
        disk.optimize()
    assert [version["version"] for version in lance(disk).list_versions()] == [1, 2]


def test_searching_an_unchanged_table_opens_nothing_and_keeps_nothing(disk, monkeypatch):
    rng = random.Random(0)
    disk.add([words(rng, 8) for _ in range(20)], metadatas=[{"n": n} for n in range(20)])

    def search(times):
        for n in range(times):
            disk.search(words(rng, 4), filter={"n": {"$lt": n + 1}})
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    search(5)
    for module, name in [(lancedb.db.LanceDBConnection, "open_table"), (os, "scandir")]:
        monkeypatch.setattr(module, name, None)
    tracemalloc.start()
    try:
        before = search(200)
        assert search(500) - before < 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
def test_ordinary_use_is_silent(tmp_path, capfd, caplog):
    with Collection(tmp_path, model=WordHasher()) as kb:
        kb.optimize()
        kb.add(["apple", "banana", ""], ids=["a", "b", "c"])
        kb.replace({"s": [Passage(text="cherry")]})
        kb.delete(["a"])
        kb.search("banana", mode="hybrid")
        (tmp_path / "passages.lance/_colplug/synced").write_text("1")
        Collection(tmp_path).copy(None).optimize()
        kb.optimize()
        kb.clear()
        kb.drop()
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_an_empty_table_with_a_bad_model_says_how_to_recover(tmp_path, tiny_model):
    Collection(tmp_path / "kb", model=shutil.copytree(tiny_model, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(ModelError, match=r"no model folder.*another model="):
        Collection(tmp_path / "kb").add(["apple"])
    assert Collection(tmp_path / "kb", model=tiny_model).add(["apple"], ids=["a"]) == ["a"]


def test_a_near_miss_of_an_address_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Collection(":memory:").uri is None and not list(tmp_path.iterdir())
    Collection("kb.lance", "help")  # A folder of tables may be named like one.
    with pytest.raises(IncompatibleTableError, match=r"kb.lance' and the name 'help'"):
        Collection("kb.lance/help.lance")
    assert not (tmp_path / "kb.lance/help.lance/passages.lance").exists()
    with pytest.raises(FileNotFoundError, match="Tables there: 'help'"):
        Collection("kb.lance", create=False)
