import datetime
import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colplug import Collection, Passage
from colplug.passages import RELEVANT_SCORE
from colplug.tool import HIDDEN_KEYS, SearchTool, ToolInputError, all_tools


@pytest.fixture(scope="module")
def shop(tiny_model):
    kb = Collection(model=tiny_model)
    kb.add(
        ["apple banana", "tiger river", "apple tiger"],
        ids=["a", "b", "c"],
        metadatas=[
            {"source": "a.md", "tenant": "one", "day": datetime.date(2024, 5, 1)},
            {"tenant": "one"},
            {"tenant": "two"},
        ],
    )
    return kb


def ids(results):
    return [result.id for result in results.results]


def test_results_have_ids_sources_scores_and_text(shop):
    [result] = json.loads(str(SearchTool(shop).run({"query": "banana", "k": 1})))["results"]
    assert result == {
        "id": "a",
        "source": "a.md",
        "score": pytest.approx(shop.search("banana")[0].score, abs=1e-4),
        "metadata": {"tenant": "one", "day": "2024-05-01"},
        "text": "apple banana",
    }


@pytest.mark.parametrize("given", [{"day": "2024-05-01"}, '{"day": {"$in": ["2024-05-01"]}}'])
def test_a_filter_takes_what_a_result_showed(shop, given):
    assert ids(SearchTool(shop).run({"query": "tiger", "filter": given, "k": None})) == ["a"]


@pytest.mark.parametrize(
    ("arguments", "advice"), [({"filter": {"tenant": "x"}}, "filter"), ({"mode": "text"}, "words")]
)
def test_it_says_when_nothing_matches(shop, arguments, advice):
    results = SearchTool(shop).run({"query": "zebra"} | arguments)
    assert results.results == []
    assert "No passage matches" in results.message and advice in results.message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"query": None}, "query: Field required"),
        ({"query": " "}, "blank"),
        ({"query": "a" * 60_000}, "limit is 50,000"),
        ({"filter": {"a\ud800": {"$near": 1}}}, "filter: "),
        ({"k": 21}, "less than or equal to 20"),
        ({"k": "many"}, "k: "),
        ({"filtre": {}}, "filtre: there is no such argument"),
        ({"filter": "tenant = one"}, "JSON object"),
        ({"filter": ["tenant"]}, "filter: "),
        ({"filter": {"a": {"$near": 1}}}, r"\$near.*\$eq"),
        ({"mode": "fuzzy"}, "'maxsim', 'hybrid' or 'text'"),
    ],
)
def test_a_bad_argument_gets_a_message_to_act_on(shop, arguments, cause):
    with pytest.raises(ToolInputError, match=cause):
        SearchTool(shop).run({"query": "apple"} | arguments)


KEYS = st.sampled_from(["tenant", "$or", "$not", "$and", "$ne", "$in", "$id", "$exists", "$gt"])
FILTERS = st.recursive(
    st.sampled_from(["two", "one", "c", None, True, 3]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, FILTERS, max_size=2))
def test_no_filter_widens_the_scope_or_crashes(shop, given):
    try:
        results = SearchTool(shop.scoped({"tenant": "one"})).run(
            {"query": "apple", "filter": given}
        )
    except ToolInputError as error:
        assert "filter" in str(error)
    else:
        assert set(ids(results)) <= {"a", "b"}


def test_hidden_metadata_is_not_shown_even_as_the_source(kb):
    metadata = {"file_path": "/secret/plan", "odd": [float("nan"), b"\xff", 10**5000], "year": 1}
    kb.add_passages([Passage(text="apple", metadata=metadata, extras={HIDDEN_KEYS: ["file_path"]})])
    results = SearchTool(kb).run({"query": "apple"})
    assert "secret" not in str(results)
    assert results.results[0].metadata == {"year": 1}


@pytest.mark.parametrize(
    "blank",
    [{"filter": "  "}, {"filter": {}}, {"filter": "null"}, {"mode": ""}, {"k": 0}, {"k": ""}],
)
def test_a_blank_argument_counts_as_left_out(shop, blank):
    tool = SearchTool(shop, k=2, mode="text")
    assert tool.run({"query": "apple tiger"} | blank) == tool.run({"query": "apple tiger"})


def test_numbers_can_be_quoted_and_a_query_need_not_be(kb):
    kb.add(["2024 apple", "2024 tiger"], ids=["old", "new"], metadatas=[{"n": 9}, {"n": 10}])
    for condition in ("10", {"$gt": "9"}, {"$in": ["10"]}):
        arguments = {"query": 2024, "k": "2", "filter": {"n": condition}}
        assert ids(SearchTool(kb).run(arguments)) == ["new"]


def test_every_schema_is_fit_for_strict_mode(shop):
    """There an object must list its properties, and a model must send each of them."""
    calls = [
        {"query": "apple", "k": 1, "filter": '{"tenant": "one"}', "mode": None},
        {"id": "a", "around": None, "source": None, "page": None, "cursor": None},
        {"source": None, "cursor": None},
    ]
    for tool, call in zip(all_tools(SearchTool(shop)), calls, strict=True):
        schema = tool.arguments.model_json_schema()
        assert schema["additionalProperties"] is False
        assert '"object"' not in json.dumps(schema["properties"])
        jsonschema.validate(call, schema | {"required": list(schema["properties"])})
        assert "a.md" in str(tool.run(call))


def test_a_filter_on_a_key_that_does_not_exist_gets_the_real_keys(shop):
    tool = SearchTool(shop)
    hint = "There is no metadata key 'team'. The keys are: tenant, day, source."
    assert tool.run({"query": "apple", "filter": {"team": "one"}}).message.endswith(hint)
    negated = tool.run({"query": "apple", "filter": {"team": {"$ne": "one"}}})
    assert len(negated.results) == 3 and hint in negated.message
    assert "no metadata key" not in tool.run({"query": "apple", "filter": {"tenant": "x"}}).message
    other = SearchTool(shop.scoped({"tenant": "two"}))
    assert other.run({"query": "apple", "filter": {"day": 1}}).message.endswith("keys are: tenant.")


@pytest.mark.parametrize(
    "condition", [41, {"$gt": 40}, {"$gt": 42}, {"$ne": 41}, {"$exists": True}, {"$empty": True}]
)
def test_a_hidden_key_looks_absent_to_a_filter(tiny_model, condition):
    def answer(metadata):
        kb = Collection(model=tiny_model)
        extras = {HIDDEN_KEYS: ["pay"]}
        kb.add_passages([Passage(id="p", text="apple", metadata=metadata, extras=extras)])
        return SearchTool(kb).run({"query": "apple", "filter": {"pay": condition}})

    assert answer({"pay": 41, "team": "red"}) == answer({"team": "red"})


@pytest.mark.parametrize("size", [500, 1_000, 8_000])
def test_the_keys_of_a_citation_outlast_the_others(kb, size):
    pdf = {"producer": "pdfTeX-1.40", "creator": "LaTeX", "creationdate": "2024-05-01T10:00:00"}
    location = {"page": 12, "line": 40, "heading": "Chapter one > " * 30 + "Returns"}
    kb.add(["apple " * 200] * 20, metadatas=[pdf | {"source": "shop.pdf"} | location] * 20)
    answer = SearchTool(kb, max_characters=size).run({"query": "apple", "k": 20})
    assert answer.results and len(str(answer)) <= size
    for result in answer.results:
        assert (result.source, result.metadata["page"], result.metadata["line"]) == (
            "shop.pdf",
            12,
            40,
        )
        assert result.metadata["heading"].endswith("one > Returns")
        assert "producer" not in result.metadata


def test_it_says_when_nothing_looks_relevant_or_keeps_to_a_floor(colbert):
    kb = Collection(model=colbert)
    kb.add(["You can return a damaged bicycle within thirty days.", "Delivery takes three days."])
    related = {"query": "return a damaged bicycle"}
    unrelated = {"query": "What is the capital of Mongolia?"}
    assert SearchTool(kb).run(related).message is None
    answer = SearchTool(kb).run(unrelated)
    assert len(answer.results) == 2 and "Nothing looks relevant" in answer.message
    with_floor = SearchTool(kb, min_score=RELEVANT_SCORE)
    assert [result.text[:7] for result in with_floor.run(related).results] == ["You can"]
    assert with_floor.run(unrelated).results == []


def test_per_source_and_the_default_mode_are_the_cores(kb):
    sources = [{"source": name} for name in "xxy"]
    kb.add(["apple", "apple river", "apple tiger zebra"], metadatas=sources)
    results = SearchTool(kb, per_source=1).run({"query": "apple"}).results
    hits = kb.search("apple", mode="hybrid", per_source=1)
    assert sorted(result.source for result in results) == ["x", "y"]
    assert [result.score for result in results] == [round(hit.score, 4) for hit in hits]
    with pytest.raises(TypeError, match="no option 'min_scor'"):
        SearchTool(kb, min_scor=0.3)


def test_the_best_part_is_where_the_words_come_together(colbert):
    filler = "The committee met in the morning and talked about the budget for the coming year. "
    answer = "A flat battery recovers if you warm it for an hour before charging."
    decoys = ["Flat.", "Battery: battery.", "Recover."]
    kb = Collection(model=colbert)
    kb.add([(filler * 8).join(["", *decoys, answer + " ", ""])])
    results = SearchTool(kb, max_characters=500).run({"query": "recover a flat battery"})
    text = results.results[0].text
    assert answer in text and text[0] == text[-1] == "…"
    assert len(str(results)) <= 500


@pytest.mark.parametrize("filler", ["river ", "北京", '"\\\n', "\x01\x02\x03 ", "😀", "x", "-"])
def test_the_best_part_is_found_whatever_the_text(kb, filler):
    padding = filler * (1_500 // len(filler))
    kb.add([f"{padding} quartz violet {padding}"])
    results = SearchTool(kb, max_characters=600).run({"query": "quartz violet"})
    assert "quartz violet" in results.results[0].text
    assert 400 < len(str(results)) <= 600


def test_short_passages_are_whole_and_leave_their_room_to_long_ones(kb):
    kb.add(["apple", "apple " * 900], ids=["short", "long"])
    results = SearchTool(kb, max_characters=2_000).run({"query": "apple"})
    texts = {result.id: result.text for result in results.results}
    assert texts["short"] == "apple" and len(texts["long"]) > 1_600


def test_text_search_works_on_vectors_that_no_model_here_made(kb):
    kb.add(["apple " * 900], vectors=[np.ones((2, 8))])
    results = SearchTool(kb, max_characters=500).run({"query": "apple", "mode": "text"})
    assert results.results[0].text.startswith("apple apple")


PIECES = st.tuples(st.text(min_size=1, max_size=4), st.integers(1, 300)).map(lambda p: p[0] * p[1])


@settings(max_examples=25)
@given(
    rows=st.lists(st.tuples(PIECES, PIECES), min_size=1, max_size=8), size=st.integers(500, 3000)
)
def test_the_answer_always_fits(tiny_model, rows, size):
    kb = Collection(model=tiny_model)
    kb.add([text for text, _ in rows], metadatas=[{"source": x, "note": x} for _, x in rows])
    results = SearchTool(kb, max_characters=size).run({"query": "apple", "k": 8})
    assert len(str(results)) <= size
    assert results.results
    assert (len(results.results) < len(rows)) == ("did not fit" in (results.message or ""))


def test_a_model_cannot_escape_the_apps_floor_by_changing_the_mode(shop):
    tool = SearchTool(shop, min_score=0.9)
    assert "mode" not in tool.arguments.model_json_schema()["properties"]
    with pytest.raises(ToolInputError, match="mode"):
        tool.run({"query": "walnut", "mode": "maxsim"})
