"""The peers that need another Python or another torch. This file runs as a program of its own.

It reads pickled calls from its standard input: the first builds or loads an index, and the rest
call its methods. It imports nothing of colplug's.
"""

import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


class Tachiom:
    def __init__(self, passages: list[Any], tokens: list[Any]) -> None:
        import tachiom

        self._index = tachiom.Tachiom.build_from_arrays(
            np.concatenate(passages, dtype=np.float16).view(np.uint16),
            np.concatenate(tokens).astype(np.uint32),
            np.array([len(vectors) for vectors in passages], np.int32),
        )

    def search(self, query: Any, k: int, **settings: Any) -> list[int]:
        return self._index.search(query, k, **settings)[1].tolist()

    def save(self, folder: str) -> None:
        self._index.save(str(Path(folder, "index")))


class SavedTachiom(Tachiom):
    def __init__(self, folder: str) -> None:
        import tachiom

        self._index = tachiom.Tachiom.load(str(Path(folder, "index")))


class Lemur:
    """Trains txtai's LEMUR, which gives each passage and each query one vector."""

    def __init__(self, passages: list[Any], examples: list[Any], training: dict[str, int]) -> None:
        from txtai.pipeline import LemurTrainer

        self._lemur = LemurTrainer().fit(passages, learn=examples, **training)
        self._weights = self._lemur(passages, "data")

    def save(self, folder: str) -> None:
        self._lemur.save(folder)
        np.save(Path(folder, "weights.npy"), self._weights)


class SavedLemur:
    """LEMUR's vectors in txtai's indexes.

    txtai reranks only by encoding the hits again. `reranked` does so from the vectors instead,
    which is far quicker.
    """

    BACKENDS = (
        ("faiss", {"backend": "faiss", "faiss": {"components": "IDMap,Flat"}}),
        ("faiss SQ8", {"backend": "faiss", "faiss": {"components": "IDMap,SQ8"}}),
        ("numpy", {"backend": "numpy"}),
        ("torch", {"backend": "torch"}),
    )

    def __init__(self, folder: str, passages: list[Any]) -> None:
        from txtai.ann import ANNFactory
        from txtai.models import Lemur

        self._passages = passages
        self._lemur = Lemur(folder)
        weights = np.load(Path(folder, "weights.npy"))
        self._indexes = {}
        for name, config in self.BACKENDS:
            self._indexes[name] = ANNFactory.create({**config, "dimensions": weights.shape[1]})
            self._indexes[name].index(np.ascontiguousarray(weights))

    def use_threads(self, model: int, others: int) -> None:
        """The pools of torch, Faiss and NumPy get in each other's way, so each may be bounded."""
        import threadpoolctl
        import torch

        threadpoolctl.threadpool_limits(others)
        torch.set_num_threads(model)

    def search(self, query: Any, k: int, backend: str, reranked: int = 0) -> list[int]:
        [found] = self._indexes[backend].search(self._lemur([query], "query"), reranked or k)
        numbers = [number for number, _ in found]
        if not reranked:
            return numbers
        scores = [-(query @ self._passages[number].T).max(1).sum() for number in numbers]
        return [numbers[i] for i in np.argsort(scores)[:k]]


class MaxsimCpu:
    def __init__(self, passages: list[Any]) -> None:
        import maxsim_cpu

        self._scores = maxsim_cpu.maxsim_scores_variable
        self._passages = passages

    def search(self, query: Any, k: int) -> list[int]:
        return np.argsort(-self._scores(query, self._passages))[:k].tolist()


class FastPlaid:
    def __init__(self, passages: list[Any], folder: str) -> None:
        import torch
        from fast_plaid import search

        self._tensor = torch.from_numpy
        self._index = search.FastPlaid(folder, device="cpu")
        self._index.create(list(map(torch.from_numpy, passages)))

    def search(self, query: Any, k: int, **settings: Any) -> list[int]:
        queries = self._tensor(query)[None]
        [found] = self._index.search(queries, top_k=k, show_progress=False, **settings)
        return [number for number, _ in found]


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a peer prints must not pass for an answer.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # txtai imports the hub.
    all_kinds = Tachiom, SavedTachiom, Lemur, SavedLemur, MaxsimCpu, FastPlaid
    kinds = {kind.__name__: kind for kind in all_kinds}
    name, arguments = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    index = kinds[name](*arguments)
    answer: Any = time.perf_counter() - start
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            method, arguments, settings = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer = getattr(index, method)(*arguments, **settings) if method else None


if __name__ == "__main__":
    main()
