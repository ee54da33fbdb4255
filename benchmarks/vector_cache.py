"""An encoder that keeps passages' vectors on disk, so that each benchmark need not encode them."""

import hashlib
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
import platformdirs

from colplug import Encoder
from colplug.utils.arrays import TokenVectors

CACHE = Path(platformdirs.user_cache_dir("colplug-benchmarks"))
_PART_TEXTS = 250  # Saved at a time, so that a stopped run resumes.


class CachingEncoder(Encoder):
    """Vectors are kept as float16, under the model and the tokens that it reads."""

    def encode_documents(self, texts: Iterable[str]) -> list[TokenVectors]:
        texts = list(texts)
        CACHE.mkdir(parents=True, exist_ok=True)
        vectors = []
        with closing(sqlite3.connect(CACHE / "vectors.sqlite", timeout=600)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, data BLOB)")
            for first in range(0, len(texts), _PART_TEXTS):
                vectors += self._read_or_encode(database, texts[first : first + _PART_TEXTS])
        return vectors

    def _read_or_encode(self, database: sqlite3.Connection, texts: list[str]) -> list[TokenVectors]:
        keys = [self._key(text) for text in texts]
        marks = ",".join("?" * len(keys))
        found = dict(database.execute(f"SELECT * FROM vectors WHERE key IN ({marks})", keys))
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        encoded = zip(missing, super().encode_documents(missing.values()), strict=True)
        new = {key: vectors.astype(np.float16).tobytes() for key, vectors in encoded}
        with database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", new.items())
        found |= new
        flat = (np.frombuffer(found[key], np.float16).astype(np.float32) for key in keys)
        return [values.reshape(-1, self.dimension) for values in flat]

    def _key(self, text: str) -> bytes:
        digest = hashlib.sha256(f"{self.revision} {self.precision}".encode())
        for window in self.document_windows(text):
            digest.update(window.ids.tobytes() + window.kept.tobytes())
        return digest.digest()
