"""Shows an explanation in a terminal or as HTML. Stored text is never trusted to be harmless."""

import html
import io
import re
from collections.abc import Iterator
from typing import Protocol

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from colplug.explain.matches import Run, WordSummary

SHOWN_CHARACTERS = 1_200
_ANSWER_CHARACTERS = 60
_TEXT_WIDTH = 100
_BAR_CHARACTERS = 12
_BAR_EMS = 8
_FOUND_STYLE = "bold black on yellow"
_MISSING_STYLE = "bold red"
_REMAINDER = "markers and expansion"
# Control codes but for tab and line feed, the overrides that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Explained(Protocol):
    """What rendering needs of an `Explanation`."""

    @property
    def id(self) -> str: ...

    @property
    def score(self) -> float: ...

    @property
    def bm25(self) -> float: ...

    @property
    def remainder(self) -> float: ...

    def summaries(self) -> Iterator[WordSummary]: ...

    def runs(self, size: int) -> Iterator[Run]: ...


def printable(text: str) -> str:
    """`text` with nothing left that a terminal would obey."""
    return _UNSAFE.sub("\ufffd", re.sub("\r+\n?", "\n", text))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def highlighted(why: Explained, size: int = SHOWN_CHARACTERS) -> Text:
    """At most `size` characters of the passage, with the answering words marked."""
    runs = why.runs(size)
    return Text.assemble(*((printable(text), _FOUND_STYLE if word else "") for text, word in runs))


def word_table(why: Explained) -> Table:
    """A row for each word of the query, and the totals."""
    table = Table("query word", "best match", "similarity", box=None, pad_edge=False)
    for heading in _score_headings(why):
        table.add_column(heading, justify="right")
    for row in why.summaries():
        bar = "█" * round(_BAR_CHARACTERS * _share(row.similarity))
        table.add_row(
            Text(one_line(row.word)),
            Text(_answer(row)),
            f"{row.similarity:5.2f} {bar}",
            *_score_cells(why, row.bm25, row.contribution),
            style=_MISSING_STYLE if row.is_missing else None,
        )
    table.add_row("", _REMAINDER, "", *_score_cells(why, 0, why.remainder), style="dim")
    table.add_row("", "total", "", *_score_cells(why, why.bm25, why.score), style="bold")
    return table


def for_terminal(why: Explained) -> Group:
    return Group(Text(one_line(why.id), "bold"), highlighted(why), "", word_table(why))


def as_text(why: Explained) -> str:
    """Plain text, in which brackets mark the answering words."""
    marked = "".join(f"[{text}]" if word else text for text, word in why.runs(SHOWN_CHARACTERS))
    output = io.StringIO()
    console = Console(file=output, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
    console.print(word_table(why))
    return f"{one_line(why.id)}\n{printable(marked)}\n\n{output.getvalue().rstrip()}"


def as_html(why: Explained) -> str:
    """A fragment with inline styles, which suits light and dark pages."""
    text = "".join(map(_html_run, why.runs(SHOWN_CHARACTERS)))
    faint = "opacity:.65"
    rows = [_html_row(faint, "query word", "best match", "similarity", *_score_headings(why))]
    for row in why.summaries():
        bar = (
            f'{row.similarity:.2f} <span style="display:inline-block;height:.7em;'
            f'width:{_BAR_EMS * _share(row.similarity):.1f}em;background:currentColor;opacity:.5">'
            "</span>"
        )
        words = html.escape(one_line(row.word)), html.escape(_answer(row))
        style = "color:#e03131;font-weight:bold" if row.is_missing else ""
        rows.append(_html_row(style, *words, bar, *_score_cells(why, row.bm25, row.contribution)))
    rows.append(_html_row(faint, "", _REMAINDER, "", *_score_cells(why, 0, why.remainder)))
    totals = _score_cells(why, why.bm25, why.score)
    rows.append(_html_row("font-weight:bold", "", "total", "", *totals))
    return (  # The classes keep a notebook from reading the text between two dollar signs as TeX.
        '<div class="tex2jax_ignore mathjax_ignore" style="font-family:sans-serif;max-width:48em">'
        f"<b>{html.escape(one_line(why.id))}</b>"
        f'<p dir="auto" style="white-space:pre-wrap;line-height:1.5;margin:.5em 0">{text}</p>'
        f'<table style="border-collapse:collapse">{"".join(rows)}</table></div>'
    )


def _answer(row: WordSummary) -> str:
    answer = one_line(row.answer)[:_ANSWER_CHARACTERS]
    if row.is_beside_text:
        answer += " (beside the text)"
    if row.is_missing:
        return f"nothing (nearest: {answer})" if answer else "nothing"
    return answer


def _share(similarity: float) -> float:
    return min(max(similarity, 0), 1)


def _score_headings(why: Explained) -> list[str]:
    """BM25 gets a column only if it has a part in the score."""
    return ["from BM25", "score"] if why.bm25 else ["score"]


def _score_cells(why: Explained, bm25: float, contribution: float) -> list[str]:
    cells = [f"{bm25:.3f}" if bm25 else "", f"{contribution:.3f}"]
    return cells if why.bm25 else cells[1:]


def _html_run(run: Run) -> str:
    text = html.escape(printable(run.text))
    if run.query_word is None:
        return text
    style = "background:#ffe066;color:#000;border-radius:3px"
    return f'<mark title="{html.escape(one_line(run.query_word))}" style="{style}">{text}</mark>'


def _html_row(style: str, *cells: str) -> str:
    cell = '<td style="text-align:left;padding:.15em 1.5em .15em 0">{}</td>'
    return f'<tr style="{style}">{"".join(map(cell.format, cells))}</tr>'
