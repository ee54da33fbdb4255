import pytest

from colplug import Collection
from colplug.search import ranking

TEXTS = {
    "pump": "Error E-4012 means that the pump is blocked.",
    "fan": "Error E-4021 means that the fan is blocked.",
    "part": "Order the gasket as part XK7Q-99B.",
    "other": "Order the gasket as part XK7O-98B.",
    "word": "The zymurgical quokkabeam is serviced yearly.",
    "chinese": "水泵堵塞时请关闭电源",
    "refund": "Returns are accepted within thirty days.",
}


@pytest.fixture(scope="module")
def manual():
    kb = Collection()
    kb.add(TEXTS.values(), ids=TEXTS.keys(), metadatas=[{"name": key} for key in TEXTS])
    return kb


@pytest.mark.parametrize("mode", ["hybrid", "text"])
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("E-4021", "fan"),
        ("xk7q-99b", "part"),
        ("quokkabeam", "word"),
        ("水泵", "chinese"),
        ('"pump" AND (', "pump"),
    ],
)
def test_codes_and_rare_words_are_found(manual, mode, query, expected):
    assert manual.search(query, mode=mode)[0].id == expected


def test_hybrid_still_matches_by_meaning_where_text_finds_nothing(manual):
    assert manual.search("money back deadline", mode="text") == []
    hits = manual.search("money back deadline", 99, mode="hybrid")
    assert (hits[0].id, hits[0].score, len(hits)) == ("refund", pytest.approx(2 / 3), len(TEXTS))
    assert all(0 <= hit.score <= 1 for hit in hits)


def test_text_search_follows_writes(kb):
    kb.add(["apple pie", "tiger stripes"], ids=["a", "b"])
    kb.optimize()
    kb.add(["river apple", "walnut"], ids=["c", "a"])
    assert [hit.id for hit in kb.search("apple", mode="text")] == ["c"]
    kb.delete(["c"])
    assert kb.search("apple", mode="text") == []


@pytest.mark.parametrize("mode", ["hybrid", "text"])
@pytest.mark.parametrize("prefiltered", [0, 300])
def test_a_filter_that_excludes_the_best_matches_still_gives_k(kb, monkeypatch, mode, prefiltered):
    monkeypatch.setattr(ranking, "_PREFILTER_ROWS", prefiltered)
    texts = ["apple"] * 400 + ["apple tiger river walnut"] * 200
    kb.add(texts, metadatas=[{"long": len(text) > 5} for text in texts])
    hits = kb.search("apple", 20, filter={"long": True}, mode=mode)
    assert [hit.metadata["long"] for hit in hits] == [True] * 20


def test_these_modes_need_text(manual):
    with pytest.raises(ValueError, match="need the query as text"):
        manual.search([[0.0] * 128], mode="hybrid")
