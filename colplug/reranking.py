"""ColBERT behind any retriever. It needs no table."""

from collections.abc import Iterable

import numpy as np

from colplug import limits
from colplug.encoding.checkpoint import DEFAULT_MODEL
from colplug.encoding.memo import VectorMemo
from colplug.encoding.protocol import encode_mixed
from colplug.encoding.resolver import Model, as_encoder
from colplug.images.inputs import ImageLike, checked_image, is_image
from colplug.images.stored import StoredImage
from colplug.quantization import maxsim
from colplug.quantization.codec import Codec
from colplug.scoring import NO_MATCH
from colplug.utils.arrays import Array, Floats

type _Key = str | bytes  # A text, or the digest of an image.


class Reranker:
    """Orders passages by MaxSim, and remembers recent ones' vectors within `cache_bytes`."""

    def __init__(self, model: Model | None = None, *, cache_bytes: int = 256 << 20) -> None:
        self.encoder = as_encoder(model or DEFAULT_MODEL)
        self._memo = VectorMemo[_Key](limits.check_count(cache_bytes, "cache_bytes"))

    def rerank(
        self, query: str, texts: Iterable[ImageLike], top_n: int | None = None
    ) -> list[tuple[int, float]]:
        """The best texts' positions, best first, with scores as `mode="maxsim"` gives them.

        With a visual model, a `Path`, bytes or a PIL image can stand in place of a text.
        """
        top_n = None if top_n is None else limits.check_count(top_n, "top_n")
        checked = [_checked(text, i) for i, text in enumerate(limits.check_many(texts, "texts"))]
        scores = self._scores(query, checked) if checked else np.zeros(0, np.float32)
        order = np.argsort(-scores, kind="stable")[:top_n].tolist()
        return [(i, float(scores[i])) for i in order]

    def _scores(self, query: str, passages: list[str | StoredImage]) -> Floats:
        [vectors] = self.encoder.encode_queries([query])
        if not len(vectors):
            return np.zeros(len(passages), np.float32)
        codec = Codec("float16", vectors.shape[1], ())
        packed = codec.pack(self._vectors(passages))
        scores = maxsim.score(maxsim.prepare(vectors, codec), packed, codec)
        return scores.clip(NO_MATCH, 1)  # An empty text scores -inf, and rounding can pass 1.

    def _vectors(self, passages: list[str | StoredImage]) -> list[Array]:
        keys = [each if isinstance(each, str) else each.digest.encode() for each in passages]
        by_key = dict(zip(keys, passages, strict=True))

        def encode(unknown: list[_Key]) -> list[Array]:
            encoded = encode_mixed([by_key[key] for key in unknown], self.encoder, as_queries=False)
            return [vectors.astype(np.float16) for vectors in encoded]

        return self._memo.get(keys, encode)

    def __deepcopy__(self, _: object) -> Reranker:
        """Frameworks copy their components, and a copy should share the remembered vectors."""
        return self


def _checked(passage: object, index: int) -> str | StoredImage:
    if is_image(passage):
        return checked_image(passage, f"The image at index {index}")
    return limits.clean_text(passage, f"Text {index}", limits.PASSAGE_CHARACTERS)
