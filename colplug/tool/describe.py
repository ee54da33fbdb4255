"""The `describe` tool: which documents there are, and which metadata keys a filter can use."""

import collections
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from colplug.collection import Collection
from colplug.filters import visible_metadata
from colplug.tool.base import Answer, Arguments, Tool
from colplug.tool.budget import (
    ELLIPSIS,
    json_size,
    keep_start,
    plain_metadata,
    short_name,
    size_in_list,
)
from colplug.tool.cursor import (
    CURSOR_HELP,
    GO_ON,
    LONGEST_CURSOR,
    Cursor,
    make_cursor,
    split_cursor,
)

_DESCRIPTION = (
    "Learn what the {search} tool can find: lists the documents, and the metadata keys that a "
    "filter can use, each with sample values."
)
_SMALLEST_ENTRY = 25  # In characters. It bounds how many entries an answer can need.
_SAMPLES = 5
_LONGEST_SAMPLE = 80
_SAMPLE_DIVISOR = 25  # A sample or a title may take the budget over this.


class KeyEntry(BaseModel):
    """A metadata key, how many passages have it, and some of its values, the commonest first."""

    key: str
    passages: int
    samples: list[Any]


class DocumentEntry(BaseModel):
    """A document, under the source that search results give it."""

    source: str
    title: str | None = None
    passages: int
    last_page: int | None = None


class Description(Answer):
    """What a collection holds. With a `cursor`, there are more keys or documents."""

    passage_count: int
    document_count: int
    keys: list[KeyEntry]
    documents: list[DocumentEntry]
    cursor: str | None = None
    message: str | None = None


class DescribeArguments(Arguments):
    blank_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {"cursor": (0, "0", "null")}

    source: str | None = Field(None, description="List only documents whose source contains this.")
    cursor: Cursor = Field(None, description=CURSOR_HELP)


class DescribeTool(Tool[Description]):
    """Tells a model what there is to find. `search_name` is what it calls the search tool."""

    arguments = DescribeArguments
    answer_type = Description

    def __init__(
        self, collection: Collection, name: str, search_name: str, max_characters: int
    ) -> None:
        super().__init__(collection, name, _DESCRIPTION.format(search=search_name), max_characters)
        self._most_entries = max_characters // _SMALLEST_ENTRY
        self._sample_room = min(max_characters // _SAMPLE_DIVISOR, _LONGEST_SAMPLE)

    def _answer(self, arguments: DescribeArguments) -> Description:
        catalog = self.collection.catalog()
        names = catalog.names()
        if arguments.source is not None:
            wanted = arguments.source.removeprefix(ELLIPSIS).casefold()
            names = [name for name in names if wanted in name.casefold()]
        answer = Description(
            passage_count=self.collection.count(),
            document_count=len(names),
            keys=[],
            documents=[],
            cursor=LONGEST_CURSOR,
            message=GO_ON,
        )
        room = self.max_characters - len(str(answer))

        keys_done, names_done = split_cursor(arguments.cursor)
        keys = list(catalog.keys().items())[keys_done:]
        names = names[names_done:]
        # Keys and documents share the room. One key always comes, so that a cursor moves on.
        key_entries = self._key_entries(dict(keys[: self._most_entries]))
        answer.keys = _those_that_fit(key_entries, room // 2 if names else room) or key_entries[:1]
        room -= sum(map(size_in_list, answer.keys))
        answer.documents = _those_that_fit(self._document_entries(names), room)

        if len(answer.keys) < len(keys) or len(answer.documents) < len(names):
            keys_done += len(answer.keys)
            names_done += len(answer.documents)
            answer.cursor = make_cursor(keys_done, names_done)
        else:
            answer.cursor = answer.message = None
        return answer

    def _key_entries(self, counts: dict[str, int]) -> list[KeyEntry]:
        """An entry for each key, given how many passages have it."""
        if not counts:
            return []
        seen = {key: collections.Counter[str]() for key in counts}
        for metadata in self.collection.catalog().sample_metadata(list(counts)):
            for key, value in plain_metadata(metadata).items():
                if key in seen:
                    seen[key][json.dumps(self._short(value))] += 1
        return [
            KeyEntry(
                key=short_name(key, self.max_characters),
                passages=count,
                samples=[json.loads(saved) for saved, _ in seen[key].most_common(_SAMPLES)],
            )
            for key, count in counts.items()
        ]

    def _document_entries(self, names: list[str]) -> Iterator[DocumentEntry]:
        documents = self.collection.catalog().documents(names[: self._most_entries])
        firsts = self.collection.get([document.first_id for document in documents])
        titles = {first.id: visible_metadata(first).get("title") for first in firsts}
        for document in documents:
            title = titles.get(document.first_id)
            has_own_title = isinstance(title, str) and title not in ("", document.name)
            yield DocumentEntry(
                source=short_name(document.name, self.max_characters),
                title=self._short(title) if has_own_title else None,
                passages=document.passages,
                last_page=document.last_page,
            )

    def _short(self, value: Any) -> Any:
        """A value as it is, or if it is long, the start of it as a string."""
        if isinstance(value, str):
            return keep_start(value, self._sample_room)
        if json_size([value]) <= self._sample_room:
            return value
        return keep_start(json.dumps(value, ensure_ascii=False), self._sample_room)


def _those_that_fit[Entry: BaseModel](entries: Iterable[Entry], room: int) -> list[Entry]:
    fitting = []
    for entry in entries:
        room -= size_in_list(entry)
        if room < 0:
            break
        fitting.append(entry)
    return fitting
