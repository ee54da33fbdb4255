"""Remembers the vectors of recent texts, within a memory bound."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import cachetools

from colplug.utils.arrays import Array
from colplug.utils.locks import Lock

_ENTRY_OVERHEAD = 256  # Bytes, for an array's header and the cache's own bookkeeping.


class _Entry(NamedTuple):
    vectors: Array
    size: int  # In bytes, with its text.


class VectorMemo[Key: Hashable]:
    """A cache of vectors, by text or image, that drops the least recently used.

    Threads can share it.
    """

    def __init__(self, max_bytes: int) -> None:
        self._lock = Lock()
        self._entries: cachetools.LRUCache[Key, _Entry] = cachetools.LRUCache(
            max_bytes, getsizeof=lambda entry: entry.size
        )

    def get(self, texts: Sequence[Key], encode: Callable[[list[Key]], list[Array]]) -> list[Array]:
        """Each text's vectors, as the caller's own copy. `encode` gets only the unknown texts."""
        with self._lock:
            found = {text: self._entries[text].vectors for text in texts if text in self._entries}
        if unknown := [text for text in dict.fromkeys(texts) if text not in found]:
            found.update(zip(unknown, encode(unknown), strict=True))
            with self._lock:
                for text in unknown:
                    size = found[text].nbytes + sys.getsizeof(text) + _ENTRY_OVERHEAD
                    if size <= self._entries.maxsize:
                        self._entries[text] = _Entry(found[text], size)
        return [found[text].copy() for text in texts]
