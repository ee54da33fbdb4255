"""From the matches of a query's tokens to the whole words of a text that answer its words."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from colplug.explain.excerpts import Span, whole_word
from colplug.passages import Highlight
from colplug.scoring import NO_MATCH


class Matched(Protocol):
    """What a highlight needs of a `Match`."""

    @property
    def query_start(self) -> int: ...

    @property
    def query_end(self) -> int: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    @property
    def similarity(self) -> float: ...


type Word = Sequence[Matched]
"""The matches of the tokens that spell one word of the query."""


def highlights_of(query: str, text: str, found: Iterable[Word]) -> tuple[Highlight, ...]:
    """The answers to the query's `found` words, in the text's order. Each keeps its best word."""
    best: dict[Span, tuple[float, str]] = {}
    for word in found:
        span = answer_to(word, text)
        spelling = spelling_of(word, query)
        if span[1] > span[0] and is_word(spelling):
            similarity = mean_similarity(word)
            if span not in best or best[span][0] < similarity:
                best[span] = similarity, spelling
    return tuple(
        Highlight(start=start, end=end, query_word=spelling, similarity=similarity)
        for (start, end), (similarity, spelling) in sorted(best.items())
    )


def answer_to(word: Word, text: str) -> Span:
    """The whole word of the text that most of a query word matches; (0, 0) for none."""
    spans = [whole_word(text, match.start, match.end) if match.end else (0, 0) for match in word]
    if len(spans) == 1:
        return spans[0]
    votes: dict[Span, float] = {}
    for match, span in zip(word, spans, strict=True):
        vote = (match.query_end - match.query_start) * (match.similarity - NO_MATCH)
        votes[span] = votes.get(span, 0) + vote
    return max(votes, key=votes.__getitem__)


def spelling_of(word: Word, query: str) -> str:
    return query[word[0].query_start : word[-1].query_end]


def mean_similarity(word: Word) -> float:
    return sum([match.similarity for match in word]) / len(word)


def is_word(text: str) -> bool:
    """Whether it is more than punctuation."""
    return text.isalnum() or not text.isascii() or any(map(str.isalnum, text))
