"""The read and describe tools. Passages come with vectors, so no model is loaded."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colplug import Collection, Passage
from colplug.tool import HIDDEN_KEYS, SearchTool, ToolInputError, all_tools


def add(kb, passages):
    kb.add_passages(passages, vectors=[[[1.0, 0.0]]] * len(passages))
    return kb


def tools(kb, size=8_000):
    _, read, describe = all_tools(SearchTool(kb, max_characters=size))
    return read, describe


def parts(tool, **arguments):
    """Every part of an answer, as a model gets it by following the cursor."""
    answers, cursors = [], set()
    while True:
        answer = tool.run(arguments)
        assert len(str(answer)) <= tool.max_characters
        answers.append(answer)
        if answer.cursor is None:
            return answers
        assert answer.cursor not in cursors
        cursors.add(answer.cursor)
        arguments["cursor"] = answer.cursor


def ids(tool, **arguments):
    return [part.id for answer in parts(tool, **arguments) for part in answer.passages]


def manual(position):
    metadata = {"source": "docs/manual.pdf", "title": "Manual", "page": 1 + position // 2}
    return Passage(
        id=f"m{position}",
        text=f"Step {position}.",
        metadata=metadata | {"tenant": "one"},
        source="file:///docs/manual.pdf",
        extras={"position": position},
    )


def note(key, source, **metadata):
    return Passage(id=key, text=key, metadata={"source": source, "tenant": "one", **metadata})


@pytest.fixture(scope="module")
def library():
    """The manual's passages are written out of order, and between those of other documents."""
    passages = [
        *map(manual, (3, 0, 5)),
        note("n0", "a/notes.md"),
        note("private", "a/notes.md", tenant="two", diary=True),
        *map(manual, (4, 1, 2)),
        note("n1", "a/notes.md"),
        note("b0", "b/notes.md", page=0),
        note("b1", "b/notes.md", page=1),
        note("foreign", "c/other.md", tenant="two"),
        Passage(id="0", text="Alone.", metadata={"tenant": "one"}),
        Passage(id="loose", text="Also alone.", metadata={"tenant": "one"}),
    ]
    return add(Collection(), passages).scoped({"tenant": "one"})


def test_a_passage_comes_whole_with_its_citation(library):
    read, _ = tools(library)
    metadata = {"page": 2, "title": "Manual", "tenant": "one"}
    assert json.loads(str(read.run({"id": "m2"}))) == {
        "passages": [
            {"id": "m2", "source": "docs/manual.pdf", "metadata": metadata, "text": "Step 2."}
        ]
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"id": "m2", "around": 1}, "m1 m2 m3"),
        ({"id": "m0", "around": "2"}, "m0 m1 m2"),
        ({"id": "n0", "around": 9}, "n0 n1"),
        ({"id": 0, "around": 9}, "0"),
        ({"id": "m0", "page": 3}, "m4 m5"),
        ({"source": "docs/manual.pdf"}, "m0 m1 m2 m3 m4 m5"),
        ({"source": "manual.pdf", "page": "2"}, "m2 m3"),
        ({"source": "…anual.pdf", "page": 1}, "m0 m1"),
        ({"source": "a/notes.md"}, "n0 n1"),
        ({"source": "b/notes.md", "page": 0}, "b0"),
        ({"source": "a/notes.md", "id": "", "around": 0, "page": 0, "cursor": ""}, "n0 n1"),
        ({"source": "", "id": "m2", "around": 0, "page": 0, "cursor": " "}, "m2"),
    ],
)
def test_what_is_read(library, arguments, expected):
    assert ids(tools(library)[0], **arguments) == expected.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give an id or a source"),
        ({"id": "private"}, "no passage has it"),
        ({"id": "x" * 5_000}, "limit is"),
        ({"source": "c/other.md"}, "no document has it"),
        ({"source": "notes.md"}, "several documents.*a/notes.md, b/notes.md"),
        ({"source": "manual.pdf", "around": 1}, "around needs an id"),
        ({"source": "manual.pdf", "page": 9}, "from 1 to 3"),
        ({"source": "a/notes.md", "page": 2}, "no page numbers"),
        ({"id": "m0", "cursor": "next"}, "copy it from the last answer"),
        ({"id": "m0", "cursor": "5:0"}, "past the end"),
        ({"id": "m0", "x" * 900: 1}, "xxx"),
    ],
)
def test_a_bad_read_gets_a_message_to_act_on(library, arguments, cause):
    with pytest.raises(ToolInputError, match=cause) as refusal:
        tools(library, 500)[0].run(arguments)
    assert len(str(refusal.value)) <= 500


def test_llamaindexs_pages_read_as_one_file():
    pages = [
        Passage(
            id=key,
            text=key,
            source=f"part {page}",
            metadata={"file_name": "a.pdf", "page_label": page},
        )
        for key, page in (("p", "1"), ("q", "2"), ("r", "2"))
    ]
    read, _ = tools(add(Collection(), pages))
    assert ids(read, source="a.pdf") == ["p", "q", "r"]
    assert ids(read, source="a.pdf", page=2) == ["q", "r"]


def test_describe_lists_the_documents_and_keys_within_the_scope(library):
    _, describe = tools(library)
    answer = json.loads(str(describe.run({})))
    assert (answer["passage_count"], answer["document_count"]) == (12, 3)
    assert answer["documents"] == [
        {"source": "docs/manual.pdf", "title": "Manual", "passages": 6, "last_page": 3},
        {"source": "a/notes.md", "passages": 2},
        {"source": "b/notes.md", "passages": 2, "last_page": 1},
    ]
    keys = {entry["key"]: (entry["passages"], sorted(entry["samples"])) for entry in answer["keys"]}
    assert keys == {
        "tenant": (12, ["one"]),
        "source": (10, ["a/notes.md", "b/notes.md", "docs/manual.pdf"]),
        "page": (8, [0, 1, 2, 3]),
        "title": (6, ["Manual"]),
    }
    named = describe.run({"source": "NOTES"}).documents
    assert [document.source for document in named] == ["a/notes.md", "b/notes.md"]
    assert describe.run({"source": "other"}).documents == []


def test_both_follow_writes_and_deletions(kb):
    read, describe = tools(kb)
    assert describe.run({}).passage_count == 0
    add(kb, [note("n0", "a.md"), note("n1", "a.md", draft=True)])
    assert ids(read, source="a.md") == ["n0", "n1"]
    kb.delete(["n1"])
    add(Collection(kb.uri), [note("n2", "a.md"), note("b0", "b.md")])
    assert ids(read, source="a.md") == ["n0", "n2"]
    answer = describe.run({})
    assert [(each.source, each.passages) for each in answer.documents] == [("a.md", 2), ("b.md", 1)]
    assert [entry.key for entry in answer.keys] == ["source", "tenant"]


def test_a_rare_key_has_a_sample():
    passages = [note(f"n{i}", "a.md") for i in range(3_000)]
    passages[2_345] = note("rare", "a.md", recall="brakes")
    assert tools(add(Collection(), passages))[1].run({}).keys[-1].samples == ["brakes"]


def test_hidden_keys_change_no_answer():
    hidden = {"source": "plan.md", "title": "Merger", "page": 7, "pay": 41}

    def answers(metadata):
        extras = {HIDDEN_KEYS: list(hidden)}
        passages = [
            Passage(id=key, text=key, metadata={"file_name": "a.txt", **metadata}, extras=extras)
            for key in "pq"
        ]
        read, describe = tools(add(Collection(), passages))
        for tool, arguments in (
            (describe, {}),
            (describe, {"source": "plan"}),
            (read, {"id": "p", "around": 1}),
            (read, {"source": "a.txt"}),
            (read, {"source": "plan.md"}),
            (read, {"source": "a.txt", "page": 7}),
        ):
            try:
                yield str(tool.run(arguments))
            except ToolInputError as error:
                yield str(error)

    assert list(answers(hidden)) == list(answers({}))


CHARACTERS = st.characters(codec="utf-8", exclude_characters="…") | st.sampled_from('"\\\n\x01 ')
PIECES = st.builds(str.__mul__, st.text(CHARACTERS, min_size=1, max_size=4), st.integers(1, 300))
SIZES = st.sampled_from([500, 501, 900, 3_000])


@settings(max_examples=25)
@given(texts=st.lists(PIECES | st.just(""), min_size=1, max_size=5), name=PIECES, size=SIZES)
def test_a_document_comes_whole_in_parts_that_fit(texts, name, size):
    location = dict.fromkeys(["page", "page_label", "line", "slide", "sheet", "heading"], name)
    passages = [
        Passage(id=f"{name}{i}", text=text, metadata={"source": f"/{name}", **location})
        for i, text in enumerate(texts)
    ]
    read, _ = tools(add(Collection(), passages), size)
    shown = [part.text for answer in parts(read, source=f"/{name}") for part in answer.passages]
    assert "".join(shown).replace("…", "") == "".join(texts)


@settings(max_examples=25)
@given(values=st.lists(PIECES, min_size=1, max_size=12), size=SIZES)
def test_every_key_and_document_is_described_in_parts_that_fit(values, size):
    passages = [
        Passage(
            text="x", metadata={"source": f"{value}/{i}", "title": value, f"{value}/{i}": [value]}
        )
        for i, value in enumerate(values)
    ]
    answers = parts(tools(add(Collection(), passages), size)[1])
    numbers = [each.source.rpartition("/")[2] for answer in answers for each in answer.documents]
    assert numbers == [str(i) for i in range(len(values))]
    assert sum(len(answer.keys) for answer in answers) == len(values) + 2
