"""Spans of text: whole words, and the part of a long passage that answers a query."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from colplug.simd.tiles import float_panels, multiply
from colplug.utils.arrays import Floats, Ints

# Thai to Myanmar, Khmer, and the Chinese and Japanese scripts put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_LONGEST_WORD = 40
_BLOCK = 2_048  # Passage vectors that are compared at a time.
_QUERY_VECTORS = 128  # A longer query is sampled, to bound the memory.
_CELLS = 10  # An excerpt is placed to within this fraction of its size.


def similarities(query: Floats, passage: Floats) -> Iterator[tuple[int, Floats]]:
    """Blocks of (passage token, query token) dot products, each with its first row's number."""
    panels = float_panels(query.T)
    for start in range(0, len(passage), _BLOCK):
        yield start, multiply(passage[start : start + _BLOCK], panels)[:, : len(query)]


def _is_mark(character: str) -> bool:
    return not character.isascii() and unicodedata.category(character).startswith("M")


def is_inside_word(text: str, place: int) -> bool:
    """Whether a cut before `text[place]` would split a word, or take an accent off its letter."""
    if not 0 < place < len(text):
        return False
    pair = text[place - 1 : place + 1]
    if pair.isascii():
        return pair.isalnum()
    letters = all(character.isalnum() or _is_mark(character) for character in pair)
    return _is_mark(pair[1]) or (letters and not _UNSPACED.search(pair))


def whole_word(text: str, start: int, end: int) -> tuple[int, int]:
    before, after = range(start, start - _LONGEST_WORD, -1), range(end, end + _LONGEST_WORD)
    return (
        next((place for place in before if not is_inside_word(text, place)), start),
        next((place for place in after if not is_inside_word(text, place)), end),
    )


def tidy_span(text: str, start: int, end: int) -> tuple[int, int]:
    """A token's span, less the space that some tokenizers add, and with the accents they drop."""
    if token := text[start:end].lstrip():
        start = end - len(token)
    while end < len(text) and _is_mark(text[end]):
        end += 1
    return start, end


def cut(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with an ellipsis at each side where something is left out."""
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A query's vectors, and a text's with the place of each. They take no part in equality."""

    query: Floats = dataclasses.field(compare=False)
    vectors: Floats = dataclasses.field(compare=False)
    places: Ints = dataclasses.field(compare=False)

    @staticmethod
    def none() -> "Tokens":
        nothing = np.zeros((0, 0), np.float32)
        return Tokens(nothing, nothing, np.zeros(0, np.int64))

    def best_part(self, text: str, size: int) -> tuple[int, int]:
        """The span of at most `size` characters that has the highest MaxSim by itself."""
        if len(text) <= size:
            return 0, len(text)
        start = max(0, min(self._centre(size) - size // 2, len(text) - size))
        end, slack = start + size, min(size // (2 * _CELLS), _LONGEST_WORD)
        inward = range(start, start + slack + 1), range(end, end - slack - 1, -1)
        return (
            next((place for place in inward[0] if not is_inside_word(text, place)), start),
            next((place for place in inward[1] if not is_inside_word(text, place)), end),
        )

    def _centre(self, size: int) -> int:
        if not len(self.query) or not len(self.vectors):
            return 0
        query, cell = self.query[:: 1 + len(self.query) // _QUERY_VECTORS], max(size // _CELLS, 1)
        reach, cells = _CELLS // 2 - 1, self.places // cell
        count, usual = int(cells.max()) + 1, np.einsum("jk,k->j", query, self.vectors.mean(0))
        gains = np.zeros((count + 2 * reach, len(query)), np.float32)
        for start, block in similarities(query, self.vectors):
            np.maximum.at(gains, cells[start : start + len(block)] + reach, block - usual)
        best = np.zeros((count, len(query)), np.float32)
        for i in range(2 * reach + 1):  # The edges count for less, so the answer is in the middle.
            np.maximum(best, gains[i : i + count] * (1 - 0.03 * abs(i - reach)), out=best)
        return int(best.sum(1).argmax()) * cell + cell // 2
