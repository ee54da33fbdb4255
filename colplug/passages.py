"""What goes into a collection, and what comes out."""

import math
import uuid
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

Mode = Literal["maxsim", "hybrid", "text"]

RELEVANT_SCORE = 0.25
"""Among thousands of passages, a best hybrid score below this is most likely a stray match."""

_MANY_PASSAGES = 2_000


def stray_score(passages: int) -> float:
    """The score below which a best hit is likely a stray match, in a table of this size.

    The best of n chance scores grows as the root of the logarithm of n. So in a small table, a
    score well below `RELEVANT_SCORE` still stands out.
    """
    size = min(max(passages, 2), _MANY_PASSAGES)
    return RELEVANT_SCORE * math.sqrt(math.log(size, _MANY_PASSAGES))


def new_id() -> str:
    return str(uuid.uuid4())


class Passage(BaseModel):
    """One row of a collection."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str = Field(default_factory=new_id)
    text: str
    metadata: dict[str, Any] = Field(default_factory=dict)
    encoded_text: str | None = None
    """What the model reads, where that is not `text`: the text under its title, say."""
    source: str | None = None
    """The document that this passage is a part of."""
    source_hash: str | None = None
    """The version of that document."""
    extras: dict[str, Any] = Field(default_factory=dict)
    """What a framework needs to rebuild its own object. Filters do not see it."""
    image: Any = Field(default=None, exclude=True, repr=False)
    """To write a page or a picture: its path, its bytes or a PIL image. The model reads that, and
    BM25 reads `text`. A passage that is read has `None` here: call `Collection.image`."""
    image_digest: str | None = None
    """Identifies a stored image. A passage that is written with it keeps that image."""

    @property
    def has_image(self) -> bool:
        return self.image_digest is not None or self.image is not None

    @property
    def text_to_encode(self) -> str:
        return self.text if self.encoded_text is None else self.encoded_text


class Highlight(BaseModel):
    """`text[start:end]` of a hit answered a word of the query."""

    model_config = ConfigDict(frozen=True)

    start: int
    end: int
    query_word: str
    similarity: float


class Hit(Passage):
    """A passage that a search found. A higher score is better, and by default it is from 0 to 1."""

    score: float
    highlights: tuple[Highlight, ...] = ()


class Source(NamedTuple):
    """What a collection holds of one document."""

    hash: str | None  # None if its passages disagree.
    ids: list[str]
