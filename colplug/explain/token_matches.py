"""The model's side of an explanation: which token of a passage each query token matches."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from colplug.explain.comparison import BESIDE_TEXT, IN_TEXT, MARKER, compare
from colplug.explain.excerpts import Tokens, query_panels, tidy_span, words_of
from colplug.explain.highlights import Vote, highlights_of
from colplug.explain.matches import Match
from colplug.passages import Highlight
from colplug.simd.float_tiles import float_panels, multiply
from colplug.simd.jit import brief_kernel
from colplug.storage.rows import Row
from colplug.utils.arrays import Array, Floats, Ints

# A match's strength runs from 0, the token's usual similarity, to 1, a perfect match, so it does
# not depend on a model's range. A word is found if it stands out both from the rest of the passage
# and from unrelated text.
_FOUND_IN_PASSAGE = 0.33
_FOUND_OVER_BACKGROUND = 0.25


class QueryTokens:
    """A query as a search scored it, and the words that the tokens of its text spell.

    Every array has one row a vector.

    Args:
        text: The query.
        vectors: Of unit length, in the codec's space.
        spans: (start, end) in the text; (0, 0) for a marker.
        background: The similarity to be expected of unrelated text.
    """

    def __init__(self, text: str, vectors: Floats, spans: Ints, background: Floats) -> None:
        in_text = spans[:, 1] > spans[:, 0]
        self.text = text
        self.vectors = vectors
        self.numbers = np.flatnonzero(in_text)
        self.spans = [tidy_span(text, *span) for span in spans[in_text].tolist()]
        self.lengths = [end - start for start, end in self.spans]
        words = words_of(text, self.spans)
        self.words = [range(word.start, word.stop) for word in words]
        self.spellings = [text[self.spans[w.start][0] : self.spans[w.stop - 1][1]] for w in words]
        self.word_starts = np.array([*(word.start for word in words), len(self.spans)])
        self.panels = float_panels(vectors[in_text].T)
        self.background = background[in_text]


class PassageTokens(NamedTuple):
    """A passage's vectors, in the codec's space."""

    stored: Floats  # What a search scores. They may be pooled.
    vectors: Floats  # One for each token of the encoded text.
    spans: Ints  # Those tokens' (start, end).

    def best_similarities(self, panels: Floats) -> Floats:
        """Each query vector's best dot product with a stored vector."""
        return compare(panels, self.stored, np.full(len(self.stored), MARKER, np.uint8))[0]


class TokenMatches:
    """What the tokens of a query's text match in one passage."""

    def __init__(self, query: QueryTokens, row: Row, passage: PassageTokens) -> None:
        self._query = query
        self._text = row.text
        self._encoded = row.text_to_encode
        self._shift, places = _locate_text(row, passage.spans)
        similarity, shown, strength = compare(query.panels, passage.vectors, places)
        if passage.stored is not passage.vectors:
            similarity = passage.best_similarities(query.panels)
        is_page = row.image_digest is not None
        found = _found(query.word_starts, similarity, strength, query.background, is_page)
        self._similarities: list[float] = similarity.tolist()
        self._shown: list[list[int]] = _spans_and_places(shown, passage.spans, places).tolist()
        self._found: list[bool] = found.tolist()

    def matches(self, contributions: Floats) -> list[Match]:
        """A match for each of those tokens. `contributions` are of all the query's vectors."""
        query = self._query
        matches = []
        for word, found in zip(query.words, self._found, strict=True):
            for i, (start, end, _, similarity) in zip(word, self._votes(word), strict=True):
                query_start, query_end = query.spans[i]
                *shown, place = self._shown[i]
                first, last = (0, 0) if place == MARKER else tidy_span(self._encoded, *shown)
                match = Match(
                    query_token=query.text[query_start:query_end],
                    query_start=query_start,
                    query_end=query_end,
                    start=start,
                    end=end,
                    matched=self._encoded[first:last],
                    similarity=similarity,
                    contribution=float(contributions[query.numbers[i]]),
                    found=found,
                )
                matches.append(match)
        return matches

    def highlights(self) -> tuple[Highlight, ...]:
        """The highlights of `matches`, for far less than making those costs."""
        words = zip(self._query.spellings, self._query.words, strict=True)
        found = itertools.compress(words, self._found)
        return highlights_of(self._text, [(text, self._votes(word)) for text, word in found])

    def _votes(self, word: range) -> list[Vote]:
        """Where each of a word's tokens matches the row's own text; (0, 0) if it is elsewhere."""
        votes = []
        for i in word:
            start, end, place = self._shown[i]
            if place == IN_TEXT:
                start, end = tidy_span(self._encoded, start, end)
                start = max(start - self._shift, 0)
                end = min(end - self._shift, len(self._text))
            else:
                start = end = 0
            votes.append((start, end, self._query.lengths[i], self._similarities[i]))
        return votes


def text_tokens(query: Floats, passages: Iterable[tuple[Row, PassageTokens]]) -> list[Tokens]:
    """What places each row's excerpt: the query's similarities to the tokens of its own text."""
    panels = query_panels(query)
    all_tokens = []
    for row, passage in passages:
        shift, places = _locate_text(row, passage.spans)
        positions = np.where(places == IN_TEXT, passage.spans[:, 1] - 1 - shift, -1)
        all_tokens.append(Tokens(multiply(passage.vectors, panels), positions))
    return all_tokens


def _locate_text(row: Row, spans: Ints) -> tuple[int, Array]:
    """Where the row's text starts in what was encoded, and the place of each token.

    LlamaIndex strips what it encodes, so the text's outer white space may be missing there.
    """
    core = row.text.strip()
    start = row.text_to_encode.rfind(core) if core else -1
    if start < 0:
        return 0, _places(spans, 0, 0)
    leading_space = len(row.text) - len(row.text.lstrip())
    return start - leading_space, _places(spans, start, start + len(core))


@brief_kernel
def _places(spans: Ints, text_start: int, text_end: int) -> Array:
    """Where each token comes from, by its (tokens, 2) span in what was encoded."""
    places = np.full(len(spans), MARKER, np.uint8)
    for token in range(len(spans)):
        start, end = spans[token, 0], spans[token, 1]
        if end > start:
            places[token] = IN_TEXT if text_start < end <= text_end else BESIDE_TEXT
    return places


@brief_kernel
def _spans_and_places(tokens: Ints, spans: Ints, places: Array) -> Ints:
    """(tokens, 3): the start, the end and the place of each of `tokens`. -1 counts as a marker."""
    found = np.full((len(tokens), 3), MARKER, np.int64)
    for i, token in enumerate(tokens):
        if token >= 0:
            found[i, 0] = spans[token, 0]
            found[i, 1] = spans[token, 1]
            found[i, 2] = places[token]
    return found


@brief_kernel
def _found(
    word_starts: Ints, similarity: Floats, strength: Floats, background: Floats, is_page: bool
) -> Array:
    """Whether each word found anything. `word_starts` is (words + 1,), and the rest (tokens,)."""
    found = np.empty(len(word_starts) - 1, np.bool_)
    for word in range(len(found)):
        tokens = word_starts[word + 1] - word_starts[word]
        in_passage = 0.0
        over_background = 0.0
        for i in range(word_starts[word], word_starts[word + 1]):
            in_passage += strength[i] / tokens
            over_background += (
                (similarity[i] - background[i]) / max(1 - background[i], 1e-6) / tokens
            )
        stands_out = is_page or in_passage > _FOUND_IN_PASSAGE
        found[word] = stands_out and over_background > _FOUND_OVER_BACKGROUND
    return found
