"""Cuts a document's blocks into parts that can be cited: none spans two sections or two pages."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from colplug.images.stored import StoredImage
from colplug.ingest.blocks import Block, Code, Heading, Location, Table, Text
from colplug.ingest.code import cut_code
from colplug.ingest.options import CHUNK_SIZE, Options
from colplug.ingest.prose import cut_prose
from colplug.ingest.readers.markup import markdown_blocks, plain_blocks
from colplug.ingest.tables import cut_table

_LONGEST_HEADING = 200  # In a path of headings, which every part of the section repeats.
_MOST_BLANK_LINES = 2  # Blocks that are further apart in the file are not read as one text.


class Part(NamedTuple):
    """The text of one passage, and where it comes from."""

    text: str
    location: Location
    headings: tuple[str, ...]  # Outermost first. In source code, the enclosing definitions.
    image: StoredImage | None = None  # If the part is a whole page.


def split_text(
    text: str, *, chunk_size: int = CHUNK_SIZE, chunk_overlap: int = 0, markdown: bool = False
) -> list[str]:
    """Cut a long text into passages, as `Collection.add_files` cuts a file.

    It is cut at headings, paragraphs or sentences where it can be. A heading stays with its text,
    even beyond `chunk_size` characters. With `markdown`, each part of a table repeats its header.
    """
    if not isinstance(text, str):
        raise TypeError(f"split_text takes one string, not a {type(text).__name__}.")
    options = Options(chunk_size=chunk_size, chunk_overlap=chunk_overlap)
    text = text.replace("\r\n", "\n")
    blocks = markdown_blocks(text) if markdown else plain_blocks(text)
    return [part.text for part in split_blocks(blocks, options)]


def split_blocks(blocks: Iterable[Block], options: Options) -> list[Part]:
    """Parts of about `chunk_size` characters at most, in reading order."""
    packer = _Packer(options.chunk_size)
    for block in _joined_texts(blocks):
        if isinstance(block, Heading):
            packer.start_section(block)
        elif isinstance(block, Text) and block.leads_in:
            packer.lead_in(block.text, block.location)
        else:
            for index, piece in enumerate(_pieces(block, options)):
                packer.add(piece, may_join=index == 0)
    return packer.finish()


def _joined_texts(blocks: Iterable[Block]) -> Iterator[Block]:
    """Paragraphs that follow each other become one text, in which lines can still be counted."""
    run: list[Text] = []

    def joined() -> Text:
        texts = [run[0].text]
        for before, after in itertools.pairwise(run):
            texts += [_gap(before.text, before.location, after.location) or "", after.text]
        return Text("".join(texts), run[0].location)

    for block in blocks:
        is_prose = isinstance(block, Text) and not block.leads_in
        if run and not (is_prose and _gap(run[-1].text, run[-1].location, block.location)):
            yield joined()
            run = []
        if isinstance(block, Text) and is_prose:
            run.append(block)
        else:
            yield block
    if run:
        yield joined()


def _gap(text: str, location: Location, following: Location) -> str | None:
    """The line breaks between a text and the next block, or `None` if they are not adjacent."""
    if location.page != following.page:
        return None
    if location.line is None or following.line is None:
        return "\n\n"
    breaks = following.line - location.line - text.count("\n")
    return "\n" * breaks if 1 <= breaks <= _MOST_BLANK_LINES + 1 else None


def _pieces(block: Text | Code | Table, options: Options) -> Iterator[Part]:
    """One block in pieces that fit a passage."""
    size = options.chunk_size
    location = block.location
    if isinstance(block, Table):
        for line, text in cut_table(block, size):
            yield Part(text, location._replace(line=line), ())
    elif isinstance(block, Text):
        counted = 0
        for offset, text in cut_prose(block.text, size, options.chunk_overlap):
            location = _lines_down(location, block.text.count("\n", counted, offset))
            counted = offset
            yield Part(text, location, ())
    elif block.fence:
        marks = block.fence[: len(block.fence) - len(block.fence.lstrip(block.fence[0]))]
        for chunk in cut_code(block.text, size):
            lines = chunk.line + 1 if chunk.line else 0  # The first piece starts at the fence.
            yield Part(f"{block.fence}\n{chunk.text}\n{marks}", _lines_down(location, lines), ())
    else:
        for chunk in cut_code(block.text, size):
            yield Part(chunk.text, _lines_down(location, chunk.line), chunk.names)


def _lines_down(location: Location, lines: int) -> Location:
    return location if location.line is None else location._replace(line=location.line + lines)


class _Packer:
    """Fills parts with pieces. A lone heading would outrank its text, so it waits to join that."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[Part] = []
        self._sections: list[Heading] = []  # The open ones, outermost first.
        self._waiting: Part | None = None
        self._is_open = False  # Whether the last part may take more of its section.

    def start_section(self, heading: Heading) -> None:
        if self._waiting and self._waiting.location.page != heading.location.page:
            self._settle()
        while self._sections and self._sections[-1].level >= heading.level:
            self._sections.pop()
        self._sections.append(heading)
        self._is_open = False
        if heading.text:
            self.lead_in(heading.text, heading.location)

    def lead_in(self, text: str, location: Location) -> None:
        if self._waiting and len(self._waiting.text) + len(text) > 2 * self._size:
            self._parts.append(self._waiting)  # A long list of headings must end somewhere.
            self._waiting = None
        part = Part(text, location, self._path())
        if len(text) > 2 * self._size:
            pieces = cut_prose(text, self._size)
            self._parts += [part._replace(text=piece) for _, piece in pieces]
        else:
            self._waiting = _join(self._waiting, part) if self._waiting else part

    def add(self, piece: Part, *, may_join: bool) -> None:
        piece = piece._replace(headings=self._path() + piece.headings)
        if self._waiting and self._waiting.location.page != piece.location.page:
            self._settle()
        if self._waiting:
            self._parts.append(_join(self._waiting, piece))
            self._waiting = None
        elif may_join and self._is_open and self._fits(piece):
            self._parts[-1] = _join(self._parts[-1], piece)
        else:
            self._parts.append(piece)
        self._is_open = True

    def finish(self) -> list[Part]:
        self._settle()
        return self._parts

    def _path(self) -> tuple[str, ...]:
        return tuple(heading.name[:_LONGEST_HEADING] for heading in self._sections if heading.name)

    def _fits(self, piece: Part) -> bool:
        last = self._parts[-1]
        has_room = len(last.text) + len(piece.text) + 2 <= self._size
        return has_room and last.location.page == piece.location.page

    def _settle(self) -> None:
        """Headings with no text after them on their page join the part before them there."""
        if not self._waiting:
            return
        if self._parts and self._parts[-1].location.page == self._waiting.location.page:
            last = self._parts[-1]
            self._parts[-1] = _join(last, self._waiting)._replace(headings=last.headings)
        else:
            self._parts.append(self._waiting)
        self._waiting = None
        self._is_open = False


def _join(first: Part, second: Part) -> Part:
    gap = _gap(first.text, first.location, second.location) or "\n\n"
    return Part(first.text + gap + second.text, first.location, second.headings)
