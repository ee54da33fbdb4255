"""Reads a PDF or an image file as pages: each an image, with its text layer if it has one."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from colplug.errors import require_extra
from colplug.images.inputs import read_file
from colplug.images.stored import ImageShelf, StoredImage
from colplug.ingest.blocks import Content, Location
from colplug.ingest.formats import Format
from colplug.ingest.options import LARGEST_CHUNK, Options
from colplug.ingest.splitting import Part, split_blocks

MOST_PAGES = 10_000  # Of one file.


def read_pages(path: Path, kind: Format) -> tuple[Content, list[Part]]:
    """The file's text, and a part for each of its pages."""
    require_extra("PIL", "images")
    shelf = ImageShelf()
    if kind == "pdf":
        require_extra("pypdfium2", "images")
        from colplug.ingest.readers import pdf

        content = pdf.read_text_layer(path, MOST_PAGES)
        images = pdf.render(path, shelf)
    else:
        content = Content([], path.name)
        images = list(map(shelf.put, _frames(path)))
    texts = _texts_by_page(content)
    parts = [
        texts.get(number, Part("", Location(page=number), ()))._replace(image=image)
        for number, image in enumerate(images, 1)
    ]
    if kind == "image" and len(parts) == 1:
        return content, [parts[0]._replace(location=Location())]
    return content, parts


def _frames(path: Path) -> Iterator[StoredImage]:
    from colplug.images.files import stored_pages

    for number, image in enumerate(stored_pages(read_file(path), str(path)), 1):
        if number > MOST_PAGES:
            raise ValueError(f"{path}: it has over {MOST_PAGES:,} pages.")
        yield image


def _texts_by_page(content: Content) -> dict[int | None, Part]:
    """All of each page's text, under the headings of the section that the page starts with."""
    sections = split_blocks(content.blocks, Options(chunk_size=LARGEST_CHUNK))
    pages = {}
    for number, group in itertools.groupby(sections, lambda part: part.location.page):
        parts = list(group)
        text = "\n\n".join(part.text for part in parts)
        pages[number] = Part(text, Location(page=number), parts[0].headings)
    return pages
