"""The fuse stage: one score from MaxSim and BM25, on a scale that no other candidate affects.

Raw MaxSim has a different range for each model. So each query token is measured from its
*background similarity* `b`, its mean best match in some fixed, unrelated paragraphs. With `w` for
the token's weight and `best` for its best match in a passage:

    relevance = sum(w (1 - b) (best - b)) / sum(w (1 - b)²)

That is 0 for unrelated text and 1 if every token is matched perfectly, and it is still a weighted
MaxSim, less a constant. BM25 runs from 0 to 1 too, and the hybrid score is their mix:

    score = discount * (model_share * relevance + (1 - model_share) * bm25)

The discount, from `chance`, is the same for all passages.

So it is a MaxSim with reweighted query vectors, plus a number that is known for each passage before
any is retrieved. One pass over the index can rank by it, and no two lists have to be merged.
"""

from typing import NamedTuple

import numpy as np

from colplug.encoding.protocol import TokenEncoder
from colplug.index.candidates import NO_BM25
from colplug.quantization import maxsim
from colplug.scoring import NO_MATCH
from colplug.search.background import background_similarity
from colplug.search.chance import chance_discount
from colplug.storage.table import Table
from colplug.utils.arrays import Floats, Ints, TokenVectors

BM25_SHARE = 1 / 3  # Of the hybrid score, for a query that the model can read.
_LEAST_HEADROOM = 1e-3  # Between a token's background similarity and a perfect match.
_LEAST_WEIGHT = 1e-12

# How far rounding can lift the MaxSim of unit vectors above 1, by the kind of storage.
_FLOAT_ROUNDING = 0.002
_CODE_ROUNDING = 0.05


class ScoreFormula(NamedTuple):
    """How one query scores a passage: `MaxSim / tokens - baseline + bm25_part`."""

    query: maxsim.PreparedQuery | None = None
    """None where the model has no say: in text search, or if it knows no word of the query."""
    token_baselines: Floats | float = 0.0
    """For each query vector, the dot product that counts as no match. `baseline` is their mean."""
    baseline: float = 0.0
    bm25_share: float = 0.0
    bm25_part: Floats = NO_BM25
    """For each slot, its BM25 score times `bm25_share`."""
    padding_score: float | None = 0.0
    """For passages that match nothing, and only make up the k. With None, none is returned."""
    lowest_score: float = 0.0
    overshoot: float = np.inf
    """A score that passes 1 by no more than this is brought back to 1, unless `is_unbounded`."""
    given_vectors: TokenVectors | None = None
    """The query's vectors, where they are scored as they are."""

    @property
    def token_weights(self) -> Floats:
        """The norm of each query vector, as it is scored."""
        assert self.query is not None
        return _norms(self.query.vectors[: self.query.tokens])

    @property
    def is_unbounded(self) -> bool:
        """Whether the query's vectors are so long that a score can truly pass 1."""
        vectors = self.given_vectors
        return vectors is not None and bool(_norms(vectors).mean() > 1 + _FLOAT_ROUNDING)

    def bm25_part_of(self, slots: Ints) -> Floats:
        return self.bm25_part[slots] if len(self.bm25_part) else np.zeros(len(slots), np.float32)

    def clip(self, scores: Floats) -> Floats:
        """Scores that are in order, best first, held within the range of their mode."""
        if not len(scores):
            return scores
        if scores[-1] < self.lowest_score:
            scores = np.maximum(scores, np.float32(self.lowest_score))
        if scores[0] > 1 and not self.is_unbounded:
            scores = np.where(scores <= 1 + self.overshoot, np.minimum(scores, 1), scores)
        return scores


LISTING = ScoreFormula()
"""For a blank query: every passage scores 0."""


def by_maxsim(vectors: TokenVectors, table: Table) -> ScoreFormula:
    """Plain MaxSim over the number of query vectors."""
    if not len(vectors):
        return LISTING
    return ScoreFormula(
        query=maxsim.prepare(vectors, table.codec),
        padding_score=NO_MATCH,
        lowest_score=-np.inf,
        overshoot=_CODE_ROUNDING if table.codec.spec.quantized else _FLOAT_ROUNDING,
        given_vectors=vectors,
    )


def by_bm25(bm25: Floats) -> ScoreFormula:
    """BM25 alone, which returns only passages that share a word with the query."""
    return ScoreFormula(bm25_share=1.0, bm25_part=bm25, padding_score=None)


def by_both(
    text: str, vectors: TokenVectors, bm25: Floats, encoder: TokenEncoder, table: Table
) -> ScoreFormula:
    """The hybrid score. Each query vector's norm is its token's weight. `bm25` is overwritten."""
    if not len(vectors):
        return ScoreFormula(bm25_share=1.0, bm25_part=bm25)
    # BM25 takes over the part of the query that the model cannot read.
    readable = 1 - encoder.unknown_share(text)
    if readable == 0:
        return ScoreFormula(bm25_share=1.0, bm25_part=bm25)
    model_share = (1 - BM25_SHARE) * readable
    discount = chance_discount(text, table.settings.model) ** readable
    bm25_share = discount * (1 - model_share)
    bm25 *= np.float32(bm25_share)

    query = maxsim.prepare(vectors, table.codec)
    weights = _norms(vectors)
    weighted_background = background_similarity(query, encoder, table)  # w b
    background = weighted_background / np.maximum(weights, _LEAST_WEIGHT)  # b
    headroom = np.maximum(1 - background, _LEAST_HEADROOM)  # 1 - b
    # A query vector holds its w already. Its gain is the rest of what multiplies `best` above.
    gains = discount * model_share * headroom / np.mean(weights * headroom**2)
    baselines = gains * weighted_background
    return ScoreFormula(
        query=maxsim.prepare_rotated(query.vectors[: query.tokens] * gains[:, None], table.codec),
        token_baselines=baselines,
        baseline=float(baselines.mean()),
        bm25_share=bm25_share,
        bm25_part=bm25,
    )


def _norms(vectors: TokenVectors) -> Floats:
    norms: Floats = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return norms.astype(np.float32)
