"""What a table records about itself."""

import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1
Storage = Literal["int4", "int2", "int1", "float16"]


class Settings(BaseModel):
    """Storage is fixed when the table is made. First writes settle the model and the dimension."""

    model_config = ConfigDict(frozen=True, title="Collection")

    format: int = FORMAT
    table_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    model: str
    revision: str | None = None
    dimension: int | None = None
    window: int
    overlap: int
    storage: Storage = "int4"
    pool_factor: Annotated[float, Field(ge=1, le=100)] = 1.0


class Info(BaseModel):
    """A collection's settings and sizes."""

    model_config = ConfigDict(frozen=True)

    settings: Settings
    passages: int
    vectors: int
    table_bytes: int
    """The files of the table, old versions and its text index included."""
    index_bytes: int
    """The saved search index."""
