"""The peers that need another Python or another torch. This file runs as a program of its own.

It reads pickled calls from its standard input: the first builds an index, and the rest search it.
It imports nothing of colplug's.
"""

import os
import pickle
import sys
import time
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
    kinds = {kind.__name__: kind for kind in (Tachiom, MaxsimCpu, FastPlaid)}
    name, arguments = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    index = kinds[name](*arguments)
    answer: Any = time.perf_counter() - start
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            query, k, settings = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer = index.search(query, k, **settings)


if __name__ == "__main__":
    main()
