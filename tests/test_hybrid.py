from pathlib import Path

import numpy as np
import pytest

from colplug import Collection, Passage
from colplug.index import budget
from colplug.passages import RELEVANT_SCORE
from colplug.search.chance import chance_discount
from colplug.tool import SearchTool
from tests import checkpoints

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
    assert (hits[0].id, len(hits)) == ("refund", len(TEXTS))
    assert all(0 <= hit.score <= 1 for hit in hits)


def test_text_search_follows_writes(kb):
    kb.add(["apple pie", "tiger stripes"], ids=["a", "b"])
    kb.optimize()
    kb.add(["river apple", "walnut"], ids=["c", "a"])
    assert [hit.id for hit in kb.search("apple", mode="text")] == ["c"]
    kb.delete(["c"])
    assert kb.search("apple", mode="text") == []


@pytest.mark.parametrize("mode", ["hybrid", "text"])
def test_a_filter_that_excludes_the_best_matches_still_gives_k(kb, mode):
    texts = ["apple"] * 400 + ["apple tiger river walnut"] * 200
    kb.add(texts, metadatas=[{"long": len(text) > 5} for text in texts])
    hits = kb.search("apple", 20, filter={"long": True}, mode=mode)
    assert [hit.metadata["long"] for hit in hits] == [True] * 20


def test_these_modes_need_text(manual):
    with pytest.raises(ValueError, match="need the query as text"):
        manual.search([[0.0] * 128], mode="hybrid")


def test_text_gets_hybrid_search_and_vectors_get_maxsim(manual):
    query = "blocked pump"
    assert manual.search(query) == manual.search(query, mode="hybrid")
    assert manual.search(query) != manual.search(query, mode="maxsim")
    [vectors] = manual.encoder.encode_queries([query])
    assert manual.search(vectors) == manual.search(query, mode="maxsim")
    assert manual.search_many([query, vectors]) == [manual.search(query), manual.search(vectors)]


def test_the_score_is_the_documented_formula(colbert):
    kb = Collection(model=colbert, storage="float16")
    kb.add(TEXTS.values(), ids=TEXTS.keys())
    question = "why is the pump blocked"
    [query] = colbert.encode_queries([question])
    [passage] = colbert.encode_documents([TEXTS["pump"]])
    b = np.mean([(query @ paragraph.T).max(1) for paragraph in colbert.background()], axis=0)
    relevance = ((1 - b) * ((query @ passage.T).max(1) - b)).sum() / ((1 - b) ** 2).sum()
    [words] = kb.search(question, 1, mode="text")
    [hit] = kb.search(question, 1)
    assert (hit.id, words.id) == ("pump", "pump")
    mix = 2 / 3 * relevance + words.score / 3
    assert hit.score == pytest.approx(mix / (1 + 0.84 / 5**0.5), abs=2e-3)


def test_the_discount_for_chance_counts_words_in_any_script():
    assert chance_discount("one", "a model") == chance_discount("one two three four", "a model")
    for query in ("退款" * 9, "word " * 9):
        assert chance_discount(query, "a model") == pytest.approx(1 / 1.28)


def test_a_score_does_not_depend_on_the_other_candidates(manual):
    scores = {hit.id: hit.score for hit in manual.search("blocked pump", 99)}
    for name, score in scores.items():
        assert manual.search("blocked pump", 1, filter={"name": name})[0].score == score


SHOP = [
    "You can return a bicycle within thirty days if it arrives broken.",
    "Delivery takes three working days by courier.",
    "Charge the battery indoors in winter, and store it half full.",
    "A rider of 180 cm needs a large frame.",
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"storage": "int1"},
        {"storage": "float16"},
        {"pool_factor": 2},
        {"model": "fast"},
        {"model": "intfloat/e5-small-v2"},
    ],
    ids=str,
)
def test_one_threshold_tells_answers_from_unrelated_text(options):
    kb = Collection(**options)
    kb.add(SHOP)
    for question, answer in [("how do I return a broken bicycle", 0), ("battery in winter", 2)]:
        assert [hit.text for hit in kb.search(question, min_score=RELEVANT_SCORE)] == [SHOP[answer]]
    for unrelated in ("what is the capital of Mongolia", "symptoms of measles", "qzx wvk"):
        assert kb.search(unrelated, min_score=RELEVANT_SCORE) == []
        assert len(kb.search(unrelated)) == 4


def test_bm25_takes_over_what_the_model_cannot_read():
    kb = Collection()
    kb.add(["退款需要七天", "密码忘记请找回", "猫喜欢吃鱼", "🚲", "refunds take a week"])
    hits = kb.search("退款", 5)
    assert hits[0].text == "退款需要七天"
    assert hits[0].score == pytest.approx(kb.search("退款", mode="text")[0].score)
    assert [hit.score for hit in hits[1:]] == [0] * 4


def test_a_passage_with_no_vectors_is_still_found_by_its_words(kb):
    kb.add(["apple tiger"])
    kb.add_passages(
        [Passage(id="bare", text="walnut")], vectors=[np.zeros((0, kb.settings.dimension))]
    )
    [hit] = kb.search("walnut", filter={"$id": "bare"})
    assert hit.score == pytest.approx(kb.search("walnut", mode="text")[0].score / 3 / 1.42)


@pytest.mark.parametrize("scan_entries", [budget.SCAN_ENTRIES, 1_000])
def test_the_shortlist_finds_the_best_hybrid_scores(tiny_model, monkeypatch, scan_entries):
    monkeypatch.setattr(budget, "SCAN_ENTRIES", scan_entries)
    rng = np.random.default_rng(0)
    kb = Collection(model=tiny_model)
    kb.add([f"{' '.join(rng.choice(checkpoints.WORDS, 8))} code{i}" for i in range(3_000)])
    assert kb.info().vectors > budget.EXHAUSTIVE_VECTORS
    queries = [f"{rng.choice(checkpoints.WORDS)} code{i}" for i in range(0, 3_000, 100)]
    found, best = (kb.search_many(queries, 1, exact=exact) for exact in (False, True))
    assert sum(a == b for a, b in zip(found, best, strict=True)) >= 29


def test_a_small_tables_answer_in_other_words_is_not_called_irrelevant():
    kb = Collection()
    kb.add_files(Path(__file__).parents[1] / "examples/sample")
    tool = SearchTool(kb)
    for question in (
        "can I get a refund if it came damaged?",
        "how hard should I pump up the tyres?",
    ):
        assert tool.run({"query": question}).message is None
    for question in ("what is the capital of Mongolia", "symptoms of measles"):
        assert "Nothing looks relevant" in tool.run({"query": question}).message
