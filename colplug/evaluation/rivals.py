"""What colplug is compared with: a single-vector model, and a cross-encoder that reranks it."""

import hashlib
import json
import logging
import sys
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from colplug.encoding import hub
from colplug.utils.arrays import Floats

logger = logging.getLogger(__name__)

# Small batches, which the library sorts by length, waste the least on padding on a CPU.
_CPU_PAIRS = 8
_GPU_PAIRS = 64


class Dense:
    """Exhaustive search over one float32 vector a passage, cut at the model's own length limit."""

    def __init__(self, model: str, reranker: str | None = None) -> None:
        self._name = model
        with hub.client_settings():
            self._model = SentenceTransformer(model)
            self._reranker = CrossEncoder(reranker) if reranker else None
        self._cosine = self._model.similarity_fn_name == "cosine"
        self._passages: dict[str, str] = {}
        self._ids: list[str] = []
        self._vectors = np.zeros((0, 0), np.float32)

    def index(self, passages: dict[str, str], folder: Path) -> int:
        """Encode the passages, unless `folder` has their vectors. Returns the size, with text."""
        self._passages = passages
        self._ids = list(passages)
        texts = list(passages.values())
        weights = sum(float(p.detach().double().sum()) for p in self._model.parameters())
        digest = hashlib.sha256(json.dumps([self._name, f"{weights:.6g}", texts]).encode())
        path = folder / f"dense-{digest.hexdigest()[:24]}.npy"
        if not path.exists():
            logger.info("Encoding %d passages with %s.", len(texts), self._name)
            vectors = self._model.encode_document(
                texts, normalize_embeddings=self._cosine, show_progress_bar=sys.stderr.isatty()
            )
            partial = path.with_suffix(".partial.npy")
            np.save(partial, np.asarray(vectors, np.float32))
            partial.replace(path)
        self._vectors = np.load(path)
        return int(self._vectors.nbytes) + sum(len(text.encode()) for text in texts)

    def scores(self, query: str) -> Floats:
        """The query's similarity to each passage."""
        vector = np.asarray(self._model.encode_query(query, show_progress_bar=False), np.float32)
        if self._cosine:  # Not through BLAS, whose waiting threads would slow torch's down.
            return np.asarray(np.einsum("ij,j->i", self._vectors, vector))
        return np.asarray(self._model.similarity(vector, self._vectors)[0].cpu())

    def search(self, query: str, k: int) -> list[str]:
        scores = self.scores(query)
        best = np.argpartition(-scores, min(k, len(scores)) - 1)[:k]
        return [self._ids[i] for i in best[np.argsort(-scores[best], kind="stable")]]

    def rerank(self, query: str, k: int, depth: int) -> list[str]:
        """The best k by the cross-encoder, out of the best `depth` by the vectors."""
        assert self._reranker is not None
        ids = self.search(query, depth)
        pairs = [(query, self._passages[key]) for key in ids]
        batch = _CPU_PAIRS if self._reranker.device.type == "cpu" else _GPU_PAIRS
        scores = self._reranker.predict(pairs, batch_size=batch, show_progress_bar=False)
        return [ids[i] for i in np.argsort(-np.asarray(scores), kind="stable")[:k]]
