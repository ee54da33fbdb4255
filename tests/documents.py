"""Writes small PDF, Word and EPUB files, so that the tests need no binary fixtures."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from xml.sax.saxutils import escape

PICTURE = "picture"  # In place of a page's runs: a page that holds only an image.


def write(files):
    """Text, bytes, or a list of records, under each name."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def lines(*texts, top=700, size=11):
    """Runs for `pdf`, one under the other. A tuple is a table's row, and "" leaves a gap."""
    runs = []
    for number, text in enumerate(texts):
        cells = text if isinstance(text, tuple) else (text,)
        runs += [(72 + 150 * i, top - 14 * number, size, cell) for i, cell in enumerate(cells)]
    return [run for run in runs if run[3]]


def pdf(pages, *, title=None, bookmarks=(), password=False):
    """Each page is a list of runs (x, y, size, text). A bookmark is (name, page from 1)."""
    objects = {3: b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"}
    page_ids = [10 + 2 * index for index in range(len(pages))]
    for page_id, runs in zip(page_ids, pages, strict=True):
        if runs == PICTURE:
            drawing = b"q 500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
        else:
            template = b"BT /F %d Tf %d %d Td [%s] TJ ET\n"
            drawing = b"".join(template % (size, x, y, _spaced(text)) for x, y, size, text in runs)
        packed = zlib.compress(drawing)
        objects[page_id] = b"<</Type/Page/Parent 2 0 R/Contents %d 0 R>>" % (page_id + 1)
        stream = b"<</Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream"
        objects[page_id + 1] = stream % (len(packed), packed)
    kids = b" ".join(b"%d 0 R" % page_id for page_id in page_ids)
    shared = b"/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
    objects[2] = b"<</Type/Pages/Count %d/Kids[%s]%s>>" % (len(pages), kids, shared)
    objects[1] = b"<</Type/Catalog/Pages 2 0 R%s>>" % (b"/Outlines 5 0 R" if bookmarks else b"")
    objects[4] = b"<</Title%s>>" % _string(title or "")

    first_mark = max(objects) + 1
    objects[5] = b"<</First %d 0 R>>" % first_mark if bookmarks else b"<<>>"
    for index, (name, page) in enumerate(bookmarks):
        following = (
            b"/Next %d 0 R" % (first_mark + index + 1) if index + 1 < len(bookmarks) else b""
        )
        mark = b"<</Title%s/Parent 5 0 R/Dest[%d 0 R/Fit]%s>>"
        objects[first_mark + index] = mark % (_string(name), page_ids[page - 1], following)

    body = b"%PDF-1.4\n%\0\xff\xff\xff\n"
    table = b"0000000000 65535 f \n"
    for number in range(1, max(objects) + 1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, objects.get(number, b"null"))
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    size = max(objects) + 1
    trailer = b"<</Size %d/Root 1 0 R/Info 4 0 R%s>>" % (size, lock if password else b"")
    ending = b"xref\n0 %d\n%strailer\n%s\nstartxref\n%d\n%%%%EOF\n"
    return body + ending % (size, table, trailer, len(body))


def _spaced(text):
    """A tab leaves a wide gap inside one run, as TeX does between the cells of a table."""
    return b" -3000 ".join(map(_string, text.split("\t")))


def _string(text):
    return b"<%s>" % text.encode("cp1252").hex().encode()


def archive(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return file.getvalue()


def docx(*blocks):
    """A block is a paragraph's text, a heading as (level, text), or a table as a list of rows."""

    def paragraph(text, properties=""):
        return f"<w:p>{properties}<w:r><w:t>{escape(text)}</w:t></w:r></w:p>"

    def xml(block):
        if isinstance(block, str):
            return paragraph(block)
        if isinstance(block, tuple):
            return paragraph(block[1], f'<w:pPr><w:pStyle w:val="H{block[0]}"/></w:pPr>')
        rows = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in block)
        return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in rows) + "</w:tbl>"

    def relationship(kind, target):
        return (
            '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
            f'<Relationship Id="r1" Target="{target}" Type="http://schemas.openxmlformats.org/'
            f'officeDocument/2006/relationships/{kind}"/></Relationships>'
        )

    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="H{n}"><w:name w:val="heading {n}"/></w:style>'
        for n in (1, 2)
    )
    body = "".join(map(xml, blocks))
    return archive(
        {
            "_rels/.rels": relationship("officeDocument", "word/document.xml"),
            "word/_rels/document.xml.rels": relationship("styles", "styles.xml"),
            "word/styles.xml": f"<w:styles {space}>{styles}</w:styles>",
            "word/document.xml": f"<w:document {space}><w:body>{body}</w:body></w:document>",
        }
    )


def epub(title, chapters):
    """`chapters` are the bodies' XHTML, in reading order, which is not that of their names."""
    names = [f"{len(chapters) - index}.xhtml" for index in range(len(chapters))]
    items = "".join(
        f'<item id="c{name}" href="{name}" media-type="application/xhtml+xml"/>' for name in names
    )
    spine = "".join(f'<itemref idref="c{name}"/>' for name in names)
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><body>{}</body></html>'
    return archive(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": (
                '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
                '<rootfile full-path="book.opf"/></rootfiles></container>'
            ),
            "book.opf": (
                '<package xmlns="http://www.idpf.org/2007/opf" version="3.0"><metadata '
                f'xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:title>{title}</dc:title>'
                f"</metadata><manifest>{items}</manifest><spine>{spine}</spine></package>"
            ),
        }
        | {name: page.format(body) for name, body in zip(names, chapters, strict=True)}
    )
