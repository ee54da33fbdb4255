"""This machine's cache of what is derived from a model. Any file in it can be made again."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterator

import filelock
import numpy as np

from colplug.encoding.background_texts import BACKGROUND_TEXTS
from colplug.utils.array_files import cache_folder, read_arrays, write_arrays
from colplug.utils.arrays import Array, TokenVectors, offsets_of

logger = logging.getLogger(__name__)

_VERSION = 2  # Raise it whenever the same model would now give other contents.

type Arrays = dict[str, Array]


class PreparedFile:
    """One cached file of arrays. `sources` is all that its contents depend on."""

    def __init__(self, kind: str, *sources: str) -> None:
        self._fingerprint = " ".join([kind, str(_VERSION), *sources])
        digest = hashlib.sha256(self._fingerprint.encode()).hexdigest()
        self._path = cache_folder() / f"{kind}-{digest[:32]}.npz"

    def read_or_make(self, make: Callable[[], Arrays]) -> Arrays:
        """The file's arrays. If it is missing or damaged, one process makes it and others wait."""
        if (arrays := self._read()) is None:
            with self._exclusive():
                if (arrays := self._read()) is None:
                    arrays = make()
                    self._write(arrays)
        return arrays

    def replace(self, arrays: Arrays) -> None:
        with self._exclusive():
            self._write(arrays)

    def _read(self) -> Arrays | None:
        try:
            with self._path.open("rb") as file:
                return read_arrays(file, self._fingerprint)
        except OSError:
            return None

    def _write(self, arrays: Arrays) -> None:
        partial = self._path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                write_arrays(file, self._fingerprint, arrays)
            partial.replace(self._path)
        except OSError as error:
            logger.warning("The prepared model could not be cached (%s). Set COLPLUG_CACHE.", error)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Lock the file, unless the cache is read-only."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(self._path.with_suffix(".lock")))
            yield


def cached_background(
    model_key: str, precision: str, encode: Callable[[], list[TokenVectors]]
) -> list[TokenVectors]:
    """A model's vectors for the background paragraphs, which are encoded once on each machine."""

    def make() -> Arrays:
        passages = encode()
        lengths = [len(vectors) for vectors in passages]
        return {"vectors": np.concatenate(passages), "offsets": offsets_of(lengths)}

    texts_digest = hashlib.sha256("\n".join(BACKGROUND_TEXTS).encode()).hexdigest()
    arrays = PreparedFile("background", model_key, precision, texts_digest).read_or_make(make)
    return np.split(arrays["vectors"], arrays["offsets"][1:-1])
