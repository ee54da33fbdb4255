"""BM25: its formula, whose statistics it uses, what it reads, and its saved files."""

import math
import random

import numpy as np
import pytest

from benchmarks.durability import WordHasher
from colplug import Collection, Passage
from colplug.filters import HIDDEN_KEYS
from colplug.lexical import bm25, lifecycle
from colplug.lexical.building import term_hashes
from colplug.storage.commits import Commits
from colplug.tool import SearchTool
from tests.fixtures.folders import contents

WORDS = "oak elm fir yew ash birch cedar larch".split()


def scores(kb, query):
    return {hit.id: hit.score for hit in kb.search(query, 999, mode="text")}


def by_the_formula(texts, query):
    rows = {key: text.split() for key, text in texts.items()}
    mean_length = np.mean([len(words) for words in rows.values()])
    idfs = {}
    for word in query.split():
        holders = sum(word in words for words in rows.values())
        idfs[word] = math.log(1 + (len(rows) - holders + 0.5) / (holders + 0.5))
    expected = {}
    for key, words in rows.items():
        damping = bm25.K1 * (1 - bm25.B + bm25.B * len(words) / mean_length)
        parts = (idf * words.count(w) / (words.count(w) + damping) for w, idf in idfs.items())
        if total := sum(parts):
            expected[key] = total / sum(idfs.values())
    return expected


@pytest.fixture
def saving_early(monkeypatch):
    monkeypatch.setattr(lifecycle, "UNSAVED_WORK", 200)


@pytest.mark.parametrize("seed", range(3))
def test_statistics_are_those_of_the_live_rows_in_the_scope(tmp_path, saving_early, seed):
    rng = random.Random(seed)
    kb = Collection(tmp_path, model=WordHasher())
    texts = {}
    for _ in range(8):
        keys = [f"{rng.choice('ab')}{n}" for n in rng.sample(range(30), 12)]
        new = {key: " ".join(rng.choices(WORDS, k=rng.randint(1, 9))) for key in keys}
        kb.add(new.values(), ids=new.keys(), metadatas=[{"tenant": key[0]} for key in new])
        texts |= new
        gone = rng.sample(sorted(texts), 3)
        kb.delete(gone)
        texts = {key: text for key, text in texts.items() if key not in gone}

        query = " ".join(rng.sample([*WORDS, "absent"], 3))
        own = {key: text for key, text in texts.items() if key[0] == "a"}
        for handle in (kb, Collection(tmp_path)):
            assert scores(handle, query) == pytest.approx(by_the_formula(texts, query), abs=1e-5)
            view = handle.scoped({"tenant": "a"})
            assert scores(view, query) == pytest.approx(by_the_formula(own, query), abs=1e-5)


@pytest.fixture
def saved(tmp_path, saving_early):
    kb = Collection(tmp_path, model=WordHasher())
    kb.add([*WORDS * 5, "quokka"], ids=[*map(str, range(40)), "secret"])
    assert list(tmp_path.rglob("bm25-*.npz"))
    return kb


def test_optimize_erases_a_deleted_word_from_the_saved_index(saved, tmp_path):
    def on_disk(word):
        return any(term_hashes([word]).tobytes() in data for data in contents(tmp_path).values())

    saved.delete(["secret"])
    assert on_disk("quokka")
    saved.optimize()
    assert on_disk("oak") and not on_disk("quokka")


def test_a_damaged_file_is_made_again(saved, tmp_path):
    expected = scores(saved, "quokka oak")
    for path in tmp_path.rglob("bm25-*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert scores(Collection(tmp_path), "quokka oak") == expected
    assert all(path.stat().st_size > 100 for path in tmp_path.rglob("bm25-*.npz"))


def test_a_hidden_value_cannot_be_guessed_by_its_words():
    kb = Collection(model=WordHasher())
    values = {"diagnosis": "diabetes", "file": "ann.txt", "path": "/ward/ann.txt"}
    header = "\n".join(f"{key}: {value}" for key, value in values.items())
    passage = Passage(
        text="feels well",
        encoded_text=f"{header}\n\nfeels well",
        metadata=values,
        extras={HIDDEN_KEYS: ["diagnosis", "file"]},
    )
    kb.add_passages([passage])
    tool = SearchTool(kb, mode="text")
    found = [word for word in ("diabetes", "ann", "well") if tool.run({"query": word}).results]
    assert found == ["ann", "well"]


def test_a_deletion_during_a_save_loses_only_that_row(tmp_path, saving_early, monkeypatch):
    kb, other = (Collection(tmp_path, model=WordHasher()) for _ in range(2))
    merge = lifecycle.merged

    def merge_then_delete(parts):
        monkeypatch.setattr(lifecycle, "merged", merge)
        with other.internals.backend.lock():
            Commits(other.internals.backend).delete(other.internals.snapshot().stamps[-1:])
        return merge(parts)

    monkeypatch.setattr(lifecycle, "merged", merge_then_delete)
    kb.add([*WORDS * 5, "quokka"])
    [file] = tmp_path.rglob("bm25-*.npz")
    with np.load(file) as arrays:
        assert len(arrays["stamps"]) == 40
        assert np.isin(term_hashes(["oak", "quokka"]), arrays["terms"]).tolist() == [True, False]
