"""All that is needed to feed a model and finish its vectors, without loading torch."""

from pydantic import BaseModel, ConfigDict


class Template(BaseModel):
    """What a model puts around the text of a query, or of a passage. Tokens are given by id."""

    model_config = ConfigDict(frozen=True)

    opening: tuple[int, ...]  # Control tokens, such as [CLS] and a marker.
    prompt: str  # Ordinary text that goes before the user's.
    closing: tuple[int, ...]
    skipped: tuple[int, ...]  # Tokens whose vectors are dropped, such as ColBERT's punctuation.
    expand_to: int = 0  # Query expansion pads a shorter input to this many tokens.
    expand_with: int = 0
    expansion_attended: bool = False  # Whether other tokens attend to that padding.


class Vocabulary(BaseModel):
    """What a model's tokens can express."""

    model_config = ConfigDict(frozen=True)

    size: int
    unknown: int | None  # The token that stands for any text which has no other.
    wordless: tuple[int, ...]  # Tokens of nothing but space and punctuation.
    scripts: frozenset[str]  # The writing systems that it covers well enough to read.


class ModelSpec(BaseModel):
    """A model's tokenizer, its templates and its shape."""

    model_config = ConfigDict(frozen=True)

    tokenizer: str  # In the JSON format of the tokenizers library.
    vocabulary: Vocabulary
    query: Template
    passage: Template
    positions: int  # The longest window that the model takes.
    dimension: int
    weighted_queries: bool  # Whether a query vector's length before normalizing is its weight.
