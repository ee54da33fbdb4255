"""Finds out whether a version of a table is whole, as after a power cut."""

import re
from typing import Any


def read_through(lance: Any, since: int) -> None:
    """Open every file of a version, and read the rows written after version `since`."""
    lance.search().select(["stamp"]).to_arrow()
    if since:
        for _ in lance.search().where(f"_row_last_updated_at_version > {since}").to_batches():
            pass
    if "vectors" in lance.schema.names:  # The index of ids is made before this column.
        lance.count_rows("id > ''")


def is_damage(error: Exception) -> bool:
    """Whether LanceDB found a file missing or torn. Its errors differ only in their words."""
    damage = r"corrupt file|Invalid range|Not found|LanceError\(Arrow\)"
    return bool(re.search(damage, str(error))) and not re.search(r"os error (?!2\))", str(error))
