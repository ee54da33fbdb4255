"""Reads CSV and TSV, with whichever separator they were saved with."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from colplug.ingest.blocks import NOWHERE, Content, Row, one_line
from colplug.ingest.options import Options
from colplug.ingest.tables import SAMPLE_ROWS, sheet_blocks
from colplug.ingest.text_files import FILE_BYTES, read_text

_SEPARATORS = "\t;,|"  # In a tie the earlier wins, as a comma is the likeliest to be in a cell.
_DECLARED = re.compile(r'"?sep=(.)"?(?=\n)', re.IGNORECASE)  # Excel's optional first line.
_LINE = re.compile(r".*\n|.+")


def read_delimited(path: Path, options: Options) -> Content:
    text = read_text(path, options.encoding).removesuffix("\x1a")  # DOS's end-of-file mark.
    csv.field_size_limit(max(csv.field_size_limit(), FILE_BYTES))
    if declared := _DECLARED.match(text):
        separator = declared[1]
        text = text[declared.end() :]
    else:
        separator = _likeliest_separator(text)

    def rows() -> Iterator[Row]:
        line = 1
        try:
            for cells, last_line in _parse(text, separator, strict=True):
                yield Row([one_line(cell) for cell in cells], line)
                line = last_line + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: a quoted cell does not end properly ({error}). "
                "Put the whole cell in quotes, and double each quote inside it."
            ) from None

    return Content(sheet_blocks(rows, NOWHERE), path.stem)


def _parse(text: str, separator: str, *, strict: bool) -> Iterator[tuple[list[str], int]]:
    """Each row, and the line on which it ends."""
    lines = (line[0].rstrip(" \n") + "\n" for line in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    for cells in reader:
        yield cells, reader.line_num


def _likeliest_separator(text: str) -> str:
    """The one that gives the most rows the same number of cells. Title rows mislead `Sniffer`."""

    def agreement(separator: str) -> float:
        rows = (cells for cells, _ in _parse(text, separator, strict=False) if any(cells))
        widths: collections.Counter[int] = collections.Counter()
        with contextlib.suppress(csv.Error):
            widths.update(len(cells) for cells in itertools.islice(rows, SAMPLE_ROWS))
        agreeing = max((count for width, count in widths.items() if width > 1), default=0)
        return agreeing / max(widths.total(), 1)

    return max(_SEPARATORS, key=agreement)
