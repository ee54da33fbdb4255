"""Segments: one copy for every process, that is never wrong, and keeps nothing that was erased."""

import gc
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colplug import Collection
from colplug.index import budget, centroid_index
from colplug.index import sharing as centroid_sharing
from colplug.index.numbering import Numbering
from colplug.lexical import lifecycle as bm25_lifecycle
from colplug.lexical import sharing as bm25_sharing
from colplug.snapshots import cache, joined, loaded, passage_segments, segment_store, upkeep
from colplug.snapshots import segments as segments_module
from colplug.snapshots.derived_files import SavedRows
from colplug.snapshots.slots import StaleError
from colplug.storage.table import Table
from tests.fixtures.forks import in_fork
from tests.vectors import corpus

COUNT = 1_000
KINDS = {"passages", "centroids", "bm25"}
PASSAGES, QUERIES = corpus(COUNT)
SMALL_LIMITS = [
    (cache, "TAIL_BYTES", 100_000),
    (passage_segments, "SEGMENT_BYTES", 500_000),
    (loaded, "READ_VECTORS", 4_000),
    (centroid_sharing, "UNSHARED_VECTORS", 3_000),
    (centroid_index, "UNLISTED_ENTRIES", 1_000),
    (budget, "SCAN_ENTRIES", 20_000),
    (bm25_sharing, "SHARED_ROWS", 50),
    (bm25_lifecycle, "UNSAVED_WORK", 4_000),
    (upkeep, "LOOK_SECONDS", 0),
    (segments_module, "_WATCHING_SHARE", float("inf")),
]
not_on_windows = pytest.mark.skipif(os.name == "nt", reason="Windows protects a mapped file.")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """The folder of all segments. Limits are lowered, so that a small table has several."""
    monkeypatch.setenv("COLPLUG_SEGMENTS", str(tmp_path / "segments"))
    for limit in SMALL_LIMITS:
        monkeypatch.setattr(*limit)
    yield segment_store.roots()[0]
    finish_upkeep()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Collection(tmp_path_factory.mktemp("kb")) as kb:
        patch.setattr(bm25_lifecycle, "UNSAVED_WORK", 4_000)
        add(kb, range(COUNT))
    return kb.uri


@pytest.fixture
def uri(original, tmp_path):
    return shutil.copytree(original, tmp_path / "kb")


def add(kb, numbers):
    texts = [f"passage{i}x topic{i % 7} é" for i in numbers]
    vectors = [PASSAGES[i % COUNT][:: 1 + i // COUNT] for i in numbers]
    kb.add(texts, ids=map(str, numbers), vectors=vectors, metadatas=[{"n": i} for i in numbers])


def warmed(uri, **options):
    kb = Collection(uri, **options)
    kb.warm()
    return kb


def answers(kb):
    found = kb.search_many(QUERIES[:4], 3)
    found.append(kb.search(QUERIES[4], 3, filter={"n": {"$gt": 100}}))
    found.append(kb.search(QUERIES[5], 30, exact=True))
    found.append(kb.search("topic3 passage10x passage500x", 20, mode="text"))
    found.append(kb.scoped({"n": {"$lt": 600}}).search("topic1 passage8x", 20, mode="text"))
    return found


def true_answers(uri):
    """What a process finds that neither reads nor writes a segment."""
    with pytest.MonkeyPatch.context() as patch:
        kb = Collection(uri)
        patch.setattr(kb.internals.snapshot().caches.segments, "_location", "")
        patch.setattr(kb.internals.snapshot().caches.segments, "_writable_from", np.inf)
        kb.warm()
        return answers(kb)


def finish_upkeep():
    for thread in threading.enumerate():
        if thread.name == upkeep.THREAD_NAME:
            thread.join()


def settle(kb):
    """Search, as a server does, until its upkeep has had its turn."""
    for _ in range(3):
        answers(kb)
        finish_upkeep()


def files(root, kind=""):
    return sorted(root.glob(f"*/{kind}*.segment"))


def in_use(kb):
    """The files that a collection searches from."""
    snapshot, indexes = kb.internals.snapshot(), kb.internals.indexes
    words = [placed.file for placed in indexes.words._covering(snapshot).segments]
    centroids = indexes.centroids._covering(snapshot).index.segment
    used = [*kb.internals.loaded().segments, centroids, *words]
    return sorted(segment.path for segment in used if segment)


def stamps_in(root):
    mapped = (segments_module.MappedSegment(path, None) for path in files(root))
    return {stamp for segment in mapped for stamp in segment.stamps.tolist()}


def test_a_second_process_maps_the_same_files_and_reads_only_stamps(uri, root, monkeypatch):
    first = warmed(uri)
    built = files(root)
    assert {path.name.split("-")[0] for path in built} == KINDS
    assert len(files(root, "passages")) > 2
    expected = true_answers(uri)
    second = Collection(uri)
    second.count({"n": {"$gt": 0}})
    with monkeypatch.context() as patch:
        patch.setattr(Table, "scan", None)
        patch.setattr(Table, "take", None)
        patch.setattr(second.internals.backend, "read_file", None)
        second.warm()
        assert answers(second) == expected
    assert in_use(first) == in_use(second) == files(root) == built
    assert second.internals.loaded().tail_bytes == 0


@pytest.mark.parametrize("storage", ["float16", "int1"])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_each_storage_is_searched_from_segments_and_a_tail(
    original, tmp_path, monkeypatch, storage, side_by_side
):
    if not side_by_side:
        monkeypatch.setattr(loaded, "join", lambda parts, width, _: joined._Apart(parts, width))
    kb = Collection(original).copy(tmp_path / "copy", storage=storage)
    kb.add(["no vectors"], vectors=[PASSAGES[0][:0]])
    kb.warm()
    kb.add(["new"], vectors=[QUERIES[0]])
    assert kb.search(QUERIES[0])[0].text == "new"
    assert kb.internals.loaded().segments and kb.internals.loaded().tail_bytes
    assert answers(kb) == true_answers(kb.uri)
    assert kb.find() == Collection(kb.uri).find()


def test_searching_alone_builds_them_in_the_background(uri, root):
    kb = Collection(uri)
    settle(kb)
    assert in_use(kb) == files(root)
    assert {path.name.split("-")[0] for path in files(root)} == KINDS


def test_old_and_new_processes_follow_writes_to_one_copy(uri, root):
    old, writer = warmed(uri), Collection(uri)
    built = files(root)
    add(writer, [COUNT])
    writer.delete([hits[0].id for hits in answers(old)])
    settle(old)
    assert files(root) == built  # So little is left to the tails.
    assert answers(old) == answers(warmed(uri)) == true_answers(uri)

    writer.delete(map(str, range(0, COUNT, 9)))
    add(writer, range(COUNT + 1, COUNT + 300))
    new = warmed(uri)
    settle(old)
    assert files(root) != built
    assert in_use(old) == in_use(new) == files(root)
    assert old.internals.loaded().tail_bytes == 0
    assert answers(old) == answers(new) == true_answers(uri)


def test_a_segment_that_is_mostly_deleted_is_made_again(uri, root):
    kb = warmed(uri)
    deleted = set(kb.internals.snapshot().stamps[:150].tolist())
    kb.delete(map(str, range(150)))
    settle(kb)
    assert not any(b"passage5x" in path.read_bytes() for path in files(root))
    for path in files(root):
        os.utime(path, (0, 0))  # And so is an old one with any deleted row.
    settle(kb)
    assert not deleted & stamps_in(root)
    assert answers(kb) == true_answers(uri)


def flip_a_byte(path, _):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


DAMAGE = {
    "flipped": flip_a_byte,
    "halved": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path, _: os.truncate(path, 0),
    "foreign": lambda path, other: path.write_bytes(other),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("while_mapped", [False, pytest.param(True, marks=not_on_windows)])
def test_damaged_files_are_made_again(uri, root, damage, while_mapped, caplog):
    kb = warmed(uri)
    expected = answers(kb)
    if not while_mapped:
        kb.close()
        gc.collect()
    damaged = files(root)
    contents = [path.read_bytes() for path in damaged]
    for i, path in enumerate(damaged):
        DAMAGE[damage](path, contents[i - 1])
    assert answers(kb) == expected
    settle(kb)
    assert answers(kb) == expected
    assert in_use(kb) == files(root)
    assert not set(damaged) & set(files(root))
    assert "damaged segment" in caplog.text


def test_a_restored_backup_does_not_lose_the_rows_that_segments_lack(uri, original, root):
    with Collection(uri) as kb:
        kb.delete([hits[0].id for hits in answers(kb)])
        finish_upkeep()
        kb.optimize()
        kb.warm()
    shutil.rmtree(uri)
    shutil.copytree(original, uri)
    kb = warmed(uri)
    assert answers(kb) == true_answers(uri)
    assert kb.internals.loaded().tail_bytes == 0
    assert in_use(kb) == files(root)


@pytest.mark.parametrize("doomed", ["500", str(COUNT - 1)])
def test_optimize_erases_a_deleted_passage_and_servers_recover(uri, root, doomed):
    server = warmed(uri)
    before = files(root, "passages")
    stamp = int(server.internals.snapshot().stamps[int(doomed)])
    assert stamp in stamps_in(root)
    Collection(uri).delete([doomed])
    Collection(uri).optimize()  # By a process that never saw the row.
    if os.name != "nt":
        assert stamp not in stamps_in(root)
        assert len(files(root, "passages")) == len(before) - 1
    settle(server)
    assert stamp not in stamps_in(root)
    assert not any(f"passage{doomed}x".encode() in path.read_bytes() for path in files(root))
    assert answers(server) == true_answers(uri)
    assert in_use(server) == files(root)


@pytest.mark.parametrize("erase", ["clear", "drop", "optimize"])
def test_nothing_is_left_or_written_after_erasing(uri, root, erase):
    kb, late = warmed(uri), Collection(uri).internals.snapshot()
    if erase == "optimize":
        kb.delete(map(str, range(0, COUNT, 10)))
    getattr(kb, erase)()
    assert not files(root)
    assert root.exists() == (erase == "optimize")
    segments = late.caches.segments
    with pytest.raises(StaleError), segments.building():
        segments.write("passages", (), late, {"stamps": late.stamps})
    assert not list(root.glob("*/passages*"))


def test_a_file_that_cannot_be_removed_goes_once_it_can(uri, root, monkeypatch, caplog):
    def as_on_windows(path, missing_ok=False):
        if path.suffix == ".segment":
            raise PermissionError("It is mapped.")
        unlink(path, missing_ok)

    server, unlink = warmed(uri), Path.unlink
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", as_on_windows)
        Collection(uri).delete(["5"])
        Collection(uri).optimize()
        assert "Deleted passages" in caplog.text
        settle(server)
        marked = set(files(root)) - set(in_use(server))
        assert {path.name.split("-")[0] for path in marked} == KINDS
    settle(server)
    assert in_use(server) == files(root)
    assert not list(root.glob("*/*.removed"))


@not_on_windows
def test_the_files_are_private_and_an_open_folder_is_not_used(uri, root, caplog):
    expected = answers(warmed(uri))
    assert {path.stat().st_mode & 0o777 for path in files(root)} == {0o600}
    assert {path.stat().st_mode & 0o777 for path in (root, *root.iterdir())} == {0o700}
    root.chmod(0o777)
    kb = warmed(uri)
    assert answers(kb) == expected
    assert not in_use(kb)
    assert "not writable by others" in caplog.text


def test_the_folders_of_tables_that_are_gone_or_forgotten_are_removed(original, tmp_path, root):
    def folder_of_copy(name):
        return in_use(warmed(shutil.copytree(original, tmp_path / name)))[0].parent

    gone, replaced, forgotten, kept = map(folder_of_copy, ["gone", "replaced", "old", "kept"])
    gc.collect()
    shutil.rmtree(tmp_path / "gone")
    shutil.rmtree(tmp_path / "replaced")
    os.utime(forgotten / "location", (0, time.time() - 15 * 24 * 3_600))
    assert gone.exists() and replaced.exists()
    other = Collection(tmp_path / "replaced")
    add(other, [0])
    other.warm()
    assert list(root.iterdir()) == [kept]


@pytest.mark.parametrize("failure", ["full", "crowded", "not a folder"])
def test_with_no_room_for_them_a_process_keeps_its_own(uri, root, monkeypatch, caplog, failure):
    def write_some(file, *_):
        file.write(b"half a segment")
        raise OSError("No space left on device")

    if failure == "full":
        monkeypatch.setattr(segments_module, "write_segment", write_some)
    elif failure == "crowded":
        usage = shutil.disk_usage(uri)._replace(free=10_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        root.parent.touch()
    kb = warmed(uri)
    settle(kb)
    assert answers(kb) == true_answers(uri)
    assert kb.internals.snapshot().is_loaded()
    assert not in_use(kb) and not list(root.glob("*/*-*"))
    assert [r.levelno for r in caplog.records if "No segments" in r.message] == [logging.WARNING]


def test_a_read_only_cache_folder_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.delenv("COLPLUG_SEGMENTS")
    monkeypatch.setenv("COLPLUG_CACHE", str(tmp_path))
    assert segment_store.folder_of("id", "address").is_relative_to(tmp_path)
    monkeypatch.setattr(os, "access", lambda path, _: not Path(path).is_relative_to(tmp_path))
    assert not segment_store.folder_of("id", "address").is_relative_to(tmp_path)


@pytest.mark.filterwarnings("ignore:lancedb fork support")
def test_a_fork_shares_the_segments_and_has_a_tail_of_its_own(uri, root):
    kb = warmed(uri)

    def child():
        kb.add(["new"], vectors=[QUERIES[0]])
        assert kb.search(QUERIES[0])[0].text == "new"
        assert in_use(kb) == files(root)

    assert in_fork(child) == 0
    assert kb.internals.loaded().tail_bytes == 0
    assert kb.search(QUERIES[0])[0].text == "new"


BUILDER = """
import os, sys
from tests import test_segments as tests
for limit in tests.SMALL_LIMITS:
    setattr(*limit)
write = tests.segments_module.write_segment
def write_and_tell(*arguments):
    write(*arguments)
    print("written", flush=True)
    if sys.argv[2] == "dies":
        os._exit(9)
tests.segments_module.write_segment = write_and_tell
print("ready", flush=True)
sys.stdin.read()
tests.warmed(sys.argv[1])
"""


def test_processes_build_each_segment_once_though_one_is_killed(uri, root):
    def start(fate):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", BUILDER, uri, fate]
        return subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes)

    killed, *others = map(start, ["dies", "lives", "lives"])
    killed.communicate()
    assert killed.returncode == 9
    assert list(root.glob("*/*.partial")) and not files(root)
    for process in others:
        assert process.stdout.readline() == "ready\n"
    for process in others:
        process.stdin.close()
    written = 0
    for process in others:
        with process:
            written += process.stdout.read().count("written")
        assert process.returncode == 0
    assert written == len(files(root))
    assert not list(root.glob("*/*.partial"))
    kb = warmed(uri)
    assert len(in_use(kb)) == written
    assert answers(kb) == true_answers(uri)


def test_segments_that_are_paged_out_are_prefetched(uri, monkeypatch):
    resource = pytest.importorskip("resource")
    kb = warmed(uri)
    expected = answers(kb)
    faults = iter(range(0, 10**9, 100))
    usage = type("Usage", (), {"ru_majflt": property(lambda _: next(faults))})()
    monkeypatch.setattr(resource, "getrusage", lambda _: usage)
    assert answers(kb) == expected
    assert kb.internals.loaded()._records._reads_to_prefetch > 0


@given(st.lists(st.sampled_from(["both", "both", "slot", "row"])), st.integers(-3, 3))
def test_slots_and_rows_are_matched_up(history, later):
    slots = [i for i, where in enumerate(history) if where != "row"]
    rows = [i for i, where in enumerate(history) if where != "slot"]
    saved = SavedRows(np.isin(slots, rows), np.isin(rows, slots))
    tail = list(range(len(history), len(history) + later))
    slots = (slots + tail)[: max(1, len(slots) + later)]  # A snapshot can also be the older.
    rows += tail
    numbering = Numbering(saved)
    moved = numbering.by_row(np.array(slots, np.float32) + 1).tolist()
    assert moved == [(i + 1) * (i in slots) for i in rows][: len(moved)]
    matched = [rows.index(i) for i in slots if i in rows]
    assert len(moved) > max(matched, default=-1)
    back = numbering.slots_of(np.array(matched, np.int64))
    assert [slots[slot] for slot in back] == [rows[row] for row in matched]
