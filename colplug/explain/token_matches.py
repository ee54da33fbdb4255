"""The model's side of an explanation: which token of a passage each query token matches."""

from statistics import fmean
from typing import NamedTuple

import numpy as np

from colplug.explain.excerpts import Tokens, similarities, tidy_span, words_of
from colplug.explain.matches import Match
from colplug.scoring import NO_MATCH
from colplug.storage.rows import Row
from colplug.utils.arrays import Floats, Ints, Mask

# A match's strength runs from 0, the token's usual similarity, to 1, a perfect match, so it does
# not depend on a model's range. A word is found if it stands out both from the rest of the passage
# and from unrelated text.
_FOUND_IN_PASSAGE = 0.33
_FOUND_OVER_BACKGROUND = 0.25
_AS_GOOD = 0.75  # A match in the text that has this share of a title's strength is shown instead.
_TYPICAL_SAMPLE = 64  # Passage vectors from which a query token's usual similarity is taken.


class QueryTokens(NamedTuple):
    """A query's vectors as a search scored them. Every array has one row a vector."""

    text: str
    vectors: Floats  # Of unit length, in the codec's space.
    spans: Ints  # (start, end) in the text; (0, 0) for a marker.
    background: Floats  # The similarity to be expected of unrelated text.
    weights: Floats  # A token contributes `weight * similarity - baseline`.
    baselines: Floats


class PassageTokens(NamedTuple):
    """A passage's vectors, in the codec's space."""

    stored: Floats  # What a search scores. They may be pooled.
    vectors: Floats  # One for each token of the encoded text.
    spans: Ints  # Those tokens' (start, end).


class TokenMatches(NamedTuple):
    """What MaxSim matched in one passage."""

    matches: list[Match]
    total: float  # What all of the query's vectors contribute, markers included.
    tokens: Tokens


def match_tokens(
    query: QueryTokens, row: Row, passage: PassageTokens, no_match: float
) -> TokenMatches:
    """A match for each query token that is part of the query's text.

    `no_match` is what a passage with no vectors scores.
    """
    _, similarity = _nearest(query.vectors, passage.stored)
    contributions = query.weights * similarity - query.baselines
    if not len(passage.stored):
        contributions[:] = no_match / len(contributions)

    encoded = row.text_to_encode
    shift, in_text = _locate_text(row.text, encoded, passage.spans)
    beside_text = (passage.spans[:, 1] > passage.spans[:, 0]) & ~in_text
    shown, strength = _choose_shown(query.vectors, passage.vectors, in_text, beside_text)
    over_background = (similarity - query.background) / np.maximum(1 - query.background, 1e-6)

    numbers = np.flatnonzero(query.spans[:, 1] > query.spans[:, 0]).tolist()
    query_spans = [tidy_span(query.text, *span) for span in query.spans[numbers].tolist()]
    strengths = strength[numbers].tolist()
    margins = over_background[numbers].tolist()
    is_page = row.image_digest is not None
    matches = []
    for word in words_of(query.text, query_spans):
        stands_out = is_page or fmean(strengths[word]) > _FOUND_IN_PASSAGE
        found = stands_out and fmean(margins[word]) > _FOUND_OVER_BACKGROUND
        for number, (query_start, query_end) in zip(numbers[word], query_spans[word], strict=True):
            token = int(shown[number])
            start, end = (
                tidy_span(encoded, *passage.spans[token].tolist()) if token >= 0 else (0, 0)
            )
            is_in_text = token >= 0 and in_text[token]
            match = Match(
                query_token=query.text[query_start:query_end],
                query_start=query_start,
                query_end=query_end,
                start=max(start - shift, 0) if is_in_text else 0,
                end=min(end - shift, len(row.text)) if is_in_text else 0,
                matched=encoded[start:end],
                similarity=float(similarity[number]),
                contribution=float(contributions[number]),
                found=found,
            )
            matches.append(match)
    tokens = text_tokens(query.vectors, row, passage)
    return TokenMatches(matches, float(contributions.sum()), tokens)


def text_tokens(query: Floats, row: Row, passage: PassageTokens) -> Tokens:
    """What places an excerpt: the vectors of the tokens that are in the row's own text."""
    shift, in_text = _locate_text(row.text, row.text_to_encode, passage.spans)
    return Tokens(query, passage.vectors[in_text], passage.spans[in_text, 1] - 1 - shift)


def _locate_text(text: str, encoded: str, spans: Ints) -> tuple[int, Mask]:
    """Where `text` starts in what was encoded, and which tokens are its own.

    LlamaIndex strips what it encodes, so the text's outer white space may be missing there.
    """
    core = text.strip()
    start = encoded.rfind(core) if core else -1
    if start < 0:
        return 0, np.zeros(len(spans), bool)
    ends = spans[:, 1]
    in_text = (ends > spans[:, 0]) & (ends > start) & (ends <= start + len(core))
    leading_space = len(text) - len(text.lstrip())
    return start - leading_space, in_text


def _nearest(query: Floats, vectors: Floats) -> tuple[Ints, Floats]:
    """For each query vector, the most similar of `vectors` (-1 for none), and how similar it is."""
    nearest = np.full(len(query), -1)
    similarity = np.full(len(query), NO_MATCH, np.float32)
    for start, block in similarities(query, vectors):
        rows = block.argmax(0)
        best = block[rows, np.arange(len(rows))]
        better = (best > similarity) | (start == 0)
        nearest[better] = start + rows[better]
        similarity[better] = best[better]
    return nearest, similarity


def _choose_shown(
    query: Floats, vectors: Floats, in_text: Mask, beside_text: Mask
) -> tuple[Ints, Floats]:
    """For each query vector, the passage's token to show (-1 for none), and its strength."""
    if not len(vectors):
        return np.full(len(query), -1), np.zeros(len(query), np.float32)
    sampled = vectors[:: 1 + len(vectors) // _TYPICAL_SAMPLE]
    sample = np.concatenate([block for _, block in similarities(query, sampled)])
    typical = np.sort(sample, axis=0)[len(sample) // 4]  # The lower quartile.

    def best_among(which: Mask) -> tuple[Ints, Floats]:
        nearest, similarity = _nearest(query, vectors[which])
        tokens = np.append(np.flatnonzero(which), -1)[nearest]
        strength = (similarity - typical) / np.maximum(1 - typical, 1e-6)
        return tokens, np.where(tokens < 0, -np.inf, strength)

    own_tokens, text_strength = best_among(in_text)
    if not beside_text.any():
        return own_tokens, text_strength
    other_tokens, other_strength = best_among(beside_text)
    is_as_good = text_strength >= np.minimum(_AS_GOOD * other_strength, other_strength)
    shown = np.where(is_as_good, own_tokens, other_tokens)
    return shown, np.maximum(text_strength, other_strength)
