"""The `read` tool: a passage, those around it, a page or a document, one part at a time."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from colplug import limits
from colplug.collection import Collection
from colplug.explain.excerpts import is_inside_word
from colplug.filters import visible_metadata
from colplug.passages import Passage
from colplug.snapshots.catalog import ReadingOrder, source_name
from colplug.tool.base import Answer, Arguments, ShownPassage, Tool
from colplug.tool.budget import (
    ELLIPSIS,
    fit_metadata,
    fitting_length,
    listed,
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
from colplug.tool.images import IMAGE_BYTES, most_images

_DESCRIPTION = (
    "Read the passages that the {search} tool finds, whole and in order. Give an id for one "
    "passage, and `around` for those before and after it too. Give a source for a whole document, "
    "and `page` for one page of it. Consecutive passages may overlap."
)
_IDS_A_FETCH = 32
_METADATA_DIVISOR = 8  # A document's metadata may take the budget over this.
_LONGEST_WORD = 40
_NAMES_ROOM = 300  # For a list of sources in a message.


class Part(ShownPassage):
    """One passage, or as much of it as fits. An ellipsis marks each side that is cut."""

    id: str
    source: str | None
    metadata: dict[str, Any]
    text: str


type _Shown = tuple[Part, Passage]


class Reading(Answer):
    """Passages in their document's order. With a `cursor`, there are more."""

    passages: list[Part]
    cursor: str | None = None
    message: str | None = None


class ReadArguments(Arguments):
    blank_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "around": (0, "0", "null"),
        "page": ("null",),
        "cursor": (0, "0", "null"),
    }

    id: str | None = Field(None, description="A passage's id.")
    around: int | None = Field(None, ge=1, description="With id: how many passages on each side.")
    source: str | None = Field(None, description="A document's source, in place of an id.")
    page: int | None = Field(None, ge=0, description="Only this page of the document.")
    cursor: Cursor = Field(None, description=CURSOR_HELP)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.id is None and self.source is None:
            raise ValueError("give an id or a source")
        if self.id is None and self.around is not None:
            raise ValueError("around needs an id")
        limits.check_text(self.id or "", "the id", limits.ID_CHARACTERS)
        return self


class ReadTool(Tool[Reading]):
    """Lets a model read on from a search result. `search_name` is what it calls the search tool."""

    arguments = ReadArguments
    answer_type = Reading

    def __init__(
        self,
        collection: Collection,
        name: str,
        search_name: str,
        max_characters: int,
        max_image_bytes: int = IMAGE_BYTES,
    ) -> None:
        description = _DESCRIPTION.format(search=search_name)
        super().__init__(collection, name, description, max_characters, max_image_bytes)

    def _answer(self, arguments: ReadArguments) -> Reading:
        ids = self._choose(arguments)
        first, offset = split_cursor(arguments.cursor)
        if first >= len(ids):
            raise self._refusal("cursor: it is past the end. Leave it out to start again")
        shown, cursor = self._fit(ids, first, offset)
        parts = [part for part, _ in shown]
        answer = Reading(passages=parts, cursor=cursor, message=cursor and GO_ON)
        self._attach_images(answer, parts, [passage for _, passage in shown])
        return answer

    def _choose(self, arguments: ReadArguments) -> list[str]:
        """The ids of all that is asked for, in order. An id goes before a source."""
        if arguments.id is None:
            order = self._order_of_source(arguments.source or "")
            return self._on_page(order, arguments.page) or order.ids

        if not self.collection.get([arguments.id]):
            raise self._refusal("id: no passage has it. Copy one from a search result")
        if arguments.around is None and arguments.page is None:
            return [arguments.id]
        order = self.collection.catalog().order_around(arguments.id)
        if arguments.id not in order.ids:  # It has just been deleted.
            return [arguments.id]
        if arguments.around is None:
            return self._on_page(order, arguments.page) or [arguments.id]
        middle = order.ids.index(arguments.id)
        return order.ids[max(middle - arguments.around, 0) : middle + arguments.around + 1]

    def _order_of_source(self, source: str) -> ReadingOrder:
        """The document with this name, or else the only one whose name ends so."""
        catalog = self.collection.catalog()
        if (order := catalog.order_of_name(source)).ids:
            return order
        if source.startswith(ELLIPSIS):  # As a long name is shown.
            endings: tuple[str, ...] = (source.removeprefix(ELLIPSIS),)
        else:
            endings = (f"/{source}", f"\\{source}")
        names = [name for name in catalog.names() if name.endswith(endings)]
        if len(names) > 1:
            raise self._refusal(
                "source: several documents have it. Give a passage's id with around, or one of "
                + listed(names, _NAMES_ROOM)
            )
        if names and (order := catalog.order_of_name(names[0])).ids:
            return order
        raise self._refusal("source: no document has it. Copy one from a search result")

    def _on_page(self, order: ReadingOrder, page: int | None) -> list[str]:
        """The ids on a page, or none if no page is meant.

        Some loaders count pages from 0. In any other document, 0 is a model's way to name no page.
        """
        if page is None:
            return []
        ids = [key for key, number in zip(order.ids, order.pages, strict=True) if number == page]
        if ids or page == 0:
            return ids
        if pages := [number for number in order.pages if number is not None]:
            raise self._refusal(
                f"page: it has no text. The document's pages run from {min(pages)} to {max(pages)}"
            )
        raise self._refusal("page: this document has no page numbers. Leave it out")

    def _fit(self, ids: list[str], first: int, offset: int) -> tuple[list[_Shown], str | None]:
        """The passages that fit, from the character `offset` of `ids[first]` on, and any cursor.

        A passage is cut only if it is too long for an answer of its own.
        """
        envelope = Reading(passages=[], cursor=LONGEST_CURSOR, message=GO_ON)
        room = self.max_characters - len(str(envelope))
        image_room = most_images(self.max_image_bytes) if self.max_image_bytes else len(ids)
        shown: list[_Shown] = []
        previous: Passage | None = None
        for index, passage in self._fetch(ids, first):
            part = self._without_text(passage, previous)
            start = offset if index == first else 0
            text = ELLIPSIS + passage.text[start:] if start else passage.text
            text_room = room - size_in_list(part)
            image_room -= passage.has_image

            if image_room >= 0 and text_room >= 0 and fitting_length(text, text_room) == len(text):
                part.text = text
                shown.append((part, passage))
                room -= size_in_list(part)
                previous = passage
            elif shown:
                return shown, make_cursor(index, 0)
            else:
                length = _cut_between_words(text, text_room - len(ELLIPSIS))
                part.text = text[:length] + ELLIPSIS
                end = len(passage.text) - len(text) + length
                return [(part, passage)], make_cursor(index, end)
        return shown, None

    def _fetch(self, ids: list[str], first: int) -> Iterator[tuple[int, Passage]]:
        """The passages from `ids[first]` on, with their indexes. Few are fetched ahead."""
        for start in range(first, len(ids), _IDS_A_FETCH):
            batch = ids[start : start + _IDS_A_FETCH]
            for passage in self.collection.get(batch):
                yield start + batch.index(passage.id), passage

    def _without_text(self, passage: Passage, previous: Passage | None) -> Part:
        """Each passage shows its location. The first of a document shows its other keys too."""
        budget = self.max_characters
        visible = visible_metadata(passage)
        source = source_name(visible, passage.source)
        continues = previous is not None and previous.source == passage.source
        metadata_room = 0 if continues else budget // _METADATA_DIVISOR
        return Part(
            id=short_name(passage.id, budget),
            source=source and short_name(source, budget),
            metadata=fit_metadata(visible, source, metadata_room, budget),
            text="",
            image="left out" if passage.has_image else None,
        )


def _cut_between_words(text: str, room: int) -> int:
    """How many characters of `text` to give in `room`, ending at a word's end if one is near."""
    length = fitting_length(text, room)
    nearby = range(length, max(length - _LONGEST_WORD, length // 2, 1), -1)
    return next((end for end in nearby if not is_inside_word(text, end)), length)
