"""Reads a PDF with PDFium: its lines, with their positions and sizes of type, and its pages."""

import contextlib
import ctypes
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import pypdfium2 as pdfium  # type: ignore[import-untyped]
import pypdfium2.raw as raw  # type: ignore[import-untyped]

from colplug import limits
from colplug.images.stored import ImageShelf, StoredImage
from colplug.ingest.blocks import Content, numbers_in_words, one_line
from colplug.ingest.options import Options
from colplug.ingest.readers import page_layout
from colplug.ingest.readers.archives import PASSWORD
from colplug.ingest.readers.page_layout import Bookmark, Line, Page
from colplug.ingest.text_files import check_size
from colplug.utils.locks import Lock

PDFIUM_LOCK = Lock()  # PDFium is not thread-safe, even for different documents.
PAGE_SIDE = 1_600  # The pixels on the longer side of a rendered page.
_THINNEST_PAGE = 2 * PAGE_SIDE // limits.IMAGE_ASPECT  # A ribbon is padded to this.

_BROKEN_WORD = re.compile(r"(\w{0,40})[\ufffe\x02](\w{0,40})")  # PDFium's mark for "-" and a break.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_SPACES = re.compile(" +")
# A gap of this many times the size of the type parts two cells. Two typewriter spaces are less.
_CELL_GAP = 1.25
_MOST_CELLS = 40
# What programs put in place of a title.
_NO_TITLE = re.compile(r"^(untitled|microsoft |powerpoint|slide \d|document\d*$)|\.\w{3,4}$", re.I)


def read_pdf(path: Path, options: Options) -> Content:
    pages, bookmarks, title = _read(path)
    if not any(page.lines for page in pages):
        raise ValueError(
            f"{path}: it has no text. If it is scanned, run OCR on it first, or index its pages as "
            'images with the model "visual".'
        )
    pages = page_layout.without_furniture(pages)
    scanned = [page.number for page in pages if page.has_picture and not page.lines]
    omitted = None
    if scanned:
        omitted = f"there is no text on {numbers_in_words('page', scanned)}. Scans need OCR first."
    return _content(pages, bookmarks, title)._replace(omitted=omitted)


def read_text_layer(path: Path, most_pages: int) -> Content:
    """The text of a PDF whose pages are indexed as images. It may have none."""
    pages, bookmarks, title = _read(path, most_pages)
    pages = page_layout.without_furniture(pages)
    if not any(page.lines for page in pages):
        return Content([], path.name)
    return _content(pages, bookmarks, title)


def render(path: Path, shelf: ImageShelf) -> list[StoredImage]:
    """Each page as a viewer shows it, forms included. The same page gives the same bytes."""
    from PIL import ImageOps

    from colplug.images.files import as_jpeg

    images = []
    with _opened(path) as document:
        document.init_forms()
        for index in range(len(document)):
            with contextlib.closing(document[index]) as page:
                pixels = page.render(scale=PAGE_SIDE / max(page.get_size())).to_pil()
                size = max(pixels.width, _THINNEST_PAGE), max(pixels.height, _THINNEST_PAGE)
                images.append(shelf.put(as_jpeg(ImageOps.pad(pixels, size, color="white"))))
    return images


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pdfium.PdfDocument]:
    check_size(path, path.stat().st_size)
    with PDFIUM_LOCK, path.open("rb") as file:
        try:
            document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise ValueError(f"{path}: {PASSWORD}") from None
            raise ValueError(f"{path}: it is damaged, or not a PDF.") from None
        with contextlib.closing(document):
            yield document


def _read(path: Path, most_pages: float = math.inf) -> tuple[list[Page], list[Bookmark], str]:
    """The pages, the bookmarks and the recorded title."""
    with _opened(path) as document:
        if len(document) > most_pages:
            raise ValueError(f"{path}: it has over {most_pages:,} pages.")
        pages = []
        characters = 0
        for index in range(len(document)):
            pages.append(_read_page(document, index))
            characters += sum(len(line.text) for line in pages[-1].lines)
            check_size(path, characters)
        return pages, _bookmarks(document), one_line(document.get_metadata_value("Title"))


def _content(pages: list[Page], bookmarks: list[Bookmark], title: str) -> Content:
    if not title or _NO_TITLE.search(title):
        title = page_layout.cover_title(pages)
    return Content(page_layout.blocks(pages, bookmarks), title or None)


def _bookmarks(document: pdfium.PdfDocument) -> list[Bookmark]:
    found = []
    for entry in document.get_toc():
        target = entry.get_dest()
        if target and (index := target.get_index()) is not None:
            found.append(Bookmark(one_line(entry.get_title()), entry.level + 1, index + 1))
    return found


def _read_page(document: pdfium.PdfDocument, index: int) -> Page:
    with contextlib.closing(document[index]) as page:
        lines = _lines(page.get_textpage())
        _, bottom, _, top = page.get_bbox()
        has_picture = False
        if len(lines) <= 2 * page_layout.MARGIN_LINES:  # They may all be headers and footers.
            has_picture = any(True for _ in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
        return Page(index + 1, lines, bottom, top, has_picture)


def _lines(characters: pdfium.PdfTextPage) -> list[Line]:
    page_text = characters.get_text_range(errors="replace")
    lines = []
    offset = 0  # PDFium counts text in UTF-16 units.
    for text in page_text.split("\r\n"):
        start = offset + len(text) - len(text.lstrip())
        offset += _units(text) + 2
        if not (text := text.strip()):
            continue
        first = raw.FPDFText_GetCharIndexFromTextIndex(characters, start)
        last = raw.FPDFText_GetCharIndexFromTextIndex(characters, start + _units(text) - 1)
        size = min(_type_size(characters, first), _type_size(characters, last))
        is_one_to_one = last - first + 1 == len(text)  # PDFium's characters are those of the text.
        cuts = _cell_starts(characters, text, first, size) if is_one_to_one else []
        bounds = [0, *cuts, len(text)]
        cells = [_mended(text[a:b], page_text) for a, b in itertools.pairwise(bounds)]
        if any(cells):
            baselines = _baseline(characters, first), _baseline(characters, last)
            lines.append(Line(_mended(text, page_text), cells, size, *baselines))
    return lines


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _type_size(characters: pdfium.PdfTextPage, index: int) -> float:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(characters, index, matrix)
    size: float = raw.FPDFText_GetFontSize(characters, index) * math.hypot(matrix.c, matrix.d)
    return round(abs(size), 1)


def _baseline(characters: pdfium.PdfTextPage, index: int) -> float:
    x = ctypes.c_double()
    y = ctypes.c_double()
    raw.FPDFText_GetCharOrigin(characters, index, x, y)
    return y.value


def _cell_starts(characters: pdfium.PdfTextPage, text: str, first: int, size: float) -> list[int]:
    """The offsets at which a line goes on after a wide gap. `first` is its first character."""
    starts = []
    before = raw.FS_RECTF()
    after = raw.FS_RECTF()
    for space in _SPACES.finditer(text):
        raw.FPDFText_GetLooseCharBox(characters.raw, first + space.start() - 1, before)
        raw.FPDFText_GetLooseCharBox(characters.raw, first + space.end(), after)
        if after.left - before.right > _CELL_GAP * size:
            starts.append(space.end())
    return starts[:_MOST_CELLS]


def _mended(text: str, page_text: str) -> str:
    """A word broken at a line's end is joined. It keeps a hyphen that seems to be its own."""

    def joined(word: re.Match[str]) -> str:
        hyphenated = f"{word[1]}-{word[2]}"
        whole = word[1] + word[2]
        if hyphenated in page_text:
            return hyphenated
        return whole if word[2][:1].islower() or whole in page_text else hyphenated

    if "\ufffe" in text or "\x02" in text:
        text = _BROKEN_WORD.sub(joined, text)
    return one_line(_CONTROL.sub("", text))
