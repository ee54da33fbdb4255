"""The select stage: `min_score`, `per_source` and MMR."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colplug import Collection, Passage
from tests.vectors import corpus, unit


def ids(hits):
    return [hit.id for hit in hits]


@pytest.mark.parametrize("cone", [0, 3, 10])
def test_mmr_passes_over_near_copies(cone):
    first, second = (unit(each + cone * np.eye(64)[0]) for each in corpus(2)[0])
    kb = Collection()
    kb.add([""] * 4, ids=list("0123"), vectors=[first, first, first, second])
    query = np.concatenate([first[:6], second[:4]])
    assert ids(kb.search_mmr(query, 2, lambda_mult=1)) == ["0", "1"]
    assert ids(kb.search_mmr(query, 2)) == ["0", "3"]


def test_mmr_chooses_as_plain_numpy_does():
    passages, queries = corpus(200)
    kb = Collection(storage="float16")
    kb.add([""] * 200, ids=map(str, range(200)), vectors=passages)
    for query in queries[:3]:
        hits = kb.search(query, 60)
        vectors = [passages[int(hit.id)] for hit in hits]
        scores = np.array([hit.score for hit in hits])
        relevance = 1 - 0.5 * (scores[0] - scores) / np.ptp(scores)
        chosen, likeness = [0], 0
        while len(chosen) < 12:
            last = vectors[chosen[-1]]
            count = min(len(last), 32)
            sample = last[np.arange(count) * len(last) // count]
            alike = np.array([(sample @ each.T).max(1).mean() for each in vectors])
            likeness = np.maximum(likeness, (alike - alike.min()) / np.ptp(alike))
            worth = 0.3 * relevance - 0.7 * likeness
            worth[chosen] = -np.inf
            chosen.append(worth.argmax())
        found = kb.search_mmr(query, 12, fetch_k=60, lambda_mult=0.3)
        assert ids(found) == [hits[i].id for i in chosen]


@pytest.mark.parametrize("model", [None, "intfloat/e5-small-v2"])
@pytest.mark.parametrize("mode", [None, "maxsim", "text"])
def test_mmr_diversifies_in_every_mode(model, mode):
    pytest.importorskip("torch")  # scripts/platforms does without it.
    kb = Collection(model=model)
    kb.add([f"Battery care: charge the battery indoors{'!' * i}" for i in range(5)])
    kb.add(["A worn battery is replaced for free."], ids=["other"])
    kb.add([f"The shop opens at {hour} on weekdays." for hour in range(12)])
    hits = kb.search_mmr("battery care indoors", 2, fetch_k=6, mode=mode)
    assert ids(hits)[1] == "other"


@pytest.mark.parametrize("mode", [None, "maxsim", "text"])
def test_min_score_keeps_just_the_hits_that_reach_it(mode, colbert):
    kb = Collection(model=colbert)
    kb.add(["apple tiger river", "apple tiger walnut forest", "apple delta", "zebra"])
    hits = kb.search("apple tiger river", mode=mode)
    assert kb.search("apple tiger river", mode=mode, min_score=hits[1].score) == hits[:2]
    assert kb.search_mmr("apple tiger river", mode=mode, min_score=hits[0].score) == hits[:1]
    assert kb.search("apple tiger river", mode=mode, min_score=1.1) == []


@pytest.mark.parametrize("option", [{"min_score": float("nan")}, {"per_source": 0}])
def test_a_bad_option_is_named(kb, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kb.search("apple", **option)


def test_an_unknown_option_is_named(kb):
    with pytest.raises(TypeError, match=r"no option 'threshold'.*min_score"):
        kb.search("apple", threshold=0.5)


def document_of(passage):
    return passage.source or repr(passage.metadata.get("source") or passage.id)


@pytest.fixture(scope="module")
def library():
    """One document has most of the passages. Sources are given in each way that there is."""
    vectors, queries = corpus(1_200)
    origins = [
        {"source": "manual", "metadata": {"source": "small"}},
        *({"source": f"own {i}"} for i in range(3)),
        *({"metadata": {"source": source}} for source in ("a.md", "b.md", 7, ["c", "d"])),
    ]
    passages = [
        Passage(id=str(i), text="", **({} if i < 2 else origins[i % 8] if i < 200 else origins[0]))
        for i in range(len(vectors))
    ]
    kb = Collection()
    kb.add_passages(passages, vectors=vectors)
    return kb, queries


@settings(max_examples=30)
@given(query=st.integers(0, 39), k=st.integers(1, 30), cap=st.integers(1, 3))
def test_per_source_gives_the_best_k_within_the_cap(library, query, k, cap):
    kb, queries = library
    counts = collections.Counter()
    expected = []
    for hit in kb.search(queries[query], 1_200):
        counts[document_of(hit)] += 1
        expected += [hit.id] * (counts[document_of(hit)] <= cap)
    assert ids(kb.search(queries[query], k, per_source=cap, exact=True)) == expected[:k]
    for hits in (
        kb.search(queries[query], k, per_source=cap),
        kb.search_mmr(queries[query], k, per_source=cap),
    ):
        assert len(hits) == len(expected[:k])
        assert max(collections.Counter(map(document_of, hits)).values()) <= cap


def test_per_source_counts_a_files_pages_together_and_empty_cells_apart(kb):
    pages = [
        Passage(text="apple", source=f"page {i}", metadata={"file_path": "m.pdf"})
        for i in range(40)
    ]
    kb.add_passages(pages)
    kb.add(["apple tiger"] * 3, metadatas=[{"source": float("nan")}] * 3)
    hits = kb.search("apple", 9, per_source=1)
    assert [hit.text for hit in hits] == ["apple", *["apple tiger"] * 3]
    assert kb.catalog().names() == ["m.pdf"]
