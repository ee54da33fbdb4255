"""A model that is ready to run: text goes in, and finished token vectors come out."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from colplug.encoding.background_texts import BACKGROUND_TEXTS
from colplug.encoding.prepared import cached_background
from colplug.encoding.protocol import DEFAULT_OVERLAP, DEFAULT_WINDOW
from colplug.encoding.spec import ModelSpec
from colplug.encoding.windows import Splitter, Task, Window, WindowSize
from colplug.utils.arrays import Ints, TokenVectors

_TINY_LENGTH = 1e-12  # Keeps a vector of zeros from being divided by zero.


class Network(Protocol):
    """A model's forward pass."""

    device: str
    precision: str

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """A vector for each token of each window, not yet normalized."""


class TextModel:
    """A network with its tokenizer. All of a process's encoders for one model share one."""

    def __init__(self, spec: ModelSpec, splitter: Splitter, network: Network, key: str) -> None:
        self.dimension = spec.dimension
        self.splitter = splitter
        self.network = network
        self.device = network.device
        self.precision = network.precision
        self._weighted_queries = spec.weighted_queries
        self._key = key
        self._background: list[TokenVectors] | None = None

    def encode(self, texts: Sequence[str], task: Task, size: WindowSize) -> list[TokenVectors]:
        """A (tokens, dimension) array for each text, with its windows joined."""
        split = self.splitter.split(texts, task, size)
        outputs = iter(self.network.run([window for windows in split for window in windows]))
        encoded = []
        for windows in split:
            parts = [next(outputs)[window.kept] for window in windows]
            encoded.append(self._finish(parts, task))
        return encoded

    def spans(self, text: str, task: Task, size: WindowSize) -> Ints:
        return self.splitter.spans(text, task, size)

    def unknown_share(self, text: str) -> float:
        unreadable, letters = self.splitter.count_letters(text)
        return unreadable / letters if letters else 0.0

    def background(self) -> list[TokenVectors]:
        """The vectors of the background paragraphs."""
        if self._background is None:
            size = WindowSize(DEFAULT_WINDOW, DEFAULT_OVERLAP)
            self._background = cached_background(
                self._key, self.precision, lambda: self.encode(BACKGROUND_TEXTS, "document", size)
            )
        return self._background

    def _finish(self, parts: list[TokenVectors], task: Task) -> TokenVectors:
        """Join one text's vectors, and give them unit length, or for weights a mean length of 1."""
        if not parts:
            return np.zeros((0, self.dimension), np.float32)
        vectors = parts[0] if len(parts) == 1 else np.concatenate(parts)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if task == "query" and self._weighted_queries:
            lengths = lengths.mean(keepdims=True)
        vectors /= np.maximum(lengths, _TINY_LENGTH)
        return vectors
