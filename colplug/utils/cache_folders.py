"""Where colplug keeps what belongs to a machine rather than to a table."""

import os
from pathlib import Path

import platformdirs


def cache_folders() -> list[Path]:
    """The folder that `COLPLUG_CACHE` names, which may be read-only, and then the user's own."""
    named = os.environ.get("COLPLUG_CACHE")
    own = Path(platformdirs.user_cache_dir("colplug"))
    return [Path(named), own] if named else [own]


def cache_folder() -> Path:
    """For what belongs to this machine rather than to a table."""
    return cache_folders()[0]


def scratch_folder() -> str | None:
    """For large temporary files: the cache folder, or `None` for the system's if it is unusable."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(cache_folder()) if os.access(cache_folder(), os.W_OK) else None
