"""Shows an explanation in a terminal or as HTML. Stored text is never trusted to be harmless."""

import html
import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from colplug.explain.explanation import Explanation

SHOWN_CHARACTERS = 1_200
_BAR = 12
_FOUND, _MISSING = "bold black on yellow", "bold red"
_REMAINDER = "markers and expansion"
# Control codes but for tab and line feed, the overrides that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with nothing left that a terminal would obey."""
    return _UNSAFE.sub("\ufffd", re.sub("\r+\n?", "\n", text))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


class _Line(NamedTuple):
    word: str
    answer: str
    similarity: float
    contribution: float
    missing: bool


def _lines(why: "Explanation") -> Iterator[_Line]:
    for word in why.words:
        start, end = why.answer(word)
        beside = "".join(dict.fromkeys(match.matched for match in word if not match.end))
        answer = one_line(why.text[start:end] or (beside and f"{beside} (beside the text)"))[:60]
        if missing := why.is_missing(word):
            answer = f"nothing (nearest: {answer})" if answer else "nothing"
        similarity = why.similarity(word)
        contribution = sum(match.contribution for match in word)
        yield _Line(one_line(why.spelling(word)), answer, similarity, contribution, missing)


def _pieces(why: "Explanation", size: int) -> Iterator[tuple[str, str | None]]:
    """The best part of the text in runs, each with the query word that it answers, if any."""
    place, end = why.best_part(size)
    yield "…" * (place > 0), None
    for highlight in why.highlights:
        if (first := max(highlight.start, place)) < (last := min(highlight.end, end)):
            yield printable(why.text[place:first]), None
            yield printable(why.text[first:last]), one_line(highlight.query_word)
            place = last
    yield printable(why.text[place:end]).rstrip() + "…" * (end < len(why.text)), None


def highlighted(why: "Explanation", size: int = SHOWN_CHARACTERS) -> Text:
    """At most `size` characters of the passage, with the answering words marked."""
    return Text.assemble(*((run, _FOUND if word else "") for run, word in _pieces(why, size)))


def word_table(why: "Explanation") -> Table:
    table = Table("query word", "best match", "similarity", box=None, pad_edge=False)
    table.add_column("score", justify="right")
    for line in _lines(why):
        bar = "█" * round(_BAR * min(max(line.similarity, 0), 1))
        numbers = f"{line.similarity:5.2f} {bar}", f"{line.contribution:.3f}"
        style = _MISSING if line.missing else None
        table.add_row(Text(line.word), Text(line.answer), *numbers, style=style)
    table.add_row("", _REMAINDER, "", f"{why.remainder:.3f}", style="dim")
    table.add_row("", "total", "", f"{why.score:.3f}", style="bold")
    return table


def for_terminal(why: "Explanation") -> Group:
    return Group(Text(one_line(why.id), "bold"), highlighted(why), "", word_table(why))


def as_text(why: "Explanation") -> str:
    """With no colour to do it, brackets mark the answering words."""
    text = "".join(f"[{run}]" if word else run for run, word in _pieces(why, SHOWN_CHARACTERS))
    output = io.StringIO()
    Console(file=output, width=100, color_system=None, force_jupyter=False).print(word_table(why))
    return f"{one_line(why.id)}\n{text}\n\n{output.getvalue().rstrip()}"


def as_html(why: "Explanation") -> str:
    """A fragment with inline styles, which suits light and dark pages."""
    mark = '<mark title="{}" style="background:#ffe066;color:#000;border-radius:3px">{}</mark>'
    text = "".join(
        mark.format(html.escape(word), html.escape(run)) if word else html.escape(run)
        for run, word in _pieces(why, SHOWN_CHARACTERS)
    )
    rows = [_html_row("opacity:.65", "query word", "best match", "similarity", "score")]
    for line in _lines(why):
        width = 8 * min(max(line.similarity, 0), 1)
        bar = (
            f'{line.similarity:.2f} <span style="display:inline-block;height:.7em;'
            f'width:{width:.1f}em;background:currentColor;opacity:.5"></span>'
        )
        words = html.escape(line.word), html.escape(line.answer)
        style = "color:#e03131;font-weight:bold" if line.missing else ""
        rows.append(_html_row(style, *words, bar, f"{line.contribution:.3f}"))
    rows.append(_html_row("opacity:.65", "", _REMAINDER, "", f"{why.remainder:.3f}"))
    rows.append(_html_row("font-weight:bold", "", "total", "", f"{why.score:.3f}"))
    return (  # The classes keep a notebook from reading the text between two dollar signs as TeX.
        '<div class="tex2jax_ignore mathjax_ignore" style="font-family:sans-serif;max-width:48em">'
        f"<b>{html.escape(one_line(why.id))}</b>"
        f'<p dir="auto" style="white-space:pre-wrap;line-height:1.5;margin:.5em 0">{text}</p>'
        f'<table style="border-collapse:collapse">{"".join(rows)}</table></div>'
    )


def _html_row(style: str, *cells: str) -> str:
    cell = '<td style="text-align:left;padding:.15em 1.5em .15em 0">{}</td>'
    return f'<tr style="{style}">{"".join(map(cell.format, cells))}</tr>'
