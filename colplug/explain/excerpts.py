"""Spans of text: whole words, and the part of a long passage that answers a query."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from colplug.simd.tiles import float_panels, multiply
from colplug.utils.arrays import Floats, Ints

type Span = tuple[int, int]

# Thai to Myanmar, Khmer, and the Chinese and Japanese scripts put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_LONGEST_WORD = 40
_BLOCK_VECTORS = 2_048  # Passage vectors that are compared at a time.
_QUERY_VECTORS = 128  # A longer query is sampled, to bound the memory.
_CELLS = 10  # An excerpt is placed to within this fraction of its size.
_SIDE_CELLS = _CELLS // 2 - 1  # On each side of its middle cell.
_EDGE_DISCOUNT = 0.03  # For each cell away from the middle, so that the answer lands there.


def similarities(query: Floats, passage: Floats) -> Iterator[tuple[int, Floats]]:
    """Blocks of (passage token, query token) dot products, each with its first row's number."""
    panels = float_panels(query.T)
    for start in range(0, len(passage), _BLOCK_VECTORS):
        yield start, multiply(passage[start : start + _BLOCK_VECTORS], panels)[:, : len(query)]


def _is_mark(character: str) -> bool:
    return not character.isascii() and unicodedata.category(character).startswith("M")


def is_inside_word(text: str, position: int) -> bool:
    """Whether a cut before `text[position]` splits a word, or takes an accent off its letter."""
    if not 0 < position < len(text):
        return False
    pair = text[position - 1 : position + 1]
    if pair.isascii():
        return pair.isalnum()
    letters = all(character.isalnum() or _is_mark(character) for character in pair)
    return _is_mark(pair[1]) or (letters and not _UNSPACED.search(pair))


def _word_boundary(text: str, positions: Iterable[int], default: int) -> int:
    """The first of `positions` that is not inside a word."""
    return next((at for at in positions if not is_inside_word(text, at)), default)


def whole_word(text: str, start: int, end: int) -> Span:
    """A span, widened to the word that it is a part of."""
    return (
        _word_boundary(text, range(start, start - _LONGEST_WORD, -1), start),
        _word_boundary(text, range(end, end + _LONGEST_WORD), end),
    )


def words_of(text: str, spans: Sequence[Span]) -> list[slice]:
    """The runs of tokens that each spell one word. Several tokens can also share one character."""
    starts = [
        i
        for i, (start, _) in enumerate(spans)
        if i == 0 or not (start < spans[i - 1][1] or is_inside_word(text, start))
    ]
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], len(spans)], strict=False)]


def tidy_span(text: str, start: int, end: int) -> Span:
    """A token's span, less the space that some tokenizers add, and with the accents they drop."""
    if token := text[start:end].lstrip():
        start = end - len(token)
    while end < len(text) and _is_mark(text[end]):
        end += 1
    return start, end


def cut(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with an ellipsis at each side where something is left out."""
    before = "…" if start > 0 else ""
    after = "…" if end < len(text) else ""
    return before + text[start:end] + after


@dataclasses.dataclass(frozen=True)
class Tokens:
    """What places an excerpt: a query's vectors, and a text's. They take no part in equality."""

    query: Floats = dataclasses.field(compare=False)
    vectors: Floats = dataclasses.field(compare=False)
    positions: Ints = dataclasses.field(compare=False)  # Of each of `vectors`, in characters.

    @staticmethod
    def none() -> Tokens:
        """With no vectors, the best part of a text is its beginning."""
        nothing = np.zeros((0, 0), np.float32)
        return Tokens(nothing, nothing, np.zeros(0, np.int64))

    @staticmethod
    def of_words(positions: Ints, weights: Floats) -> Tokens:
        """For words that BM25 found: each gets an axis of its own, the weightiest first."""
        heaviest = np.argsort(-weights, kind="stable")[:_QUERY_VECTORS]
        axes = np.eye(len(heaviest) + 1, dtype=np.float32)
        # The last axis stands for all other words, so that a lone match stands out too.
        query = axes[:-1] * weights[heaviest, None]
        return Tokens(query, axes, np.append(positions[heaviest], 0))

    def best_part(self, text: str, size: int) -> Span:
        """The span of at most `size` characters that has the highest MaxSim by itself."""
        if len(text) <= size:
            return 0, len(text)
        start = max(0, min(self._centre(size) - size // 2, len(text) - size))
        end = start + size
        slack = min(size // (2 * _CELLS), _LONGEST_WORD)
        return (
            _word_boundary(text, range(start, start + slack + 1), start),
            _word_boundary(text, range(end, end - slack - 1, -1), end),
        )

    def _centre(self, size: int) -> int:
        """The middle of the best part. The text is scored in cells of a tenth of `size`."""
        if not len(self.query) or not len(self.vectors):
            return 0
        query = self.query[:: 1 + len(self.query) // _QUERY_VECTORS]
        cell_size = max(size // _CELLS, 1)
        cells = self.positions // cell_size
        count = int(cells.max()) + 1

        # How far each query token's best match in each cell is above its usual one.
        usual = np.einsum("jk,k->j", query, self.vectors.mean(0))
        gains = np.zeros((count + 2 * _SIDE_CELLS, len(query)), np.float32)
        for start, block in similarities(query, self.vectors):
            np.maximum.at(gains, cells[start : start + len(block)] + _SIDE_CELLS, block - usual)

        best = np.zeros((count, len(query)), np.float32)
        for i in range(2 * _SIDE_CELLS + 1):
            discount = 1 - _EDGE_DISCOUNT * abs(i - _SIDE_CELLS)
            np.maximum(best, gains[i : i + count] * discount, out=best)
        return int(best.sum(1).argmax()) * cell_size + cell_size // 2
