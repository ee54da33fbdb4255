"""The search tool that agents get, whichever framework offers it."""

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_json

from colplug import limits
from colplug.collection import Collection
from colplug.errors import ColplugError, FilterError, IncompatibleTableError
from colplug.explain.excerpts import Tokens, cut
from colplug.filters import parse_filter, with_spellings
from colplug.passages import Hit, Mode

HIDDEN_KEYS = "excluded_llm_metadata_keys"
"""In a passage's extras: the metadata keys that no model is shown."""

_SOURCE_KEYS = ("source", "file_name", "file_path", "url", "title")
_DESCRIPTION = (
    "Search the knowledge base. Returns the most relevant passages, best first, each with its id, "
    "source and score. Ask a full question or give specific terms."
)
_FILTER = (
    'Optional conditions on metadata, such as {"topic": "billing"} or {"year": {"$gte": 2020}}. '
    "Operators: $eq $ne $gt $gte $lt $lte $in $nin $contains $exists, joined by $and $or $not."
)
_LEAST_TEXT = 120  # A result with less is of no use, so fewer results are given instead.


class ToolInputError(ColplugError, ValueError):
    """A model's arguments are wrong. The message is written for the model."""


class Result(BaseModel):
    id: str
    source: str | None
    score: float
    metadata: dict[str, Any]
    text: str
    """The passage, or its best part between ellipses."""


class Results(BaseModel):
    results: list[Result]
    message: str | None = None

    def __str__(self) -> str:
        return self.model_dump_json(exclude_none=True)


class SearchTool:
    """Checks a model's arguments, searches, and fits the answer into `max_characters` of JSON.

    `k` and `mode` are the defaults for what the model leaves out. To keep a model within some of
    the passages, give the tool a scoped collection.
    """

    def __init__(
        self,
        collection: Collection,
        *,
        name: str = "search",
        description: str | None = None,
        k: int = 4,
        max_k: int = 20,
        max_characters: int = 8_000,
        mode: Mode = "maxsim",
    ) -> None:
        self.collection, self.name, self.description = collection, name, description or _DESCRIPTION
        max_k = max(limits.check_count(k, "k"), limits.check_count(max_k, "max_k"))
        if limits.check_count(max_characters, "max_characters") < 500:
            raise ValueError(f"max_characters must be at least 500, not {max_characters}.")
        self._budget = max_characters
        modes = '"maxsim" matches by meaning, "text" by exact words or codes, "hybrid" by both.'
        self.arguments: type[BaseModel] = create_model(
            "SearchArguments",
            __config__=ConfigDict(extra="forbid", validate_default=True),
            query=Annotated[str, Field(description="What to look for.", pattern=r"\S")],
            k=Annotated[int, Field(k, ge=1, le=max_k, description="How many passages.")],
            filter=Annotated[dict[str, Any] | None, Field(None, description=_FILTER)],
            mode=Annotated[Mode, Field(mode, description=modes)],
        )
        self.arguments(query="check the defaults")

    def run(self, arguments: Mapping[str, Any]) -> Results:
        """Raises `ToolInputError` for arguments that the model should correct."""
        given = {name: value for name, value in arguments.items() if value is not None}
        try:
            if isinstance(given.get("filter"), str):  # Models often send an object as a string.
                given["filter"] = json.loads(given["filter"] or "null")
            checked = self.arguments.model_validate(given).model_dump()
            limits.check_text(checked["query"], "The query", limits.QUERY_CHARACTERS)
            tree = with_spellings(parse_filter(checked.pop("filter") or None))
        except (ValueError, RecursionError) as error:
            raise ToolInputError(self.complaint(error)) from None
        hits = self.collection.search(**checked, filter=tree)
        if not hits:
            advice = "Loosen the filter, or leave it out." if tree else "Try other words."
            return Results(results=[], message=f"No passage matches. {advice}")
        return self._fit(checked["query"], hits)

    def complaint(self, error: Exception) -> str:
        """What is wrong with some arguments, for the model that sent them."""
        if isinstance(error, ValidationError):
            cause = "; ".join(
                f"{'.'.join(map(str, fault['loc']))}: {_plain(fault['type'], fault['msg'])}"
                for fault in error.errors()[:5]
            )
        else:
            known = isinstance(error, FilterError) or type(error) is ValueError
            cause = str(error) if known else "filter: it must be a JSON object"
        names = ", ".join(self.arguments.model_fields)
        return (
            f"Invalid arguments. {cause[:600].rstrip('.')}. The arguments are {names}. Try again."
        )

    def _fit(self, query: str, hits: list[Hit]) -> Results:
        """Short passages are given whole, and the long ones share what is left."""
        room = self._budget - 130  # For the brackets and a message.
        results = [_bare(hit, room // (4 * len(hits)), min(room // 5, 300)) for hit in hits]
        sizes = [len(result.model_dump_json()) + 1 for result in results]
        least = [min(_size(hit.text[:_LEAST_TEXT]), _LEAST_TEXT) for hit in hits]
        least[0] = min(least[0], _LEAST_TEXT // 4)  # A little is better than no result at all.
        while results and sum(sizes) + sum(least[: len(results)]) > room:
            del results[-1], sizes[-1]
        room -= sum(sizes)
        for done, i in enumerate(sorted(range(len(results)), key=lambda i: _size(hits[i].text))):
            results[i].text = self._excerpt(query, hits[i], room // (len(results) - done))
            room -= _size(results[i].text)
        left_out = len(hits) - len(results)
        message = f"{left_out} more did not fit. Narrow the query." if left_out else None
        return Results(results=results, message=message)

    def _excerpt(self, query: str, hit: Hit, room: int) -> str:
        text, size = hit.text, room - 2
        if _size(text) <= room:
            return text
        best_part: Callable[[int], tuple[int, int]] = partial(Tokens.none().best_part, text)
        # The beginning must do if the passage has just gone, or no model here made its vectors.
        with contextlib.suppress(KeyError, IncompatibleTableError):
            if (why := self.collection.explain(query, hit.id)).text == text:
                best_part = why.best_part
        while _size(text) > room:  # Escapes make JSON longer than its text.
            text = cut(hit.text, *best_part(size))
            size = max(1, min(size - 1, size * room // max(_size(text), 1)))
        return text


def _plain(kind: str, message: str) -> str:
    known = {
        "extra_forbidden": "there is no such argument",
        "string_pattern_mismatch": "it is blank",
    }
    return known.get(kind, message)


def _size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False)) - 2


def _bare(hit: Hit, room: int, source_room: int) -> Result:
    """A result with no text yet, and with the metadata that fits in `room`."""
    hidden = hit.extras.get(HIDDEN_KEYS) or ()
    visible = plain_metadata({k: value for k, value in hit.metadata.items() if k not in hidden})
    source = next((str(visible[key]) for key in _SOURCE_KEYS if visible.get(key)), hit.source)
    shown = {}
    for key, value in visible.items():
        repeated = key == "source" and value == source
        if not repeated and (size := _size({key: value})) <= room:
            shown[key], room = value, room - size
    while source and _size(source) > source_room:  # The end of a path says the most.
        source = "…" + source[2:][-source_room:]
    return Result(id=hit.id, source=source, score=round(hit.score, 4), metadata=shown, text="")


def plain_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON can hold it: dates become ISO strings. A value with no such form is left out."""
    plain = {}
    for key, value in metadata.items():
        with contextlib.suppress(TypeError, ValueError):
            saved = to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
            plain[key] = json.loads(saved)
    return plain
