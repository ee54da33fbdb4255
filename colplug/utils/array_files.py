"""Files of derived arrays: a search index or a prepared model. Never trusted when damaged."""

import logging
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from colplug.utils.arrays import Array

logger = logging.getLogger(__name__)

_FINGERPRINT = "owner"  # Its name within a file.


def write_arrays(file: IO[bytes], fingerprint: str, arrays: Mapping[str, Array]) -> None:
    """Write `arrays` as an `.npz` file. `fingerprint` says what they were derived from."""
    contents: dict[str, Any] = {_FINGERPRINT: np.array(fingerprint), **arrays}
    np.savez(file, allow_pickle=False, **contents)


def read_arrays(file: IO[bytes], fingerprint: str) -> dict[str, Array] | None:
    """The arrays, or `None` if the file has another fingerprint or fails its checksums."""
    try:
        with np.load(file, allow_pickle=False) as saved:
            if str(saved[_FINGERPRINT]) == fingerprint:
                return {name: saved[name] for name in saved.files if name != _FINGERPRINT}
    except Exception as error:  # Damage surfaces as almost any error of zipfile or NumPy.
        logger.warning("Rebuilding a damaged derived file (%s).", error)
    return None
