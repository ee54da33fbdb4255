"""The `search` tool: the passages that best answer a query, cut to fit a budget."""

import contextlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Unpack

from pydantic import Field, create_model, field_validator

from colplug import limits
from colplug.collection import Collection
from colplug.errors import FilterError, IncompatibleTableError
from colplug.explain.excerpts import Tokens, cut
from colplug.filters import Filter, compare, metadata_keys, parse_model_filter, visible_metadata
from colplug.passages import Hit, Mode, stray_score
from colplug.search.options import SearchOptions, checked_options
from colplug.snapshots.catalog import source_name
from colplug.tool.base import Answer, Arguments, ShownPassage, Tool
from colplug.tool.budget import (
    fit_metadata,
    json_size,
    keep_start,
    listed,
    short_name,
    size_in_list,
)
from colplug.tool.images import IMAGE_BYTES

_SEARCH_OPTIONS = tuple(name for name in SearchOptions.__annotations__ if name != "highlights")
TOOL_OPTIONS = ("description", "k", "max_k", "max_characters", "max_image_bytes", *_SEARCH_OPTIONS)
"""`SearchTool`'s keyword arguments, besides its name."""

_DESCRIPTION = (
    "Search the knowledge base. Returns the most relevant passages, best first, each with its id, "
    "source and score. Ask a full question or give specific terms."
)
_FILTER = (
    'Optional conditions on metadata, as JSON: {"topic": "billing"} or {"year": {"$gte": 2020}}. '
    "Operators: $eq $ne $gt $gte $lt $lte $in $nin $contains $exists, joined by $and $or $not."
)
_MODE = (
    'Leave it out unless a search has failed. "maxsim" matches by meaning, "text" by exact words '
    'or codes, "hybrid" by both.'
)
_NOT_AN_OBJECT = "it must be a JSON object"
_NOT_RELEVANT = "Nothing looks relevant: these are only the nearest passages."
_LEFT_OUT = "{} more did not fit. Narrow the query."

_LEAST_TEXT = 120  # A result with less is of no use, so fewer results are given instead.
_LEAST_FIRST_TEXT = 30  # But a little is better than no result at all.
_METADATA_DIVISOR = 4  # Keys that a citation does not need may take the budget over this.
_KEY_LIST_DIVISOR = 8  # Likewise for a list of keys in a message.
_UNKNOWN_KEYS_NAMED = 3


class Result(ShownPassage):
    """One passage that a search found."""

    id: str
    source: str | None
    score: float
    metadata: dict[str, Any]
    text: str
    """The passage, or its best part between ellipses."""


class Results(Answer):
    """The passages that a search found, best first."""

    results: list[Result]
    message: str | None = None


class _SearchArguments(Arguments):
    blank_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "k": (0, "0", "null"),
        "filter": ([], "[]", "null", "None"),
        "mode": ("null", "None"),
    }

    query: str = Field(description="What to look for.")
    k: int  # Each tool gives this its own default, and may add `mode`.
    filter: str | None = Field(None, description=_FILTER)

    @field_validator("query")
    @classmethod
    def _check_query(cls, query: str) -> str:
        if not query.strip():
            raise ValueError("it is blank")
        return limits.clean_text(query, "it", limits.QUERY_CHARACTERS)

    @field_validator("filter", mode="before")
    @classmethod
    def _accept_an_object(cls, given: Any) -> Any:
        """The schema asks for a string, but a model that is free to will send the object itself."""
        if given is None or isinstance(given, str):
            return given
        try:
            return json.dumps(given, default=str)
        except TypeError, ValueError, RecursionError:
            raise ValueError(_NOT_AN_OBJECT) from None


class SearchTool(Tool[Results]):
    """Searches for a model. To keep it within some of the passages, give it a scoped collection.

    Args:
        name: What the model calls the tool.
        description: What the model is told of it.
        k: How many passages, unless the model says.
        max_k: The most that the model can ask for.
        max_characters: The largest answer, as JSON.
        max_image_bytes: The most that an answer's images take together. With 0, it has none.
        **options: The search options, such as `min_score`. The model can change only `mode`, and
            not even that where there is a `min_score`, as each mode has a scale of its own.
    """

    answer_type = Results

    def __init__(
        self,
        collection: Collection,
        *,
        name: str = "search",
        description: str | None = None,
        k: int = 4,
        max_k: int = 20,
        max_characters: int = 8_000,
        max_image_bytes: int = IMAGE_BYTES,
        **options: Unpack[SearchOptions],
    ) -> None:
        super().__init__(
            collection, name, description or _DESCRIPTION, max_characters, max_image_bytes
        )
        if unknown := options.keys() - _SEARCH_OPTIONS:
            raise TypeError(
                f"The tool has no option {min(unknown)!r}. It takes {', '.join(TOOL_OPTIONS)}."
            )
        self._options = checked_options(options)
        max_k = max(limits.check_count(k, "k"), limits.check_count(max_k, "max_k"))
        fields: dict[str, Any] = {
            "k": Annotated[int, Field(k, ge=1, le=max_k, description="How many passages.")]
        }
        if self._options["min_score"] is None:
            fields["mode"] = Annotated[Mode | None, Field(self._options["mode"], description=_MODE)]
        self.arguments = create_model("SearchArguments", __base__=_SearchArguments, **fields)

    def _answer(self, arguments: _SearchArguments) -> Results:
        options = self._options.copy()
        options["mode"] = getattr(arguments, "mode", options["mode"])
        try:
            tree = _parse(arguments.filter)
            hits = self.collection.search(arguments.query, arguments.k, filter=tree, **options)
        except FilterError as error:
            raise self._refusal(f"filter: {error}") from None

        about_keys = self._about_unknown_keys(tree)
        if not hits:
            advice = about_keys or self._advice(tree)
            return Results(results=[], message=f"No passage matches. {advice}")
        notes = [about_keys] if about_keys else []
        # The threshold suits only hybrid scores, and gives way to a floor that the app has chosen.
        can_judge = options["mode"] in (None, "hybrid") and options.get("min_score") is None
        if can_judge and hits[0].score < stray_score(self.collection.count()):
            notes.append(_NOT_RELEVANT)
        return self._fit(arguments.query, hits, notes)

    def _advice(self, tree: Filter | None) -> str:
        """What to try when nothing was found."""
        if tree is None:
            return "Try other words."
        if self.collection.count(tree):
            return "Try other words, or leave the filter out."
        return "Loosen the filter, or leave it out."

    def _about_unknown_keys(self, tree: Filter | None) -> str | None:
        """Name the real keys, if the filter tests one that no passage shows."""
        unknown = [key for key in metadata_keys(tree) if not self._is_key(key)]
        if not unknown:
            return None
        room = self.max_characters // _KEY_LIST_DIVISOR
        named = listed(map(repr, unknown[:_UNKNOWN_KEYS_NAMED]), room // 2)
        if keys := self.collection.catalog().keys():
            return f"There is no metadata key {named}. The keys are: {listed(keys, room)}."
        return f"There is no metadata key {named}, nor any other."

    def _is_key(self, key: str) -> bool:
        return self.collection.count(parse_model_filter(compare(key, "$exists", True))) > 0

    def _fit(self, query: str, hits: list[Hit], notes: list[str]) -> Results:
        """The answer within the budget. Short passages are whole, and long ones share the rest."""
        longest_message = " ".join([*notes, _LEFT_OUT.format(len(hits))])
        room = self.max_characters - len(str(Results(results=[], message=longest_message)))
        metadata_room = room // (_METADATA_DIVISOR * len(hits))
        results = [self._without_text(hit, metadata_room) for hit in hits]
        results = results[: _count_that_fits(results, hits, room)]
        room -= sum(map(size_in_list, results))

        sizes = [json_size(hit.text) for hit in hits]
        shortest_first = sorted(range(len(results)), key=sizes.__getitem__)
        tokens = None
        for done, i in enumerate(shortest_first):
            share = room // (len(results) - done)
            if sizes[i] <= share:
                results[i].text = hits[i].text
            else:
                if tokens is None:  # The longer ones are likely to be cut too.
                    tokens = self._excerpt_tokens(query, [hits[j] for j in shortest_first[done:]])
                results[i].text = _excerpt(hits[i].text, tokens.get(hits[i].id), share)
            room -= json_size(results[i].text)
        if left_out := len(hits) - len(results):
            notes = [*notes, _LEFT_OUT.format(left_out)]
        answer = Results(results=results, message=" ".join(notes) or None)
        self._attach_images(answer, results, hits[: len(results)])
        return answer

    def _without_text(self, hit: Hit, metadata_room: int) -> Result:
        visible = visible_metadata(hit)
        source = source_name(visible, hit.source)
        return Result(
            id=hit.id,
            source=source and short_name(source, self.max_characters),
            score=round(hit.score, 4),
            metadata=fit_metadata(visible, source, metadata_room, self.max_characters),
            text="",
            image="left out" if hit.has_image else None,
        )

    def _excerpt_tokens(self, query: str, hits: list[Hit]) -> dict[str, Tokens]:
        """Nothing, if no model here made the table's vectors."""
        parts = self.collection.internals
        with contextlib.suppress(IncompatibleTableError):
            return parts.searcher.excerpt_tokens(query, hits, parts.scope)
        return {}


def _excerpt(text: str, tokens: Tokens | None, room: int) -> str:
    """The part of a longer text that answers the query best and fits in `room`."""
    if tokens is None:
        return keep_start(text, room)
    length = room - 2  # Each side may get an ellipsis.
    while True:
        part = cut(text, *tokens.best_part(text, length))
        if json_size(part) <= room:
            return part
        length = max(1, min(length - 1, length * room // json_size(part)))


def _parse(filter: str | None) -> Filter | None:
    try:
        given = json.loads(filter or "{}")
    except ValueError, RecursionError:
        raise FilterError(_NOT_AN_OBJECT) from None
    if not isinstance(given, dict):
        raise FilterError(_NOT_AN_OBJECT)
    return parse_model_filter(given or None)


def _count_that_fits(results: list[Result], hits: list[Hit], room: int) -> int:
    """How many of the first results fit in `room`, each with enough of its text to be of use."""
    for count, (result, hit) in enumerate(zip(results, hits, strict=True)):
        least_text = _LEAST_TEXT if count else _LEAST_FIRST_TEXT
        room -= size_in_list(result) + min(json_size(hit.text[:least_text]), least_text)
        if room < 0:
            return count
    return len(results)
