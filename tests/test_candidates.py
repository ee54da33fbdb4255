"""Candidate generation against `colplug.scoring`, its oracle in plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colplug import Collection, scoring
from colplug.index.budget import SearchBudget
from colplug.index.candidates import NO_BM25, IndexedPassages, ScoringCentroids, find_candidates
from colplug.index.kmeans import QuantizedRows
from colplug.index.merging import merge_alike
from colplug.index.postings import InvertedLists
from colplug.index.shortlist import choose_shortlist, signatures_of
from colplug.index.top import highest
from colplug.quantization import maxsim
from colplug.quantization.codec import Codec
from colplug.utils.arrays import offsets_of
from tests.vectors import corpus, unit

CODEC = Codec("float16", 64, ())


def budget(**changes):
    usual = SearchBudget.for_query(5, effort=1, matching=400, passages=400, mean_length=40)
    return usual._replace(**{"min_rescored": 10} | changes)


def indexed(entries, offsets, means):
    return IndexedPassages(entries, offsets, *means, signatures_of(means.rows))


@pytest.mark.parametrize("tokens", [3, 32, 75])
@pytest.mark.parametrize("with_bm25", [False, True])
@pytest.mark.parametrize(("inverted", "cores"), [(False, 1), (True, 1), (True, 3)])
def test_candidates_are_the_best_estimates(tokens, with_bm25, inverted, cores):
    rng = np.random.default_rng(tokens)
    centroids, means = (QuantizedRows.of(0.7 * unit(rng.normal(size=(n, 64)))) for n in (512, 400))
    own = [rng.choice(512, rng.integers(20, 60), replace=False) for _ in range(400)]
    entries = np.concatenate(own).astype(np.uint16)
    offsets = offsets_of(list(map(len, own)))
    query = maxsim.prepare(unit(rng.normal(size=(tokens, 64))), CODEC)
    mask = rng.random(400) < 0.8
    bm25_part = (rng.random(400) ** 30).astype(np.float32) * with_bm25
    slots, estimates, _ = find_candidates(
        query,
        ScoringCentroids(*centroids, 0.71),
        indexed(entries, offsets, means),
        InvertedLists.empty(512).extended(entries, offsets[:351]) if inverted else None,
        mask,
        bm25_part if with_bm25 else NO_BM25,
        budget(candidates=50, cores=cores, postings_per_token=360, max_scored_by_centroids=100),
    )
    index = map(scoring.IndexEntry, means.vectors(), map(centroids.vectors, own), strict=True)
    expected = bm25_part + [
        scoring.estimate(query.vectors[:tokens], entry) / tokens for entry in index
    ]
    assert estimates == pytest.approx(expected[slots], abs=0.003)
    assert len(set(slots)) == 50
    assert mask[slots].all()
    assert set(np.argsort(-np.where(mask, expected, -9))[:30]) <= set(slots)


def test_passages_that_get_no_vote_are_scanned_if_too_few_do():
    rng = np.random.default_rng(0)
    vector = unit(rng.normal(size=(1, 64)))
    likeness = np.repeat([1, 0.2, 0.1], [1, 1, 30])[:, None]
    centroids = QuantizedRows.of((likeness * vector).astype(np.float32))
    means = QuantizedRows.of(1e-6 * unit(rng.normal(size=(6_000, 64))))
    entries = np.repeat([0, 1, 2], [5_900, 50, 50]).astype(np.uint16)
    offsets = np.arange(6_001)
    shortlist = find_candidates(
        maxsim.prepare(vector, CODEC),
        ScoringCentroids(*centroids, 1.0),
        indexed(entries, offsets, means),
        InvertedLists.empty(32).extended(entries, offsets[:5_951]),
        entries > 0,
        NO_BM25,
        budget(candidates=20, postings_per_token=1_800),
    )
    assert entries[shortlist.slots].tolist() == [1] * 20


def test_copies_have_a_quota_of_their_own():
    rng = np.random.default_rng(0)
    footer = unit(rng.normal(size=(1, 128)))
    copies = unit(footer + 0.1 * unit(rng.normal(size=(500, 128))))
    means = QuantizedRows.of(np.concatenate([copies, unit(rng.normal(size=(100, 128)))]))
    estimates = np.linspace(1, 0, 600, dtype=np.float32)
    signatures = signatures_of(means.rows)
    shortlist = choose_shortlist(np.arange(600), estimates, signatures, 128, budget(candidates=30))
    assert shortlist.slots[:10].tolist() == [0, *range(500, 509)]
    assert shortlist.slots[shortlist.is_original].tolist() == [0, *range(500, 529)]
    assert shortlist.slots[~shortlist.is_original].tolist() == list(range(1, 31))


@given(st.lists(st.sampled_from([0, 1e-9, 0.5, 1]) | st.floats(0, 1, width=32)), st.integers(1, 9))
def test_the_highest_scores_are_those_of_a_stable_sort(values, count):
    scores = np.array(values, np.float32)
    mask = np.arange(len(scores)) % 5 != 0
    expected = [i for i in np.argsort(-scores, kind="stable") if mask[i] and scores[i] > 0]
    assert sorted(highest(scores, mask, count)) == sorted(expected[:count])


def test_a_search_finds_what_the_plain_numpy_one_does():
    passages, queries = corpus(700)
    rng = np.random.default_rng(0)
    residuals = np.concatenate([passage - passage.mean(0) for passage in passages])
    centroids = rng.choice(residuals, 300)
    index = [scoring.index_entry(passage, centroids) for passage in passages]
    kb = Collection(storage="float16")
    kb.add([""] * len(passages), ids=map(str, range(len(passages))), vectors=passages)
    assert kb.info().vectors > 30_000  # Enough for the index to be used.
    for query in queries[:10]:
        expected = scoring.search(query, passages, index, k=3, candidates=350)
        hits = kb.search(query, 3)
        assert [int(hit.id) for hit in hits] == [position for position, _ in expected]
        assert [hit.score for hit in hits] == pytest.approx([s for _, s in expected], abs=1e-3)


@pytest.mark.parametrize("cone", [0, 3])
@pytest.mark.parametrize(
    ("words", "tokens", "expected"),
    [(5, 12, 12), (5, 32, 16), (16, 32, 16), (32, 32, 32), (24, 37, 32), (5, 65, 65)],
)
def test_only_vectors_that_echo_each_other_are_merged(words, tokens, expected, cone):
    rng = np.random.default_rng(0)
    axis = cone * np.eye(64)[0]
    echoes = np.resize(unit(rng.normal(size=(words, 64))), (tokens, 64))
    query = unit(echoes + axis + 0.05 * unit(rng.normal(size=echoes.shape))).astype(np.float32)
    passage = unit(unit(rng.normal(size=(40, 64))) + axis)
    merged = merge_alike(query)
    assert len(merged) == expected
    assert merged.mean(0) == pytest.approx(query.mean(0), abs=1e-6)
    score, whole = ((vectors @ passage.T).max(1).mean() for vectors in (merged, query))
    assert score == pytest.approx(whole, abs=0.003)
