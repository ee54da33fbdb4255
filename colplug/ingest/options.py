"""The options of `Collection.add_files` and `colplug index`."""

import codecs
from collections.abc import Mapping
from typing import Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

CHUNK_SIZE = 1_000
SMALLEST_CHUNK = 20
LARGEST_CHUNK = 1_000_000
CODE_PAGE = "cp1252"

Prune = Literal["folders", "all", "none"]


class FileOptions(TypedDict, total=False):
    """How files are read and split.

    Attributes:
        chunk_size: The most characters in a passage.
        chunk_overlap: The most characters that a passage of prose repeats of the one before it.
        encoding: The code page of text files that are not Unicode.
        text_key: The key that holds a JSON record's text.
        metadata: Added to every passage, over the document's own keys.
        prune: Whose passages go when their file no longer exists: files in the given "folders"
            and files that have moved, "all" files, or "none".
        pages: Whether PDFs are indexed as images of their pages, and image files are read. By
            default they are if the model is a visual one.
    """

    chunk_size: int
    chunk_overlap: int
    encoding: str
    text_key: str | None
    metadata: Mapping[str, Any]
    prune: Prune
    pages: bool | None


class Options(BaseModel):
    """`FileOptions`, checked and with their defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", title="the options for files")

    chunk_size: int = Field(CHUNK_SIZE, ge=SMALLEST_CHUNK, le=LARGEST_CHUNK)
    chunk_overlap: int = Field(0, ge=0)
    encoding: str = CODE_PAGE
    text_key: str | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    prune: Prune = "folders"
    pages: bool | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _small_overlap(self) -> Self:
        if 2 * self.chunk_overlap > self.chunk_size:
            raise ValueError("chunk_overlap must be at most half of chunk_size.")
        return self
