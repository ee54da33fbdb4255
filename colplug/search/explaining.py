"""Takes a search's scores apart again, word by word."""

import numpy as np

from colplug.encoding.protocol import TokenEncoder
from colplug.explain.excerpts import Tokens
from colplug.explain.explanation import Explanation
from colplug.explain.token_matches import (
    PassageTokens,
    QueryTokens,
    TokenMatches,
    match_tokens,
    text_tokens,
)
from colplug.explain.word_matches import located_in_text, tokens_of, with_bm25
from colplug.lexical.bm25 import WordScore
from colplug.quantization.codec import Packed
from colplug.search.background import background_similarity
from colplug.search.fusion import ScoreFormula
from colplug.search.queries import Question
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.rows import Row
from colplug.storage.table import Table
from colplug.utils.arrays import Floats, Ints, TokenVectors


def explain_slots(
    snapshot: Snapshot,
    slots: Ints,
    question: Question,
    formula: ScoreFormula,
    words: list[WordScore],
    encoder: TokenEncoder | None,
) -> list[Explanation]:
    """An explanation for each slot. `words` are BM25's parts of their scores, if it has any."""
    query = question.text or ""
    rows = snapshot.rows(slots)
    by_model = _model_matches(snapshot, slots, rows, question, formula, encoder)
    explanations = []
    for i, (row, model) in enumerate(zip(rows, by_model, strict=True)):
        parts = [formula.bm25_share * float(word.scores[i]) for word in words]
        matches = with_bm25(model.matches if model else [], query, words, parts, row.text)
        if row.image_digest:
            matches = located_in_text(matches, words, row.text)
        unclipped = sum(parts) + (model.total if model else 0)
        score = float(formula.clip(np.array([unclipped], np.float32))[0])
        explanation = Explanation.with_tokens(
            model.tokens if model and len(model.tokens.vectors) else tokens_of(matches),
            query=query,
            id=row.id,
            text=row.text,
            score=score,
            matches=tuple(matches),
            remainder=score - sum(match.contribution for match in matches),
        )
        explanations.append(explanation)
    return explanations


def tokens_for_excerpts(
    snapshot: Snapshot, slots: Ints, query: TokenVectors, encoder: TokenEncoder
) -> list[Tokens]:
    """For each slot, just the part of an explanation that finds the best part of its text."""
    table = snapshot.table
    rotated = table.codec.rotate(query)
    packed = snapshot.vectors(slots, remember=True)
    return [
        text_tokens(rotated, row, _passage_tokens(row, packed.passage(i), table, encoder))
        for i, row in enumerate(snapshot.rows(slots))
    ]


def _model_matches(
    snapshot: Snapshot,
    slots: Ints,
    rows: list[Row],
    question: Question,
    formula: ScoreFormula,
    encoder: TokenEncoder | None,
) -> list[TokenMatches | None]:
    """For each row, what MaxSim matched; None if the model had no say."""
    scored = formula.query
    if scored is None or encoder is None or question.text is None:
        return [None] * len(rows)
    table = snapshot.table
    lengths: Floats = np.maximum(formula.token_weights, np.float32(1e-12))
    query = QueryTokens(
        text=question.text,
        vectors=scored.vectors[: scored.tokens] / lengths[:, None],
        spans=encoder.query_spans(question.text),
        background=background_similarity(scored, encoder, table) / lengths,
        weights=lengths / np.float32(scored.tokens),
        baselines=np.full_like(lengths, formula.token_baselines) / np.float32(scored.tokens),
    )
    packed = snapshot.vectors(slots, remember=True)
    passages = (
        _passage_tokens(row, packed.passage(i), table, encoder) for i, row in enumerate(rows)
    )
    return [
        match_tokens(query, row, passage, formula.padding_score or 0.0)
        for row, passage in zip(rows, passages, strict=True)
    ]


def _passage_tokens(row: Row, packed: Packed, table: Table, encoder: TokenEncoder) -> PassageTokens:
    """Where the stored vectors are not one for each token, the text is encoded again."""
    stored = table.codec.unpack(packed)
    if row.image_digest or not len(stored):  # A page's vectors are of patches, not of its text.
        return PassageTokens(stored, stored[:0], np.zeros((0, 2), np.int64))
    spans = encoder.document_spans(row.text_to_encode)
    if table.settings.pool_factor == 1 and len(spans) == len(stored):
        return PassageTokens(stored, stored, spans)
    [vectors] = encoder.encode_documents([row.text_to_encode])
    return PassageTokens(stored, table.codec.rotate(vectors), spans)
