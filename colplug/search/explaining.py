"""Takes a search's scores apart again, word by word."""

from collections.abc import Iterator

import numpy as np

from colplug.encoding.protocol import TokenEncoder
from colplug.explain.excerpts import Tokens
from colplug.explain.explanation import Explanation
from colplug.explain.matches import Match
from colplug.explain.token_matches import PassageTokens, QueryTokens, TokenMatches, text_tokens
from colplug.explain.word_matches import first_token, located_in_text, tokens_of, with_bm25
from colplug.lexical.bm25 import WordScore
from colplug.passages import Highlight
from colplug.quantization.codec import Packed
from colplug.search.background import background_similarity
from colplug.search.fusion import ScoreFormula
from colplug.search.queries import Question
from colplug.simd.float_tiles import float_panels
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.rows import Row
from colplug.storage.table import Table
from colplug.text.terms import query_words
from colplug.utils.arrays import Floats, Ints, TokenVectors

_LEAST_WEIGHT = np.float32(1e-12)
_NO_SPANS = np.zeros((0, 2), np.int64)


def explain_slots(
    snapshot: Snapshot,
    slots: Ints,
    question: Question,
    formula: ScoreFormula,
    words: list[WordScore],
    encoder: TokenEncoder | None,
) -> list[Explanation]:
    """An explanation for each slot. `words` are BM25's parts of their scores, if it has any."""
    text = question.text or ""
    query = _query_tokens(question, formula, encoder, snapshot.table)
    passages = _passages(snapshot, slots, encoder) if query and encoder else None
    explanations = []
    for i, row in enumerate(snapshot.rows(slots)):
        by_model: list[Match] = []
        parts = [formula.bm25_share * float(word.scores[i]) for word in words]
        unclipped = sum(parts)
        tokens = Tokens.none()
        if query and passages:
            _, passage = next(passages)
            contributions = _contributions(query, formula, passage)
            by_model = TokenMatches(query, row, passage).matches(contributions)
            unclipped += float(contributions.sum())
            [tokens] = text_tokens(query.vectors, [(row, passage)])
        matches = with_bm25(by_model, text, words, parts, row.text)
        if row.image_digest:
            matches = located_in_text(matches, words, row.text)
        score = float(formula.clip(np.array([unclipped], np.float32))[0])
        explanation = Explanation.with_tokens(
            tokens_of(matches) if tokens.is_empty else tokens,
            query=text,
            id=row.id,
            text=row.text,
            score=score,
            matches=tuple(matches),
            remainder=score - sum(match.contribution for match in matches),
        )
        explanations.append(explanation)
    return explanations


def model_highlights(
    snapshot: Snapshot,
    slots: Ints,
    question: Question,
    formula: ScoreFormula,
    encoder: TokenEncoder | None,
) -> list[tuple[Highlight, ...]] | None:
    """Each slot's highlights, with no whole explanation. None where BM25 has to place some."""
    if any(row.image_digest for row in snapshot.rows(slots)):
        return None
    query = _query_tokens(question, formula, encoder, snapshot.table)
    if not (query and encoder):
        return None
    words = query_words(query.text) if formula.bm25_share else []
    if any(first_token(query.spans, word.start, word.end) is None for word in words):
        return None
    passages = _passages(snapshot, slots, encoder)
    matches = [TokenMatches(query, row, passage) for row, passage in passages]
    return [each.highlights() for each in matches]


def tokens_for_excerpts(
    snapshot: Snapshot, slots: Ints, query: TokenVectors, encoder: TokenEncoder
) -> list[Tokens]:
    """For each slot, just the part of an explanation that finds the best part of its text."""
    return text_tokens(snapshot.table.codec.rotate(query), _passages(snapshot, slots, encoder))


def _query_tokens(
    question: Question, formula: ScoreFormula, encoder: TokenEncoder | None, table: Table
) -> QueryTokens | None:
    """The query as it was scored; None if the model had no say."""
    scored = formula.query
    if scored is None or encoder is None or question.text is None:
        return None
    lengths: Floats = np.maximum(formula.token_weights, _LEAST_WEIGHT)
    return QueryTokens(
        text=question.text,
        vectors=scored.vectors[: scored.tokens] / lengths[:, None],
        spans=encoder.query_spans(question.text),
        background=background_similarity(scored, encoder, table) / lengths,
    )


def _contributions(query: QueryTokens, formula: ScoreFormula, passage: PassageTokens) -> Floats:
    """What each of the query's vectors adds to a passage's score, markers included."""
    count = len(query.vectors)
    if not len(passage.stored):
        return np.full(count, (formula.padding_score or 0.0) / count, np.float32)
    similarities = passage.best_similarities(float_panels(query.vectors.T))[:count]
    weighted = formula.token_weights * similarities
    return np.asarray((weighted - formula.token_baselines) / count, np.float32)


def _passages(
    snapshot: Snapshot, slots: Ints, encoder: TokenEncoder
) -> Iterator[tuple[Row, PassageTokens]]:
    """Each row with its tokens. All are tokenized first, while the CPU's cache is warm for it."""
    packed = snapshot.vectors(slots, remember=True)
    rows = snapshot.rows(slots)
    spans = [
        encoder.document_spans(row.text_to_encode) if length and not row.image_digest else _NO_SPANS
        for row, length in zip(rows, packed.lengths.tolist(), strict=True)
    ]
    for i, row in enumerate(rows):
        yield row, _passage_tokens(row, packed.passage(i), spans[i], snapshot.table, encoder)


def _passage_tokens(
    row: Row, packed: Packed, spans: Ints, table: Table, encoder: TokenEncoder
) -> PassageTokens:
    """Where the stored vectors are not one for each token, the text is encoded again."""
    stored = table.codec.vectors_of(packed, 0)
    if row.image_digest or not len(stored):  # A page's vectors are of patches, not of its text.
        return PassageTokens(stored, stored[:0], spans)
    if table.settings.pool_factor == 1 and len(spans) == len(stored):
        return PassageTokens(stored, stored, spans)
    [vectors] = encoder.encode_documents([row.text_to_encode])
    return PassageTokens(stored, table.codec.rotate(vectors), spans)
