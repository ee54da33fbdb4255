"""The encoder that users hold."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colplug import limits
from colplug.encoding.checkpoint import DEFAULT_MODEL, Checkpoint, canonical_name, locate
from colplug.encoding.memo import VectorMemo
from colplug.encoding.patches import Patches
from colplug.encoding.protocol import DEFAULT_OVERLAP, DEFAULT_WINDOW, EncoderSettings, Precision
from colplug.encoding.text_model import TextModel
from colplug.encoding.windows import Task, Window, WindowSize
from colplug.errors import ModelError
from colplug.images.inputs import ImageLike, checked_image
from colplug.utils.arrays import Ints, TokenVectors
from colplug.utils.locks import Busy

if TYPE_CHECKING:
    from colplug.encoding.runtime import LoadedModel
    from colplug.encoding.visual import VisualModel

__all__ = ["DEFAULT_MODEL", "Encoder"]

_QUERY_CACHE_BYTES = 16 << 20


class Encoder:
    """Turns text into one vector a token. It loads on first use, and threads can share it.

    Args:
        model: "fast", "multilingual", "visual", or the Hugging Face name or the folder of a
            late-interaction checkpoint or a sentence-transformers embedding model.
        device: A torch device. By default a GPU if there is one, and otherwise the CPU.
        precision: "auto" uses int8 on a CPU and float16 on a GPU, where they prove faithful and
            faster. "float32" is the reference.
        revision: A branch, tag or commit on the hub.
        window: The most tokens that the model reads at once, if it was trained for as many.
            Longer text takes several windows.
        overlap: The tokens that neighbouring windows share.
        threads: The cores that int8 encoding uses. By default, all of them.
        trust_remote_code: Allow a checkpoint to run Python code of its own.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        device: str | None = None,
        precision: Precision = "auto",
        revision: str | None = None,
        window: int = DEFAULT_WINDOW,
        overlap: int = DEFAULT_OVERLAP,
        threads: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.settings = EncoderSettings(
            model=canonical_name(model),
            revision=revision,
            device=device,
            precision=precision,
            window=window,
            overlap=overlap,
            threads=threads,
            trust_remote_code=trust_remote_code,
        )
        self._window_size = WindowSize(self.settings.window, self.settings.overlap)
        self._recent_queries = VectorMemo[str](_QUERY_CACHE_BYTES)
        # Filled on first use. `functools.cached_property` would hold a lock that a fork can strand.
        self._located: Checkpoint | None = None
        self._digest: str | None = None
        self._loaded: LoadedModel | None = None

    def __repr__(self) -> str:
        return f"Encoder({self.settings.model!r}, precision={self.settings.precision!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles carry the settings, not the weights."""
        return functools.partial(Encoder, **self.settings.model_dump()), ()

    @property
    def revision(self) -> str:
        """The hub's commit, or for a folder a hash of the weights."""
        return self._checkpoint.revision

    @property
    def model_digest(self) -> str:
        """A hash of the weights, which is the same under any name and in any folder."""
        if self._digest is None:
            self._digest = self._checkpoint.model_digest()
        return self._digest

    @property
    def is_embedding_model(self) -> bool:
        """Whether the model was trained to give one pooled vector for a text."""
        return self._checkpoint.kind == "embedding"

    @property
    def is_visual_model(self) -> bool:
        """Whether the model reads images."""
        return self._checkpoint.kind == "visual"

    @property
    def dimension(self) -> int:
        return self._model.dimension

    @property
    def device(self) -> str:
        return self._model.device

    @property
    def precision(self) -> str:
        """What was chosen: "int8", "float16", "bfloat16" or "float32"."""
        return self._model.precision

    def encode_queries(self, texts: Iterable[str]) -> list[TokenVectors]:
        """A (tokens, dimension) array for each query. Recent queries are remembered.

        A vector's length is its token's weight, and the mean length is 1. A ColBERT checkpoint
        weighs all tokens alike. A query with no word that the model knows has no rows.
        """
        checked = _check(texts, "query", limits.QUERY_CHARACTERS)
        return self._recent_queries.get(checked, lambda new: self._encode(new, "query"))

    def encode_documents(self, texts: Iterable[str]) -> list[TokenVectors]:
        """A (tokens, dimension) array of unit vectors for each passage.

        A passage with no word that the model knows has no rows.
        """
        checked = _check(texts, "passage", limits.PASSAGE_CHARACTERS)
        return self._encode(checked, "document") if checked else []

    def encode_images(self, images: Iterable[ImageLike]) -> list[TokenVectors]:
        """A (tokens, dimension) array of unit vectors for each path, bytes or PIL image."""
        model = self._visual_model
        numbered = enumerate(limits.check_many(images, "images"))
        checked = [checked_image(image, f"The image at index {i}") for i, image in numbered]
        with Busy():
            return model.encode_images(checked)

    def image_patches(self, image: ImageLike) -> Patches:
        """An image's vectors, laid out in the rows and columns of its patches."""
        model = self._visual_model
        with Busy():
            return model.patches(checked_image(image, "The image"))

    def query_spans(self, text: str) -> Ints:
        """For each of a query's vectors, its token's (start, end); (0, 0) for markers."""
        return self._model.spans(limits.replace_surrogates(text), "query", self._window_size)

    def document_spans(self, text: str) -> Ints:
        """For each of a passage's vectors, its token's (start, end); (0, 0) for markers."""
        return self._model.spans(limits.replace_surrogates(text), "document", self._window_size)

    def document_windows(self, text: str) -> list[Window]:
        """The token ids that the model reads for a passage, and which of them get a vector."""
        model = self._model
        if not isinstance(model, TextModel):
            raise ModelError(f"{self.settings.model} is a visual model, which has no such windows.")
        return model.splitter.split([text], "document", self._window_size)[0]

    def unknown_share(self, text: str) -> float:
        """The share of a text's letters that the model cannot read; 0 if it has no letters.

        That is those in unknown tokens, and those of a script that the vocabulary barely covers.
        """
        return self._model.unknown_share(limits.replace_surrogates(text))

    def background(self) -> list[TokenVectors]:
        """The vectors of 32 fixed paragraphs, which show what a chance match scores.

        Every call returns the same arrays, so do not change them.
        """
        with Busy():
            return self._model.background()

    def _encode(self, texts: Sequence[str], task: Task) -> list[TokenVectors]:
        with Busy():
            return self._model.encode(texts, task, self._window_size)

    @property
    def _checkpoint(self) -> Checkpoint:
        if self._located is None:
            settings = self.settings
            self._located = locate(settings.model, settings.revision, settings.trust_remote_code)
        return self._located

    @property
    def _visual_model(self) -> VisualModel:
        if not self.is_visual_model or isinstance(model := self._model, TextModel):
            raise reads_only_text(self.settings.model)
        return model

    @property
    def _model(self) -> LoadedModel:
        if self._loaded is None:
            from colplug.encoding.runtime import load

            settings = self.settings
            self._loaded = load(
                self._checkpoint, settings.device, settings.precision, settings.threads
            )
        return self._loaded


def reads_only_text(model: str) -> ModelError:
    """The error for an image that is given to a text model."""
    return ModelError(
        f'{model} reads only text. For images, use model="visual": make a new collection with it, '
        'or move one over with copy(uri, model="visual").'
    )


def _check(texts: Iterable[str], kind: str, limit: int) -> list[str]:
    many = limits.check_many(texts, "texts")
    return [
        limits.clean_text(text, f"The {kind} at index {i}", limit) for i, text in enumerate(many)
    ]
