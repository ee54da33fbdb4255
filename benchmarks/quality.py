"""How well each model ranks with default settings, beside all-MiniLM-L6-v2 fused with BM25.

FOLDER holds test collections in BEIR's layout, under the names below. Tables are kept in the
benchmarks' cache, so a rerun is quick.

english     nDCG@10 on five English collections
rival       the same for the stack that many users have; it needs bm25s
languages   nDCG@10 on XQuAD in German, Russian and Chinese
threshold   what one `min_score` keeps and rejects, for three models
"""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import chosen_parts, report
from benchmarks.vector_cache import CACHE, CachingEncoder
from colplug import Collection
from colplug.encoding.checkpoint import DEFAULT_MODEL
from colplug.evaluation.beir import TestCollection, read_beir
from colplug.passages import RELEVANT_SCORE
from colplug.utils.arrays import Floats

ENGLISH = ("scifact", "squad-dev", "mixed", "vaswani", "wiki-50k")
LANGUAGES = ("xquad-de", "xquad-ru", "xquad-zh")
MODELS = {
    "default": DEFAULT_MODEL,
    "fast": "fast",
    "multilingual": "multilingual",
    "e5": "intfloat/e5-small-v2",
}
K = 10
FUSION_DEPTH = 100
RANK_CONSTANT = 60  # Of reciprocal rank fusion, as LangChain's EnsembleRetriever sets it.
THRESHOLD_QUERIES = 300


def load(folder: Path, name: str) -> TestCollection:
    """SQuAD keeps every tenth query, and wiki-50k its first 10,000 passages and 1,000 queries."""
    data = read_beir(folder / name)
    if name == "squad-dev":
        return dataclasses.replace(data, queries=dict(list(data.queries.items())[::10]))
    if name == "wiki-50k":
        passages = dict(itertools.islice(data.passages.items(), 10_000))
        queries = dict(itertools.islice(data.queries.items(), 1_000))
        return dataclasses.replace(data, passages=passages, queries=queries)
    return data


def table(data: TestCollection, model: str) -> Collection:
    """The collection's passages under one of `MODELS`, with default settings."""
    kb = Collection(CACHE / "quality" / data.name, model, model=CachingEncoder(MODELS[model]))
    kb.add(list(data.passages.values()), ids=list(data.passages))
    kb.optimize()
    return kb


def ndcg(kb: Collection, data: TestCollection, **options: Any) -> float:
    found = kb.search_many(data.queries.values(), K, **options)
    rankings = {
        key: [hit.id for hit in hits] for key, hits in zip(data.queries, found, strict=True)
    }
    return data.measure(rankings)["nDCG@10"]


def vector_bytes(kb: Collection, data: TestCollection) -> int:
    """On disk, with the centroid index, less what the same rows take with no vectors."""
    bare = Collection(CACHE / "quality" / data.name, "text")
    nothing = [np.zeros((0, 1), np.float32)] * len(data.passages)
    bare.add(list(data.passages.values()), ids=list(data.passages), vectors=nothing)
    bare.optimize()
    files = kb.internals.snapshot().table.backend.files()
    index = sum(size for name, size in files.items() if name.startswith("index-"))
    return kb.info().table_bytes - bare.info().table_bytes + index


def report_row(label: str, figures: dict[str, float]) -> None:
    report(label, **figures, mean=float(np.mean(list(figures.values()))))


def english(folder: Path) -> None:
    for model in ("default", "fast"):
        rows: dict[str, dict[str, float]] = {"hybrid": {}, "maxsim": {}, "text": {}, "bytes": {}}
        for name in ENGLISH:
            data = load(folder, name)
            with table(data, model) as kb:
                rows["hybrid"][name] = ndcg(kb, data)
                rows["maxsim"][name] = ndcg(kb, data, mode="maxsim")
                rows["text"][name] = ndcg(kb, data, mode="text")
                rows["bytes"][name] = vector_bytes(kb, data) / kb.info().vectors
        for label, figures in rows.items():
            report_row(f"{model}, {label}", figures)


def by_scores(dense: Floats, words: Floats) -> Floats:
    """An even mix, with each side scaled from 0 to 1 over its own best passages."""
    fused = np.zeros_like(dense)
    for scores in (dense, words):
        floor = np.sort(scores)[-FUSION_DEPTH:][0]
        fused += np.maximum(scores - floor, 0) / max(scores.max() - floor, 1e-9)
    return fused


def by_ranks(dense: Floats, words: Floats) -> Floats:
    fused = np.zeros_like(dense)
    for scores in (dense, words):
        best = np.argsort(-scores)[:FUSION_DEPTH]
        fused[best] += 1 / (RANK_CONSTANT + 1 + np.arange(len(best)))
    return fused


def rival(folder: Path) -> None:
    import bm25s
    import Stemmer

    from colplug.evaluation.rivals import Dense

    systems = {
        "MiniLM": lambda dense, _: dense,
        "bm25s": lambda _, words: words,
        "both, by scores": by_scores,
        "both, by ranks": by_ranks,
    }
    rows: dict[str, dict[str, float]] = {label: {} for label in systems}
    model = Dense("sentence-transformers/all-MiniLM-L6-v2")
    reading = {"stemmer": Stemmer.Stemmer("english"), "return_ids": False, "show_progress": False}
    for name in ENGLISH:
        data = load(folder, name)
        ids = list(data.passages)
        (CACHE / "quality" / name).mkdir(parents=True, exist_ok=True)
        model.index(data.passages, CACHE / "quality" / name)
        bm25 = bm25s.BM25()
        bm25.index(bm25s.tokenize(list(data.passages.values()), **reading), show_progress=False)
        rankings: dict[str, dict[str, list[str]]] = {label: {} for label in systems}
        for key, query in data.queries.items():
            dense = model.scores(query)
            words = bm25.get_scores(bm25s.tokenize(query, **reading)[0] or [""])
            for label, fuse in systems.items():
                rankings[label][key] = [ids[i] for i in np.argsort(-fuse(dense, words))[:K]]
        for label in systems:
            rows[label][name] = data.measure(rankings[label])["nDCG@10"]
    for label, figures in rows.items():
        report_row(label, figures)


def languages(folder: Path) -> None:
    for model in ("multilingual", "default"):
        figures = {}
        for name in LANGUAGES:
            data = load(folder, name)
            with table(data, model) as kb:
                figures[name] = ndcg(kb, data)
        report(model, **figures)


def threshold(folder: Path) -> None:
    """The share of questions with any hit: a collection's own, and those of each other one."""
    collections = [load(folder, name) for name in ENGLISH]
    questions = {}
    for data in collections:
        texts = list(data.queries.values())
        questions[data.name] = texts[:: 1 + len(texts) // (THRESHOLD_QUERIES + 1)]
    for model in ("default", "fast", "e5"):
        kept = {}
        rejected = {}
        for data in collections:
            with table(data, model) as kb:
                answered = {
                    name: np.mean(
                        [bool(hits) for hits in kb.search_many(texts, 1, min_score=RELEVANT_SCORE)]
                    )
                    for name, texts in questions.items()
                }
            kept[data.name] = float(answered.pop(data.name))
            rejected[data.name] = 1 - float(np.mean(list(answered.values())))
        report_row(f"{model}, own questions kept", kept)
        report_row(f"{model}, others' questions rejected", rejected)


if __name__ == "__main__":
    top, parts = chosen_parts(__doc__, english, rival, languages, threshold)
    for part in parts:
        part(top)
