"""The cache of what is derived from a model. Its files serve any CPU, and can be made again."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from colplug.encoding.background_texts import BACKGROUND_TEXTS
from colplug.utils.arrays import Array, TokenVectors, offsets_of
from colplug.utils.cache_folders import cache_folder
from colplug.utils.mapped_files import map_arrays, write_mappable

logger = logging.getLogger(__name__)

_VERSION = 3  # Raise it whenever the same model would now give other contents.

type Arrays = dict[str, Array]


class PreparedFile:
    """One cached file of arrays. `sources` is all that its contents depend on."""

    def __init__(self, kind: str, *sources: str, folder: Path | None = None) -> None:
        digest = hashlib.sha256(" ".join([str(_VERSION), *sources]).encode()).hexdigest()
        self._path = (folder or cache_folder()) / f"{kind}-{digest[:32]}.arrays"

    def read_or_make(self, make: Callable[[], Arrays]) -> Arrays:
        """The file's arrays. If it is missing or damaged, one process makes it and others wait."""
        if (arrays := self.read()) is not None:
            return arrays
        with self._exclusive():
            if (arrays := self.read()) is not None:
                return arrays
            arrays = make()
            try:
                self.write(arrays)
            except OSError as error:
                logger.warning(
                    "The prepared model could not be cached (%s). Set COLPLUG_CACHE.", error
                )
        return self.read() or arrays

    def read(self) -> Arrays | None:
        """The arrays, mapped read-only so that all processes share one copy."""
        try:
            return map_arrays(self._path)
        except FileNotFoundError, NotADirectoryError:
            return None
        except (OSError, ValueError) as error:
            logger.warning("A prepared file is damaged or unreadable, and is not used (%s).", error)
            return None

    def write(self, arrays: Arrays) -> None:
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            write_mappable(file, arrays)
        partial.replace(self._path)

    def copy_to(self, folder: Path) -> None:
        """Put the file in another cache folder. Those who have mapped one there are unharmed."""
        target = folder / self._path.name
        shutil.copyfile(self._path, target.with_suffix(".partial")).replace(target)

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Lock the file, unless the cache is read-only."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(self._path.with_suffix(".lock")))
            yield


def background_file(model_key: str, precision: str) -> PreparedFile:
    return PreparedFile("background", model_key, precision, *BACKGROUND_TEXTS)


def cached_background(
    model_key: str, precision: str, encode: Callable[[], list[TokenVectors]]
) -> list[TokenVectors]:
    """A model's vectors for the background paragraphs, which are encoded once on each machine."""

    def make() -> Arrays:
        passages = encode()
        lengths = [len(vectors) for vectors in passages]
        return {"vectors": np.concatenate(passages), "offsets": offsets_of(lengths)}

    arrays = background_file(model_key, precision).read_or_make(make)
    return np.split(arrays["vectors"], arrays["offsets"][1:-1])
