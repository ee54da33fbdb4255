"""Cuts source code at definitions, by its layout and keywords, so in any language."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from colplug.ingest.prose import cut_prose

_MODIFIERS = (
    r"(?:(?:export|default|public|private|protected|internal|static|final|abstract|async|unsafe"
    r"|open|override|data|sealed|local|typedef|pub(?:\(\w+\))?) )*"
)
_KEYWORDS = (
    "def|defp|defmodule|class|function|func|fn|fun|sub|struct|enum|interface|trait|impl|module"
    "|namespace|object|protocol|record|type"
)
_NOT_TYPES = "return|else|if|elif|for|while|switch|case|new|throw|raise|await|yield|with|assert|not"
_DEFINITIONS = [
    re.compile(pattern)
    for pattern in (
        rf"{_MODIFIERS}(?:{_KEYWORDS})\*? (?:\([^)]*\) )?([\w.]+)"
        r"(?=$| ?[(<{:=\[]| (?:extends|implements|struct|interface|for|do)\b)",
        rf"{_MODIFIERS}(?:const|let|var) (\w+) = (?:async )?(?:function\b|\(.*\) =>)",
        r"(?i:create (?:or replace )?(?:table|view|function|procedure) (?:if not exists )?)(\S+)",
        # As in C and Java: types, a name and its parameters, with no semicolon.
        rf"(?!(?:{_NOT_TYPES})\b)(?:[\w:<>\[\]]+[ *&]+){{1,5}}([\w:~]+)\([^;]*[{{,)]$",
        r"(\w+)\([^;]*\) ?\{$",
    )
]
_LONGEST_SIGNATURE = 200
_PREAMBLE = ("#", "//", "/*", "*", "--", "@", "[", "template")  # Comments and decorators.
_RETURN_TYPE = re.compile(r"(?!end|import|from|package)[\w *]{1,60}")  # C can give it a line.
_CONTINUATION = (")", "]", "{", "#", "//", "/*", "*")  # At any indent, these end no definition.

# How good a cut before a line is. Lower is better, and then less indentation is.
_DEFINITION, _PARAGRAPH, _LINE = range(3)


class CodeChunk(NamedTuple):
    """Some whole lines of source code that fit one passage."""

    line: int  # From 0.
    text: str
    names: tuple[str, ...]  # The definitions that all of it lies in, outermost first.


class _Line(NamedTuple):
    number: int
    rank: tuple[int, int]
    names: tuple[str, ...]


def cut_code(text: str, size: int) -> Iterator[CodeChunk]:
    """Chunks of at most `size` characters. A definition keeps the comments above it."""
    source = text.split("\n")
    lines = _outline(source)
    offsets = [0]
    for line in source:
        offsets.append(offsets[-1] + len(line) + 1)

    start = 0
    while start < len(lines):
        first = lines[start].number
        stop = start + 1
        while stop < len(lines) and offsets[lines[stop].number + 1] - offsets[first] <= size + 1:
            stop += 1
        if stop < len(lines):
            stop = _best_cut(lines, start, stop)
        chunk = "\n".join(source[first : lines[stop - 1].number + 1])
        names = _shared_names(lines[start:stop])
        if len(chunk) <= size:
            yield CodeChunk(first, chunk, names)
        else:  # One very long line.
            yield from (CodeChunk(first, part, names) for _, part in cut_prose(chunk, size))
        start = stop


def _best_cut(lines: list[_Line], start: int, stop: int) -> int:
    """Before a definition, however early. Failing that, in the second half, to leave no scrap."""
    middle = (start + stop) // 2
    choices = (i for i in range(stop, start, -1) if i > middle or lines[i].rank[0] == _DEFINITION)
    return min(choices, key=lambda index: lines[index].rank)


def _outline(source: list[str]) -> list[_Line]:
    """The lines that are not blank."""
    lines: list[_Line] = []
    enclosing: list[tuple[int, str]] = []  # The indent and the name of each open definition.
    names: tuple[str, ...] = ()
    preamble = 0  # How many lines of comments and decorators stand right above this one.
    comments = _block_comment_lines(source)
    for number, line in enumerate(source):
        if not (code := line.lstrip()):
            preamble = preamble if number in comments else 0
            continue
        indent = len(line) - len(code)
        if number in comments:
            rank = _LINE if source[number - 1].strip() else _PARAGRAPH
            lines.append(_Line(number, (rank, indent), names))
            preamble += 1
            continue
        while enclosing and indent <= enclosing[-1][0] and not code.startswith(_CONTINUATION):
            enclosing.pop()
            if code.startswith(("}", "end")):  # This line still belongs to it.
                break
        else:
            names = names[: len(enclosing)]

        if name := _defined_name(code):
            enclosing.append((indent, name))
            names = tuple(name for _, name in enclosing)
            lines.append(_Line(number, (_LINE, indent), names))
            top = len(lines) - 1 - preamble
            lines[top:] = [above._replace(names=names) for above in lines[top:]]
            lines[top] = lines[top]._replace(rank=(_DEFINITION, indent))
        elif number and not source[number - 1].strip():
            lines.append(_Line(number, (_PARAGRAPH if indent else _DEFINITION, indent), names))
        else:
            lines.append(_Line(number, (_LINE, indent), names))
        is_preamble = code.startswith(_PREAMBLE) or (not indent and _RETURN_TYPE.fullmatch(code))
        preamble = preamble + 1 if is_preamble else 0

    # A class's opening line stays with its first member.
    for index in range(1, len(lines)):
        indent = lines[index].rank[1]
        if indent > lines[index - 1].rank[1]:
            lines[index] = lines[index]._replace(rank=(_LINE, indent))
    return lines


def _block_comment_lines(source: list[str]) -> set[int]:
    """The lines that go on with a comment that "/*" opened at the start of an earlier one."""
    inside: set[int] = set()
    opened = None
    for number, line in enumerate(source):
        if opened is None and line.lstrip().startswith("/*"):
            opened = number
        if opened is not None and "*/" in line:
            inside.update(range(opened + 1, number + 1))
            opened = None
    return inside


def _defined_name(code: str) -> str | None:
    for pattern in _DEFINITIONS:
        if match := pattern.match(code[:_LONGEST_SIGNATURE]):
            return match[1]
    return None


def _shared_names(lines: list[_Line]) -> tuple[str, ...]:
    names = lines[0].names
    for line in lines:
        while line.names[: len(names)] != names:
            names = names[:-1]
    return names
