"""The encoder that users hold."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from colplug import limits
from colplug.encoding.checkpoint import Checkpoint, canonical_name, locate
from colplug.encoding.memo import VectorMemo
from colplug.encoding.windows import Splitter, Template
from colplug.utils.arrays import Ints, TokenVectors

if TYPE_CHECKING:
    from colplug.encoding.runtime import Runtime

DEFAULT_MODEL = "colbert-ir/colbertv2.0"
DEFAULT_WINDOW = 512
DEFAULT_OVERLAP = 32
_QUERY_CACHE_BYTES = 16 << 20


class EncoderSettings(BaseModel):
    model_config = ConfigDict(frozen=True, title="Encoder", extra="forbid")

    model: str
    revision: str | None
    device: str | None
    precision: Literal["auto", "float32"]
    window: Annotated[int, Field(ge=16)]
    overlap: Annotated[int, Field(ge=0)]
    threads: Annotated[int, Field(ge=1)] | None
    trust_remote_code: bool


class Encoder:
    """Turns text into one vector a token. It loads on first use, and threads can share it.

    Args:
        model: A late-interaction checkpoint: a Hugging Face name or a folder.
        device: A torch device. By default a GPU if there is one, and otherwise the CPU.
        precision: "auto" uses int8 on a CPU and float16 on a GPU, where they prove faithful and
            faster. "float32" is the reference.
        revision: A branch, tag or commit on the hub.
        window: The most tokens that the model reads at once. Longer text takes several windows.
        overlap: The tokens that neighbouring windows share.
        threads: The cores that int8 encoding uses. By default, all of them.
        trust_remote_code: Allow a checkpoint to run Python code of its own.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        device: str | None = None,
        precision: Literal["auto", "float32"] = "auto",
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
        self._queries = VectorMemo(_QUERY_CACHE_BYTES)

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
    def dimension(self) -> int:
        return self._runtime.recipe.dimension

    @property
    def device(self) -> str:
        return self._runtime.network.device

    @property
    def precision(self) -> str:
        """What was chosen: "int8", "float16" or "float32"."""
        return self._runtime.network.precision

    def encode_queries(self, texts: Iterable[str]) -> list[TokenVectors]:
        """A (tokens, dimension) array for each query. Recent queries are remembered."""
        checked = _check(texts, "query", limits.QUERY_CHARACTERS)
        return self._queries.get(checked, lambda new: self._encode(new, self._runtime.recipe.query))

    def encode_documents(self, texts: Iterable[str]) -> list[TokenVectors]:
        """A (tokens, dimension) array for each passage. One with no words has no rows."""
        checked = _check(texts, "passage", limits.PASSAGE_CHARACTERS)
        return self._encode(checked, self._runtime.recipe.passage) if checked else []

    def query_spans(self, text: str) -> Ints:
        """For each of a query's vectors, its token's (start, end); (0, 0) for markers."""
        return self._splitter.spans(text, self._runtime.recipe.query)

    def document_spans(self, text: str) -> Ints:
        """For each of a passage's vectors, its token's (start, end); (0, 0) for markers."""
        return self._splitter.spans(text, self._runtime.recipe.passage)

    def _encode(self, texts: Sequence[str], frame: Template) -> list[TokenVectors]:
        recipe, network = self._runtime
        split = [self._splitter.split(text, frame) for text in texts]
        outputs = iter(network.run([window for windows in split for window in windows]))
        encoded = []
        for windows in split:
            parts = [next(outputs)[window.kept] for window in windows]
            vectors = np.concatenate([np.zeros((0, recipe.dimension), np.float32), *parts])
            if recipe.normalize:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            encoded.append(vectors)
        return encoded

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        settings = self.settings
        return locate(settings.model, settings.revision, settings.trust_remote_code)

    @functools.cached_property
    def _runtime(self) -> "Runtime":
        from colplug.encoding.runtime import load

        settings = self.settings
        return load(self._checkpoint, settings.device, settings.precision, settings.threads)

    @functools.cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self._runtime.recipe, self.settings.window, self.settings.overlap)


def _check(texts: Iterable[str], kind: str, limit: int) -> list[str]:
    many = limits.check_many(texts, "texts")
    return [
        limits.check_text(text, f"The {kind} at index {i}", limit) for i, text in enumerate(many)
    ]
