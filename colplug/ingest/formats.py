"""Which reader each kind of file goes to."""

import importlib
from pathlib import Path
from typing import Literal, NamedTuple

from colplug.errors import require_extra
from colplug.ingest.blocks import Code, Content, Location
from colplug.ingest.options import Options
from colplug.ingest.readers import markup
from colplug.ingest.text_files import composed, read_text

Format = Literal[
    "text",
    "markdown",
    "code",
    "lines",
    "json",
    "delimited",
    "notebook",
    "html",
    "pdf",
    "document",
    "workbook",
    "slides",
    "image",
]

_SUFFIXES: dict[Format, str] = {
    "text": "txt text rst",
    "markdown": "md markdown mdx",
    "code": (
        "py pyi js jsx mjs cjs ts tsx java kt scala c h cc cpp cxx hpp cs go rs rb php swift dart "
        "lua pl pm r jl ex exs hs sh bash ps1 sql proto vue"
    ),
    "lines": "jsonl ndjson",
    "json": "json",
    "delimited": "csv tsv",
    "notebook": "ipynb",
    "html": "html htm xhtml",
    "pdf": "pdf",
    "document": "docx docm doc odt rtf epub",
    "workbook": "xlsx xlsm xls ods",
    "slides": "pptx pptm",
    "image": "jpg jpeg png webp tif tiff gif bmp avif",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


class _Reader(NamedTuple):
    """A reader that is imported on first use, as its libraries are optional or slow to load."""

    module: str
    function: str
    needs: tuple[str, ...] = ()  # Modules of the `documents` extra.


_READERS: dict[Format, _Reader] = {
    "delimited": _Reader("delimited", "read_delimited"),
    "notebook": _Reader("notebook", "read_notebook"),
    "html": _Reader("web", "read_html", ("lxml",)),
    "pdf": _Reader("pdf", "read_pdf", ("pypdfium2",)),
    "document": _Reader("office", "read_document", ("anydoc", "python_calamine")),
    "workbook": _Reader("office", "read_workbook", ("anydoc", "python_calamine")),
    "slides": _Reader("slides", "read_slides", ("pptx",)),
}


def format_of(name: str) -> Format | None:
    name = name.lower()
    if name.endswith(".jsonl.gz"):
        return "lines"
    _, dot, suffix = name.rpartition(".")
    return _FORMATS.get(suffix) if dot else None


def read_content(path: Path, kind: Format, options: Options) -> Content:
    """The blocks of a file that is one document, which is any but JSON, JSON Lines and images."""
    if reader := _READERS.get(kind):
        for module in reader.needs:
            require_extra(module, "documents")
        readers = importlib.import_module(f"colplug.ingest.readers.{reader.module}")
        content: Content = getattr(readers, reader.function)(path, options)
        return content
    lines = read_text(path, options.encoding).split("\n")
    text = composed("\n".join(line.rstrip() for line in lines))
    if kind == "code":
        return Content([Code(markup.without_inline_data(text), Location(line=1))], path.name)
    return markup.read_markdown(text) if kind == "markdown" else markup.read_plain(text)
