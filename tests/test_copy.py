"""Copying and merging collections, with text encoded only where it must be."""

import itertools
import shutil

import pytest

from benchmarks.durability import WordHasher, check_scores, vectors_of
from colplug import Collection, Passage
from colplug.errors import IncompatibleTableError, ModelError
from colplug.snapshots.slots import Slots
from colplug.writing import spool
from colplug.writing.save_mark import SaveMark

PASSAGES = [
    Passage(id="b", text="tiger zebra walnut violet", metadata={"pair": (1, 2)}, extras={"x": 1}),
    Passage(id="empty", text=""),
    Passage(id="a", text="apple banana cherry delta", source="fruit", source_hash="1"),
]


def filled(uri=None, **options):
    kb = Collection(uri, model=WordHasher(), **options)
    kb.add_passages(PASSAGES)
    kb.encoder.encoded.clear()
    return kb


@pytest.mark.parametrize("storage", ["int4", "int2", "int1", "float16"])
def test_a_copy_is_exact_and_encodes_nothing(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(spool, "_PART_VECTORS", 2)
    kb = filled(storage=storage, pool_factor=2)
    kb.copy(tmp_path, "saved")
    saved = Collection(tmp_path, "saved", model=kb.encoder)
    assert saved.find() == PASSAGES
    assert saved.search("apple zebra") == kb.search("apple zebra")
    saved.add([PASSAGES[0].text])
    assert (kb.encoder.encoded, kb.count()) == ([], 3)


@pytest.mark.parametrize(
    ("old", "new", "encoded", "vectors"),
    [
        ({"storage": "float16"}, {"storage": "int4"}, False, 8),
        ({"storage": "int2"}, {"storage": "float16"}, True, 8),
        ({"storage": "int1"}, {"storage": "int4"}, True, 8),
        ({}, {"pool_factor": 2}, False, None),
        ({"pool_factor": 2}, {"pool_factor": 1}, True, 8),
        ({"pool_factor": 2}, {"storage": "int2"}, False, None),
    ],
)
def test_text_is_encoded_again_only_to_regain_lost_detail(old, new, encoded, vectors):
    kb = filled(**old)
    copy = kb.copy(None, **new)
    assert bool(kb.encoder.encoded) == encoded
    assert copy.info().vectors == (vectors or filled(pool_factor=2).info().vectors)
    if vectors:
        check_scores("apple zebra", copy.search("apple zebra", 2, mode="maxsim"))


def test_a_users_own_vectors_survive_any_storage():
    kb = filled()
    kb.add(["misleading"], ids=["own"], vectors=[vectors_of("secret")])
    hit = kb.copy(None, storage="float16").search("secret", mode="maxsim")[0]
    assert (hit.id, round(hit.score, 1)) == ("own", 1)


def test_a_users_own_vectors_survive_a_target_that_has_encoded_text(tmp_path):
    kb = Collection(model=WordHasher())
    kb.add(["misleading"], ids=["own"], vectors=[vectors_of("secret")])
    filled(tmp_path)
    assert kb.copy(tmp_path, overwrite=True).search("secret", mode="maxsim")[0].score > 0.95


@pytest.mark.parametrize("name", ["word-hasher", "another"])
def test_another_model_or_revision_encodes_everything(name):
    model = WordHasher(name, revision="2")
    copy = filled().copy(None, model=model)
    assert model.encoded == [passage.text for passage in PASSAGES]
    assert (copy.settings.model, copy.settings.revision) == (name, "2")
    assert copy.search("apple")[0].id == "a"


def test_a_moved_model_folder_is_known_by_its_weights(tmp_path, tiny_model, encoded):
    old = shutil.copytree(tiny_model, tmp_path / "old")
    Collection(tmp_path / "kb", model=old).add_passages(PASSAGES)
    new = old.rename(tmp_path / "new")
    encoded.clear()
    lost = Collection(tmp_path / "kb")
    with pytest.raises(ModelError, match="no model folder"):
        lost.search("apple")
    assert lost.copy(None).find() == PASSAGES
    moved = Collection(tmp_path / "kb", model=new)
    hits = moved.search("apple")
    assert moved.copy(tmp_path / "one").search("apple") == hits
    lost.copy(tmp_path / "two", model=new)
    assert Collection(tmp_path / "two").search("apple") == hits
    assert encoded == []


def test_a_table_with_passages_is_overwritten_only_on_request(tmp_path):
    kb, target = filled(), Collection(tmp_path, model=WordHasher())
    target.add(["stale", "older"], ids=["stale", "a"])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        kb.copy(tmp_path)
    with pytest.raises(IncompatibleTableError, match="storage"):
        kb.copy(tmp_path, storage="int2", overwrite=True)
    assert target.count() == 2
    kb.copy(tmp_path, overwrite=True)
    assert target.find() == PASSAGES


def test_an_empty_collection_can_be_copied(tmp_path):
    empty = Collection(model=WordHasher(), storage="int2")
    assert empty.copy(tmp_path).settings.storage == "int2"
    target = Collection(tmp_path, model=WordHasher())
    target.add(["stale"])
    assert empty.copy(tmp_path, overwrite=True).count() == 0


def test_a_copy_onto_itself_changes_nothing_but_one_onto_its_backup_does(tmp_path):
    kb = filled(tmp_path / "kb")
    shutil.copytree(tmp_path / "kb", tmp_path / "backup")
    assert kb.copy(kb.uri, overwrite=True).find() == PASSAGES
    assert kb.add_from(kb) == ["b", "empty", "a"]
    kb.delete(["b"])
    assert kb.copy(tmp_path / "backup", overwrite=True).find() == PASSAGES[1:]


@pytest.mark.parametrize(("revision", "encoded"), [("1", 0), ("2", 3)])
def test_merging_keeps_vectors_of_the_same_model(revision, encoded):
    kb = Collection(model=WordHasher(revision=revision))
    kb.add(["kept", "older"], ids=["kept", "a"])
    assert kb.add_from(filled()) == ["b", "empty", "a"]
    assert kb.find()[1:] == PASSAGES
    assert len(kb.encoder.encoded) == 2 + encoded
    check_scores("apple", kb.search("apple", 3, mode="maxsim"))


def test_merging_makes_a_dropped_table_again():
    (kb := filled()).drop()
    kb.add_from(filled())
    assert kb.find(limit=3, offset=None) == PASSAGES


def test_a_copy_keeps_the_memory_budget():
    assert filled(cache_bytes=1234).copy(None).internals.cache_bytes == 1234


def during_the_read(monkeypatch, action):
    """Have `action` happen once, when a copy has read one passage of its source."""
    monkeypatch.setattr(spool, "_PART_VECTORS", 1)
    read, calls = Slots.read, itertools.count()

    def meddled(self, slots, columns):
        if "vectors" in columns and next(calls) == 1:
            action()
        return read(self, slots, columns)

    monkeypatch.setattr(Slots, "read", meddled)


@pytest.mark.parametrize("overwrite", [False, True, "saved"])
def test_a_copy_keeps_what_another_writer_adds_meanwhile(tmp_path, monkeypatch, overwrite):
    other, kb = Collection(tmp_path, model=WordHasher()), filled()
    if overwrite:
        earlier = Collection(model=WordHasher())
        earlier.add(["stale"], ids=["stale"])
        earlier.copy(tmp_path, overwrite=overwrite)
    during_the_read(monkeypatch, lambda: other.add(["theirs", "theirs too"], ids=["new", "a"]))
    kb.copy(tmp_path, overwrite=overwrite)
    texts = {passage.id: passage.text for passage in other.find()}
    assert texts == {"new": "theirs", "a": "theirs too", "b": PASSAGES[0].text, "empty": ""}
    if overwrite == "saved":
        with pytest.raises(FileExistsError, match="no save put there"):
            kb.copy(tmp_path, overwrite="saved")
        other.delete(["new"])
        kb.delete(["b"])
        assert kb.copy(tmp_path, overwrite="saved").find() == PASSAGES[1:]


def test_a_save_that_was_cut_short_gives_up_only_its_own_rows(tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SaveMark, "after_save", die)
        filled().copy(tmp_path, overwrite="saved")
    target, later = Collection(tmp_path, model=WordHasher()), Collection(model=WordHasher())
    target.add(["theirs"], ids=["theirs"])
    later.add(["later"], ids=["later"])
    with pytest.raises(FileExistsError, match="no save put there"):
        later.copy(tmp_path, overwrite="saved")
    target.delete(["theirs"])
    assert later.copy(tmp_path, overwrite="saved").find() == later.find()


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("how", ["copy", "add_from"])
def test_a_copy_is_one_version_of_its_source(tmp_path, monkeypatch, how, cleaned):
    def version(number):
        return {"policy": [Passage(id=f"v{number}-{i}", text=f"part {i}") for i in range(3)]}

    def change():
        other.replace(version(1))
        if cleaned:
            other.optimize()

    kb, other = (Collection(tmp_path, model=WordHasher()) for _ in range(2))
    kb.replace(version(0))
    kb.add(["last"], ids=["last"])
    before = kb.find()
    during_the_read(monkeypatch, change)
    if how == "copy":
        result = kb.copy(None)
    else:
        (result := Collection(model=WordHasher())).add_from(kb)
    assert kb.find() != before
    assert result.find() == (kb.find() if cleaned else before)
    check_scores("part 1", result.search("part 1", mode="maxsim"))


def test_a_large_version_passes_through_the_disk(monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 100)
    monkeypatch.setattr(spool, "_PART_VECTORS", 2)
    assert filled().copy(None).find() == PASSAGES


def test_a_copy_to_a_link_to_itself_changes_nothing(tmp_path):
    kb = filled(tmp_path / "kb")
    (tmp_path / "link").symlink_to("kb")
    assert kb.copy(tmp_path / "link") is kb
