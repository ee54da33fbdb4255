"""One id on different passages in a call is refused, as all but one of them would be lost."""

import tracemalloc

import numpy as np
import pytest

from benchmarks.durability import WordHasher, vectors_of
from colplug import Collection, Passage
from colplug.writing import batches

REFUSAL = "id 'a' is given to different passages"
FIRST = Passage(id="a", text="apple", metadata={"n": 1, "m": 2})
FILLER = [Passage(id=str(i), text="filler") for i in range(3)]
CHANGES = [
    {"text": "pear"},
    {"metadata": {"n": 2, "m": 2}},
    {"encoded_text": "Fruit: apple"},
    {"source": "file"},
    {"source_hash": "1"},
    {"extras": {"kind": "node"}},
]


@pytest.fixture
def kb(monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 1)  # Each passage is a commit of its own.
    return Collection(model=WordHasher())


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_any_difference_in_a_list_is_refused_before_a_write(kb, change):
    passages = [FIRST, *FILLER, FIRST.model_copy(update=change)]
    streamed_vectors = (vectors_of("apple") for _ in passages)
    for call in (
        lambda: kb.add_passages(passages),
        lambda: kb.add_passages(passages, vectors=streamed_vectors),
        lambda: batches.check_passages(passages),
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            call()
    assert kb.count() == 0


def test_different_vectors_make_different_passages(kb):
    with pytest.raises(ValueError, match=REFUSAL):
        kb.add(["x", "x"], ids=["a", "a"], vectors=[vectors_of("apple"), vectors_of("pear")])
    assert kb.count() == 0


def test_an_exact_repeat_is_one_passage(kb):
    reordered = FIRST.model_copy(update={"metadata": {"m": 2, "n": 1}})
    assert kb.add_passages([FIRST, reordered]) == ["a", "a"]
    assert kb.add_passages(iter([FIRST, reordered])) == ["a", "a"]
    vectors = vectors_of("apple")
    kb.add_passages([FIRST, FIRST], vectors=[vectors, np.asfortranarray(vectors, np.float64)])
    assert kb.find() == [FIRST]


def test_a_stream_is_checked_across_batches_and_keeps_the_first(kb):
    with pytest.raises(ValueError, match=REFUSAL):
        kb.add_passages(iter([FIRST, *FILLER, Passage(id="a", text="pear")]))
    assert kb.find() == [FIRST, *FILLER]


def test_checking_a_stream_does_not_keep_its_passages():
    passages = (Passage(id=str(i), text=f"{i:>20000}") for i in range(1_000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in batches.items_of(passages, None, None)) == 1_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000  # The texts take 20 MB.


@pytest.mark.parametrize("form", [dict, list])
@pytest.mark.parametrize(
    "pairs",
    [
        [("other", FILLER), ("one", [FIRST, Passage(id="a", text="pear")])],
        [("one", [FIRST]), ("other", FILLER), ("two", [FIRST])],
    ],
    ids=["within a source", "across sources"],
)
def test_replace_is_refused_before_a_write(kb, form, pairs):
    kb.replace({"one": [Passage(id="old", text="old")]})
    with pytest.raises(ValueError, match=REFUSAL):
        kb.replace(form(pairs))
    assert [passage.id for passage in kb.find()] == ["old"]


def test_a_stream_of_sources_cannot_take_an_earlier_ones_id(kb):
    with pytest.raises(ValueError, match=REFUSAL):
        kb.replace(iter([("one", [FIRST]), ("two", [FIRST])]))
    assert kb.sources() == {"one": (None, ["a"])}


def test_a_source_that_comes_again_is_replaced_again(kb):
    kb.replace([("one", [FIRST, *FILLER]), ("one", [Passage(id="a", text="pear")])])
    assert [passage.text for passage in kb.find()] == ["pear"]
