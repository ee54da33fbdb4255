"""The other indexes, behind one interface. docs/benchmarks.md says how to install them."""

import os
import pickle
import subprocess
import time
import weakref
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import IvfPq

from benchmarks.measure import Searcher
from colplug.utils.arrays import Array, offsets_of

PEER_PYTHON = os.environ.get("PEER_PYTHON")
"""The interpreter that has tachiom, maxsim-cpu and fast-plaid."""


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
            return [self._ids[i] for i in self._ask((query, k, settings)) if i < len(self._ids)]

        return search

    def _ask(self, call: object) -> Any:
        pickle.dump(call, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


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
