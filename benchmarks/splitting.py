"""Retrieval quality for several passage sizes: python -m benchmarks.splitting FOLDER

FOLDER is a test collection whose passages were cut from longer texts, and whose ids are a text's
name, "-" and an offset in it. The texts are joined back and split anew.

A larger passage must not win just by being larger, so hits are read only until a fixed number of
characters is spent. A judgement names a passage, not the answer in it, so there are two measures:

- sentences: the share of judged passages whose key sentence was read whole. That is the sentence
  that shares the most rare words with the question.
- characters: the share of the judged passages' characters that were read.
"""

import argparse
import collections
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import report
from benchmarks.vector_cache import CachingEncoder
from colplug import Collection, Hit, split_text
from colplug.encoding.encoder import DEFAULT_MODEL
from colplug.evaluation.beir import TestCollection, read_beir

BUDGETS = (2_000, 4_000)
SETTINGS = ["1000/0", "400/0", "700/0", "1500/0", "1000/200"]
SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|\n|\Z)", re.DOTALL)


class Span(NamedTuple):
    name: str
    start: int
    stop: int


def span_of(passage_id: str, text: str) -> Span:
    name, _, offset = passage_id.rpartition("-")
    return Span(name, int(offset), int(offset) + len(text))


def joined_texts(data: TestCollection) -> dict[str, str]:
    """One missing character between two passages is taken for a space, and more for line breaks."""
    texts: dict[str, str] = collections.defaultdict(str)
    for span, text in sorted((span_of(key, text), text) for key, text in data.passages.items()):
        gap = span.start - len(texts[span.name])
        texts[span.name] += (" " if gap == 1 else "\n" * gap) + text
    return texts


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def targets(data: TestCollection) -> dict[str, list[tuple[Span, Span]]]:
    """For each query, every judged passage with its key sentence."""
    counts = collections.Counter(word for text in data.passages.values() for word in words(text))

    def target(query: str, passage_id: str) -> tuple[Span, Span]:
        def shared_rarity(sentence: re.Match[str]) -> float:
            shared = words(sentence[0]) & words(query)
            return math.fsum(math.log(len(data.passages) / max(counts[w], 1)) for w in shared)

        text = data.passages[passage_id]
        whole = span_of(passage_id, text)
        best = max(SENTENCE.finditer(text), key=shared_rarity)
        return whole, Span(whole.name, whole.start + best.start(), whole.start + best.end())

    return {
        key: [target(query, passage_id) for passage_id in data.judgements[key]]
        for key, query in data.queries.items()
    }


def share_read(target: Span, text: str, hits: list[Hit], budget: int) -> float:
    """The share of the target's characters, spaces apart, in the first `budget` of the hits."""
    unread = {i for i in range(target.start, target.stop) if not text[i].isspace()}
    total = len(unread)
    for hit in hits:
        length = min(len(hit.text), budget)
        budget -= length
        if hit.metadata["name"] == target.name:
            unread.difference_update(range(hit.metadata["start"], hit.metadata["start"] + length))
    return 1 - len(unread) / total


def indexed(texts: dict[str, str], size: int, overlap: int, model: str) -> Collection:
    passages = []
    metadatas = []
    for name, text in texts.items():
        start = -1
        earliest = 0
        for passage in split_text(text, chunk_size=size, chunk_overlap=overlap):
            start = text.index(passage.split("\n")[0], max(earliest, start + 1))
            earliest = start + len(passage) - overlap
            passages.append(passage)
            metadatas.append({"name": name, "start": start})
    kb = Collection(model=CachingEncoder(model))
    kb.add(passages, metadatas=metadatas)
    return kb


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--settings", nargs="+", default=SETTINGS, help="Each is SIZE/OVERLAP.")
    options = parser.parse_args()
    data = read_beir(options.folder)
    texts = joined_texts(data)
    wanted = targets(data)

    for setting in options.settings:
        size, overlap = map(int, setting.split("/"))
        kb = indexed(texts, size, overlap, options.model)
        rankings = kb.search_many(data.queries.values(), k=30)
        figures = {}
        for budget in BUDGETS:
            shares = np.array(
                [
                    [share_read(span, texts[span.name], hits, budget) for span in pair]
                    for key, hits in zip(data.queries, rankings, strict=True)
                    for pair in wanted[key]
                ]
            )
            figures[f"sentences_in_{budget}"] = float(np.mean(shares[:, 1] == 1))
            figures[f"characters_in_{budget}"] = float(np.mean(shares[:, 0]))
        report(setting, passages=kb.count(), vectors=kb.info().vectors, **figures)


if __name__ == "__main__":
    main()
