"""From the matches of a query's tokens to the whole words of a text that answer its words."""

from collections.abc import Callable, Iterable, Sequence

from colplug.explain.excerpts import Span, whole_word
from colplug.passages import Highlight
from colplug.scoring import NO_MATCH

type Vote = tuple[int, int, int, float]
"""A query token's match: its start and end in the text, the token's length, and the similarity."""

# This takes half the time of the constructor, and ten hits have about a hundred highlights.
_validate: Callable[[object], Highlight] = Highlight.__pydantic_validator__.validate_python


def highlights_of(text: str, found: Iterable[tuple[str, Sequence[Vote]]]) -> tuple[Highlight, ...]:
    """The answers to the query's `found` words, in the text's order. Each keeps its best word."""
    best: dict[Span, tuple[float, str]] = {}
    for word, votes in found:
        span = answer_to(votes, text)
        if span[1] > span[0] and is_word(word):
            similarity = sum([vote[-1] for vote in votes]) / len(votes)
            if span not in best or best[span][0] < similarity:
                best[span] = similarity, word
    return tuple(
        _validate({"start": start, "end": end, "query_word": word, "similarity": similarity})
        for (start, end), (similarity, word) in sorted(best.items())
    )


def answer_to(votes: Sequence[Vote], text: str) -> Span:
    """The whole word of the text that most of a query word matches; (0, 0) for none."""
    totals: dict[Span, float] = {}
    for start, end, length, similarity in votes:
        span = whole_word(text, start, end) if end else (0, 0)
        totals[span] = totals.get(span, 0) + length * (similarity - NO_MATCH)
    return span if len(totals) == 1 else max(totals, key=totals.__getitem__)


def is_word(text: str) -> bool:
    """Whether it is more than punctuation."""
    return text.isalnum() or not text.isascii() or any(map(str.isalnum, text))
