"""Spans of text: whole words, and the part of a long passage that answers a query."""

import dataclasses
import re
import string
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from colplug.explain.comparison import CELLS, best_cell
from colplug.simd.float_tiles import float_panels, multiply
from colplug.utils.arrays import Floats, Ints

type Span = tuple[int, int]

# Thai to Myanmar, Khmer, and the Chinese and Japanese scripts put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_LONGEST_WORD = 40  # A span is not widened by so much.
_ASCII_LETTERS = string.ascii_letters + string.digits
_QUERY_VECTORS = 128  # A longer query is sampled, to bound the time.


def query_panels(query: Floats) -> Floats:
    """A query's (tokens, width) vectors, ready to be multiplied for `Tokens`."""
    return float_panels(query[:: 1 + len(query) // _QUERY_VECTORS].T)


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
    for position in positions:
        if not is_inside_word(text, position):
            return position
    return default


def whole_word(text: str, start: int, end: int) -> Span:
    """A span, widened to the word that it is a part of."""
    before = text[start - _LONGEST_WORD if start > _LONGEST_WORD else 0 : start]
    token = text[start:end]
    after = text[end : end + _LONGEST_WORD]
    if token.isalnum() and token.isascii() and before.isascii() and after.isascii():
        # The same as below, several times as fast.
        left = len(before) - len(before.rstrip(_ASCII_LETTERS))
        right = len(after) - len(after.lstrip(_ASCII_LETTERS))
        return start - left % _LONGEST_WORD, end + right % _LONGEST_WORD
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
    while not text[end : end + 1].isascii() and _is_mark(text[end]):
        end += 1
    return start, end


def cut(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with an ellipsis at each side where something is left out."""
    before = "…" if start > 0 else ""
    after = "…" if end < len(text) else ""
    return before + text[start:end] + after


@dataclasses.dataclass(frozen=True)
class Tokens:
    """What places an excerpt: how a text's tokens match a query. It takes no part in equality."""

    similarities: Floats = dataclasses.field(compare=False)  # (tokens, query vectors in panels)
    positions: Ints = dataclasses.field(compare=False)
    """Of each token, in characters; -1 for one that is not of the text."""

    @staticmethod
    def none() -> Tokens:
        """With no tokens, the best part of a text is its beginning."""
        return Tokens(np.zeros((0, 0), np.float32), np.zeros(0, np.int64))

    @property
    def is_empty(self) -> bool:
        return not self.similarities.size or int(self.positions.max()) < 0

    @staticmethod
    def of_words(positions: Ints, weights: Floats) -> Tokens:
        """For words that BM25 found: each gets an axis of its own, the weightiest first."""
        heaviest = np.argsort(-weights, kind="stable")[:_QUERY_VECTORS]
        axes = np.eye(len(heaviest) + 1, dtype=np.float32)
        # The last axis stands for all other words, so that a lone match stands out too.
        query = axes[:-1] * weights[heaviest, None]
        return Tokens(multiply(axes, query_panels(query)), np.append(positions[heaviest], 0))

    def best_part(self, text: str, size: int) -> Span:
        """The span of at most `size` characters that has the highest MaxSim by itself."""
        if len(text) <= size:
            return 0, len(text)
        start = max(0, min(self._centre(size) - size // 2, len(text) - size))
        end = start + size
        slack = min(size // (2 * CELLS), _LONGEST_WORD)
        return (
            _word_boundary(text, range(start, start + slack + 1), start),
            _word_boundary(text, range(end, end - slack - 1, -1), end),
        )

    def _centre(self, size: int) -> int:
        """The middle of the best part. The text is scored in cells of a tenth of `size`."""
        if not self.similarities.size:
            return 0
        cell_size = max(size // CELLS, 1)
        cell = best_cell(self.similarities, self.positions // cell_size)
        return cell * cell_size + cell_size // 2 if cell >= 0 else 0
