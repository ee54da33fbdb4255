"""ColBERT retrieval for RAG apps: one vector a token, ranked by MaxSim, on a LanceDB table."""

from colplug.collection import Collection
from colplug.encoding.encoder import Encoder
from colplug.errors import ColplugError
from colplug.explain.explanation import Explanation
from colplug.ingest.report import FileReport
from colplug.ingest.splitting import split_text
from colplug.passages import Hit, Passage
from colplug.reranking import Reranker
from colplug.scoring import maxsim

__all__ = [
    "Collection",
    "ColplugError",
    "Encoder",
    "Explanation",
    "FileReport",
    "Hit",
    "Passage",
    "Reranker",
    "maxsim",
    "split_text",
]
