"""Why a passage matched: each query token's best match in it, as a span of its text."""

import collections
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, PrivateAttr

from colplug.encoding.encoder import Encoder
from colplug.explain import rendering
from colplug.explain.excerpts import Tokens, is_inside_word, similarities, tidy_span, whole_word
from colplug.passages import Highlight
from colplug.quantization import maxsim
from colplug.quantization.codec import Codec, Packed
from colplug.scoring import NO_MATCH
from colplug.storage.rows import Row
from colplug.utils.arrays import Floats, Ints, Mask

if TYPE_CHECKING:
    from rich.console import RenderableType

# A match's strength runs from 0, the token's typical similarity in this passage, to 1, a perfect
# match, so it does not depend on a model's range of similarities. With ColBERTv2 the same word
# has about 0.85, a synonym 0.35 to 0.8, and an unrelated word under 0.3.
_FOUND = 0.33
_AS_GOOD = 0.75  # A match in the text that has this share of a title's strength is shown instead.


class Match(BaseModel):
    """One token of the query, and the token of the passage that it is most similar to."""

    model_config = ConfigDict(frozen=True)

    query_token: str
    query_start: int
    query_end: int
    start: int
    end: int
    """`text[start:end]` is the match. Both are 0 if it is outside the stored text."""
    matched: str
    """The matching token, also where it is in what was encoded beside the text.

    A marker such as [CLS] is never shown: where one scored best, this is the nearest real token.
    """
    similarity: float
    """The best dot product with any stored vector of the passage: what the search counted."""
    contribution: float
    """This token's part of the score: its similarity over the number of query vectors."""
    found: bool
    """False if the matches of this token's whole word hardly stand out from the passage."""


class Explanation(BaseModel):
    """The matches' contributions and the remainder add up to the score."""

    model_config = ConfigDict(frozen=True)

    query: str
    id: str
    text: str
    score: float
    matches: tuple[Match, ...]
    remainder: float
    """What the query's markers and expansion tokens contribute."""
    _tokens: Tokens = PrivateAttr(default_factory=Tokens.none)

    @property
    def words(self) -> list[list[Match]]:
        """The matches, grouped by the word of the query that their tokens spell."""
        spans = [(match.query_start, match.query_end) for match in self.matches]
        return [list(self.matches[word]) for word in _words(self.query, spans)]

    @property
    def missing(self) -> list[str]:
        """The words of the query that found nothing."""
        return [self.spelling(word) for word in self.words if self.is_missing(word)]

    @property
    def highlights(self) -> tuple[Highlight, ...]:
        """The whole words of the text that answer a word of the query, in the text's order."""
        best: dict[tuple[int, int], Highlight] = {}
        for word in (word for word in self.words if word[0].found):
            (start, end), spelling = self.answer(word), self.spelling(word)
            similarity = self.similarity(word)
            wanted = end > start and _is_word(spelling)
            if wanted and ((start, end) not in best or best[start, end].similarity < similarity):
                best[start, end] = Highlight(
                    start=start, end=end, query_word=spelling, similarity=similarity
                )
        return tuple(best[span] for span in sorted(best))

    def spelling(self, word: list[Match]) -> str:
        """One of `words`, as the query has it."""
        return self.query[word[0].query_start : word[-1].query_end]

    def similarity(self, word: list[Match]) -> float:
        """The mean over the tokens of one of `words`."""
        return sum(match.similarity for match in word) / len(word)

    def is_missing(self, word: list[Match]) -> bool:
        """Whether one of `words` found nothing. Punctuation is never missed."""
        return not word[0].found and _is_word(self.spelling(word))

    def answer(self, word: list[Match]) -> tuple[int, int]:
        """The whole word of the text that most of one of `words` matches; (0, 0) for none."""
        votes: dict[tuple[int, int], float] = collections.defaultdict(float)
        for match in word:
            span = whole_word(self.text, match.start, match.end) if match.end else (0, 0)
            votes[span] += len(match.query_token) * (match.similarity - NO_MATCH)
        return max(votes, key=votes.__getitem__)

    def best_part(self, size: int) -> tuple[int, int]:
        """The span of at most `size` characters of the text that answers the query best."""
        return self._tokens.best_part(self.text, size)

    def __str__(self) -> str:
        return rendering.as_text(self)

    def __rich__(self) -> "RenderableType":
        return rendering.for_terminal(self)

    def _repr_html_(self) -> str:
        return rendering.as_html(self)


class _Asked(NamedTuple):
    query: str
    tokens: Floats
    spoken: list[int]  # The tokens that come from the query's text.
    places: list[tuple[int, int]]  # Their spans.
    words: list[slice]


def explain(
    query: str, rows: list[Row], packed: Packed, codec: Codec, encoder: Encoder, *, pooled: bool
) -> list[Explanation]:
    """`packed` holds the rows' stored vectors, so the similarities are the search's own."""
    [vectors], spans = encoder.encode_queries([query]), encoder.query_spans(query)
    spoken = np.flatnonzero(spans[:, 1] > spans[:, 0]).tolist()
    places = [tidy_span(query, *span) for span in spans[spoken].tolist()]
    tokens = maxsim.prepare(vectors, codec).vectors[: len(vectors)]
    asked = _Asked(query, tokens, spoken, places, _words(query, places))
    return [
        _explain(asked, row, codec.unpack(packed.passage(i)), codec, encoder, pooled)
        for i, row in enumerate(rows)
    ]


def _explain(
    asked: _Asked, row: Row, own: Floats, codec: Codec, encoder: Encoder, pooled: bool
) -> Explanation:
    query, tokens, spoken, places, words = asked
    similarity, count = _nearest(tokens, own)[1].tolist(), max(len(tokens), 1)

    encoded = row.text_to_encode
    spans = encoder.document_spans(encoded) if len(own) else np.zeros((0, 2), np.int64)
    if len(own) and (pooled or len(spans) != len(own)):
        own = codec.rotate(encoder.encode_documents([encoded])[0])  # One vector a token again.
    shift, inside = _place(row.text, encoded, spans)
    beside = (spans[:, 1] > spans[:, 0]) & ~inside
    best, strength = (each.tolist() for each in _choose(tokens, own, inside, beside))

    matches = []
    for word in words:
        found = sum(strength[t] for t in spoken[word]) > _FOUND * len(spoken[word])
        for t, (first, last) in zip(spoken[word], places[word], strict=True):
            start, end = tidy_span(encoded, *spans[best[t]].tolist()) if best[t] >= 0 else (0, 0)
            shown = best[t] >= 0 and inside[best[t]]
            matches.append(
                Match(
                    query_token=query[first:last],
                    query_start=first,
                    query_end=last,
                    start=max(start - shift, 0) if shown else 0,
                    end=min(end - shift, len(row.text)) if shown else 0,
                    matched=encoded[start:end],
                    similarity=similarity[t],
                    contribution=similarity[t] / count,
                    found=found,
                )
            )
    score = sum(similarity) / count
    remainder = score - sum(match.contribution for match in matches)
    why = Explanation(
        query=query, id=row.id, text=row.text, score=score, matches=(*matches,), remainder=remainder
    )
    why._tokens = Tokens(tokens, own[inside], spans[inside, 1] - 1 - shift)
    return why


def _is_word(text: str) -> bool:
    return not text.isascii() or any(map(str.isalnum, text))


def _words(query: str, spans: list[tuple[int, int]]) -> list[slice]:
    """Runs of tokens that spell one word. Several tokens can also share one character."""
    starts = [
        i
        for i, (start, _) in enumerate(spans)
        if i == 0 or not (start < spans[i - 1][1] or is_inside_word(query, start))
    ]
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], len(spans)], strict=False)]


def _place(text: str, encoded: str, spans: Ints) -> tuple[int, Mask]:
    """Where `text` starts in what was encoded, and which tokens are its own.

    LlamaIndex strips what it encodes, so the text's outer white space may be missing there.
    """
    core = text.strip()
    if not core or (start := encoded.rfind(core)) < 0:
        return 0, np.zeros(len(spans), bool)
    ends = spans[:, 1]
    inside = (ends > spans[:, 0]) & (ends > start) & (ends <= start + len(core))
    return start - (len(text) - len(text.lstrip())), inside


def _nearest(tokens: Floats, vectors: Floats) -> tuple[Ints, Floats]:
    """For each token: which of `vectors` is most similar (-1 if there is none), and how similar."""
    best, peak = np.full(len(tokens), -1), np.full(len(tokens), NO_MATCH, np.float32)
    for start, block in similarities(tokens, vectors):
        rows = block.argmax(0)
        top = block[rows, np.arange(len(rows))]
        better = (top > peak) | (start == 0)
        best[better], peak[better] = start + rows[better], top[better]
    return best, peak


def _choose(tokens: Floats, own: Floats, inside: Mask, beside: Mask) -> tuple[Ints, Floats]:
    """For each query token: the passage's token to show (-1 for none), and the strength."""
    if not len(own) or not len(tokens):
        return np.full(len(tokens), -1), np.zeros(len(tokens), np.float32)
    sample = np.concatenate([b for _, b in similarities(tokens, own[:: 1 + len(own) // 64])])
    typical = np.sort(sample, axis=0)[len(sample) // 4]

    def among(which: Mask) -> tuple[Ints, Floats]:
        best, peak = _nearest(tokens, own[which])
        best = np.append(np.flatnonzero(which), -1)[best]
        perfect = np.linalg.norm(tokens, axis=1) * np.linalg.norm(own[best], axis=1)
        strength = (peak - typical) / np.maximum(perfect - typical, 1e-6)
        return best, np.where(best < 0, -np.inf, strength)

    if not beside.any():
        return among(inside)
    (first, strength), (second, other) = among(inside), among(beside)
    shown = strength >= np.minimum(_AS_GOOD * other, other)
    return np.where(shown, first, second), np.maximum(strength, other)
