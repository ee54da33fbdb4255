"""Where colplug keeps what belongs to a machine rather than to a table."""

import os
from pathlib import Path

import platformdirs


def cache_folders() -> list[Path]:
    """The folder that `COLPLUG_CACHE` names, which may be read-only, and then the user's own."""
    named = os.environ.get("COLPLUG_CACHE")
    own = Path(platformdirs.user_cache_dir("colplug"))
    return [Path(named), own] if named else [own]
