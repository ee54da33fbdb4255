"""Files of derived arrays: a search index or a prepared model. Never trusted when damaged."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs

from colplug.utils.arrays import Array

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    """For what belongs to this machine rather than to a table."""
    return Path(os.environ.get("COLPLUG_CACHE") or platformdirs.user_cache_dir("colplug"))


def write_arrays(file: IO[bytes], owner: str, arrays: Mapping[str, Array]) -> None:
    """Write `arrays` as an `.npz` file. `owner` says what they were derived from."""
    contents: dict[str, Any] = {"owner": np.array(owner), **arrays}
    np.savez(file, allow_pickle=False, **contents)


def read_arrays(file: IO[bytes], owner: str) -> dict[str, Array] | None:
    """The arrays, or `None` if the file is another owner's or fails its zip checksums."""
    try:
        with np.load(file, allow_pickle=False) as bundle:
            if str(bundle["owner"]) == owner:
                return {name: bundle[name] for name in bundle.files if name != "owner"}
    except Exception as error:  # Damage surfaces as almost any error of zipfile or NumPy.
        logger.warning("Rebuilding a damaged derived file (%s).", error)
    return None
