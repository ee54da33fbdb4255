"""Kills, power cuts, Ctrl-C, full disks and damaged derived files."""

import itertools
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import lancedb
import pytest
from lancedb.merge import LanceMergeInsertBuilder
from lancedb.table import LanceTable

from benchmarks.durability import WordHasher, check_scores, kills, stored, words
from colplug import Collection
from colplug.errors import StorageError
from colplug.storage.backends import local as folders
from colplug.utils.arrays import GrowableArray
from colplug.writing import batches
from tests.fixtures.folders import contents, files_of_at_most, read_only

MARKER = Path("passages.lance/_colplug/synced")
HINT = Path("passages.lance/_versions/latest_version_hint.json")
TEARS = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "missing": None,
}


def collection(folder, **options):
    return Collection(folder, model=WordHasher(), **options)


def texts_in(kb):
    return {passage.id: passage.text for passage in kb.find()}


def newest_manifest(folder):
    return min(folder.glob("passages.lance/_versions/*.manifest"))


def tear(path, how):
    data = path.read_bytes()
    path.unlink()
    if TEARS[how]:
        path.write_bytes(TEARS[how](data))


@pytest.fixture
def kb(tmp_path):
    kb = collection(tmp_path / "kb")
    kb.add(["apple", "banana", "cherry"], ids=["a", "b", "c"])
    return kb


@pytest.fixture
def unsynced(kb, tmp_path):
    """The folder as a power cut in an upsert could leave it, and the files of that upsert."""
    folder = tmp_path / "kb"
    before = contents(folder)
    kb.add(["apricot"], ids=["a"])
    (folder / MARKER).write_bytes(before[MARKER])
    return folder, sorted(contents(folder).keys() - before.keys())


OLD = {"a": "apple", "b": "banana", "c": "cherry"}
NEW = OLD | {"a": "apricot"}


def test_kills_lose_no_acknowledged_write(tmp_path):
    assert kills(tmp_path, rounds=4).total() == 4


def test_every_file_is_synced_before_a_write_returns(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync

    def identity(status):
        return status.st_ino, status.st_mtime_ns

    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(identity(os.fstat(fd))), fsync(fd)))
    kb, other = collection(tmp_path), collection(tmp_path)
    for write in [
        lambda: kb.add(["apple", "banana"], ids=["a", "b"]),
        lambda: kb.delete(["a"]),
        lambda: kb.update_metadata({"b": {"n": 1}}),
        kb.optimize,
        lambda: (other.drop(), kb.add(["again"])),
        kb.clear,
    ]:
        write()
        paths = set(tmp_path.glob("passages.lance/**/*")) - {tmp_path / HINT}
        owed = {path for path in paths if "_colplug" not in path.parts}
        # Removing files changes a folder, but needs no sync. Windows cannot sync a folder.
        if write == kb.optimize or os.name == "nt":
            owed = set(filter(Path.is_file, owed))
        assert len(owed) > 3
        assert [path for path in owed if identity(path.stat()) not in synced] == []


def test_on_macos_each_commit_empties_the_drives_cache(kb, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    calls, fsync, control = [], os.fsync, fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(os, "fsync", lambda fd: (calls.append("fsync"), fsync(fd)))
    monkeypatch.setattr(
        fcntl, "fcntl", lambda *given: calls.append("full") if given[1] == 51 else control(*given)
    )
    kb.add(["date"])
    assert calls == ["fsync"] * (len(calls) - 1) + ["full"]
    assert len(calls) > 2


def test_clean_up_removes_nothing_before_its_replacement_is_synced(kb, tmp_path, monkeypatch):
    folder, optimize = tmp_path / "kb", LanceTable.optimize

    def checked(self, **options):
        synced = int((folder / MARKER).read_text())
        optimize(self, **options)
        lancedb.connect(folder).open_table("passages", version=synced).to_arrow()

    monkeypatch.setattr(LanceTable, "optimize", checked)
    for i in range(3):  # Indexed and unindexed files take LanceDB two rounds to merge.
        kb.add([f"more {i}"])
        kb.optimize()
    assert len(list(folder.glob("passages.lance/data/*"))) == 1


@pytest.mark.parametrize("how", ["empty", "half", "zeros"])
def test_a_torn_manifest_opens_at_the_last_whole_version(kb, tmp_path, caplog, how):
    kb.add(["apricot"], ids=["a"])
    tear(newest_manifest(tmp_path / "kb"), how)
    (tmp_path / "kb" / HINT).write_bytes(b'{"vers')
    reader, writer = collection(kb.uri), collection(kb.uri)
    assert texts_in(reader) == OLD
    assert caplog.text.count("the last whole one") == 2
    writer.add(["date", "elder"], ids=["d", "e"])
    assert texts_in(reader) == texts_in(collection(kb.uri)) == OLD | {"d": "date", "e": "elder"}
    assert caplog.text.count("the last whole one") == 2
    assert len(stored(kb.uri)) == 5


@pytest.mark.parametrize("refused", [["symlink"], ["symlink", "link"]])
def test_a_torn_manifest_where_links_are_refused(kb, tmp_path, monkeypatch, refused):
    def refuse(*_, **__):
        raise PermissionError("A required privilege is not held by the client")  # As on Windows.

    kb.add(["apricot"], ids=["a"])
    tear(newest_manifest(tmp_path / "kb"), "half")
    for name in refused:
        monkeypatch.setattr(os, name, refuse)
    assert texts_in(collection(kb.uri)) == OLD
    collection(kb.uri).add(["date"], ids=["d"])
    assert stored(kb.uri).keys() == set("abcd")


def test_an_empty_folder_in_the_tables_place_is_used(tmp_path):
    (tmp_path / "passages.lance").mkdir()
    assert collection(tmp_path).add(["apple"], ids=["a"]) == ["a"]


@pytest.mark.parametrize("hint", [b"", b'{"vers', b'{"version":2}', b'{"version":99}'])
def test_a_wrong_version_hint_costs_nothing(kb, tmp_path, hint):
    (tmp_path / "kb" / HINT).write_bytes(hint)
    collection(kb.uri).add(["apricot"], ids=["a"])
    assert texts_in(collection(kb.uri)) == NEW


@pytest.mark.parametrize("how", TEARS)
def test_any_torn_file_of_an_unsynced_commit_undoes_just_that_commit(unsynced, tmp_path, how):
    folder, files = unsynced
    assert {path.suffix for path in files} >= {".lance", ".arrow", ".manifest"}
    for path in files:
        cut = shutil.copytree(folder, tmp_path / path.name)
        tear(cut / path, how)
        kb = collection(cut)
        kb.add(["date"], ids=["d"])
        assert texts_in(kb) == (NEW if path.suffix == ".txn" else OLD) | {"d": "date"}


@pytest.mark.parametrize("how", ["empty", "missing"])
def test_any_torn_file_of_an_unsynced_compaction_loses_nothing(kb, tmp_path, how):
    kb.add(["apricot"], ids=["a"])
    folder = tmp_path / "kb"
    before = contents(folder)
    lancedb.connect(folder).open_table("passages").optimize()
    files = [path for path in contents(folder).keys() - before.keys() if path.suffix == ".lance"]
    assert len(files) > 2
    for number, path in enumerate(files):
        cut = shutil.copytree(folder, tmp_path / str(number))
        tear(cut / path, how)
        kb = collection(cut)
        assert [hit.id for hit in kb.search("apricot", mode="text")] == ["a"], path
        kb.add(["banana"], ids=["b"])
        kb.optimize()
        assert texts_in(kb) == NEW


def test_a_reader_that_cannot_write_gets_the_last_whole_version(kb, tmp_path, caplog):
    kb.add(["apricot"], ids=["a"])
    kb.search("apple")
    tear(newest_manifest(tmp_path / "kb"), "empty")
    with read_only(kb.uri) as folder:
        reader = collection(folder)
        assert (texts_in(reader), reader.search("apple")[0].id) == (OLD, "a")
    assert caplog.text.count("the last whole one") == 1


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("lance error: Encountered corrupt file: Too many open files (os error 24)"),
        RuntimeError("lance error: something new"),
        MemoryError(),
    ],
)
def test_a_passing_error_gives_up_no_version(unsynced, monkeypatch, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(folders, "read_through", fail)
        with pytest.raises(StorageError, match="Could not open"):
            collection(unsynced[0]).add(["date"])
    assert texts_in(collection(unsynced[0])) == NEW


def test_a_file_that_may_not_be_read_gives_up_no_version(unsynced):
    folder, files = unsynced
    for path in files:
        if path.suffix != ".txn":
            with read_only(folder, hidden=path) as copy, pytest.raises(StorageError):
                collection(copy)


def test_damage_to_a_synced_version_is_an_error_not_a_quiet_loss(unsynced):
    folder, files = unsynced
    collection(folder).add(["date"], ids=["d"])
    tear(folder / next(path for path in files if path.suffix == ".lance"), "empty")
    before = contents(folder)
    with pytest.raises(StorageError):
        collection(folder).add(["elder"])
    assert contents(folder) == before


def test_what_killed_writers_leave_is_cleared_away(tmp_path):
    for name in (f"passages.new-{'0' * 32}.lance", f".passages.dropped-{'0' * 32}", "theirs.lance"):
        (tmp_path / name / "data").mkdir(parents=True)
    (tmp_path / ".passages.lock").touch()
    kb = collection(tmp_path)
    assert {path.name for path in tmp_path.glob("*.*") if path.is_dir()} == {
        "passages.lance",
        "theirs.lance",
    }
    kb.add(["apple"])
    left = ["data/.tmpAb12Cd", "_versions/1.manifest#1", "_colplug/index-1-1-1-1.npz.0.partial"]
    for name in left:
        (tmp_path / "passages.lance" / name).touch()
    kb.add(["banana"])
    assert [name for name in left if (tmp_path / "passages.lance" / name).exists()] == []


def test_a_first_write_that_was_cut_short_can_be_repeated(tmp_path, monkeypatch):
    def die(*_, **__):
        raise KeyboardInterrupt

    for step in ("create_index", "add_columns", "update_field_metadata", "add"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(LanceTable, step, die)
            collection(tmp_path).add(["apple"], ids=["a"])
        assert collection(tmp_path).search("apple", mode="hybrid") == []
    collection(tmp_path).add(["apple"], ids=["a"])
    assert collection(tmp_path).search("apple", mode="hybrid")[0].id == "a"


@pytest.mark.parametrize("given", [True, False])
def test_an_interrupted_add_resumes_where_it_stopped(tmp_path, monkeypatch, given):
    class Interrupted(WordHasher):
        def encode_documents(self, texts):
            if len(self.encoded) == 16:
                raise KeyboardInterrupt
            return super().encode_documents(texts)

    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 64)
    texts = [f"text {i:03}" for i in range(30)]
    with pytest.raises(KeyboardInterrupt):
        Collection(tmp_path, model=Interrupted()).add(texts, ids=texts if given else None)
    kb = collection(tmp_path)
    kb.add(texts, ids=texts if given else None)
    assert kb.encoder.encoded == texts[16:]
    assert len(stored(tmp_path)) == (30 if given else 46)


def test_ctrl_c_waits_for_the_commit_under_way(kb, monkeypatch):
    execute, main = LanceMergeInsertBuilder.execute, threading.get_ident()

    def interrupted(self, data):
        if os.name == "nt":
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(main, signal.SIGINT)
        time.sleep(0.2)
        execute(self, data)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LanceMergeInsertBuilder, "execute", interrupted)
        kb.add(["apricot"], ids=["a"])
    signal.signal(signal.SIGINT, previous)
    assert texts_in(kb) == NEW
    assert kb.delete(["a"]) == 1


def test_ctrl_c_at_any_append_to_a_cache_mixes_up_no_rows(monkeypatch):
    rng, extend = random.Random(0), GrowableArray.extend
    kb = collection(None)
    kb.add([words(rng, 200) for _ in range(200)])
    kb.search("loads the caches", filter={"n": None})

    def interrupted(self, more):
        extend(self, more)
        if next(calls) == stop:
            raise KeyboardInterrupt

    for stop in range(1, 100):
        calls, text = itertools.count(1), words(rng, 20)
        kb.add([words(rng, 30)], metadatas=[{"n": -1}])
        try:
            with monkeypatch.context() as patch:
                patch.setattr(GrowableArray, "extend", interrupted)
                kb.search(text, filter={"n": {"$ne": 0}})
            break
        except KeyboardInterrupt:
            kb.add([text], ids=[f"id{stop}"], metadatas=[{"n": stop}])
        check_scores(text, hits := kb.search(text, mode="maxsim"))
        assert hits[0].id == kb.find({"n": stop})[0].id == f"id{stop}"
    assert stop > 8


def test_a_full_disk_is_a_clear_error_and_leaves_the_table_whole(kb):
    texts = [words(random.Random(i), 100) for i in range(100)]
    # The data file is too large; then it fits, but not the record of the commit.
    upsert = ["date", "fig"], [kb.find()[0].id, "new"]
    for room, (some, ids) in [(100_000, (texts, None)), (10_000, upsert)]:
        with (
            files_of_at_most(room),
            pytest.raises(StorageError, match=r"write to .*File too large"),
        ):
            kb.add(some, ids=ids)
        assert texts_in(kb) == texts_in(collection(kb.uri)) == OLD
    kb.add(texts)
    assert len(stored(kb.uri)) == 103


def test_optimize_frees_old_versions_even_with_no_room_to_compact(kb):
    rng = random.Random(0)
    for prefix in "aaab":
        kb.add([words(rng, 100) for _ in range(50)], ids=[f"{prefix}{i}" for i in range(50)])
    before = kb.info().table_bytes
    with files_of_at_most(100_000), pytest.raises(StorageError, match="File too large"):
        kb.optimize()
    assert kb.info().table_bytes < 0.7 * before
    assert len(collection(kb.uri).find()) == 103


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    """Two folders, each with a saved search index, and the first one's texts."""
    made = []
    for seed in range(2):
        rng, folder = random.Random(seed), tmp_path_factory.mktemp("indexed")
        with collection(folder) as kb:
            kb.add(texts := [words(rng, 100) for _ in range(400)], ids=map(str, range(400)))
        made += [folder, texts]
    return made


@pytest.mark.parametrize("how", [*TEARS, "flipped", "foreign", "foreign under its own name"])
def test_a_bad_saved_index_is_rebuilt(indexed, tmp_path, caplog, how):
    source, texts, other, _ = indexed
    folder = shutil.copytree(source, tmp_path / "kb")
    (index,), (foreign,) = (place.glob("*/_colplug/index-*") for place in (folder, other))
    if how in TEARS:
        tear(index, how)
    elif how == "flipped":
        data = bytearray(index.read_bytes())
        data[len(data) // 2] ^= 1
        index.write_bytes(data)
    else:
        shutil.copy(foreign, index if how == "foreign" else index.parent)
    is_tried_first = how != "foreign under its own name" or foreign.name > index.name
    caplog.set_level("INFO", "colplug")
    for _ in range(2):
        assert collection(folder).search(texts[321][:99], 1)[0].id == "321"
        assert caplog.text.count("Indexing") == is_tried_first
