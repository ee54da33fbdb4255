import io
import unicodedata
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from colplug import Collection, Encoder, Explanation, Passage
from colplug.explain.excerpts import whole_word
from tests import checkpoints

FILLER = "The committee met in the morning and talked about the budget for the coming year. "
HOSTILE = "apple <script>alert(1)</script> [bold]x[/] \x1b]0;title\x07 \x9b2J \r\u202e & tiger"


def marked(why):
    return {h.query_word: why.text[h.start : h.end] for h in why.highlights}


def explain(kb, query, text, **fields):
    kb.add_passages([Passage(id="p", text=text, **fields)])
    return kb.explain(query, "p")


@pytest.fixture(scope="module")
def real(colbert):
    return Collection(model=colbert)


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return Collection(model=tiny_model)


@pytest.mark.parametrize(
    "options", [{}, {"storage": "int2"}, {"storage": "float16"}, {"pool_factor": 2}]
)
@pytest.mark.parametrize("mode", [None, "maxsim", "text"])
def test_parts_add_up_to_the_score_of_the_search(tiny_model, options, mode):
    kb = Collection(model=tiny_model, **options)
    kb.add(["apple river, tiger", " ".join(checkpoints.WORDS * 50), "zebra", "", "?!"])
    for query in ("tiger apple", "spelled, in pieces?", " ".join(checkpoints.WORDS * 2)):
        for hit in kb.search(query, k=5, mode=mode):
            why = kb.explain(query, hit.id, mode=mode)
            parts = sum(match.contribution for match in why.matches)
            assert parts + why.remainder == pytest.approx(hit.score, abs=1e-3)
            assert why.score == pytest.approx(hit.score, abs=1e-3)


def test_similarities_are_those_of_the_token_vectors(tiny_model):
    kb = Collection(model=tiny_model, storage="float16")
    kb.add(["apple river tiger"], ids=["p"])
    why = kb.explain("tiger apple", "p", mode="maxsim")
    [query], [passage] = (
        kb.encoder.encode_queries([why.query]),
        kb.encoder.encode_documents([why.text]),
    )
    best = (query @ passage.T).max(axis=1)
    assert [match.similarity for match in why.matches] == pytest.approx(best[2:4], abs=2e-3)
    assert why.remainder == pytest.approx(np.delete(best, [2, 3]).sum() / len(best), abs=2e-3)


@pytest.mark.parametrize(
    ("query", "text", "expected"),
    [
        ("cafe zurich", "😀👩‍👩‍👧 Un Café à Zürich", {"cafe": "Café", "zurich": "Zürich"}),
        ("café", "İstanbul has a cafe\u0301 too", {"café": "cafe\u0301"}),
        ("cafe\u0301 tea", "tea at the café", {"cafe\u0301": "café", "tea": "tea"}),
        ("北京", "🚲 我在北京 by bicycle", {"北京": "北京"}),
        ("Nguyễn", "a letter from Nguyễn arrived", {"Nguyễn": "Nguyễn"}),
        ("bicycle", "日本 🚲 \x00\u200b [SEP] a red bicycle", {"bicycle": "bicycle"}),
    ],
)
def test_spans_are_right_in_any_script(real, query, text, expected):
    assert marked(explain(real, query, text)) == expected


@pytest.mark.parametrize("pool_factor", [1, 3])
def test_spans_are_right_past_the_first_window(pool_factor):
    kb = Collection(model=Encoder(window=64), pool_factor=pool_factor)
    why = explain(kb, "giraffe volcano", FILLER * 12 + "A giraffe climbed the volcano. " + FILLER)
    assert marked(why) == {"giraffe": "giraffe", "volcano": "volcano"}


def test_words_that_found_nothing_are_judged_whole(real):
    why = explain(real, "refund window damaged?", "returns within thirty days if broken")
    assert why.missing == ["window"]
    assert marked(why) == {"refund": "returns", "damaged": "broken"}
    assert [match.query_token for match in why.words[0]] == ["ref", "und"]
    other = explain(real, "refund window damaged", "delivery takes three days by courier")
    assert other.missing == ["refund", "window", "damaged"]
    assert other.highlights == ()


@pytest.mark.parametrize("model", [None, "fast", "intfloat/e5-small-v2"])
def test_unrelated_words_are_not_found(model):
    sizes = (
        "Frame sizes. Choose a small frame if you are under 165 cm tall, a medium one up to 180 "
        "cm, and a large one above that. Between two sizes, take the smaller."
    )
    kb = Collection(model=model)
    assert {"capital", "Mongolia"} <= set(
        explain(kb, "what is the capital of Mongolia", sizes).missing
    )
    assert explain(kb, "large frame", sizes).missing == []


def test_bm25_has_its_share_of_a_hybrid_score(kb):
    kb.add(["apple river tiger", "apple walnut"], ids=["p", "other"])
    why = kb.explain("tiger zebra", "p")
    [words] = kb.search("tiger zebra", mode="text")
    assert why.bm25 == pytest.approx(words.score / 3 / 1.42, abs=1e-5)  # With the discount.
    assert [match.bm25 > 0 for match in why.matches] == [True, False]
    assert "from BM25" in str(why)
    assert "from BM25" not in str(kb.explain("tiger zebra", "p", mode="maxsim"))


def test_text_search_is_explained_with_no_model():
    kb = Collection(model="nobody/nothing")
    text = FILLER * 20 + "Both pumps were blocked. " + FILLER * 20
    kb.add([text], ids=["p"], vectors=[np.ones((1, 8))])
    why = kb.explain("pump fan", "p", mode="text")
    assert (marked(why), why.missing) == ({"pump": "pumps"}, ["fan"])
    assert "pumps" in text[slice(*why.best_part(100))]
    assert kb.search("pump fan", mode="text", highlights=True)[0].highlights == why.highlights


def test_text_that_was_encoded_with_its_metadata(real):
    text = "  Charge the battery indoors in winter.\n"
    encoded = f"title: Battery care\nauthor: Giraffe\n\n{text}".strip()
    why = explain(real, "battery winter giraffe", text, encoded_text=encoded)
    assert marked(why) == {"battery": "battery", "winter": "winter"}
    assert why.missing == []
    assert {(match.start, match.end) for match in why.words[2]} == {(0, 0)}
    assert "".join(match.matched for match in why.words[2]) == "Giraffe"
    assert "beside the text" in str(why)


def test_text_that_was_not_encoded_gets_no_spans(real):
    why = explain(real, "battery", "Something else entirely.", encoded_text="about the battery")
    assert (why.highlights, why.matches[0].matched) == ((), "battery")


def test_search_gives_highlights_on_request(real):
    why = explain(real, "broken bike", "The bicycle arrived broken.")
    assert marked(why) == {"bike": "bicycle", "broken": "broken"}
    assert real.search("broken bike", highlights=True)[0].highlights == why.highlights
    assert real.search("broken bike")[0].highlights == ()


def test_an_explanation_compares_and_survives_json(tiny):
    why = explain(tiny, "apple", "river apple")
    assert (
        why == tiny.explain("apple", "p") == Explanation.model_validate_json(why.model_dump_json())
    )
    assert why != tiny.explain("river", "p")


def test_whole_words_stop_at_scripts_without_spaces():
    assert whole_word("x Việt y", 2, 3) == (2, 6)
    assert whole_word("北京abc", 1, 2) == (1, 2)


@pytest.mark.parametrize("letter", ["a", "é"])
def test_a_span_is_not_widened_to_an_endless_word(letter):
    assert whole_word(letter * 79, 39, 40) == (0, 79)
    assert whole_word(letter * 81, 40, 41) == (40, 41)
    assert whole_word(f"{letter * 2}-{letter * 3}_{letter}", 4, 5) == (3, 6)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


ALLOWED = {"div", "b", "p", "mark", "table", "tr", "td", "span", "style", "title", "class", "dir"}


def on_a_terminal(why):
    output = io.StringIO()
    Console(file=output, force_terminal=True, color_system=None, width=200).print(why)
    return output.getvalue()


def controls(text):
    return {c for c in text if unicodedata.category(c) == "Cc" or c == "\u202e"} - {"\n", "\t"}


def test_given_vectors_of_the_model_are_explained_without_encoding(tiny, encoded):
    text = "apple banana tiger river"
    tiny.add([text], ids=["given"], vectors=tiny.encoder.encode_documents([text]))
    encoded.clear()
    assert [match.matched for match in tiny.explain("tiger", "given").matches] == ["tiger"]
    assert encoded == []


def test_stored_text_is_shown_and_never_obeyed(tiny):
    tiny.add([HOSTILE], ids=["<i>\x1b[2J"])
    why = tiny.explain('apple "><img src=x> \x1b[31m', "<i>\x1b[2J")
    page = Page(why._repr_html_())
    assert {"mark"} <= page.tags <= ALLOWED
    for shown in (on_a_terminal(why), page.text):
        assert "<script>alert(1)</script> [bold]x[/]" in shown
    assert controls(on_a_terminal(why) + str(why) + page.text) == set()
    assert "[apple]" in str(why)


TEXTS = st.lists(
    st.sampled_from(["apple ", "tiger", " ", "é", "e\u0301", "北", "😀", "\x1b", "<b>", "\r\n"])
    | st.text(max_size=4),
    max_size=25,
).map("".join)


@settings(max_examples=40)
@given(query=TEXTS, text=TEXTS, size=st.integers(1, 60))
def test_any_text_has_sound_spans_and_renders(tiny, query, text, size):
    why = explain(tiny, query, text)
    for match in why.matches:
        assert query[match.query_start : match.query_end] == match.query_token
        assert text[match.start : match.end] == match.matched
    for hit in tiny.search(query, 2, highlights=True):
        assert hit.highlights == tiny.explain(query, hit.id).highlights
    start, end = why.best_part(size)
    assert 0 <= start <= end <= min(len(text), start + size)
    assert controls(on_a_terminal(why) + str(why)) == set()
    assert Page(why._repr_html_()).tags <= ALLOWED
