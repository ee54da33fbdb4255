"""Which texts of a row BM25 reads.

A match of exact words would tell a model whether it has guessed a hidden key's value. So such a
value is left out, even where it was encoded beside the text.
"""

from typing import Any

from colplug.filters import HIDDEN_KEYS
from colplug.storage import metadata

_UNENCODED_KEYS = "excluded_embed_metadata_keys"  # In a framework's own part of the extras.


def searched_fields(text: str, encoded: str | None, saved: str, saved_extras: str) -> list[str]:
    """The text, what was encoded beside it, and the title. `saved` is the stored metadata."""
    fields = [text]
    if encoded is not None and HIDDEN_KEYS in saved_extras:
        hidden = metadata.load_key(saved_extras, HIDDEN_KEYS, None) or ()
        fields += _without_hidden(encoded.replace(text, " "), metadata.load(saved), hidden)
    elif encoded is not None:
        fields = [encoded] if encoded.endswith("\n" + text) else [text, encoded]
    if '"title"' in saved:
        title = metadata.load_key(saved, "title", None)
        if isinstance(title, str) and not _hides_title(saved_extras):
            fields.append(title)
    return fields


def _without_hidden(beside_text: str, values: dict[str, Any], hidden: Any) -> list[str]:
    """What is left without the hidden values, and the visible ones, which those may be part of."""
    printed = {key: str(value) for key, value in values.items() if str(value) in beside_text}
    for value in sorted((printed[key] for key in printed if key in hidden), key=len, reverse=True):
        beside_text = beside_text.replace(value, " ") if value else beside_text
    return [beside_text, " ".join(value for key, value in printed.items() if key not in hidden)]


def _hides_title(saved_extras: str) -> bool:
    if '"title"' not in saved_extras:
        return False
    extras = metadata.load(saved_extras)
    parts = [extras, *(part for part in extras.values() if isinstance(part, dict))]
    hidden = (part.get(key) for part in parts for key in (HIDDEN_KEYS, _UNENCODED_KEYS))
    return any(isinstance(keys, list | tuple | set) and "title" in keys for keys in hidden)
