"""Remembers the vectors of recent texts, within a memory bound."""

import sys
import threading
from collections.abc import Callable, Sequence

import cachetools

from colplug.utils.arrays import Array


class VectorMemo:
    def __init__(self, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._entries: cachetools.LRUCache[str, tuple[Array, int]] = cachetools.LRUCache(
            max_bytes, getsizeof=lambda entry: entry[1]
        )

    def get(self, texts: Sequence[str], encode: Callable[[list[str]], list[Array]]) -> list[Array]:
        """Each text's vectors, as the caller's own copy. `encode` gets only the unknown texts."""
        with self._lock:
            found = {text: self._entries[text][0] for text in texts if text in self._entries}
        if unknown := [text for text in dict.fromkeys(texts) if text not in found]:
            found.update(zip(unknown, encode(unknown), strict=True))
            with self._lock:
                for text in unknown:
                    size = found[text].nbytes + sys.getsizeof(text) + 256
                    if size <= self._entries.maxsize:
                        self._entries[text] = found[text], size
        return [found[text].copy() for text in texts]
