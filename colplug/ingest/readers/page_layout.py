"""Recovers what a PDF does not record: paragraphs, headings, tables and running headers."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from colplug.ingest.blocks import Block, Heading, Location, Text
from colplug.ingest.tables import table_of

MARGIN_LINES = 2  # At each end of a page, this many lines can be running headers or footers.
_MARGIN = 0.18  # The share of a page's height, at each end, in which they can stand.
_REPEATS = 3  # On this many pages, or on all.
_SET_APART = 1.6  # Times the size of the body's type, from a running line to the body.
_SAME_HEIGHT = 3  # Points.
_HEADING_SIZE = 1.15  # Times the size of the body's type.
_LONGEST_HEADING = 120
_PARAGRAPH_GAP = 1.25  # Times the usual distance between lines.
_FEWEST_ROWS = 3
_FEWEST_CONTENTS_LINES = 4
_NUMBER = re.compile(r"(?<!\d)\d{1,5}(?!\d)")
_FRONT_PAGE_NUMBER = re.compile(r"(?i:contents )?[ivx]{1,5}(?i: contents)?")
_CONTENTS_LINE = re.compile(r"\. ?\. ?\. ?(\d{1,4})$")
# Among those, the list's own heading, and chapters, which often have no dots.
_CONTENTS_EXTRA = re.compile(r"(table of )?contents|\d{1,2}\.? \D{1,80} \d{1,4}", re.IGNORECASE)
_CHAPTER_LABEL = re.compile(r"\w{1,12} \w{1,4}")  # "Chapter 3", on a line above the name.
_NOT_LETTERS = re.compile(r"[\W\d_]+")


class Line(NamedTuple):
    """One line of type."""

    text: str
    cells: list[str]  # The text, parted at wide gaps.
    size: float  # Of its type, in points.
    top: float  # Its first baseline, from the bottom of the page.
    bottom: float  # Its last. A broken word joins two lines into one.


class Page(NamedTuple):
    """A page's lines, in reading order."""

    number: int
    lines: list[Line]
    bottom: float
    top: float
    has_picture: bool  # Known only of pages with next to no text.


class Bookmark(NamedTuple):
    """An entry of a PDF's outline."""

    name: str
    level: int
    page: int


def without_furniture(pages: list[Page]) -> list[Page]:
    """The pages without their running headers and footers, page numbers and lists of contents."""
    body_size = _body_size(pages)
    margins = [_margin_lines(page, body_size) for page in pages]
    repeats = collections.Counter(
        key
        for page, lines in zip(pages, margins, strict=True)
        for key in {key for line in lines for key in _repeat_keys(line, page.number)}
    )
    needed = max(min(_REPEATS, len(pages)), 2)
    running = [
        [
            line
            for line in lines
            if any(repeats[k] >= needed for k in _repeat_keys(line, page.number))
        ]
        for page, lines in zip(pages, margins, strict=True)
    ]
    # Where most pages have a running line, so do the rest: a short chapter's name, say.
    heights = collections.Counter(h for lines in running for h in set(map(_height, lines)))
    usual = {height for height, count in heights.items() if count > len(pages) / 2}

    cleaned = []
    for page, margin, repeated in zip(pages, margins, running, strict=True):
        dropped = repeated + _contents_lines(page, len(pages))
        dropped += [line for line in margin if _height(line) in usual]
        dropped += [line for line in margin if _FRONT_PAGE_NUMBER.fullmatch(line.text)]
        identities = set(map(id, dropped))
        cleaned.append(page._replace(lines=[x for x in page.lines if id(x) not in identities]))
    return cleaned if any(page.lines for page in cleaned) else pages


def _margin_lines(page: Page, body_size: float) -> list[Line]:
    """The outermost lines, but for headings, tables and what is not set apart from the body."""
    margin = _MARGIN * (page.top - page.bottom)
    in_tables = {id(line) for is_table, run in _runs(page.lines) if is_table for line in run}
    downward = sorted(page.lines, key=lambda line: -line.top)
    found = []
    for inward in (downward, downward[::-1]):
        for count in range(min(MARGIN_LINES, len(inward)), 0, -1):
            last = inward[count - 1]
            gap = abs(last.top - inward[count].top) if count < len(inward) else margin
            is_a_number = count == 1 and last.text.isdecimal()
            if gap > _SET_APART * body_size or is_a_number:
                found += inward[:count]
                break
    return [
        line
        for line in {id(line): line for line in found}.values()
        if not page.bottom + margin < line.top < page.top - margin
        and line.size < _HEADING_SIZE * body_size
        and id(line) not in in_tables
    ]


def _repeat_keys(line: Line, page: int) -> Iterator[tuple[object, ...]]:
    """Two lines share a key if they are level, and the same but for a number that counts pages.

    If that number opens or ends them, the rest may differ, as it often names the chapter.
    """
    yield _height(line), line.text
    for number in itertools.islice(_NUMBER.finditer(line.text), 8):
        around = line.text[: number.start()], line.text[number.end() :]
        yield _height(line), around if all(around) else None, int(number[0]) - page


def _height(line: Line) -> int:
    return round(line.top / _SAME_HEIGHT)


def _contents_lines(page: Page, page_count: int) -> list[Line]:
    """Lines whose dots lead to ascending page numbers. A price list's do not."""
    matches = [(line, _CONTENTS_LINE.search(line.text)) for line in page.lines]
    targets = [int(match[1]) for _, match in matches if match]
    if len(targets) < _FEWEST_CONTENTS_LINES or targets != sorted(targets):
        return []
    if targets[-1] > page_count:
        return []
    return [line for line, match in matches if match or _CONTENTS_EXTRA.fullmatch(line.text)]


def cover_title(pages: Sequence[Page]) -> str:
    """The largest lines of the first page, if they stand out."""
    largest = max((line.size for line in pages[0].lines), default=0)
    if largest < _HEADING_SIZE * _body_size(pages):
        return ""
    lines = itertools.dropwhile(lambda line: line.size < largest, pages[0].lines)
    title = " ".join(line.text for line in itertools.takewhile(lambda x: x.size == largest, lines))
    return title if len(title) <= _LONGEST_HEADING else ""


def blocks(pages: Sequence[Page], bookmarks: Sequence[Bookmark]) -> list[Block]:
    """Headings come from the bookmarks, or if there are none, from the size of the type."""
    body_size = _body_size(pages)
    spacing = _line_spacing(pages, body_size)
    sizes = {line.size for page in pages for line in page.lines if _stands_out(line, body_size)}
    levels = {size: level for level, size in enumerate(sorted(sizes, reverse=True), 1)}
    by_page = collections.defaultdict(list)
    for bookmark in bookmarks:
        by_page[bookmark.page].append(bookmark)

    found: list[Block] = []
    for page in pages:
        location = Location(page=page.number)
        if bookmarks:
            headings = _bookmarked_headings(page.lines, by_page[page.number])
        else:
            headings = _large_headings(page.lines, levels, body_size)
        done = 0
        for start, stop, name, level in headings:
            found += _body_blocks(page.lines[done:start], spacing, location)
            shown = " ".join(line.text for line in page.lines[start:stop])
            found.append(Heading(name or shown, level, shown, location))
            done = stop
        found += _body_blocks(page.lines[done:], spacing, location)
    return found


_Span = tuple[int, int, str, int]  # A heading's first line, the line after it, its name, its level.


def _bookmarked_headings(lines: list[Line], bookmarks: list[Bookmark]) -> Iterator[_Span]:
    """A bookmark starts at the line that spells it, or if none does, where the last one ended."""
    spellings = [_letters(line.text) for line in lines] if bookmarks else []
    done = 0
    for bookmark in bookmarks:
        wanted = _letters(bookmark.name)
        spans = (
            (start, start + count)
            for count in (1, 2, 3)
            for start in range(done, len(lines) - count + 1)
            if "".join(spellings[start : start + count]) == wanted
        )
        start, stop = next(spans, (done, done))
        if done == 0 and start == 1 and _CHAPTER_LABEL.fullmatch(lines[0].text):
            start = 0
        yield start, stop, bookmark.name, bookmark.level
        done = stop


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text).casefold()


def _large_headings(
    lines: list[Line], levels: dict[float, int], body_size: float
) -> Iterator[_Span]:
    start = 0
    for size, group in itertools.groupby(lines, lambda line: line.size):
        run = list(group)
        is_short = sum(len(line.text) for line in run) <= _LONGEST_HEADING
        if is_short and _stands_out(run[0], body_size):
            yield start, start + len(run), "", levels[size]
        start += len(run)


def _stands_out(line: Line, body_size: float) -> bool:
    return line.size >= _HEADING_SIZE * body_size and len(_letters(line.text)) > 1


def _body_blocks(lines: list[Line], spacing: float, location: Location) -> Iterator[Block]:
    for is_table, run in _runs(lines):
        if is_table:
            yield from table_of((line.cells for line in run), location)
            continue
        pieces = [run[0].text]
        for above, line in itertools.pairwise(run):
            is_apart = above.bottom - line.top > _PARAGRAPH_GAP * spacing
            pieces += ["\n\n" if is_apart else "\n", line.text]
        yield Text("".join(pieces), location)


def _runs(lines: list[Line]) -> Iterator[tuple[bool, list[Line]]]:
    """The lines in runs, and whether each is a table: several lines with as many cells each."""
    prose: list[Line] = []
    for width, group in itertools.groupby(lines, lambda line: len(line.cells)):
        run = list(group)
        is_a_list = all(len(line.cells[0]) == 1 for line in run)  # Its first cells are bullets.
        is_code = any(line.text.endswith(";") for line in run)  # Declarations are often aligned.
        if width == 1 or len(run) < _FEWEST_ROWS or is_a_list or is_code:
            prose += run
            continue
        if prose:
            yield False, prose
        yield True, run
        prose = []
    if prose:
        yield False, prose


def _body_size(pages: Sequence[Page]) -> float:
    """The size of type in which the most text is set."""
    characters: collections.Counter[float] = collections.Counter()
    for page in pages:
        for line in page.lines:
            characters[line.size] += len(line.text)
    return max(characters, key=characters.__getitem__, default=0.0)


def _line_spacing(pages: Sequence[Page], body_size: float) -> float:
    """The distance between two lines of a paragraph: the first quartile of all distances."""
    gaps = sorted(
        above.bottom - line.top
        for page in pages
        for above, line in itertools.pairwise(page.lines)
        if above.bottom - line.top >= body_size
    )
    return gaps[len(gaps) // 4] if gaps else body_size
