"""Reads a test collection in BEIR's layout, and scores rankings against its judgements."""

import csv
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from colplug.errors import require_extra
from colplug.ingest.text_files import read_records, read_text

logger = logging.getLogger(__name__)

DEPTH = 10  # Of the hits that are measured.


@dataclass(frozen=True)
class TestCollection:
    """Passages, queries, and which passages answer which queries."""

    name: str
    passages: dict[str, str]  # By id: the title, a space, and the text.
    queries: dict[str, str]  # Only those with judgements.
    judgements: dict[str, dict[str, int]]  # Query id to passage id to relevance.

    def measure(self, rankings: Mapping[str, Sequence[str]]) -> dict[str, float]:
        """The mean nDCG, recall and reciprocal rank of rankings: ids of passages, best first."""
        require_extra("ir_measures", "eval")
        import ir_measures

        run = {
            query: {passage: -float(rank) for rank, passage in enumerate(ranking)}
            for query, ranking in rankings.items()
        }
        measures = [kind @ DEPTH for kind in (ir_measures.nDCG, ir_measures.R, ir_measures.RR)]
        judgements = {query: self.judgements[query] for query in rankings}
        results = ir_measures.calc_aggregate(measures, judgements, run)
        return {str(measure): float(results[measure]) for measure in measures}


def read_beir(folder: Path, *, sample: int | None = None, split: str = "test") -> TestCollection:
    """Read `corpus.jsonl`, `queries.jsonl` (either may be gzipped) and `qrels/<split>.tsv`.

    With `sample`, keep that many queries: always the same ones.
    """
    judgements = _read_judgements(folder / "qrels" / f"{split}.tsv")
    passages = _read_texts(folder / "corpus.jsonl")
    queries = _read_texts(folder / "queries.jsonl")
    judged = [query for query in queries if query in judgements]
    if not judged:
        raise ValueError(f"No query in {folder} has a judgement in qrels/{split}.tsv.")
    wanted = {passage for query in judged for passage in judgements[query]}
    absent = wanted - passages.keys()
    if absent == wanted:
        raise ValueError(f"No passage in {folder} has a judgement in qrels/{split}.tsv.")
    if absent:
        logger.warning("The corpus lacks %d judged passages, such as %r.", len(absent), min(absent))
    if sample is not None and sample < len(judged):
        judged = random.Random(0).sample(judged, sample)
    return TestCollection(
        folder.resolve().name, passages, {q: queries[q] for q in judged}, judgements
    )


def _located(path: Path) -> Path:
    """The file itself, or else its gzipped form."""
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.exists():
            return candidate
    raise FileNotFoundError(
        f"{path} is missing. A test collection needs corpus.jsonl, queries.jsonl and a .tsv file "
        "of judgements in qrels/."
    )


def _read_texts(path: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    path = _located(path)
    for number, record in read_records(path):
        key = record.get("_id", record.get("id"))
        body = record.get("text")
        if key is None or not isinstance(body, str):
            raise ValueError(f'{path}, line {number}: expected "_id" and "text".')
        text = f"{record.get('title') or ''} {body}".strip()
        if texts.setdefault(str(key).strip(), text) != text:
            raise ValueError(f"{path}, line {number}: the id {key!r} is used twice.")
    return texts


def _read_judgements(path: Path) -> dict[str, dict[str, int]]:
    judgements: dict[str, dict[str, int]] = {}
    path = _located(path)
    lines = read_text(path).split("\n")
    for number, row in enumerate(csv.reader(lines, delimiter="\t"), 1):
        cells = [cell.strip() for cell in row if cell.strip()]
        try:
            query, passage, relevance = cells
            judgements.setdefault(query, {})[passage] = int(float(relevance))
        except ValueError, OverflowError:
            is_header = not judgements and len(cells) == 3
            if cells and not is_header:
                raise ValueError(
                    f"{path}, line {number}: expected a query id, a passage id and a relevance, "
                    "separated by tabs."
                ) from None
    return {query: judged for query, judged in judgements.items() if judged}
