"""What the rest of colplug needs of an encoder."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from colplug.encoding.patches import Patches
from colplug.images.inputs import ImageLike
from colplug.images.stored import StoredImage
from colplug.utils.arrays import Ints, TokenVectors

DEFAULT_WINDOW = 512
DEFAULT_OVERLAP = 32

Precision = Literal["auto", "float32"]


class EncoderSettings(BaseModel):
    """The arguments of an `Encoder`, checked. A table records `model`, `window` and `overlap`."""

    model_config = ConfigDict(frozen=True, title="Encoder", extra="forbid")

    model: str
    revision: str | None = None
    device: str | None = None
    precision: Precision = "auto"
    window: Annotated[int, Field(ge=16)] = DEFAULT_WINDOW
    overlap: Annotated[int, Field(ge=0)] = DEFAULT_OVERLAP
    threads: Annotated[int, Field(ge=1)] | None = None
    trust_remote_code: bool = False


class TokenEncoder(Protocol):
    """Turns text into one vector a token. `Encoder` is the implementation for real models.

    Reading `settings` costs nothing. Any other member may load the model and raise `ModelError`.
    """

    @property
    def settings(self) -> EncoderSettings: ...

    @property
    def revision(self) -> str:
        """The version of the model that `settings.model` names."""

    @property
    def model_digest(self) -> str:
        """The same for every copy of the model, whatever its name or folder."""

    @property
    def is_embedding_model(self) -> bool:
        """Whether the model was trained to give one pooled vector for a text."""

    @property
    def is_visual_model(self) -> bool:
        """Whether the model reads images."""

    @property
    def dimension(self) -> int:
        """The width of a token's vector."""

    @property
    def device(self) -> str:
        """Where the model runs, as torch names it."""

    @property
    def precision(self) -> str:
        """The number format in which the model runs."""

    def encode_queries(self, texts: Iterable[str]) -> list[TokenVectors]:
        """Each query's vectors. A vector's length is its token's weight, and the mean is 1."""

    def encode_documents(self, texts: Iterable[str]) -> list[TokenVectors]:
        """Each passage's vectors, of unit length."""

    def encode_images(self, images: Iterable[ImageLike]) -> list[TokenVectors]:
        """Each image's vectors, of unit length. A text model raises `ModelError`."""

    def image_patches(self, image: ImageLike) -> Patches:
        """An image's vectors, laid out as their patches are."""

    def query_spans(self, text: str) -> Ints:
        """For each of a query's vectors, its token's (start, end) in `text`."""

    def document_spans(self, text: str) -> Ints:
        """For each of a passage's vectors, its token's (start, end) in `text`."""

    def unknown_share(self, text: str) -> float:
        """The share of a text's letters that the model cannot read, from 0 to 1."""

    def background(self) -> list[TokenVectors]:
        """The vectors of some fixed passages, which show what a chance match scores."""


def encode_mixed(
    inputs: Sequence[str | StoredImage], encoder: TokenEncoder, *, as_queries: bool
) -> list[TokenVectors]:
    """The vectors of some texts and images, in their order."""
    texts = [each for each in inputs if isinstance(each, str)]
    images = [each for each in inputs if not isinstance(each, str)]
    of_images = iter(encoder.encode_images(images) if images else [])
    of_texts = iter(
        encoder.encode_queries(texts) if as_queries else encoder.encode_documents(texts)
    )
    return [next(of_texts if isinstance(each, str) else of_images) for each in inputs]
