"""What a filter's key names in a row's metadata, and which keys a row hides from models."""

from collections.abc import Mapping
from typing import Any

from colplug.passages import Passage
from colplug.storage import metadata

MISSING = object()
"""The value of a key that a row does not have."""

HIDDEN_KEYS = "excluded_llm_metadata_keys"
"""In a passage's extras: the metadata keys that no model is shown."""

Key = str | tuple[str, ...]
"""One metadata key, or a path of keys into nested dicts."""

_PREFIXES = ("metadata.", "meta.")  # Other stores keep a passage's metadata under these.


def readings(key: str) -> list[Key]:
    """What a filter's key can name: itself, and then the path that its dots spell."""
    return [key, tuple(key.split("."))] if "." in key else [key]


def names(key: str) -> list[str]:
    """The key, and for one such as "metadata.year" also "year", for rows that lack the first."""
    return [key, key.partition(".")[2]] if key.startswith(_PREFIXES) else [key]


def top_level(key: Key) -> str:
    return key if isinstance(key, str) else key[0]


def lookup(saved: str, key: Key) -> Any:
    """The value at a key or a path in stored metadata, or `MISSING`."""
    value = metadata.load_key(saved, top_level(key), MISSING)
    if isinstance(key, tuple):
        for step in key[1:]:
            if value is MISSING:
                break
            value = _descend(value, step)
    return value


def _descend(value: Any, step: str) -> Any:
    """One step of a path. In a list, a number picks an item, and a name gathers from each."""
    if isinstance(value, Mapping):
        return value.get(step, MISSING)
    if not isinstance(value, list | tuple):
        return MISSING
    if step.isdecimal() and len(step) <= len(str(len(value))):
        return value[int(step)] if int(step) < len(value) else MISSING
    gathered: list[Any] = []
    for item in value:
        if isinstance(item, Mapping) and step in item:
            found = item[step]
            gathered += found if isinstance(found, list) else [found]
    return gathered or MISSING


def visible_metadata(passage: Passage) -> dict[str, Any]:
    """The part of a passage's metadata that a model may see."""
    hidden = passage.extras.get(HIDDEN_KEYS) or ()
    return {key: value for key, value in passage.metadata.items() if key not in hidden}
