"""Finds a table's header, and cuts the table between rows, with the header in every part."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from colplug.ingest.blocks import Block, Heading, Location, Row, Table, Text, one_line
from colplug.ingest.prose import cut_prose

SAMPLE_ROWS = 50  # The header is looked for among these.
_LONGEST_CAPTION = 200
_CAPTION_LEVEL = 6


def table_of(grid: Iterable[Iterable[str]], location: Location) -> list[Block]:
    """A table that stands inside a document, and whose first row is its header."""
    rows = [[one_line(cell) for cell in cells] for cells in grid]
    rows = [cells for cells in rows if any(cells)]
    if not rows:
        return []
    return [Table(rows[0], [Row(cells) for cells in rows[1:]], location)]


def sheet_blocks(read_rows: Callable[[], Iterable[Row]], location: Location) -> list[Block]:
    """A sheet as people save it: blank rows and columns go, and title rows become its heading.

    The rows are read twice, so that they are never all in memory.
    """
    used = sorted({i for row in read_rows() for i, cell in enumerate(row.cells) if cell})
    rows = (
        Row([row.cells[i] for i in itertools.takewhile(len(row.cells).__gt__, used)], row.line)
        for row in read_rows()
        if any(row.cells)
    )
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        return []
    top = _header_index(sample)
    header = _trimmed(sample[top].cells)
    body = (row for row in itertools.chain(sample[top + 1 :], rows) if row.cells != header)

    blocks: list[Block] = []
    caption = one_line(" ".join(cell for row in sample[:top] for cell in row.cells))
    if len(caption) > _LONGEST_CAPTION:
        blocks.append(Text(caption, location._replace(line=sample[0].line)))
    elif caption:
        blocks.append(Heading(caption, _CAPTION_LEVEL, "", location))
    blocks.append(Table(header, body, location._replace(line=sample[top].line)))
    return blocks


def _header_index(rows: Sequence[Row]) -> int:
    """The first row that is as full as most. A header often has no name for the first column."""
    filled = [sum(map(bool, row.cells[1:])) for row in rows]
    counts = collections.Counter(count for count in filled if count)
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    index = next(i for i, count in enumerate(filled) if count >= usual)
    is_a_list_with_a_remark = index > len(rows) - index and counts.total() == 1
    return 0 if is_a_list_with_a_remark else index


def cut_table(table: Table, size: int) -> Iterator[tuple[int | None, str]]:
    """Parts in Markdown's notation, each with its line. A wide header may take them past `size`."""
    head = f"{_markdown_row(table.header)}\n|{'---|' * len(table.header)}"
    room = max(size - len(head), size // 2)
    lines: list[str] = []
    length = 0
    first_line = table.location.line
    is_first = True
    for row in table.rows:
        cells = _trimmed(row.cells)
        text = _markdown_row([*cells, *[""] * (len(table.header) - len(cells))])
        if lines and length + len(text) >= room:
            yield first_line, "\n".join([head, *lines])
            lines = []
            length = 0
        if max(len(head), len(text)) > size:
            yield from ((row.line, part) for part in _labelled(table.header, cells, size))
        else:
            if not lines and not is_first:
                first_line = row.line
            lines.append(text)
            length += len(text) + 1
        is_first = False
    if lines:
        yield first_line, "\n".join([head, *lines])
    elif is_first:
        yield from ((first_line, part) for _, part in cut_prose(_markdown_row(table.header), size))


def _labelled(header: Sequence[str], cells: Sequence[str], size: int) -> Iterator[str]:
    """A row that is too long for one part, as lines of "name: value". A short first cell names
    the row, so it opens every part."""
    lines: list[str] = []
    for name, cell in zip(itertools.chain(header, itertools.repeat("")), cells, strict=False):
        label = f"{name[: size // 2]}: " if name else ""
        lines += [label + part for _, part in cut_prose(cell, size - len(label))]
    key = [lines.pop(0)] if len(lines) > 1 and len(lines[0]) <= size // 4 else []
    part: list[str] = []
    length = 0
    for line in lines:
        if part and length + len(line) > size:
            yield "\n".join(key + part)
            part = []
            length = 0
        part.append(line)
        length += len(line) + 1
    if part:
        yield "\n".join(key + part)


def _markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _trimmed(cells: Sequence[str]) -> list[str]:
    kept = list(cells)
    while kept and not kept[-1]:
        kept.pop()
    return kept
