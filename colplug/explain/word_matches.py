"""BM25's side of an explanation: what each word of the query adds, and where it stands."""

import bisect
import operator
from collections.abc import Sequence

import numpy as np

from colplug.explain.excerpts import Span, Tokens
from colplug.explain.matches import Match
from colplug.lexical.bm25 import WordScore, matching_spans


def with_bm25(
    matches: Sequence[Match],
    query: str,
    words: Sequence[WordScore],
    parts: Sequence[float],
    text: str,
) -> list[Match]:
    """The model's `matches`, with each word's part of BM25 added to its first token.

    A word for which the model has no token gets a match of its own.
    """
    merged = list(matches)
    spans = [(match.query_start, match.query_end) for match in matches]
    unread = []
    for word, part in zip(words, parts, strict=True):
        if (first := first_token(spans, word.start, word.end)) is not None:
            match = merged[first]
            sums = {"bm25": match.bm25 + part, "contribution": match.contribution + part}
            merged[first] = match.model_copy(update=sums)
        else:
            unread.append((word, part))
    if unread:
        found = matching_spans([word for word, _ in unread], text)
        merged += [_match(query, *pair, text, own) for pair, own in zip(unread, found, strict=True)]
    return sorted(merged, key=lambda match: match.query_start)


def first_token(spans: Sequence[Span], start: int, end: int) -> int | None:
    """Which of the model's tokens, by their `spans`, is a word's first; None if it has none."""
    first = bisect.bisect_right(spans, start, key=operator.itemgetter(1))
    return first if first < len(spans) and spans[first][0] < end else None


def located_in_text(matches: Sequence[Match], words: Sequence[WordScore], text: str) -> list[Match]:
    """For a page, whose vectors have no place in its text: the matches, where BM25 finds them."""
    located = list(matches)
    for word, spans in zip(words, matching_spans(words, text), strict=True):
        start, end = _longest(spans)
        place = {"start": start, "end": end, "matched": text[start:end], "found": True}
        for i, match in enumerate(matches):
            if spans and match.query_start < word.end and word.start < match.query_end:
                located[i] = match.model_copy(update=place)
    return located


def _longest(spans: list[Span]) -> Span:
    return max(spans, key=lambda span: span[1] - span[0], default=(0, 0))


def tokens_of(matches: Sequence[Match]) -> Tokens:
    """What places an excerpt where there are no vectors: an axis for each word that was found."""
    found = [match for match in matches if match.end]
    positions = np.array([match.start for match in found], np.int64)
    return Tokens.of_words(positions, np.array([match.bm25 for match in found], np.float32))


def _match(query: str, word: WordScore, part: float, text: str, spans: list[Span]) -> Match:
    start, end = _longest(spans)
    return Match(
        query_token=query[word.start : word.end],
        query_start=word.start,
        query_end=word.end,
        start=start,
        end=end,
        matched=text[start:end],
        similarity=float(part > 0),
        contribution=part,
        bm25=part,
        found=part > 0,
    )
