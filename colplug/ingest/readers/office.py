"""Reads word processors' files, e-books and spreadsheets, through anydoc's document model."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import anydoc
from python_calamine import CalamineWorkbook, SheetVisibleEnum

from colplug.ingest.blocks import (
    NOWHERE,
    Block,
    Code,
    Content,
    Heading,
    Location,
    Row,
    Text,
    one_line,
    opening_title,
)
from colplug.ingest.options import Options
from colplug.ingest.readers.archives import PASSWORD, read_archive
from colplug.ingest.tables import sheet_blocks, table_of

_HIDDEN_CELLS = re.compile(rb'<(?:row|col) [^<>]*hidden="(?:1|true)"')


def read_document(path: Path, options: Options) -> Content:
    document = _parse(path, read_archive(path))
    blocks = list(_Walker(document).blocks(document.blocks))
    if path.suffix.lower() == ".epub" and blocks and isinstance(blocks[0], Heading):
        return Content(blocks, blocks[0].name)  # anydoc puts the book's title first.
    return Content(blocks, opening_title(blocks))


def read_workbook(path: Path, options: Options) -> Content:
    """Cells are read as they are shown, so 15% is not 0.15. What is hidden is left out."""
    data = read_archive(path)
    document = _parse(path, data)
    # anydoc gives no sheet's number, and names the sheets only if there are several.
    with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
        sheets = workbook.sheets_metadata
    numbers = {one_line(sheet.name): number for number, sheet in enumerate(sheets, 1)}
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]

    walker = _Walker(document)
    name = one_line(visible[0]) if visible else ""
    blocks: list[Block] = []
    for block in document.blocks:
        if block.kind == "heading":
            name = one_line(walker.text(block.content))
        elif table := block.table:
            location = Location(page=numbers.get(name), sheet=name)
            rows = [Row(cells) for cells in walker.grid(table)]
            blocks.append(Heading(name, 1, "", location))
            blocks += sheet_blocks(rows.__iter__, location)

    has_hidden = len(visible) < len(sheets) or _has_hidden_cells(data)
    omitted = "its hidden sheets, rows and columns were left out." if has_hidden else None
    return Content(blocks, path.stem, omitted)


def _has_hidden_cells(data: bytes) -> bool:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return False
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(_HIDDEN_CELLS.search(archive.read(name)) for name in sheets)


def _parse(path: Path, data: bytes) -> anydoc.Document:
    try:
        return anydoc.to_document(data)
    except anydoc.EncryptedError:
        raise ValueError(f"{path}: {PASSWORD}") from None
    except anydoc.UnsupportedError:
        raise ValueError(f"{path}: it is damaged, or not what its name says.") from None
    except anydoc.ResourceLimitError as error:
        raise ValueError(f"{path}: it is too large to read ({error}).") from None


class _Walker:
    """Turns anydoc's tree into blocks. A footnote follows the paragraph that refers to it."""

    def __init__(self, document: anydoc.Document) -> None:
        self._unused_notes = {note.id: note for note in document.notes}
        self._due_notes: list[anydoc.Note] = []

    def blocks(self, nodes: Iterable[anydoc.Block]) -> Iterator[Block]:
        for node in nodes:
            yield from self._blocks_of(node)
            while self._due_notes:
                yield from self.blocks(self._due_notes.pop(0).blocks)

    def text(self, inlines: Iterable[anydoc.Inline] | None) -> str:
        pieces = []
        for inline in inlines or ():
            if inline.kind == "line_break":
                pieces.append("\n")
            elif inline.kind == "link":
                pieces.append(self.text(inline.content))
            elif inline.kind == "checkbox":
                pieces.append("[x] " if inline.checked else "[ ] ")
            elif inline.note_id in self._unused_notes:
                self._due_notes.append(self._unused_notes.pop(inline.note_id))
            else:
                pieces.append(inline.text or "")
        return "".join(pieces)

    def grid(self, table: anydoc.Table) -> list[list[str]]:
        """A cell that is merged down several rows is repeated in each."""
        rows: list[list[str]] = []
        for slots in table.grid:
            cells: list[str] = []
            for slot in slots:
                if cell := slot.cell:
                    cells.append(one_line(" ".join(self._flat(cell.blocks))))
                elif slot.origin_col == len(cells) and slot.origin_row is not None:
                    cells.append(rows[slot.origin_row][len(cells)])
                else:
                    cells.append("")
            rows.append(cells)
        return rows

    def _blocks_of(self, node: anydoc.Block) -> Iterator[Block]:
        if node.kind == "heading":
            if name := self.text(node.content).strip():
                yield Heading.of(name, node.level or 1)
        elif node.kind == "code_block":
            yield Code(node.text or "", fence="```")
        elif table := node.table:
            if table.kind == "data" and len(table.grid) > 1:
                yield from table_of(self.grid(table), NOWHERE)
            else:
                yield from self.blocks(_children(node))
        elif listing := node.list:
            for number, item in enumerate(listing.items, listing.start):
                marker = item.marker_label or (f"{number}." if listing.marker == "decimal" else "-")
                blocks = list(self.blocks(item.blocks))
                if blocks and isinstance(blocks[0], Text):
                    blocks[0] = Text(f"{marker} {blocks[0].text}")
                yield from blocks
        elif node.blocks:
            yield from self.blocks(node.blocks)
        elif not _is_navigation(node) and (text := (node.text or self.text(node.content)).strip()):
            yield Text(text)

    def _flat(self, nodes: Iterable[anydoc.Block]) -> Iterator[str]:
        for node in nodes:
            if node.kind == "paragraph":
                yield self.text(node.content)
            else:
                yield node.text or self.text(node.content)
                yield from self._flat(_children(node))


def _children(node: anydoc.Block) -> list[anydoc.Block]:
    if table := node.table:
        cells = (slot.cell for slots in table.grid for slot in slots)
        return [block for cell in cells if cell for block in cell.blocks]
    if listing := node.list:
        return [block for item in listing.items for block in item.blocks]
    return node.blocks or []


def _is_navigation(paragraph: anydoc.Block) -> bool:
    """A line of a table of contents is all links into the document."""
    has_link = False
    for inline in paragraph.content or ():
        if inline.target and inline.target.kind == "anchor":
            has_link = True
        elif inline.kind == "link" or (inline.text or "").strip():
            return False
    return has_link
