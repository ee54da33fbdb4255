"""What the commands print. Text from a table, a file or its name is always made printable."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from rich.console import Console
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from colplug.evaluation.comparison import Comparison
from colplug.explain import rendering
from colplug.explain.explanation import Explanation
from colplug.passages import Hit
from colplug.settings import Info
from colplug.tool import plain_metadata


def say(message: str) -> None:
    Console(soft_wrap=True).print(Text(rendering.printable(message)))


def note(message: str, style: str = "") -> None:
    """On standard error, so that what is piped stays clean."""
    Console(stderr=True, soft_wrap=True).print(Text(rendering.printable(message), style))


def fail(error: Exception) -> None:
    cause = str(error)
    if isinstance(error, ValidationError):
        cause = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    note(f"Error: {cause}", "red")


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))  # noqa: T201  # All ASCII, so control codes are escaped.


def hit_as_json(hit: Hit, why: Explanation | None) -> dict[str, Any]:
    plain = hit.model_dump(include={"id", "score", "text", "source", "highlights"})
    plain["metadata"] = plain_metadata(hit.metadata)
    if why:
        plain["explanation"] = why.model_dump(include={"score", "matches", "remainder"})
    return plain


def show_hit(rank: int, hit: Hit, why: Explanation, *, size: int, words: bool) -> None:
    console, source = Console(), str(hit.metadata.get("source") or hit.source or "")
    heading = (f"{rank}. {rendering.one_line(hit.id)}", "bold"), (f"  {hit.score:.3f}", "cyan")
    place = f"  {rendering.one_line(source)}".rstrip(), "dim"
    console.print(Text.assemble(*heading, place), soft_wrap=True)
    parts: list[Text | Table] = [rendering.highlighted(why, size)]
    if words:
        parts += [Text(" "), rendering.word_table(why)]
    elif why.missing:
        parts.append(Text(f"No match for: {rendering.one_line(', '.join(why.missing))}", "red"))
    for part in parts:
        console.print(Padding(part, (0, 0, 0, 3), expand=False))
    console.print()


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
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    for name, *cells in rows:
        padded = name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])
        say(f"| {' | '.join(padded)} |")
