"""Reads web pages, without their scripts, hidden parts and navigation."""

import re
from collections.abc import Iterator
from pathlib import Path

from bs4.dammit import EncodingDetector
from lxml import etree

from colplug.ingest.blocks import NOWHERE, Block, Code, Content, Heading, Text, one_line
from colplug.ingest.options import Options
from colplug.ingest.tables import table_of
from colplug.ingest.text_files import decode, read_bytes

Element = etree._Element

_NOT_TEXT = set("head script style noscript template svg canvas iframe nav button select".split())
_FURNITURE_ROLES = {"navigation", "banner", "contentinfo", "search", "menu", "menubar"}
_FURNITURE_NAMES = set(
    "navheader navfooter headerlink breadcrumb breadcrumbs sphinxsidebar".split()
)
# Pages also give these names to their content, so such an element goes only if it is mostly links.
_LINK_BOX_NAMES = set("nav navbar navigation menu sidebar toc footer header related".split())
_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden")
_EXTERNAL = re.compile(r"[a-z]+:|//", re.IGNORECASE)
_LIST_OF_LINKS = 0.9  # The share of a list's text that is in links within the site.

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_LISTS = {"ul", "ol", "dl"}
_PARAGRAPHS = _LISTS | set(
    "address article aside blockquote body caption center details div fieldset figcaption figure "
    "footer form header hr legend li main p section summary table td th tr dt dd".split()
)
_MOST_SPANNED = 50  # Columns that one cell may cover.
_LARGEST_CELL = 2_000  # A table with a larger one lays out the page.


def read_html(path: Path, options: Options) -> Content:
    data = read_bytes(path)
    code_page = EncodingDetector.find_declared_encoding(data, is_html=True) or options.encoding
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, huge_tree=True)
    root = etree.fromstring(decode(data, path, code_page).encode() or b" ", parser)
    if root is None:
        return Content([])
    if any(error.level_name == "FATAL" for error in parser.error_log):
        raise ValueError(f"{path}: it is damaged, or its elements are nested too deeply.")
    title = one_line(root.findtext("head/title") or "")
    _remove_furniture(root, in_content=False)
    page = _Page()
    page.add(root)
    page.end_paragraph()
    return Content(page.blocks, title or None)


def _remove_furniture(parent: Element, *, in_content: bool) -> None:
    for element in parent.iterchildren("*"):
        if _is_furniture(element, in_content):
            element.clear(keep_tail=True)  # type: ignore[call-arg]  # The stubs lack it.
        else:
            is_content = element.tag in ("main", "article", "section")
            _remove_furniture(element, in_content=in_content or is_content)


def _is_furniture(element: Element, in_content: bool) -> bool:
    if element.tag in _NOT_TEXT or element.get("role") in _FURNITURE_ROLES:
        return True
    if element.get("hidden") not in (None, "until-found"):
        return True
    if _HIDDEN.search(element.get("style") or ""):
        return True
    if element.tag in ("header", "footer") and not in_content:
        return element.find(".//h1") is None
    names = f"{element.get('class', '')} {element.get('id', '')}".lower().split()
    if _FURNITURE_NAMES.intersection(names):
        return True
    if _LINK_BOX_NAMES.intersection(names) and element.tag != "body":
        return _share_in_links(element, list(element.iter("a"))) > 0.5
    if element.tag in _LISTS:
        links = [a for a in element.iter("a") if not _EXTERNAL.match(a.get("href") or "none:")]
        return len(links) > 2 and _share_in_links(element, links) > _LIST_OF_LINKS
    return False


def _share_in_links(element: Element, links: list[Element]) -> float:
    def letters(part: Element) -> int:
        return sum(len(word) for text in part.itertext() for word in text.split())

    return sum(map(letters, links)) / max(letters(element), 1)


class _Page:
    """Collects blocks during a walk through the elements."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._lines = [[""]]  # The pieces of each line of the open paragraph.
        self._marker = ""  # Of a list's item, until its text comes.

    def add(self, element: Element) -> None:
        tag = element.tag
        if tag == "br":
            self._lines.append([""])
        elif tag == "img":
            self._lines[-1].append(f" {element.get('alt', '')} ")
        elif tag in _HEADINGS:
            self.end_paragraph()
            if name := _flat_text(element):
                self.blocks.append(Heading.of(name, _HEADINGS[tag]))
        elif tag == "pre":
            self.end_paragraph()
            for line_break in element.iter("br"):
                line_break.text = "\n"
            self.blocks.append(Code("".join(map(str, element.itertext())), fence="```"))
        elif tag == "table" and (grid := _data_grid(element)):
            self.end_paragraph()
            self.blocks += [Text(_flat_text(caption)) for caption in element.findall("caption")]
            self.blocks += table_of(grid, NOWHERE)
        elif tag in _PARAGRAPHS:
            self.end_paragraph()
            if tag == "li":
                self._marker = "- "
            self.add_inside(element)
            self.end_paragraph()
            if tag == "li":
                self._marker = ""
        else:
            self.add_inside(element)

    def add_inside(self, element: Element) -> None:
        self._lines[-1].append(element.text or "")
        for child in element:
            if isinstance(child.tag, str):  # Not a processing instruction.
                self.add(child)
            self._lines[-1].append(child.tail or "")

    def end_paragraph(self) -> None:
        lines = (one_line("".join(pieces)) for pieces in self._lines)
        if text := "\n".join(filter(None, lines)):
            self.blocks.append(Text(self._marker + text))
            self._marker = ""
        self._lines = [[""]]


def _flat_text(element: Element) -> str:
    page = _Page()
    page.add_inside(element)
    page.end_paragraph()
    return one_line(" ".join(b.text for b in page.blocks if isinstance(b, Text | Code | Heading)))


def _data_grid(table: Element) -> list[list[str]]:
    """The cells of a table of data. One that lays out the page has none."""
    if next(table.iterdescendants("table", *_HEADINGS), None) is not None:
        return []
    grid = list(_rows(table))
    if len(grid) < 2 or max(map(len, grid)) < 2:
        return []
    return [] if any(len(cell) > _LARGEST_CELL for cells in grid for cell in cells) else grid


def _rows(table: Element) -> Iterator[list[str]]:
    """A cell that spans rows is repeated in each, so that every cell stays in its column."""
    spanning: dict[int, tuple[str, int]] = {}  # By column: the text, and the last row it covers.
    for number, row in enumerate(table.iter("tr")):
        cells: list[str] = []
        for cell in [*row.iterchildren("td", "th"), None]:
            while (above := spanning.get(len(cells))) and above[1] >= number:
                cells.append(above[0])
            if cell is None:
                break
            for text in [
                _flat_text(cell),
                *[""] * (min(_span(cell, "colspan"), _MOST_SPANNED) - 1),
            ]:
                spanning[len(cells)] = text, number + _span(cell, "rowspan") - 1
                cells.append(text)
        yield cells


def _span(cell: Element, name: str) -> int:
    given = (cell.get(name) or "").strip()[:6]
    return max(int(given), 1) if given.isdecimal() else 1
