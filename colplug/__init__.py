"""ColBERT retrieval for RAG apps: one vector a token, ranked by MaxSim, on a LanceDB table.

Each name is imported on first use, so that the command line can set the process up beforehand.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from colplug.collection import Collection
    from colplug.encoding.encoder import Encoder
    from colplug.errors import ColplugError
    from colplug.explain.explanation import Explanation
    from colplug.ingest.report import FileReport
    from colplug.ingest.splitting import split_text
    from colplug.passages import Hit, Passage
    from colplug.reranking import Reranker
    from colplug.scoring import maxsim
else:
    _MODULES = {
        "Collection": "collection",
        "ColplugError": "errors",
        "Encoder": "encoding.encoder",
        "Explanation": "explain.explanation",
        "FileReport": "ingest.report",
        "Hit": "passages",
        "Passage": "passages",
        "Reranker": "reranking",
        "maxsim": "scoring",
        "split_text": "ingest.splitting",
    }

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            globals()[name] = getattr(importlib.import_module(f"colplug.{_MODULES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"colplug.{name}"):
            return importlib.import_module(f"colplug.{name}")
        raise AttributeError(f"module 'colplug' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
