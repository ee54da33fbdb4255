"""Reads Jupyter notebooks: their prose, their code, and the start of each printed output."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from colplug.ingest.blocks import NOWHERE, Block, Code, Content, Row, Table, opening_title
from colplug.ingest.options import Options
from colplug.ingest.readers.markup import markdown_blocks, without_inline_data
from colplug.ingest.text_files import read_text

_OUTPUT_CHARACTERS = 2_000  # What follows is most often a log or a progress bar.
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_PLACEHOLDER = re.compile(r"<[^<>]*>")  # Such as "<Figure size 640x480 with 1 Axes>".


def _joined(lines: object) -> object:
    return "".join(map(str, lines)) if isinstance(lines, list) else lines


_Lines = Annotated[str, BeforeValidator(_joined)]


class _Data(BaseModel):
    plain: _Lines = Field("", alias="text/plain")


class _Output(BaseModel):
    text: _Lines = ""
    data: _Data | None = None


class _Cell(BaseModel):
    cell_type: str
    source: _Lines = ""
    outputs: list[_Output] = []


class _Notebook(BaseModel):
    cells: list[_Cell]


def read_notebook(path: Path, options: Options) -> Content:
    try:
        notebook = _Notebook.model_validate_json(read_text(path, options.encoding))
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise ValueError(f"{path}: it is damaged, or not a version 4 notebook ({cause}).") from None
    blocks = [block for cell in notebook.cells for block in _cell_blocks(cell)]
    return Content(blocks, opening_title(blocks))


def _cell_blocks(cell: _Cell) -> Iterator[Block]:
    if cell.cell_type == "markdown":
        for block in markdown_blocks(cell.source):  # Its lines are not those of the file.
            if isinstance(block, Table):
                block = block._replace(rows=[Row(row.cells) for row in block.rows])
            yield block._replace(location=NOWHERE)
        return
    yield Code(without_inline_data(cell.source), fence="```")
    printed = [output.data.plain if output.data else output.text for output in cell.outputs]
    shown = "\n".join(text.rstrip() for text in printed if not _PLACEHOLDER.fullmatch(text))
    shown = _COLOUR.sub("", without_inline_data(shown))
    yield Code(shown[:_OUTPUT_CHARACTERS], fence="```output")
