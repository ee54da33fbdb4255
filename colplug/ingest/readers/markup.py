"""Reads plain text, reStructuredText and Markdown. Their blocks keep their lines."""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from colplug.ingest.blocks import (
    Block,
    Code,
    Content,
    Heading,
    Location,
    Row,
    Table,
    Text,
    one_line,
    opening_title,
)

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

# The bytes of an inline image or file. Its description stays.
_INLINE_DATA = re.compile(r"data:[\w.+-]{1,40}/[\w.+;=-]{1,100};base64,[A-Za-z0-9+/=%]+")
_FRONT_MATTER = re.compile(r"(---|\+\+\+)\n(?=\S).*?\n\1$", re.DOTALL | re.MULTILINE)
_FRONT_TITLE = re.compile(r"^title ?[:=] *[\"']?([^\n>|].*?)[\"']?$", re.MULTILINE)
_NOT_TEXT = re.compile(r" *<(script|style|svg|nav)\b", re.IGNORECASE)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_LINK = re.compile(r"!?\[([^\[\]]*)\]\([^()]*\)")

_RULE = re.compile(r"([-=~^*#+\"'`_])\1{2,}")
_LABEL = re.compile(r"\.\. _[^:]+:")  # In reStructuredText, it names the section below it.
_NUMBERED = re.compile(
    r"(\d{1,2}(?:\.\d{1,2})+|Chapter\s\d{1,3})[.:]?\s+[^\W\d_].{0,80}(?<![.,;:\d])"
)
_LONGEST_HEADING = 120


def read_markdown(text: str) -> Content:
    blocks = markdown_blocks(text)
    if blocks and isinstance(blocks[0], Text) and blocks[0].leads_in:
        given = _FRONT_TITLE.search(blocks[0].text)
        return Content(blocks, given[1] if given else opening_title(blocks[1:]))
    return Content(blocks, opening_title(blocks))


def read_plain(text: str) -> Content:
    blocks = plain_blocks(text)
    return Content(blocks, opening_title(blocks))


def without_inline_data(text: str) -> str:
    return _INLINE_DATA.sub("", text)


def markdown_blocks(text: str) -> list[Block]:
    """All that is not a heading, a table, fenced code or a script stays as it was written."""
    text = without_inline_data(text).replace("\r", "\n")
    lines = text.split("\n")
    blocks: list[Block] = []
    done = 0  # The lines before this one are in blocks.
    if front := _FRONT_MATTER.match(text):
        blocks.append(Text(front[0], Location(line=1), leads_in=True))
        done = front[0].count("\n") + 1
        text = "\n" * (done - 1) + text[front.end() :]

    tokens = _markdown_parser().parse(text)
    for index, token in enumerate(tokens):
        if token.level or not token.map:
            continue
        start, stop = token.map
        special = _special_blocks(token, tokens[index + 1 : index + 2], lines[start:stop], start)
        if special is not None:
            blocks += _text_between(lines, done, start)
            blocks += special
            done = stop
    return blocks + _text_between(lines, done, len(lines))


@functools.cache
def _markdown_parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    return MarkdownIt().enable("table").disable(["inline", "text_join"])


def _special_blocks(
    token: Token, following: list[Token], lines: list[str], start: int
) -> list[Block] | None:
    """What takes the place of a token's lines, or `None` if they are ordinary text."""
    location = Location(line=start + 1)
    if token.type == "heading_open":
        name = one_line(_LINK.sub(r"\1", following[0].content)).strip("*")
        return [Heading(name, int(token.tag[1]), "\n".join(lines), location)]
    if token.type == "fence":
        fence = token.markup + token.info[:_LONGEST_HEADING]
        return [Code(token.content.rstrip(), location, fence)]
    if token.type == "table_open":
        rows = [Row(_cells(line), number) for number, line in enumerate(lines[2:], start + 3)]
        return [Table(_cells(lines[0]), rows, location)]
    if token.type == "html_block" and (tag := _NOT_TEXT.match(token.content)):
        is_whole = token.content.rstrip().lower().endswith(f"</{tag[1].lower()}>")
        return [] if is_whole else None
    return None


def _cells(line: str) -> list[str]:
    cells = _CELL_BORDER.split(line.strip().removeprefix("|"))
    if not cells[-1]:
        cells.pop()
    return [one_line(cell).replace("\\|", "|") for cell in cells]


def _text_between(lines: list[str], start: int, stop: int) -> list[Block]:
    while start < stop and not lines[start].strip():
        start += 1
    text = "\n".join(lines[start:stop]).rstrip()
    if not text or _RULE.fullmatch(text):
        return []
    return [Text(text, Location(line=start + 1))]


def plain_blocks(text: str) -> list[Block]:
    """Text whose headings are underlined, or numbered like "2.1 Scope" on a line of their own."""
    lines = without_inline_data(text).split("\n")
    blocks: list[Block] = []
    done = 0
    for start, stop, name, level in _plain_headings(lines):
        if start - 2 >= done and _LABEL.fullmatch(lines[start - 2]):
            start -= 2  # The label, and the blank line under it.
        blocks += _text_between(lines, done, start)
        blocks.append(Heading(name, level, "\n".join(lines[start:stop]), Location(line=start + 1)))
        done = stop
    return blocks + _text_between(lines, done, len(lines))


def _plain_headings(lines: list[str]) -> Iterator[tuple[int, int, str, int]]:
    """The first line, the line after the last, the name and the level of each heading."""
    levels: dict[tuple[str, bool], int] = {}  # As in reStructuredText: by first use of each style.
    done = 0
    for index, line in enumerate(lines):
        if index < done or len(line) > _LONGEST_HEADING or not (name := line.strip()):
            continue
        above = lines[index - 1].strip() if index > done else ""
        below = lines[index + 1].strip() if index + 1 < len(lines) else ""
        is_underlined = _RULE.fullmatch(below) and any(map(str.isalnum, name))
        if is_underlined and above in ("", below):
            level = levels.setdefault((below[0], bool(above)), len(levels) + 1)
            done = index + 2
            yield index - bool(above), done, one_line(name), level
        elif not above and not below and (numbered := _NUMBERED.fullmatch(name)):
            done = index + 1
            yield index, done, one_line(name), len(levels) + 1 + numbered[1].count(".")
