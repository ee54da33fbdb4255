"""Reads PowerPoint files, with their tables, charts' data and speaker's notes."""

import collections
import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pptx
from pptx.enum.shapes import PP_PLACEHOLDER
from pptx.shapes.group import GroupShape
from pptx.shapes.picture import Picture

from colplug.ingest.blocks import (
    Block,
    Content,
    Heading,
    Location,
    Text,
    numbers_in_words,
    one_line,
)
from colplug.ingest.options import Options
from colplug.ingest.readers.archives import read_archive
from colplug.ingest.tables import table_of

_RUNNING = {
    PP_PLACEHOLDER.DATE,
    PP_PLACEHOLDER.FOOTER,
    PP_PLACEHOLDER.HEADER,
    PP_PLACEHOLDER.SLIDE_NUMBER,
}
_MARGIN = 0.1  # The share of a slide's height, at each end, in which a running line can stand.
_FEWEST_REPEATS = 3
_OUTLINE_START = b"<a:custGeom>"  # The points of a freely drawn shape.
_OUTLINE_END = b"</a:custGeom>"
_WORDLESS_SHAPES = ".//p:sp[not(.//a:t or .//p:ph)] | .//p:cxnSp"

type _MarginKey = tuple[int, str]  # A text box's top, and its text without the slide's number.


def read_slides(path: Path, options: Options) -> Content:
    deck = _open_without_drawings(read_archive(path))
    blocks: list[Block] = []
    titles: list[str] = []
    only_pictures: list[int] = []
    running = _running_boxes(deck)
    for number, slide in enumerate(deck.slides, 1):
        location = Location(page=number)
        title = slide.shapes.title
        titles.append(one_line(title.text) if title is not None and title.has_text_frame else "")
        shapes = (
            shape
            for shape in slide.shapes
            if shape != title and (number, shape.shape_id) not in running
        )
        body = list(_blocks(shapes, location))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) is not None:
            body += _text_blocks(notes.text, location)

        if titles[-1]:
            blocks.append(Heading.of(titles[-1], 1, location))
        else:
            blocks.append(Heading("", 1, "", location))  # It ends the last slide's section.
            if not body and any(isinstance(shape, Picture) for shape in slide.shapes):
                only_pictures.append(number)
        blocks += body

    omitted = None
    if only_pictures:
        omitted = f"there are only pictures on {numbers_in_words('slide', only_pictures)}."
    return Content(blocks, titles[0] if titles else None, omitted)


def _open_without_drawings(data: bytes) -> Any:
    """The presentation, less its line art. A map or an imported PDF can be 99% of that."""
    slim = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(slim, "w") as target:
        for member in source.infolist():
            content = source.read(member)
            if member.filename.endswith(".xml"):
                start, *rest = content.split(_OUTLINE_START)
                content = b"".join([start, *(part.partition(_OUTLINE_END)[2] for part in rest)])
            target.writestr(member.filename, content)
    deck: Any = pptx.Presentation(slim)
    for slide in deck.slides:
        for shape in slide.element.xpath(_WORDLESS_SHAPES):
            shape.getparent().remove(shape)
    return deck


def _running_boxes(deck: Any) -> set[tuple[int, int]]:
    """Headers and footers that were typed into text boxes, each as its slide's number and its id.

    They stand in the margin of most slides, and differ at most in the slide's number.
    """
    height = deck.slide_height or 0
    boxes: dict[_MarginKey, dict[int, int]] = collections.defaultdict(dict)
    for number, slide in enumerate(deck.slides, 1):
        for shape in slide.shapes:
            if shape.is_placeholder or not shape.has_text_frame or shape.top is None:
                continue
            middle = shape.top + shape.height / 2
            if _MARGIN * height < middle < (1 - _MARGIN) * height:
                continue
            text = shape.text_frame.text
            for form in (text, text.replace(str(number), "", 1)):
                boxes[shape.top, form][number] = shape.shape_id
    needed = max(_FEWEST_REPEATS, len(deck.slides) // 2 + 1)
    return {box for found in boxes.values() if len(found) >= needed for box in found.items()}


def _blocks(shapes: Iterable[Any], location: Location) -> Iterator[Block]:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _blocks(shape.shapes, location)
        elif shape.is_placeholder and shape.placeholder_format.type in _RUNNING:
            continue
        elif shape.has_text_frame:
            yield from _text_blocks(shape.text_frame.text, location)
        elif getattr(shape, "has_table", False):
            grid = ([cell.text for cell in row.cells] for row in shape.table.rows)
            yield from table_of(grid, location)
        elif getattr(shape, "has_chart", False):
            yield from _chart_blocks(shape.chart, location)


def _text_blocks(text: str, location: Location) -> list[Block]:
    text = text.replace("\v", "\n").strip()  # A line break inside a paragraph is a vertical tab.
    return [Text(text, location)] if text else []


def _chart_blocks(chart: Any, location: Location) -> list[Block]:
    blocks: list[Block] = []
    if chart.has_title and chart.chart_title.has_text_frame:
        blocks += _text_blocks(chart.chart_title.text_frame.text, location)
    try:
        for plot in chart.plots:
            grid = [["", *plot.categories]]
            for series in plot.series:
                values = ("" if value is None else f"{value:.15g}" for value in series.values)
                grid.append([series.name, *values])
            blocks += table_of(grid, location)
    except NotImplementedError, ValueError:  # python-pptx lacks some kinds of chart.
        pass
    return blocks
