"""Where rows and vectors are kept: the same hits everywhere, within `cache_bytes`."""

import gc
import tracemalloc

import numpy as np
import pytest

from benchmarks.durability import WordHasher
from colplug import Collection
from colplug.snapshots import read_size
from colplug.storage.table import Table
from tests.vectors import corpus

COUNT = 1_000


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COLPLUG_SEGMENTS", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    passages, queries = corpus(COUNT)
    kb = Collection(tmp_path_factory.mktemp("large"))
    kb.add([""] * COUNT, vectors=passages, metadatas=[{"topic": i % 50} for i in range(COUNT)])
    return kb, queries


def test_a_table_larger_than_the_caches_gives_the_same_hits(large):
    kb, queries = large[0], large[1][:6]
    small = Collection(kb.uri, cache_bytes=40_000)
    for options in ({}, {"exact": True}, {"filter": {"topic": 3}}):
        assert small.search_many(queries, 10, **options) == kb.search_many(queries, 10, **options)
    assert small.internals.loaded() is None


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
    assert (kb.internals.loaded() is not None) == (budget == 2_000_000)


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
