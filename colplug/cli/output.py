"""What the commands print. Text from a table, a file or its name is always made printable."""

import json
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from rich.console import Console
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from colplug.explain import rendering
from colplug.explain.explanation import Explanation
from colplug.ingest.report import FileReport
from colplug.passages import Hit
from colplug.settings import Info
from colplug.tool import plain_metadata

if TYPE_CHECKING:
    from colplug.evaluation.comparison import Comparison

_LEVEL_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}
_HIT_INDENT = 3
_LONGEST_CITED = 200  # Characters of one metadata value.


def say(message: str) -> None:
    Console(soft_wrap=True).print(Text(rendering.printable(message)))


def note(message: str, style: str = "") -> None:
    """On standard error, so that what is piped stays clean."""
    Console(stderr=True, soft_wrap=True).print(Text(rendering.printable(message), style))


def fail(error: Exception) -> None:
    cause = str(error)
    if isinstance(error, ValidationError):
        faults = ([*map(str, fault["loc"][-1:]), fault["msg"]] for fault in error.errors())
        cause = "; ".join(map(": ".join, faults))
    note(f"Error: {cause}", "red")


class Notes(logging.Handler):
    """Prints the library's log as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), _LEVEL_STYLES.get(record.levelno, ""))


def show_json(value: Any) -> None:
    """It is all ASCII, so control codes are escaped."""
    print(json.dumps(value, indent=2), flush=True)  # noqa: T201


def show_report(report: FileReport, passages: int, *, as_json: bool) -> None:
    """The log has already named the files that were left out."""
    if as_json:
        plain: dict[str, Any] = {"passages": passages}
        for outcome, files in vars(report).items():
            if isinstance(files, dict):
                plain[outcome] = {str(path): reason for path, reason in files.items()}
            else:
                plain[outcome] = list(map(str, files))
        show_json(plain)
    else:
        say(f"Files: {report}. Passages: {passages:,}.")


def hit_as_json(hit: Hit, why: Explanation | None) -> dict[str, Any]:
    plain = hit.model_dump(include={"id", "score", "text", "source", "highlights"})
    plain["metadata"] = plain_metadata(hit.metadata)
    if why:
        plain["explanation"] = why.model_dump(include={"score", "matches", "remainder"})
        plain["explanation"]["bm25"] = why.bm25
    return plain


def show_hit(rank: int, hit: Hit, why: Explanation, *, size: int, words: bool) -> None:
    """The hit's citation and its best `size` characters. With `words`, each query word's match."""
    console = Console()
    title = Text.assemble(
        (f"{rank}. {rendering.one_line(hit.id)}", "bold"),
        (f"  {hit.score:.3f}", "cyan"),
        (f"  {_citation(hit)}".rstrip(), "dim"),
    )
    console.print(title, soft_wrap=True)
    parts: list[Text | Table] = [rendering.highlighted(why, size)]
    if heading := _cited(hit, "heading"):
        parts.insert(0, Text(heading, "italic"))
    if words:
        parts += [Text(" "), rendering.word_table(why)]
    elif why.missing:
        parts.append(Text(f"No match for: {rendering.one_line(', '.join(why.missing))}", "red"))
    for part in parts:
        console.print(Padding(part, (0, 0, 0, _HIT_INDENT), expand=False))
    console.print()


def _citation(hit: Hit) -> str:
    """Such as "/docs/manual.pdf, page 12"."""
    source = rendering.one_line(str(hit.metadata.get("source") or hit.source or ""))
    within = [f"{key} {value}" for key in ("page", "line") if (value := _cited(hit, key))]
    if sheet := _cited(hit, "sheet"):
        within = [f"sheet {sheet}"]
    return ", ".join(filter(None, [source, *within]))


def _cited(hit: Hit, key: str) -> str:
    value = hit.metadata.get(key)
    return "" if value is None else rendering.one_line(str(value))[:_LONGEST_CITED]


def show_info(info: Info) -> None:
    settings = info.settings
    lines = {
        "model": settings.model,
        "revision": settings.revision or "not set yet",
        "dimension": settings.dimension or "not set yet",
        "window": f"{settings.window} tokens, overlapping by {settings.overlap}",
        "storage": settings.storage,
        "pool factor": f"{settings.pool_factor:g}",
        "passages": f"{info.passages:,}",
        "vectors": f"{info.vectors:,}",
        "table size": decimal(info.table_bytes),
        "index size": decimal(info.index_bytes),
    }
    say("\n".join(f"{name:<13}{rendering.one_line(str(value))}" for name, value in lines.items()))


def show_comparison(comparison: Comparison) -> None:
    """As a Markdown table, which reads well in a terminal and can be pasted."""
    say(f"{comparison.name}: {comparison.passages:,} passages, {comparison.queries:,} queries\n")
    rows: list[Sequence[str]] = [
        ("system", *comparison.systems[0].measures, "median ms", "p95 ms", "size")
    ]
    for system in comparison.systems:
        measures = (f"{value:.3f}" for value in system.measures.values())
        times = f"{system.median_ms:.1f}", f"{system.p95_ms:.1f}"
        rows.append((system.name, *measures, *times, decimal(system.size_bytes)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    name_width, *number_widths = widths
    rule = ["-" * name_width, *(":".rjust(width, "-") for width in number_widths)]
    rows.insert(1, rule)
    for name, *numbers in rows:
        padded = [name.ljust(name_width), *map(str.rjust, numbers, number_widths, strict=True)]
        say(f"| {' | '.join(padded)} |")
