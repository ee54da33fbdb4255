import subprocess
import sys

import numpy as np
import pytest

from colplug import Collection, maxsim
from colplug.index import budget, centroid_index, postings
from tests.vectors import corpus, unit


def filled(passages, uri=None, **options):
    kb, ids = Collection(uri, **options), [str(i) for i in range(len(passages))]
    kb.add(ids, ids=ids, vectors=passages, metadatas=[{"topic": int(i) % 50} for i in ids])
    return kb


def overlap(kb, queries, k=10, **options):
    found, best = (kb.search_many(queries, k, exact=exact, **options) for exact in (False, True))
    assert [len(hits) for hits in found] == [len(hits) for hits in best]
    return np.mean(
        [len({h.id for h in a} & {h.id for h in b}) / k for a, b in zip(found, best, strict=True)]
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    passages, queries = corpus(2_500)
    kb = filled(passages, tmp_path_factory.mktemp("large"))
    assert kb.info().index_bytes
    return kb, passages, queries


@pytest.mark.parametrize(("storage", "error"), [("float16", 1e-3), ("int4", 0.02), ("int2", 0.07)])
def test_a_score_is_maxsim_over_the_number_of_query_vectors(storage, error):
    passages, queries = corpus(30)
    hits = filled(passages, storage=storage).search(queries[0], 100)
    expected = [maxsim(queries[0], passages[int(hit.id)]) / len(queries[0]) for hit in hits]
    assert len(hits) == 30
    assert [hit.score for hit in hits] == pytest.approx(expected, abs=error)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


@pytest.mark.parametrize("k", [1, 10, 100, 2_000])
def test_the_shortlist_finds_what_an_exact_search_does(large, k):
    assert overlap(large[0], large[2], k) >= 0.97


@pytest.mark.parametrize(
    "shape",
    [
        {"query_length": 4},
        {"query_length": 300},
        {"dimension": 48},
        {"dimension": 128},
        {"lengths": (5, 6), "count": 10_000},
        {"lengths": (5, 5_000), "count": 100},
    ],
    ids=str,
)
def test_other_shapes(shape):
    passages, queries = corpus(**{"count": 1_200} | shape)
    assert overlap(filled(passages), queries) >= 0.96


def test_a_narrow_cone():
    passages, queries = ([unit(v + 3 * np.eye(64)[0]) for v in each] for each in corpus(1_200))
    assert overlap(filled(passages), queries) >= 0.97


def test_a_table_that_has_grown_on_other_topics():
    kb, (passages, queries) = filled(corpus(600)[0]), corpus(3_000, seed=1)
    for first in range(0, 3_000, 100):
        kb.add([""] * 100, vectors=passages[first : first + 100])
        kb.search(queries[0])
    assert overlap(kb, queries) >= 0.97


@pytest.mark.parametrize("topics", [range(1), range(15), range(1, 50)], ids=len)
def test_filters_apply_before_the_best_k(large, topics):
    kb, _, queries = large
    hits = kb.search(queries[0], 40, filter={"topic": topics})
    assert len(hits) == 40
    assert {hit.metadata["topic"] for hit in hits} <= set(topics)
    assert overlap(kb, queries, filter={"topic": topics}) >= 0.97


def test_posting_lists_find_old_and_new_passages(large, monkeypatch):
    monkeypatch.setattr(budget, "SCAN_ENTRIES", 20_000)
    monkeypatch.setattr(centroid_index, "UNLISTED_ENTRIES", 2_000)
    monkeypatch.setattr(postings, "SHARD_SLOTS", 640)
    monkeypatch.setattr(budget, "PASSAGES_PER_CORE", 1_000)
    kb, queries = large[0].copy(None), large[2]
    assert overlap(kb, queries) >= 0.97
    assert overlap(kb, queries, filter={"topic": range(25)}) >= 0.97
    best = kb.search(queries[0])[0].id
    kb.delete([best])
    kb.add(["new"], ids=["new"], vectors=[queries[0]])
    found = [hit.id for hit in kb.search(queries[0], 10)]
    assert found[0] == "new"
    assert best not in found
    assert len(kb.search(np.zeros((3, 64)), 10)) == 10
    more, others = corpus(200, seed=1)  # These fill the last shard, and begin another.
    kb.add([""] * 200, vectors=more)
    assert overlap(kb, [*queries[:10], *others[:10]]) >= 0.96
    index = kb.internals.indexes.centroids.index(kb.internals.snapshot())
    assert index.inverted_lists.covered == 2_701


@pytest.mark.parametrize("query", [{"question": "refund"}, 7, object()])
def test_a_query_of_another_type_is_named(large, query):
    with pytest.raises(TypeError, match=f"not a {type(query).__name__}"):
        large[0].search(query)


def test_identical_passages_come_in_the_order_of_writing():
    passages, queries = corpus(1)
    hits = filled(passages * 2_000).search(queries[0], 5)
    assert [hit.id for hit in hits] == list("01234")


@pytest.mark.parametrize("scan_entries", [budget.SCAN_ENTRIES, 20_000])
@pytest.mark.parametrize(
    ("footers", "copies", "blur"), [(17, 300, 0), (17, 300, 0.1), (2, 3_000, 0)]
)
def test_boilerplate_does_not_hide_the_best_hit(monkeypatch, footers, copies, blur, scan_entries):
    """Each query is half from a footer, and a little more than half from its answer."""
    monkeypatch.setattr(budget, "SCAN_ENTRIES", scan_entries)
    rng = np.random.default_rng(0)
    passages, _ = corpus(500, dimension=128, lengths=(20, 40))
    repeated = [
        unit(footer + blur * unit(rng.normal(size=footer.shape)))
        for footer in passages[:footers] * copies
    ]
    kb = filled(passages + repeated)
    queries = [
        np.concatenate([passages[i % footers][:6], passages[i][:7]]) for i in range(100, 160)
    ]
    found, best = (kb.search_many(queries, exact=exact) for exact in (False, True))
    assert sum(int(hits[0].id) in range(100, 160) for hits in best) > 30
    assert max(b[0].score - a[0].score for a, b in zip(found, best, strict=True)) < 0.03


def test_more_effort_misses_less(large):
    kb, _, queries = large
    rng = np.random.default_rng(0)
    vague = [unit(query + 2 * unit(rng.normal(size=query.shape))) for query in queries]
    hasty, usual, thorough = (overlap(kb, vague, effort=effort) for effort in (0.05, 1, 10))
    assert hasty < usual <= thorough == 1


@pytest.mark.parametrize("storage", ["float16", "int4", "int2", "int1"])
def test_unit_vectors_score_at_most_1_and_longer_ones_more(storage):
    passages, _ = corpus(40, dimension=128)
    kb = filled(passages, storage=storage)
    scores = [hits[0].score for hits in kb.search_many(passages, 1)]
    assert 0.97 < min(scores) <= max(scores) <= 1
    assert kb.search(1.03 * passages[0], 1)[0].score == pytest.approx(1.03, abs=0.02)


def test_empty_passages_come_last(large):
    kb = large[0].copy(None)
    kb.add([""], ids=["empty"], vectors=[np.zeros((0, 64))])
    assert "empty" not in [hit.id for hit in kb.search(-large[2][0], 50)]
    assert kb.search(large[2][0], 9_999)[-1].id == "empty"


COMPILED = """
import sys
import numpy as np
from numba.core import event
from colplug import Collection
with event.install_recorder("numba:compile") as compiled:
    kb = Collection(sys.argv[1])
    for query in (np.ones((5, 64)), np.ones((64, 40), np.float16).T, [[1] * 64]):
        assert len(kb.search(query, 3)) == 3
print(len(compiled.buffer), "torch" in sys.modules)
"""


def test_a_new_process_compiles_nothing_and_loads_no_model(large):
    Collection(large[0].uri).search(large[2][0])
    command = [sys.executable, "-c", COMPILED, large[0].uri]
    assert subprocess.check_output(command, text=True).split() == ["0", "False"]


@pytest.mark.parametrize("storage", ["int1", "int4"])
def test_a_saved_index_finds_what_the_one_in_memory_does(tmp_path, storage, caplog):
    vectors, queries = corpus(1_500)
    kb = Collection(tmp_path, storage=storage)
    kb.add([""] * len(vectors), ids=map(str, range(len(vectors))), vectors=vectors)
    kb.delete(map(str, range(0, len(vectors), 7)))
    caplog.set_level("INFO", "colplug")
    reopened = Collection(tmp_path)
    assert reopened.search_many(queries, 10, effort=0.05) == kb.search_many(
        queries, 10, effort=0.05
    )
    assert reopened.info().index_bytes > 0
    assert "Indexing" not in caplog.text
