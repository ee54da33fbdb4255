"""Runs each way of searching on one test collection, and measures quality, latency and size."""

import itertools
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from tqdm import tqdm

from colplug.collection import Collection
from colplug.encoding.resolver import Model
from colplug.errors import require_extra, require_torch
from colplug.evaluation.beir import TestCollection
from colplug.passages import Mode, Passage
from colplug.settings import Storage

logger = logging.getLogger(__name__)

K = 10
_OURS = {"colplug": "eval"}  # The extras of the passages that an evaluation may replace.
_WARM_UP = 10


class Options(NamedTuple):
    """The table to evaluate, and the other systems to compare it with."""

    uri: Path | None = None  # Keeps the vectors. Without it they go in a temporary folder.
    name: str = "eval"
    model: Model | None = None
    storage: Storage | None = None
    pool_factor: float | None = None
    dense: str | None = None
    reranker: str | None = None
    depth: int = 50


class System(BaseModel):
    """One way of searching, as measured."""

    name: str
    measures: dict[str, float]
    median_ms: float
    """From one query's text to its ranking, encoding included."""
    p95_ms: float
    size_bytes: int
    """The text, and all that this system stores to search it. Models' weights are not counted."""


class Comparison(BaseModel):
    """Every system's results on one test collection."""

    name: str
    passages: int
    queries: int
    systems: list[System]


def compare(data: TestCollection, options: Options) -> Comparison:
    """Index the passages, and run each system on every query."""
    require_extra("ir_measures", "eval")
    if options.reranker and not options.dense:
        raise ValueError("A reranker needs a single-vector model to rerank. Name one with --dense.")
    rival = None
    if options.dense:  # Loaded first, so that a misspelt name does not wait for the encoding.
        require_torch("Comparing with another model")
        from colplug.evaluation.rivals import Dense

        rival = Dense(options.dense, options.reranker)
    with tempfile.TemporaryDirectory(prefix="colplug-") as scratch:
        folder = options.uri.expanduser() if options.uri else Path(scratch, "vectors")
        size = _fill(data, folder, options)
        # A new handle has a new encoder, which remembers none of the other mode's queries.
        systems = [
            _run_mode(data, Collection(folder, options.name, model=options.model), mode, size)
            for mode in ("maxsim", "hybrid")
        ]
        plain = Collection(scratch, "text")  # BM25 is not charged for vectors.
        nothing = [np.zeros((0, 1), np.float32)] * len(data.passages)
        plain.add(data.passages.values(), ids=data.passages.keys(), vectors=nothing)
        systems.append(_run_mode(data, plain, "text", _size(plain)))
        if rival and options.dense:
            size = rival.index(data.passages, folder)
            systems.append(_run(data, _short(options.dense), lambda q: rival.search(q, K), size))
        if rival and options.reranker:
            name = f"{systems[-1].name} + {_short(options.reranker)}, top {options.depth}"
            systems.append(_run(data, name, lambda q: rival.rerank(q, K, options.depth), size))
    counts = {"passages": len(data.passages), "queries": len(data.queries)}
    return Comparison(name=data.name, systems=systems, **counts)


def _fill(data: TestCollection, folder: Path, options: Options) -> int:
    """Make the table hold the test's passages and no others. Returns its size."""
    with Collection(
        folder,
        options.name,
        model=options.model,
        storage=options.storage,
        pool_factor=options.pool_factor,
    ) as kb:
        stored = kb.find()
        stale = [p for p in stored if data.passages.get(p.id) != p.text_to_encode]
        if any(passage.extras != _OURS for passage in stale):
            raise ValueError(
                f"{kb} holds other passages than the test's. Choose another --uri or --name."
            )
        ready = {passage.id for passage in stored} - {passage.id for passage in stale}
        if new := [key for key in data.passages if key not in ready]:
            logger.info("Encoding %d passages with %s.", len(new), kb.settings.model)
            kb.add_passages([Passage(id=key, text=data.passages[key], extras=_OURS) for key in new])
        kb.delete([passage.id for passage in stale if passage.id not in data.passages])
        return _size(kb)


def _size(kb: Collection) -> int:
    kb.optimize()
    info = kb.info()
    return info.table_bytes + info.index_bytes


def _run_mode(data: TestCollection, kb: Collection, mode: Mode, size: int) -> System:
    label = {"maxsim": "MaxSim", "hybrid": "hybrid", "text": "BM25"}[mode]
    with kb:
        return _run(data, label, lambda q: [hit.id for hit in kb.search(q, K, mode=mode)], size)


def _run(data: TestCollection, name: str, search: Callable[[str], list[str]], size: int) -> System:
    logger.info("Searching with %s.", name)
    texts = dict.fromkeys(data.queries.values())  # Asked twice, a query would not be encoded.
    for passage in itertools.islice(data.passages.values(), _WARM_UP):
        if (warm_up := f"about {passage[:60]}") not in texts:
            search(warm_up)
    rankings = {}
    times = []
    for text in tqdm(texts, unit=" queries", delay=2, leave=False, disable=None):
        start = time.perf_counter()
        rankings[text] = search(text)
        times.append(1_000 * (time.perf_counter() - start))
    measures = data.measure({key: rankings[text] for key, text in data.queries.items()})
    median, high = np.percentile(times, [50, 95]).tolist()
    return System(name=name, measures=measures, median_ms=median, p95_ms=high, size_bytes=size)


def _short(model: str) -> str:
    return Path(model).name
