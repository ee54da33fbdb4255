"""The other indexes, behind one interface. docs/benchmarks.md says how to install them."""

from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import IvfPq

from benchmarks.measure import Searcher
from colplug.utils.arrays import Array, offsets_of


class Tachiom:
    """It holds no text, so its searches return only ids."""

    def __init__(
        self, ids: list[str], passages: list[Array], tokens: list[Array], saved: Path | None = None
    ) -> None:
        import tachiom

        self._ids = ids
        if saved and saved.exists():
            self._index = tachiom.Tachiom.load(str(saved))
            return
        self._index = tachiom.Tachiom.build_from_arrays(
            np.concatenate(passages, dtype=np.float16).view(np.uint16),
            np.concatenate(tokens).astype(np.uint32),
            np.array([len(vectors) for vectors in passages], np.int32),
        )
        if saved:
            self._index.save(str(saved))

    def searcher(self, k: int = 10, **settings: Any) -> Searcher:
        def search(query: Array) -> list[str]:
            found = self._index.search(query, k, **settings)[1].tolist()
            return [self._ids[i] for i in found if i < len(self._ids)]

        return search


def maxsim_cpu(ids: list[str], passages: list[Array]) -> Searcher:
    import maxsim_cpu as peer

    def search(query: Array) -> list[str]:
        return [ids[i] for i in np.argsort(-peer.maxsim_scores_variable(query, passages))[:10]]

    return search


class LanceIndex:
    """LanceDB's own multi-vector column and IVF_PQ index."""

    def __init__(self, folder: Path, ids: list[str], passages: list[Array]) -> None:
        flat = np.concatenate(passages, dtype=np.float16)
        vectors = pa.ListArray.from_arrays(
            offsets_of([len(each) for each in passages]),
            pa.FixedSizeListArray.from_arrays(flat.ravel(), flat.shape[1]),
        )
        data = pa.table({"id": ids, "vector": vectors})
        self._table = lancedb.connect(folder).create_table("peer", data)
        self._table.create_index("vector", config=IvfPq(distance_type="cosine"))

    def searcher(self, refine_factor: int | None) -> Searcher:
        def search(query: Array) -> list[str]:
            request = self._table.search(query).select(["id", "_distance"]).limit(10)
            if refine_factor:
                request = request.refine_factor(refine_factor)
            return request.to_arrow()["id"].to_pylist()

        return search
