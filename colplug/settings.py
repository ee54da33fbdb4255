"""What a table records about itself."""

import uuid
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 3
"""The newest format that this version reads. A table records the lowest one that it needs."""

Storage = Literal["int4", "int2", "int1", "float16"]

DEFAULT_STORAGE: Storage = "int4"
WIDE_STORAGE: Storage = "int1"
WIDE_DIMENSION = 256
"""From this width on, a model's vectors rank well enough at one bit a dimension, and a page's
patches vary in so few of the dimensions that it may be stored as factors."""


class Settings(BaseModel):
    """A table's record. Its first write settles the model, the dimension and a default storage."""

    model_config = ConfigDict(frozen=True, title="Collection")

    format: int = 1
    table_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    model: str
    revision: str | None = None
    """The model's commit on the hub, or a hash of its folder's weights. Text settles it."""
    model_digest: str | None = None
    """Identifies the model under any name or in any folder. Older tables lack it."""
    embedding_model: bool = False
    """Whether the vectors are an embedding model's hidden states, not a ColBERT head's output."""
    visual_model: bool = False
    """Whether the model reads images."""
    images: bool = False
    """Whether an image has been written, so that the table has a column for them."""
    dimension: int | None = None
    window: int
    overlap: int
    storage: Storage = DEFAULT_STORAGE
    storage_named: bool = True
    """Whether the user chose the storage. If not, the first write chooses it."""
    pool_factor: Annotated[float, Field(ge=1, le=100)] = 1.0

    def updated(self, **changes: object) -> Self:
        """A copy with some changes, under the lowest format that can describe the result."""
        changed = self.model_copy(update=changes)
        return changed.model_copy(update={"format": changed._lowest_format()})

    def _lowest_format(self) -> int:
        is_wide = (self.dimension or 0) >= WIDE_DIMENSION
        if self.images and is_wide and self.storage != "float16":
            return 3
        has_other_vectors = self.embedding_model or self.visual_model
        return 2 if has_other_vectors or self.images or self.storage == "int1" else 1

    def unpinned(self) -> Self:
        """A copy that does not yet say which version of the model encoded the table."""
        return self.updated(
            revision=None, model_digest=None, embedding_model=False, visual_model=False
        )


class Info(BaseModel):
    """A collection's settings and sizes."""

    model_config = ConfigDict(frozen=True)

    settings: Settings
    passages: int
    vectors: int
    table_bytes: int
    """The files of the table, old versions included."""
    index_bytes: int
    """The saved indexes, of centroids and of words."""
