import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from colplug import Collection, Reranker, maxsim
from colplug.scoring import NO_MATCH

TEXTS = ["apple banana", "cherry delta eagle", "forest", "apple glacier harbour island"]


@pytest.fixture
def reranker(tiny_model):
    return Reranker(tiny_model)


def order(ranked):
    return [position for position, _ in ranked]


def test_scores_are_maxsim_on_the_scale_of_a_search(reranker, tiny_model):
    [query] = reranker.encoder.encode_queries(["apple glacier"])
    plain = [maxsim(query, each) / len(query) for each in reranker.encoder.encode_documents(TEXTS)]
    ranked = reranker.rerank("apple glacier", iter(TEXTS))
    assert order(ranked) == sorted(range(4), key=lambda i: -plain[i])
    assert dict(ranked) == pytest.approx(dict(enumerate(plain)), abs=2e-3)
    kb = Collection(model=tiny_model, storage="float16")
    kb.add(TEXTS)
    found = [hit.score for hit in kb.search("apple glacier", mode="maxsim")]
    assert [score for _, score in ranked] == pytest.approx(found, abs=2e-3)


def test_the_real_model_ranks_by_meaning(colbert):
    texts = ["delivery takes three days by courier", "returns within thirty days if broken"]
    assert order(Reranker(colbert).rerank("refund window damaged", texts)) == [1, 0]


def test_top_n_and_ties(reranker):
    assert order(reranker.rerank("forest", TEXTS, 1)) == [2]
    assert len(reranker.rerank("forest", TEXTS, 99)) == 4
    assert order(reranker.rerank("forest", ["zebra", "forest", "zebra", "forest"])) == [1, 3, 0, 2]


def test_the_end_of_a_long_text_counts(reranker):
    filler = "apple banana cherry " * 400
    assert order(reranker.rerank("zebra", [filler, filler + "zebra"])) == [1, 0]


def test_blank_input(reranker):
    assert reranker.rerank("apple", []) == []
    assert reranker.rerank("apple", ["", "zebra", " "])[1:] == [(0, NO_MATCH), (2, NO_MATCH)]
    assert reranker.rerank("apple", [""]) == [(0, NO_MATCH)]
    assert reranker.rerank(" ", TEXTS, 2) == [(0, 0.0), (1, 0.0)]


def test_recent_texts_are_encoded_once(reranker, encoded):
    first = reranker.rerank("apple", TEXTS + TEXTS)
    assert copy.deepcopy(reranker).rerank("apple", TEXTS + TEXTS) == first
    reranker.rerank("forest", [TEXTS[0], "zebra"])
    assert encoded == [*TEXTS, "zebra"]


def test_old_texts_are_forgotten_within_the_bound(tiny_model, encoded):
    reranker, texts = Reranker(tiny_model, cache_bytes=10_000), [f"apple {i}" for i in range(100)]
    assert len(reranker.rerank("apple", texts)) == 100
    encoded.clear()
    reranker.rerank("apple", [texts[0], texts[-1]])
    assert encoded == texts[:1]


def test_threads_get_the_answers_of_one(tiny_model, reranker):
    shared = Reranker(tiny_model, cache_bytes=2_000)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda query: order(shared.rerank(query, TEXTS)), TEXTS * 4))
    assert answers == [order(reranker.rerank(query, TEXTS)) for query in TEXTS] * 4


@pytest.mark.parametrize(
    ("query", "texts", "top_n", "message"),
    [
        ("apple", "one text", None, "texts must be a list"),
        ("apple", ["apple", None], None, "Text 1 must be a string"),
        ("apple", TEXTS, 0, "top_n must be a whole number"),
        (None, TEXTS, None, "must be a string"),
    ],
)
def test_bad_input_is_named(reranker, query, texts, top_n, message):
    with pytest.raises((TypeError, ValueError), match=message):
        reranker.rerank(query, texts, top_n)


def test_half_a_surrogate_pair_is_read_as_the_replacement_character(reranker):
    assert reranker.rerank("apple", ["apple \ud800"]) == reranker.rerank("apple", ["apple \ufffd"])
