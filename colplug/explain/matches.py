"""The parts of an explanation."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class Match(BaseModel):
    """One token of the query, and the token of the passage that it is most similar to.

    A word that the model does not read, as in text search, is one token that only BM25 matches.
    """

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
    """The best cosine with any stored vector of the passage. For BM25 alone, it is 1 or 0."""
    contribution: float
    """This token's part of the score, with `bm25` included."""
    bm25: float = 0.0
    """BM25's part of the contribution. A word's first token has all of the word's."""
    found: bool
    """False if this token's whole word matches no better than unrelated text would."""


class WordSummary(NamedTuple):
    """One word of the query, as a row of an explanation's table."""

    word: str
    answer: str  # The word of the passage that it matches best, if any.
    is_beside_text: bool  # The answer is in a title or metadata that was encoded with the text.
    is_missing: bool
    similarity: float
    bm25: float
    contribution: float


class Run(NamedTuple):
    """A stretch of the passage's text."""

    text: str
    query_word: str | None = None  # The word that it answers, if any.
