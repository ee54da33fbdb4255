"""The other indexes, behind one interface. docs/benchmarks.md says how to install them."""

import hashlib
import os
import pickle
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import IvfPq

from benchmarks.corpus import Corpus, token_ids
from benchmarks.measure import Searcher, report
from benchmarks.vector_cache import CACHE
from colplug import Encoder
from colplug.utils.arrays import Array, offsets_of

PEER_PYTHON = os.environ.get("PEER_PYTHON")
"""The interpreter that has tachiom, txtai, maxsim-cpu and fast-plaid."""

_LEMUR_EXAMPLES = 800
_EXAMPLE_WORDS = 20  # With its markers, that about fills a query's 32 tokens.


class ProcessIndex:
    """One of `peer_process`'s indexes. It holds no text, so its searches return only ids."""

    def __init__(self, kind: str, ids: list[str], *arguments: Any) -> None:
        if PEER_PYTHON is None:
            raise SystemExit(f"{kind} needs PEER_PYTHON: see docs/benchmarks.md.")
        self._ids = ids
        program = [PEER_PYTHON, "-I", str(Path(__file__).with_name("peer_process.py"))]
        self.process = subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self.process.communicate)
        self.build_seconds: float = self._ask((kind, arguments))

    def searcher(self, k: int = 10, **settings: Any) -> Searcher:
        def search(query: Array) -> list[str]:
            found = self.call("search", query, k, **settings)
            return [self._ids[i] for i in found if i < len(self._ids)]

        return search

    def call(self, method: str | None, *arguments: Any, **settings: Any) -> Any:
        """Call one of the index's methods. With None, this is only the round trip."""
        return self._ask((method, arguments, settings))

    def _ask(self, call: object) -> Any:
        pickle.dump(call, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


def tachiom(corpus: Corpus) -> ProcessIndex:
    """tachiom's index of a corpus. It is built once, and kept in the cache."""
    folder = _saved("Tachiom", corpus, "", lambda: [token_ids(corpus.texts)])
    return ProcessIndex("SavedTachiom", corpus.ids, str(folder))


def lemur(corpus: Corpus, **training: int) -> ProcessIndex:
    """LEMUR's index of a corpus, trained with these arguments of txtai's. It is kept in the cache.

    As in txtai, it learns from the beginnings of passages, encoded as queries.
    """

    def arguments() -> list[Any]:
        some = corpus.texts[:: max(len(corpus.texts) // _LEMUR_EXAMPLES, 1)]
        beginnings = [" ".join(text.split()[:_EXAMPLE_WORDS]) for text in some]
        return [Encoder().encode_queries(beginnings), training]

    folder = _saved("Lemur", corpus, repr(sorted(training.items())), arguments)
    return ProcessIndex("SavedLemur", corpus.ids, str(folder), corpus.passages)


def _saved(kind: str, corpus: Corpus, settings: str, arguments: Callable[[], list[Any]]) -> Path:
    """The folder of a peer's index. If there is none yet, it is built, and its time reported."""
    digest = hashlib.sha256(settings.encode() + np.concatenate(corpus.passages[::50]).tobytes())
    digest.update(repr([len(vectors) for vectors in corpus.passages]).encode())
    folder = CACHE / f"{kind.lower()}-{digest.hexdigest()[:24]}"
    if not folder.exists():
        index = ProcessIndex(kind, corpus.ids, corpus.passages, *arguments())
        report(f"{kind}, from vectors to searchable", seconds=index.build_seconds)
        unfinished = tempfile.mkdtemp(dir=CACHE)
        index.call("save", unfinished)
        Path(unfinished).rename(folder)
    return folder


class LanceIndex:
    """LanceDB's own multi-vector column and IVF_PQ index."""

    def __init__(self, folder: Path, ids: list[str], passages: list[Array]) -> None:
        start = time.perf_counter()
        flat = np.concatenate(passages, dtype=np.float16)
        vectors = pa.ListArray.from_arrays(
            offsets_of([len(each) for each in passages]),
            pa.FixedSizeListArray.from_arrays(flat.ravel(), flat.shape[1]),
        )
        data = pa.table({"id": ids, "vector": vectors})
        self._table = lancedb.connect(folder).create_table("peer", data)
        self._table.create_index("vector", config=IvfPq(distance_type="cosine"))
        self.build_seconds = time.perf_counter() - start

    def searcher(self, refine_factor: int | None) -> Searcher:
        def search(query: Array) -> list[str]:
            request = self._table.search(query).select(["id", "_distance"]).limit(10)
            if refine_factor:
                request = request.refine_factor(refine_factor)
            return request.to_arrow()["id"].to_pylist()

        return search
