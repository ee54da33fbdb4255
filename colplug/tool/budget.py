"""Fits text and metadata into a number of characters, counted as they will stand in JSON."""

import bisect
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

ELLIPSIS = "…"
LOCATION_KEYS = ("page", "page_label", "line", "slide", "sheet", "heading")
"""The keys that say where in its document a passage is. A citation needs them, so they stay."""

_NEXT_KEYS = ("title", "url")  # Of the other keys, these get room first.
_LONGEST_NAME = 300
_LONGEST_HEADING = 160
# Each of these may take the budget over its divisor.
_NAME_DIVISOR = 7  # An id or a source.
_LOCATION_DIVISOR = 5  # A passage's location.
_HEADING_DIVISOR = 20  # One value of that, such as a heading.

_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def json_size(value: Any) -> int:
    """The characters that a string, list or dict takes between its quotes or brackets."""
    return len(_as_json(value)) - 2


def size_in_list(entry: BaseModel) -> int:
    """The characters that one more entry adds to a list in an answer."""
    return len(entry.model_dump_json(exclude_none=True)) + len(",")


def fitting_length(text: str, room: int) -> int:
    """How many of the first characters fit in `room`. Escapes make JSON longer than its text."""
    lengths = range(1, min(len(text), room) + 1)
    return bisect.bisect_right(lengths, room, key=lambda length: json_size(text[:length]))


def keep_start(text: str, room: int) -> str:
    if fitting_length(text, room) == len(text):
        return text
    return text[: fitting_length(text, room - len(ELLIPSIS))] + ELLIPSIS


def keep_end(text: str, room: int) -> str:
    """For paths and paths of headings, whose end says the most."""
    return keep_start(text[::-1], room)[::-1]


def short_name(name: str, budget: int) -> str:
    """A source or an id, cut to its share of a whole answer's budget."""
    return keep_end(name, min(budget // _NAME_DIVISOR, _LONGEST_NAME))


def listed(names: Iterable[str], room: int) -> str:
    """Names for a message, as many as fit."""
    return keep_start(", ".join(names), room)


def fit_metadata(
    visible: Mapping[str, Any], source: str | None, room: int, budget: int
) -> dict[str, Any]:
    """A passage's location, and as many of its other keys as then fit in `room`.

    `source` is shown beside these, and is not repeated. `budget` is the whole answer's.
    """
    others = plain_metadata(visible)
    if others.get("source") == source:
        others.pop("source", None)

    shown: dict[str, Any] = {}
    for key in filter(others.__contains__, LOCATION_KEYS):
        value = others.pop(key)
        if isinstance(value, str):
            value = keep_end(value, min(budget // _HEADING_DIVISOR, _LONGEST_HEADING))
        if json_size(shown | {key: value}) <= budget // _LOCATION_DIVISOR:
            shown[key] = value

    room -= json_size(shown)
    for key in sorted(others, key=lambda key: key not in _NEXT_KEYS):
        size = json_size({key: others[key]}) + len(",")
        if size <= room:
            shown[key] = others[key]
            room -= size
    return shown


def plain_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Metadata as JSON can hold it: dates become ISO strings. What has no such form is left out."""
    plain = {}
    for key, value in metadata.items():
        with contextlib.suppress(TypeError, ValueError):
            saved = to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
            plain[key] = json.loads(saved)
    return plain
