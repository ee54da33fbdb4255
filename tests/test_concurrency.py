"""Many writers and readers at once, and handles that stay open while the table changes."""

import asyncio
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.durability import WordHasher, check_scores, stored, vectors_of, words, writers
from colplug import Collection, Passage
from colplug.errors import CollectionNotFoundError, IncompatibleTableError
from colplug.storage.table import Table


def collection(folder, **options):
    return Collection(folder, model=WordHasher(), **options)


def texts_in(kb):
    return {passage.id: passage.text for passage in kb.find()}


def together(work, count):
    """The results of `work(0)`, `work(1)`, ..., all started at the same moment."""
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


class Meddled(WordHasher):
    """Lets something happen the first time that a writer is `when`, which is outside its lock."""

    def __init__(self, when, meddle, **options):
        super().__init__(**options)
        self.pending = {when: meddle}

    @property
    def dimension(self):
        self.pending.pop("loading", lambda: None)()
        return super().dimension

    def encode_documents(self, texts):
        self.pending.pop("encoding", lambda: None)()
        return super().encode_documents(texts)


def test_four_writer_processes_two_readers_and_optimize(tmp_path):
    outcome = writers(tmp_path / "new", rounds=3)
    assert outcome["rows"] == 4 * 3 * 29 + 3 + 3
    assert outcome["reads"] and outcome["optimizations"]


def test_racing_creators_wipe_nothing_and_store_one_id_once(tmp_path):
    for folder in (tmp_path / str(attempt) for attempt in range(3)):
        together(lambda n, at=folder: collection(at).add(["a", "b"], ids=["same", str(n)]), 6)
        assert stored(folder).keys() == {"same", *"012345"}


@pytest.mark.parametrize("where", ["folder", "memory"])
def test_threads_that_share_a_handle_see_their_own_writes(tmp_path, where):
    kb = collection(tmp_path if where == "folder" else None)

    def work(number):
        rng = random.Random(number)
        for _ in range(6):
            text = words(rng, 6)
            kb.replace({"shared": [Passage(text=f"by {number}") for _ in range(2)]})
            kb.add([text], ids=[str(number)])
            if not number:
                kb.optimize()
            check_scores(text, hits := kb.search(text, mode="maxsim"))
            assert hits[0].id == kb.search(text, mode="text")[0].id == str(number)
            shared = [passage.text for passage in kb.find() if passage.source]
            assert shared == [shared[0]] * 2

    together(work, 4)
    assert kb.count() == 6


def test_32_threads_or_tasks_on_a_fresh_handle_answer_as_one_does(tmp_path):
    rng = random.Random(0)
    texts = [words(rng, 100) for _ in range(500)]
    with collection(tmp_path) as kb:
        kb.add(texts, metadatas=[{"n": n % 8} for n in range(500)])

    def ask(kb, n):
        mode = ("maxsim", "hybrid", "text")[n % 3]
        return kb.search(texts[n][:99], filter={"n": {"$ne": 3}} if n % 2 else None, mode=mode)

    async def tasks(kb):
        return await asyncio.gather(*(asyncio.to_thread(ask, kb, n) for n in range(32)))

    alone = collection(tmp_path)
    expected = [ask(alone, n) for n in range(32)]
    assert asyncio.run(tasks(collection(tmp_path))) == expected
    shutil.rmtree(tmp_path / "passages.lance/_colplug")
    fresh = collection(tmp_path)
    assert together(lambda n: ask(fresh, n), 32) == expected


def test_a_write_acts_on_rows_that_another_handle_has_just_added(tmp_path):
    one, other = collection(tmp_path), collection(tmp_path)
    one.add(["apple"], ids=["a"])
    assert other.count() == 1
    one.add(["banana", "cherry"], ids=["b", "c"])
    assert other.delete(["b"]) == 1
    other.add(["citron"], ids=["c"])
    assert texts_in(one) == {"a": "apple", "c": "citron"}


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30])
def test_a_reader_whose_version_is_cleaned_up_starts_again(tmp_path, monkeypatch, cache_bytes):
    writer = collection(tmp_path)
    for word in ("apple", "banana", "cherry"):
        writer.add([word], ids=[word])
    reader, take = collection(tmp_path, cache_bytes=cache_bytes), Table.take

    def late(*arguments):
        monkeypatch.undo()
        writer.delete(["apple"])
        writer.optimize()
        return take(*arguments)

    monkeypatch.setattr(Table, "take", late)
    check_scores("cherry", hits := reader.search("cherry", mode="maxsim"))
    assert [hit.id for hit in hits] == ["cherry", "banana"]


@pytest.mark.parametrize("closed", [False, True])
def test_a_handle_survives_the_table_being_made_again_with_the_same_versions(tmp_path, closed):
    reader, other = collection(tmp_path), collection(tmp_path)
    for old, keys in [("apple", "abc"), ("zebra", "vwxyz"), ("tiger", "mn")]:
        other.drop()
        if old == "apple":
            with pytest.raises(CollectionNotFoundError):
                reader.count()
        other.add([f"{old} {key}" for key in keys], ids=list(keys))
        other.delete([keys[0]])
        for kb in (reader, other):
            check_scores(old, hits := kb.search(old, 9, mode="maxsim"))
            assert {hit.id for hit in hits} == set(keys[1:])
            assert {hit.id for hit in kb.search(old, 9, mode="text")} == set(keys[1:])
        if closed:
            reader.close()


def test_a_handle_follows_a_backup_put_in_its_tables_place(tmp_path):
    kb = collection(tmp_path / "live")
    kb.add(["apple"], ids=["a"])
    shutil.copytree(tmp_path / "live", tmp_path / "backup")
    kb.add(["banana", "cherry"], ids=["b", "c"])
    assert len(kb.search("banana")) == 3
    shutil.rmtree(tmp_path / "live")
    (tmp_path / "backup").rename(tmp_path / "live")
    assert texts_in(kb) == {"a": "apple"}
    kb.add(["date"], ids=["d"])
    assert texts_in(kb) == {"a": "apple", "d": "date"}


def test_a_clock_that_jumps_back_confuses_no_reader(tmp_path, monkeypatch):
    reader = collection(tmp_path)
    reader.add(["apple", "banana"], ids=["a", "b"])
    reader.search("apple")
    collection(tmp_path).delete(["b"])
    monkeypatch.setattr(time, "time_ns", lambda: 5)
    collection(tmp_path).add(["cherry"], ids=["c"])
    assert [(hit.id, hit.text) for hit in reader.search("cherry", 1)] == [("c", "cherry")]


@pytest.mark.parametrize("when", ["loading", "encoding"])
def test_an_add_lands_in_a_table_that_is_made_again_under_it(tmp_path, when):
    def remake():
        Collection(tmp_path).drop()
        collection(tmp_path, storage="float16").add(["banana"], ids=["b"])

    kb = Collection(tmp_path, model=Meddled(when, remake))
    kb.add(["apple"], ids=["a"])
    check_scores("apple", hits := kb.search("apple", mode="maxsim"))
    assert ([hit.id for hit in hits], kb.settings.storage) == (["a", "b"], "float16")


@pytest.mark.parametrize(
    ("first", "complaint"),
    [
        (lambda at: Collection(at, model=WordHasher(revision="2")).add(["b"]), "revision 2"),
        (lambda at: Collection(at).add(["b"], vectors=[vectors_of("b")[:, :8]]), "8 dimensions"),
    ],
)
def test_of_two_first_writes_that_disagree_the_later_is_refused(tmp_path, first, complaint):
    kb = Collection(tmp_path, model=Meddled("loading", lambda: first(tmp_path)))
    with pytest.raises(IncompatibleTableError, match=complaint):
        kb.add(["apple"])
    assert list(texts_in(kb).values()) == ["b"]
    assert kb.settings.revision != "1"


def test_of_racing_creators_with_different_models_one_wins(tmp_path):
    def create(number):
        try:
            return Collection(tmp_path, model=WordHasher(f"model-{number}")).add([str(number)])
        except IncompatibleTableError:
            return []

    assert sum(map(len, together(create, 4))) == 1
    kb = Collection(tmp_path)
    assert kb.settings.model == f"model-{kb.find()[0].text}"
