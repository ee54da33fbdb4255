"""The plain form of a text, which both the model and BM25 read.

It is Unicode's NFKC, with invisible characters removed, typographic quotes and hyphens made plain,
and words that are broken at a line's end joined again. Case and accents stay. Stored text is never
changed, so `normalize_with_offsets` also leads from the plain form back to the text as given.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import regex

from colplug.utils.arrays import Ints

_PLAIN_PUNCTUATION = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2212", "-"),
    "\u2044": "/",  # The slash of a fraction.
}
_TO_PLAIN_PUNCTUATION = str.maketrans(_PLAIN_PUNCTUATION)
_TRADE_MARKS = "\u2120\u2122"  # NFKC would make them the last letters of the name before them.

# PDFium writes U+FFFE for the hyphen at a line's end.
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\ufffe]")
# What belongs to the character before it, such as an accent or a half-width voicing mark.
_ATTACHED = regex.compile(
    rf"[\P{{ccc=0}}\p{{NFKC_QC=M}}\uff9e\uff9f{_INVISIBLE.pattern}]", regex.VERSION1
)
# Sorting a letter's marks takes quadratic time, so a run of them is cut as UAX #15 cuts it.
_MOST_MARKS = 30
_MAY_CHANGE = regex.compile(
    rf"[[\p{{NFKC_QC=N}}{''.join(_PLAIN_PUNCTUATION)}{_ATTACHED.pattern}]--[{_TRADE_MARKS}]]"
    rf"{_ATTACHED.pattern}{{0,{_MOST_MARKS}}}",
    regex.VERSION1,
)
# Those properties are slow to test, so the ASCII between such stretches is skipped.
_NOT_ASCII = re.compile(r"[^\0-\x7f]++(?:[\0-\x7f]{1,8}+[^\0-\x7f]++){0,100}+")

_LINE_ENDS = "\n\r\f\u2028"
# Extracted text can have a blank line, or a page's end, between a word's halves.
_LINE_END = rf"[ \t]*+(?:(?:\r\n|[{_LINE_ENDS}])[ \t]*+){{1,3}}+"
SOFT_HYPHEN = "\u00ad"
_SOFT_BREAK = regex.compile(SOFT_HYPHEN + _LINE_END)
# The typographer's spaces between thousands, which NFKC would make gaps between numbers.
_NARROW_SPACES = "\u00a0\u2009\u202f"
_THOUSANDS_SPACE = regex.compile(rf"[{_NARROW_SPACES}](?<=\b[0-9]{{1,3}}.)(?=[0-9]{{3}}\b)")
_BREAK = regex.compile(rf"-(?<=[\p{{L}}\p{{M}}\p{{N}}]-){_LINE_END}(?=[\p{{L}}\p{{N}}])")
# Around a break. Any other hyphen belongs to its word, as in Anglo-Saxon or E-4012.
_MID_WORD = regex.compile(r"(?<=[\p{L}\p{M}])-\s+[\p{Ll}\p{Lo}]|(?<=\p{Lu}{2})-\s+\p{Lu}{2}")


class _Edit(NamedTuple):
    """`text[start:end]` is to be read as `replacement`."""

    start: int
    end: int
    replacement: str


class Normalized:
    """A text's plain form, as `text`, and the way back from places in it to the text as given."""

    def __init__(self, text: str, passes: list[list[_Edit]]) -> None:
        self.text = text
        self._passes = passes

    def original_spans(self, spans: npt.ArrayLike) -> Ints:
        """For (n, 2) starts and ends in `text`, the (n, 2) spans of the text as given.

        Part of a ligature leads to the whole of it. An empty span stays empty.
        """
        mapped = np.array(spans, np.int64).reshape(-1, 2)
        for edits in reversed(self._passes):
            mapped = _spans_before(edits, mapped)
        return mapped


def normalize(text: str) -> str:
    """The plain form of `text`, in linear time. Text that is already plain is returned as it is."""
    return normalize_with_offsets(text).text


def normalize_with_offsets(text: str, *, mark_breaks: bool = False) -> Normalized:
    """The plain form of `text`, with a map from its spans to those of `text`.

    With `mark_breaks`, a soft hyphen stays where a broken word was joined. Only a dictionary could
    tell reim-bursement from frost-proof, so BM25 reads such a word both ways.
    """
    passes = []
    if not text.isascii():
        for find_edits in (_soft_breaks, _thousands_spaces, _characters):
            if edits := list(find_edits(text)):
                text = _edited(text, edits)
                passes.append(edits)
    if edits := _broken_words(text, SOFT_HYPHEN if mark_breaks else ""):
        text = _edited(text, edits)
        passes.append(edits)
    return Normalized(text, passes)


def _soft_breaks(text: str) -> Iterator[_Edit]:
    if SOFT_HYPHEN in text:
        for found in _SOFT_BREAK.finditer(text):
            yield _Edit(found.start(), found.end(), "")


def _thousands_spaces(text: str) -> Iterator[_Edit]:
    if any(space in text for space in _NARROW_SPACES):
        for found in _THOUSANDS_SPACE.finditer(text):
            yield _Edit(found.start(), found.end(), ",")


def _broken_words(text: str, joint: str) -> list[_Edit]:
    if "-" not in text or not any(line_end in text for line_end in _LINE_ENDS):
        return []
    return [
        _Edit(found.start(), found.end(), joint if _MID_WORD.match(text, found.start()) else "-")
        for found in _BREAK.finditer(text)
    ]


def _characters(text: str) -> Iterator[_Edit]:
    """An edit for each character that changes, taken together with its marks."""
    done = 0
    stretches = (stretch.span() for stretch in _NOT_ASCII.finditer(text))
    for found in (found for span in stretches for found in _MAY_CHANGE.finditer(text, *span)):
        start, end = found.span()
        if start > done and _ATTACHED.match(text, start) and text[start - 1] not in _TRADE_MARKS:
            start -= 1
        done = end
        given = text[start:end]
        plain = _INVISIBLE.sub("", given).translate(_TO_PLAIN_PUNCTUATION)
        plain = unicodedata.normalize("NFKC", plain).translate(_TO_PLAIN_PUNCTUATION)
        if plain != given:
            yield _Edit(start, end, _number_separator(text, start) + plain)


def _number_separator(text: str, position: int) -> str:
    """What keeps a power, a footnote's number or a fraction apart from the digit before it."""
    if not position or not text[position - 1].isdecimal():
        return ""
    character = text[position]
    if not character.isnumeric() or character.isdecimal():
        return ""
    return "^" if unicodedata.decomposition(character).startswith("<super>") else " "


def _edited(text: str, edits: list[_Edit]) -> str:
    pieces = []
    done = 0
    for start, end, replacement in edits:
        pieces += [text[done:start], replacement]
        done = end
    return "".join([*pieces, text[done:]])


def _spans_before(edits: list[_Edit], spans: Ints) -> Ints:
    """Where (n, 2) spans of an edited text were before the edits."""
    # An empty edit at the start gives every position an edit at or before it.
    rows = [(0, 0, 0), *((start, end, len(replacement)) for start, end, replacement in edits)]
    old_starts, old_ends, new_lengths = np.array(rows, np.int64).T
    new_ends = old_ends + np.cumsum(new_lengths - (old_ends - old_starts))
    new_starts = new_ends - new_lengths

    def span_of_character(positions: Ints) -> tuple[Ints, Ints]:
        edit = np.searchsorted(new_starts, positions, "right") - 1
        inside = positions < new_ends[edit]
        shifted = positions + old_ends[edit] - new_ends[edit]
        return (
            np.where(inside, old_starts[edit], shifted),
            np.where(inside, old_ends[edit], shifted + 1),
        )

    starts, _ = span_of_character(spans[:, 0])
    _, ends = span_of_character(np.maximum(spans[:, 1] - 1, 0))
    return np.stack([starts, np.where(spans[:, 1] > spans[:, 0], ends, starts)], axis=1)
