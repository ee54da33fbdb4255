"""A handle follows whichever table is at its address, and no identity depends on the clock."""

import random
import shutil
import time

import pytest

from benchmarks.durability import WordHasher, check_scores, stored, words
from colplug import Collection
from colplug.snapshots.slots import Slots


def collection(folder, **options):
    return Collection(folder, model=WordHasher(), **options)


def add(kb, *names):
    kb.add([f"{name} text" for name in names], ids=names, metadatas=[{"n": n} for n in names])


def check(kb, names):
    """Every kind of read gives these passages and no others."""
    assert sorted(passage.id for passage in kb.find()) == sorted(names)
    check_scores("text", kb.search("text", 99, mode="maxsim"))
    for name in names:
        assert kb.search(name, 1, mode="maxsim")[0].text == f"{name} text"
        assert [hit.id for hit in kb.search(name, mode="text")] == [name]
        assert [passage.id for passage in kb.find({"n": name})] == [name]


def swap(new, live):
    live.rename(live.with_name("retired"))
    new.rename(live)


def empty_and_copy(new, live):
    for folder in live.glob("*.lance/*"):
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    copy_over(new, live)


def copy_over(new, live):
    shutil.copytree(new, live, dirs_exist_ok=True)


def relink(new, live):
    live.unlink()
    live.symlink_to(new)


@pytest.mark.parametrize("restore", [swap, empty_and_copy, copy_over, relink])
@pytest.mark.parametrize("later", ["same version", "higher version", "optimized"])
def test_a_handle_follows_another_history_of_its_table(tmp_path, restore, later):
    live_folder = tmp_path / "live"
    if restore is relink:
        (tmp_path / "first").mkdir()
        live_folder.symlink_to("first")
    live = collection(live_folder)
    add(live, "apple", "banana", "cherry")
    edited = collection(shutil.copytree(live_folder, tmp_path / "edited"))
    add(live, "lemon")
    check(live, ["apple", "banana", "cherry", "lemon"])
    add(edited, "mango")
    names = ["apple", "banana", "cherry", "mango"]
    if later != "same version":
        add(edited, "olive")
        names.append("olive")
    if later == "optimized":
        edited.optimize()
    restore(tmp_path / "edited", live_folder)
    check(live, names)
    add(live, "mango", "peach")
    check(live, [*names, "peach"])
    assert stored(live_folder).keys() == {*names, "peach"}


@pytest.mark.parametrize("restore", [swap, copy_over])
def test_histories_that_differ_only_in_what_they_deleted(tmp_path, restore):
    live = collection(tmp_path / "live")
    add(live, "apple", "banana", "cherry", "date", "elder")
    edited = collection(shutil.copytree(tmp_path / "live", tmp_path / "edited"))
    live.delete(["apple"])
    check(live, ["banana", "cherry", "date", "elder"])
    edited.delete(["banana"])
    edited.optimize()
    restore(tmp_path / "edited", tmp_path / "live")
    check(live, ["apple", "cherry", "date", "elder"])


def test_a_history_copied_over_ours_that_begins_at_our_next_version(tmp_path):
    live = collection(tmp_path / "live")
    add(live, "apple")
    edited = collection(shutil.copytree(tmp_path / "live", tmp_path / "edited"))
    add(live, "lemon")
    check(live, ["apple", "lemon"])
    add(edited, "mango")
    add(edited, "olive")
    for manifest in sorted(tmp_path.glob("edited/*/_versions/*.manifest"))[1:]:
        manifest.unlink()
    copy_over(tmp_path / "edited", tmp_path / "live")
    check(live, ["apple", "mango", "olive"])


def test_the_saved_index_of_another_history_is_not_trusted(tmp_path):
    rng = random.Random(0)
    live = collection(tmp_path / "live")
    live.add([words(rng, 100) for _ in range(400)])
    edited = collection(shutil.copytree(tmp_path / "live", tmp_path / "edited"))
    for kb in (live, edited):
        texts = [words(rng, 100) for _ in range(20)]
        kb.add(texts)
        kb.optimize()
        kb.search("loads the index")
    for saved in tmp_path.glob("edited/*/_colplug/*.npz"):
        saved.unlink()
    for saved in tmp_path.glob("live/*/_colplug/*.npz"):
        shutil.copy(saved, tmp_path / "edited/passages.lance/_colplug")
    swap(tmp_path / "edited", tmp_path / "live")
    for kb in (live, collection(tmp_path / "live")):
        for mode in ("maxsim", "text"):
            assert [kb.search(text[:99], 1, mode=mode)[0].text for text in texts] == texts


def test_no_stamp_is_used_twice_even_if_the_clock_stands_still(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 5)
    stamps = []
    for name in ("apple", "banana", "cherry"):
        with collection(tmp_path) as kb:
            add(kb, name, name.upper())
            stamps += kb.internals.snapshot().stamps.tolist()
            kb.clear()
            kb.optimize()
    assert stamps == sorted(set(stamps))
    assert len(stamps) == 6


def test_cleaning_up_old_versions_costs_a_reader_no_cache(tmp_path):
    reader, writer = collection(tmp_path), collection(tmp_path)
    add(writer, "apple", "banana", "cherry", "date")
    caches = reader.internals.snapshot().caches
    add(writer, "elder")
    writer.delete(["apple"])
    writer.optimize()
    check(reader, ["banana", "cherry", "date", "elder"])
    assert reader.internals.snapshot().caches is caches


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("change", ["adds", "rewrites"])
def test_a_slow_find_goes_on_when_writers_remove_its_version(
    tmp_path, monkeypatch, change, filtered
):
    writer = collection(tmp_path)
    add(writer, *(f"p{i}" for i in range(400)))
    reader = collection(tmp_path, cache_bytes=1)
    read, rows_read, rounds = Slots.read, [], iter(range(4))

    def interrupted(self, slots, columns):
        if self.caches is not writer.internals.snapshot().caches:
            if rows_read and (number := next(rounds, None)) is not None:
                add(writer, f"new{number}" if change == "adds" else f"p{399 - number}")
                writer.optimize()
            data = read(self, slots, columns)
            rows_read.append(len(slots))
            return data
        return read(self, slots, columns)

    monkeypatch.setattr(Slots, "read", interrupted)
    found = reader.find((lambda metadata: True) if filtered else None)
    monkeypatch.undo()
    assert found == writer.find()[: len(found)]
    assert len(found) >= 400
    # A filter reads each row too, and repeats its first batch.
    assert sum(rows_read) <= (2 * 404 + 64 if filtered else 404)
