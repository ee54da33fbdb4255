"""Where rows and vectors are kept: the same hits everywhere, within `cache_bytes`."""

import gc
import itertools
import mmap
import os
import resource
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.durability import WordHasher
from colplug import Collection
from colplug.snapshots import loaded, read_size
from colplug.snapshots.mapped_array import MappedArray
from colplug.storage.table import Table
from tests.fixtures.forks import in_fork
from tests.vectors import corpus

COUNT = 1_000
SMALL = 400_000  # Too little for the vectors, whose scratch file may be 32 times as large.


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COLPLUG_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    passages, queries = corpus(COUNT)
    kb = Collection(tmp_path_factory.mktemp("large"))
    kb.add([""] * COUNT, vectors=passages, metadatas=[{"topic": i % 50} for i in range(COUNT)])
    return kb, queries


def test_vectors_that_outgrow_memory_are_cached_on_disk(large, monkeypatch, tmp_path):
    monkeypatch.setattr(loaded, "READ_VECTORS", 20_000)
    kb, queries = large[0].copy(tmp_path / "kb"), large[1]
    small = Collection(kb.uri, cache_bytes=SMALL)
    assert small.search(queries[0]) == kb.search(queries[0])
    small.warm()
    cached = small.internals.loaded()
    assert isinstance(cached, loaded.OnDisk)
    kb.delete([kb.search(queries[1])[0].id])
    kb.add(["new"], vectors=[queries[2]])
    assert small.search_many(queries[:6]) == kb.search_many(queries[:6])
    assert cached.size == COUNT + 1
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_file()]


@pytest.mark.filterwarnings("ignore:lancedb fork support")
def test_a_fork_adds_to_a_cache_of_its_own(large, tmp_path):
    kb, queries = Collection(large[0].copy(tmp_path).uri, cache_bytes=SMALL), large[1]
    kb.warm()
    inherited = kb.internals.loaded()

    def child():
        kb.add(["new"], vectors=[queries[0]])
        assert kb.search(queries[0])[0].text == "new"
        assert inherited.size == COUNT

    assert in_fork(child) == 0
    assert kb.search(queries[0])[0].text == "new"


@pytest.mark.parametrize("storage", ["int4", "float16"])
def test_a_cache_that_is_paged_out_gives_the_same_hits(large, monkeypatch, tmp_path, storage):
    class Watched(mmap.mmap):
        def madvise(self, *arguments):
            prefetched.append(arguments)
            super().madvise(*arguments)

    prefetched, faults = [], (SimpleNamespace(ru_majflt=n) for n in itertools.count(0, 100))
    monkeypatch.setattr(resource, "getrusage", lambda _: next(faults))
    monkeypatch.setattr(mmap, "mmap", Watched)
    kb, queries = large[0].copy(tmp_path, storage=storage), large[1][:10]
    small = Collection(kb.uri, cache_bytes=SMALL)
    assert [small.search(query) for query in queries] == kb.search_many(queries)
    assert prefetched


def test_a_full_disk_under_the_cache_only_slows_searches(large, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(MappedArray, "extend", full)
    kb, queries = large
    small = Collection(kb.uri, cache_bytes=SMALL)
    assert small.search_many(queries[:6]) == kb.search_many(queries[:6])
    assert "cannot be cached on disk" in caplog.text


def test_a_table_larger_than_the_caches_gives_the_same_hits(large):
    kb, queries = large[0], large[1][:6]
    small = Collection(kb.uri, cache_bytes=40_000)
    for options in ({}, {"exact": True}, {"filter": {"topic": 3}}):
        assert small.search_many(queries, 10, **options) == kb.search_many(queries, 10, **options)
    assert small.internals.loaded() is None


def test_a_scratch_file_that_mapping_rewinds_is_still_appended_to(tmp_path, monkeypatch):
    def as_on_windows(descriptor, size):
        mapped = real(descriptor, size)
        os.lseek(descriptor, 0, os.SEEK_SET)
        return mapped

    real = mmap.mmap
    monkeypatch.setattr(mmap, "mmap", as_on_windows)
    (tmp_path / "cache").mkdir()
    array = MappedArray(np.zeros((0, 3), np.int64), 0)
    rows = np.arange(300).reshape(100, 3)
    for part in np.array_split(rows, 20):
        array.extend(part)
    assert np.array_equal(array.values, rows)


@pytest.mark.parametrize("budget", [100_000, 2_000_000])
@pytest.mark.parametrize("bulk", ["text", "metadata"])
def test_cache_bytes_bounds_text_and_metadata(tmp_path, monkeypatch, bulk, budget):
    monkeypatch.setattr(read_size, "READ_BYTES", 1_000_000)
    pages = [f"{i} {'é…' * 10_000}" for i in range(500)]  # 20 MB in memory.
    texts = pages if bulk == "text" else [""] * 500
    metadatas = [{"page": page if bulk == "metadata" else ""} for page in pages]
    query = np.eye(1, 32)
    with Collection(tmp_path) as kb:
        kb.add(texts, metadatas=metadatas, vectors=[query] * 500)
        kb.search(query, filter={"page": {"$ne": "none"}})
    kb = Collection(tmp_path, cache_bytes=budget)
    tracemalloc.start()
    try:
        for _ in range(3):
            kb.search(query, 1)
            assert kb.count({"page": {"$ne": "none"}}) == 500
        kb.internals.snapshot().cache.load(kb.internals.snapshot())
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < budget + 1_000_000
    finally:
        tracemalloc.stop()
    assert isinstance(kb.internals.loaded(), loaded.OnDisk) == (budget == 2_000_000)


@pytest.mark.parametrize("own_vectors", [False, True])
def test_a_warm_collection_reads_nothing_to_search(large, tmp_path, monkeypatch, own_vectors):
    if own_vectors:
        kb, query = Collection(large[0].uri), large[1][0]
        monkeypatch.setattr("colplug.encoding.runtime.load", None)  # No model may be loaded.
    else:
        kb, query = Collection(tmp_path, model=WordHasher()), "apple"
        kb.warm()
        Collection(tmp_path, model=WordHasher()).add(["apple", "banana", "cherry", "date"])
    kb.warm()
    for name in ("scan", "take"):
        monkeypatch.setattr(Table, name, None)
    monkeypatch.setattr(kb.internals.backend, "read_file", None)
    assert len(kb.search(query)) == 4
