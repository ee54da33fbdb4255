"""ColBERT behind any retriever. It needs no table."""

from collections.abc import Iterable

import numpy as np

from colplug import limits
from colplug.encoding.encoder import DEFAULT_MODEL, Encoder
from colplug.encoding.memo import VectorMemo
from colplug.encoding.resolver import Model
from colplug.quantization import maxsim
from colplug.quantization.codec import Codec
from colplug.scoring import NO_MATCH
from colplug.utils.arrays import Array


class Reranker:
    """Orders texts by MaxSim, and remembers recent texts' vectors within `cache_bytes`."""

    def __init__(self, model: Model | None = None, *, cache_bytes: int = 256 << 20) -> None:
        self.encoder = model if isinstance(model, Encoder) else Encoder(model or DEFAULT_MODEL)
        self._memo = VectorMemo(limits.check_count(cache_bytes, "cache_bytes"))

    def rerank(
        self, query: str, texts: Iterable[str], top_n: int | None = None
    ) -> list[tuple[int, float]]:
        """The best texts' positions, each with a score on the scale of a search's. Best first."""
        top_n = None if top_n is None else limits.check_count(top_n, "top_n")
        many = enumerate(limits.check_many(texts, "texts"))
        checked = [
            limits.check_text(text, f"Text {i}", limits.PASSAGE_CHARACTERS) for i, text in many
        ]
        scores = np.zeros(len(checked), np.float32)
        if checked and len(vectors := self.encoder.encode_queries([query])[0]):
            passages = self._memo.get(checked, self._encode)
            codec = Codec("float16", vectors.shape[1], ())
            scores = maxsim.score(maxsim.prepare(vectors, codec), codec.pack(passages), codec)
        order = np.argsort(-scores, kind="stable")[:top_n].tolist()
        return [(i, float(scores[i]) if np.isfinite(scores[i]) else NO_MATCH) for i in order]

    def _encode(self, texts: list[str]) -> list[Array]:
        return [vectors.astype(np.float16) for vectors in self.encoder.encode_documents(texts)]

    def __deepcopy__(self, _: object) -> "Reranker":
        return self
