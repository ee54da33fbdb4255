"""What every reader returns: a document as a row of headings, text, code and tables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_LONGEST_BANNER = 500  # Badges or a notice can stand above a document's title.


class Location(NamedTuple):
    """Where a block starts in its file. What a format lacks is `None`."""

    page: int | None = None  # From 1. A slide's or a sheet's number too.
    line: int | None = None  # From 1.
    sheet: str | None = None


NOWHERE = Location()


class Heading(NamedTuple):
    """The start of a section."""

    name: str
    level: int  # 1 is the highest.
    text: str  # As passages show it, with its markup. If empty, it is only in their metadata.
    location: Location = NOWHERE

    @classmethod
    def of(cls, name: str, level: int, location: Location = NOWHERE) -> Heading:
        """A heading from a format that has no markup to show, written as in Markdown."""
        name = one_line(name)
        return cls(name, level, f"{'#' * min(level, 6)} {name}", location)


class Text(NamedTuple):
    """Prose: one paragraph or several."""

    text: str
    location: Location = NOWHERE
    leads_in: bool = False  # Like a heading, it must not stand alone. Front matter does this.


class Code(NamedTuple):
    """Source code, whose lines and indentation are kept."""

    text: str
    location: Location = NOWHERE
    fence: str = ""  # The line that opens it inside prose, such as "```python".


class Row(NamedTuple):
    """One row of a table."""

    cells: Sequence[str]  # Each on one line.
    line: int | None = None


class Table(NamedTuple):
    """Rows under a header, which each part of the table repeats."""

    header: Sequence[str]
    rows: Iterable[Row]  # It may be possible to read them only once.
    location: Location = NOWHERE


Block = Heading | Text | Code | Table


class Content(NamedTuple):
    """All that was read from one file."""

    blocks: Sequence[Block]
    title: str | None = None
    omitted: str | None = None  # What could not be read, as a sentence for the user.


class NotADocumentError(ValueError):
    """The file is sound, but holds settings, secrets or generated code."""


def one_line(text: str) -> str:
    return " ".join(text.split())


def opening_title(blocks: Sequence[Block]) -> str | None:
    """The heading that opens a document, unless it is just the first of several sections."""
    if blocks and isinstance(blocks[0], Text) and len(blocks[0].text) <= _LONGEST_BANNER:
        blocks = blocks[1:]
    if not blocks or not isinstance(first := blocks[0], Heading):
        return None
    peers = [b for b in blocks[1:] if isinstance(b, Heading) and b.level <= first.level]
    if not peers or peers[0] is blocks[1]:
        return first.name
    return None


def numbers_in_words(noun: str, numbers: Sequence[int]) -> str:
    """For messages: "page 3", or "pages 1-4, 9". The numbers ascend."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{noun}s {listed}" if len(numbers) > 1 else f"{noun} {listed}"
