"""ColBERT behind any retriever. It needs no table."""

from collections.abc import Iterable

import numpy as np

from colplug import limits
from colplug.encoding.checkpoint import DEFAULT_MODEL
from colplug.encoding.memo import VectorMemo
from colplug.encoding.resolver import Model, as_encoder
from colplug.quantization import maxsim
from colplug.quantization.codec import Codec
from colplug.scoring import NO_MATCH
from colplug.utils.arrays import Array, Floats


class Reranker:
    """Orders texts by MaxSim, and remembers recent texts' vectors within `cache_bytes`."""

    def __init__(self, model: Model | None = None, *, cache_bytes: int = 256 << 20) -> None:
        self.encoder = as_encoder(model or DEFAULT_MODEL)
        self._memo = VectorMemo(limits.check_count(cache_bytes, "cache_bytes"))

    def rerank(
        self, query: str, texts: Iterable[str], top_n: int | None = None
    ) -> list[tuple[int, float]]:
        """The best texts' positions, best first, with scores as `mode="maxsim"` gives them."""
        top_n = None if top_n is None else limits.check_count(top_n, "top_n")
        checked = [
            limits.clean_text(text, f"Text {i}", limits.PASSAGE_CHARACTERS)
            for i, text in enumerate(limits.check_many(texts, "texts"))
        ]
        scores = self._scores(query, checked) if checked else np.zeros(0, np.float32)
        order = np.argsort(-scores, kind="stable")[:top_n].tolist()
        return [(i, float(scores[i])) for i in order]

    def _scores(self, query: str, texts: list[str]) -> Floats:
        [vectors] = self.encoder.encode_queries([query])
        if not len(vectors):
            return np.zeros(len(texts), np.float32)
        codec = Codec("float16", vectors.shape[1], ())
        packed = codec.pack(self._memo.get(texts, self._encode))
        scores = maxsim.score(maxsim.prepare(vectors, codec), packed, codec)
        return scores.clip(NO_MATCH, 1)  # An empty text scores -inf, and rounding can pass 1.

    def _encode(self, texts: list[str]) -> list[Array]:
        return [vectors.astype(np.float16) for vectors in self.encoder.encode_documents(texts)]

    def __deepcopy__(self, _: object) -> Reranker:
        """Frameworks copy their components, and a copy should share the remembered vectors."""
        return self
