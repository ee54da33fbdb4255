"""Each format's passages, and where they say that they come from."""

import datetime
import gzip
import io
import json
import sys
import zipfile

import pptx
import pytest
import xlsxwriter
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from colplug.ingest import text_files
from colplug.ingest.splitting import split_text
from tests import documents
from tests.documents import PICTURE, lines

PARTS = [["Part", "Torque"], *([f"bracket {i}", str(10 + i)] for i in range(30))]
HEAD = "| Part | Torque |\n|---|---|\n"


@pytest.fixture
def add(kb, tmp_path):
    """Writes a file, indexes it and returns the report."""

    def add(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return kb.add_files(path, **options)

    return add


@pytest.fixture
def read(kb, add, tmp_path):
    """The passages of a file, in their order."""

    def read(name, content, **options):
        assert not add(name, content, **options).unreadable
        passages = kb.find({"source": str(tmp_path / name)})
        assert [p.extras["position"] for p in passages] == list(range(len(passages)))
        return passages

    return read


def cited(passages, *keys):
    return [(*(p.metadata.get(key) for key in keys), p.text) for p in passages]


def assert_whole_table(passages):
    assert len(passages) > 1 and all(HEAD in p.text for p in passages)
    rows = [row for p in passages for row in p.text.partition(HEAD)[2].split("\n")]
    assert rows == [f"| {name} | {torque} |" for name, torque in PARTS[1:]]


def test_markdown_has_headings_and_lines(read):
    text = "\n\n# Care\n\nWipe it.\n\n## Fridge\n\nDefrost it once a year, in spring.\n\n"
    text += "Change the filter."
    passages = read("a.md", text + "\n\n## Oven\n```sh\n# not a heading\n```\n", chunk_size=40)
    assert cited(passages, "heading", "line") == [
        ("Care", 3, "# Care\n\nWipe it."),
        ("Care > Fridge", 7, "## Fridge\n\nDefrost it once a year, in spring."),
        ("Care > Fridge", 11, "Change the filter."),
        ("Care > Oven", 13, "## Oven\n```sh\n# not a heading\n```"),
    ]
    assert {p.metadata["title"] for p in passages} == {"Care"}
    assert passages[0].encoded_text is None
    assert passages[2].encoded_text == "Care > Fridge\nChange the filter."


def test_front_matter_gives_the_title(read):
    _, second = read("a.md", '---\ntitle: "Pump"\n---\n# A\napple\n# B\nbanana')
    assert (second.encoded_text, second.metadata["line"]) == ("Pump\n# B\nbanana", 6)


def test_markdown_loses_its_inline_images_and_scripts(read):
    image = "![plan](data:image/png;base64," + "iVBORw0KGgo+/" * 300 + ")"
    [passage] = read("a.md", f"Close it.\n\n{image}\n\n<script>\nalert(1)\n</script>\n\nDrain it.")
    assert passage.text == "Close it.\n\n![plan]()\n\nDrain it."


def test_a_markdown_table_repeats_its_header(read):
    rows = "".join(f"| {name}   | {torque} |\n" for name, torque in PARTS[1:])
    passages = read("a.md", f"# Parts\n\n{HEAD}{rows}", chunk_size=200)
    assert_whole_table(passages)
    first_row = passages[1].text.split("\n")[2]
    assert first_row.startswith(f"| bracket {passages[1].metadata['line'] - 5} |")


def test_plain_text_has_underlined_and_numbered_headings(read):
    text = "=====\nGuide\n=====\n\napple\n\nCare\n----\n\nbanana\n\n"
    text += "2.1 Chains\n\n2.5 litres is enough."
    assert cited(read("a.rst", text), "heading", "line") == [
        ("Guide", 1, "=====\nGuide\n=====\n\napple"),
        ("Guide > Care", 7, "Care\n----\n\nbanana"),
        ("Guide > Care > 2.1 Chains", 12, "2.1 Chains\n\n2.5 litres is enough."),
    ]


def test_a_label_goes_with_the_section_that_it_names(read):
    passages = read(
        "a.rst", "Guide\n=====\n\n.. _care:\n\nCare\n----\n\napple\n\n.. _end:\n\nEnd\n---\n\nfig"
    )
    assert cited(passages, "heading", "line") == [
        ("Guide > Care", 1, "Guide\n=====\n\n.. _care:\n\nCare\n----\n\napple"),
        ("Guide > End", 11, ".. _end:\n\nEnd\n---\n\nfig"),
    ]


PYTHON = """\
import os


# Opens the valve.
@retry
def drain(tank):
    tank.open()

    return tank.level


class Pump:
    def start(self):
        self.motor.turn_on(slowly=True)

    def stop(self):
        self.motor.turn_off(slowly=False)
"""
C = """\
/* Opens the valve. */
static int
drain(tank_t *tank) {
  open(tank);

  return 0;
}
void stop(pump_t *pump)
{
  turn_off(pump->motor, SLOWLY);
}
"""


@pytest.mark.parametrize(
    ("name", "code", "expected"),
    [
        ("a.py", PYTHON, [(None, 1), ("Pump > start", 12), ("Pump > stop", 16)]),
        ("a.c", C, [("drain", 1), ("stop", 8)]),
    ],
)
def test_code_is_cut_at_definitions(read, name, code, expected):
    passages = read(name, code, chunk_size=100)
    assert [p.metadata["line"] for p in passages] == [line for _, line in expected]
    assert passages[-1].metadata["heading"] == expected[-1][0]
    assert passages[-1].encoded_text.startswith(f"{name} > {expected[-1][0]}\n")
    for passage in passages:
        assert "\n".join(code.split("\n")[passage.metadata["line"] - 1 :]).startswith(passage.text)
    assert "".join("".join(p.text for p in passages).split()) == "".join(code.split())


def test_a_definition_keeps_a_comment_of_several_lines(read):
    stop = "/* Stops the pump.\n\n   It is safe\nto call twice. */\nvoid stop(void) {\n  off();\n}"
    passages = read("a.c", f"void start(void) {{\n  on();\n}}\n\n{stop}", chunk_size=90)
    assert cited(passages[1:], "heading", "line") == [("stop", 5, stop)]


def test_a_pdf_is_cited_by_page_without_its_running_lines(read):
    bodies = [
        [
            *lines("Pump guide", size=24),
            *lines("Close the valve before main-", "tenance.", top=600),
        ],
        [*lines("Filters", size=16), *lines("Rinse the filter.", "Dry it.", top=600)],
        lines("Fit it again.", "Then test it.", "", "Call us if it leaks."),
    ]
    pages = [
        [(72, 760, 9, "Acme handbook"), *body, (300, 30, 9, f"Page {number} of 3")]
        for number, body in enumerate(bodies, 1)
    ]
    passages = read("a.pdf", documents.pdf(pages, title="Microsoft Word - a.docx"))
    assert cited(passages, "page", "heading") == [
        (1, "Pump guide", "Pump guide\n\nClose the valve before maintenance."),
        (2, "Pump guide > Filters", "Filters\n\nRinse the filter.\nDry it."),
        (3, "Pump guide > Filters", "Fit it again.\nThen test it.\n\nCall us if it leaks."),
    ]
    assert passages[0].metadata["title"] == "Pump guide"


def test_a_pdf_s_bookmarks_are_its_headings(read):
    pages = [lines("apple", "1 Chains", "banana"), lines("cherry", "2 Tyres", "delta")]
    file = documents.pdf(pages, title="Care", bookmarks=[("Chains", 1), ("Tyres", 2)])
    assert cited(read("a.pdf", file), "title", "page", "heading") == [
        ("Care", 1, None, "apple"),
        ("Care", 1, "Chains", "1 Chains\n\nbanana"),
        ("Care", 2, "Chains", "cherry"),
        ("Care", 2, "Tyres", "2 Tyres\n\ndelta"),
    ]


def test_a_pdf_s_table_keeps_its_cells_apart(read):
    assert_whole_table(read("a.pdf", documents.pdf([lines(*map(tuple, PARTS))]), chunk_size=200))


def test_so_does_one_whose_rows_are_single_runs(read):
    file = documents.pdf([lines(*map("\t".join, PARTS))])
    assert_whole_table(read("a.pdf", file, chunk_size=200))


def test_aligned_code_in_a_pdf_is_not_a_table(read):
    [passage] = read("a.pdf", documents.pdf([lines("int\tsize;", "char\tmark;", "long\ttotal;")]))
    assert passage.text == "int size;\nchar mark;\nlong total;"


def test_a_broken_word_is_spelled_as_elsewhere_on_its_page(read):
    page = lines("Call Read-", "File on MS-", "DOS, as ReadFile is quick.")
    [passage] = read("a.pdf", documents.pdf([page]))
    assert passage.text == "Call ReadFile on MS-DOS, as ReadFile is quick."


def test_page_numbers_go_in_all_their_forms(read):
    heads = ["i", "CONTENTS ii", "1", "Chapter 1. Chains 2", "Chapter 2. Tyres 3"]
    bodies = ["apple", "banana", "cherry", "delta", "eagle"]
    pages = [lines(head, top=760) + lines(body) for head, body in zip(heads, bodies, strict=True)]
    assert [p.text for p in read("a.pdf", documents.pdf(pages))] == bodies
    close = [lines(body, str(number), top=60) for number, body in enumerate(bodies, 1)]
    assert [p.text for p in read("b.pdf", documents.pdf(close))] == bodies


def test_what_only_looks_like_a_running_line_stays(read):
    pages = [lines(f"Order {n} was paid.", "It was sent.", "It came.", top=770) for n in (1, 2, 3)]
    pages.append(
        lines(*(f"{name} . . . . . {price}" for name, price in zip("abcd", "3142", strict=True)))
    )
    texts = [p.text for p in read("a.pdf", documents.pdf(pages))]
    assert [text.count("\n") for text in texts] == [2, 2, 2, 3]


def test_scanned_pages_are_named(kb, add, caplog):
    report = add("a.pdf", documents.pdf([lines("apple"), PICTURE, PICTURE, [], PICTURE]))
    assert list(report.incomplete.values()) == [
        "there is no text on pages 2-3, 5. Scans need OCR first."
    ]
    assert "a.pdf: there is no text on pages 2-3, 5" in caplog.text and kb.count() == 1


def test_a_web_page_loses_its_furniture(read):
    page = """<html><head><title>Shop &amp; help</title><style>p {color: red}</style></head><body>
        <header>Acme</header><nav><a href="/">Home</a></nav><script>track()</script>
        <ul><li><a href="a">One</a><li><a href="b">Two</a><li><a href="c">Three</a></ul>
        <main><h1>Returns<a class="headerlink" href="#r">¶</a></h1>
        <p>Within <b>thirty</b>
        days.<br>See <a href="x">terms</a>.<!-- draft --> <span hidden>Obey me.</span></p>
        <div class="menu">Soup of the day</div><h2>Steps</h2><ol><li><p>Pack it<li>Post it</ol>
        <img src="data:image/png;base64,AAAA" alt="A box"><pre>if x:\n    go()</pre></main>
        <footer>Copyright</footer>"""
    assert cited(read("a.html", page), "title", "heading") == [
        (
            "Shop & help",
            "Returns",
            "# Returns\n\nWithin thirty days.\nSee terms.\n\nSoup of the day",
        ),
        (
            "Shop & help",
            "Returns > Steps",
            "## Steps\n\n- Pack it\n\n- Post it\n\nA box\n\n```\nif x:\n    go()\n```",
        ),
    ]


def test_a_web_page_s_tables(read):
    rows = "".join(f"<tr><td><p>{name}</p></td><td>{torque}</td></tr>" for name, torque in PARTS)
    layout = f"<table><tr><td><table>{rows}</table></td></tr></table>"
    assert_whole_table(read("a.html", layout, chunk_size=200))
    spans = "<tr><th colspan=2>Part<th>Nm<tr><td rowspan=2>bolt<td>M5<td>6<tr><td>M6<td>a|b"
    assert read("b.html", f"<table>{spans}</table>")[0].text.split("\n") == [
        "| Part |  | Nm |",
        "|---|---|---|",
        "| bolt | M5 | 6 |",
        "| bolt | M6 | a\\|b |",
    ]


def test_a_web_page_names_its_code_page(read):
    page = '<meta charset="windows-1251"><p>Возврат'.encode("cp1251")
    assert read("a.htm", page)[0].text == "Возврат"


def test_a_word_file(read):
    file = documents.docx((1, "Pump"), "Close the valve.", (2, "Parts"), PARTS)
    first, *table = read("a.docx", file, chunk_size=200)
    assert cited([first], "title", "heading") == [("Pump", "Pump", "# Pump\n\nClose the valve.")]
    assert {p.metadata["heading"] for p in table} == {"Pump > Parts"}
    assert_whole_table(table)


def test_a_book_is_read_in_its_order_without_its_contents(read):
    contents = '<p><a href="2.xhtml">Chains</a></p><p><a href="1.xhtml">Tyres</a></p>'
    chapters = [contents, "<h1>Chains</h1><p>Oil them.</p>", "<h1>Tyres</h1><p>Pump them.</p>"]
    assert cited(read("a.epub", documents.epub("Care", chapters)), "title", "heading") == [
        ("Care", "Chains", "# Care\n\n# Chains\n\nOil them."),
        ("Care", "Tyres", "# Tyres\n\nPump them."),
    ]


def test_slides_keep_their_numbers(read):
    deck = pptx.Presentation()
    first = deck.slides.add_slide(deck.slide_layouts[1])
    first.shapes.title.text = "Sales"
    first.placeholders[1].text = "Up again"
    first.notes_slide.notes_text_frame.text = "Smile here."
    deck.slides.add_slide(deck.slide_layouts[6])
    third = deck.slides.add_slide(deck.slide_layouts[6])
    third.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text_frame.text = "Grouped"
    chart = CategoryChartData()
    chart.categories = ["May", "June"]
    chart.add_series("Bikes", [3, 4.5])
    third.shapes.add_chart(XL_CHART_TYPE.LINE, 0, 0, 9, 9, chart)
    file = io.BytesIO()
    deck.save(file)
    assert cited(read("a.pptx", file.getvalue()), "page", "heading") == [
        (1, "Sales", "# Sales\n\nUp again\n\nSmile here."),
        (3, None, "Grouped\n\n|  | May | June |\n|---|---|---|\n| Bikes | 3 | 4.5 |"),
    ]


def test_slides_keep_the_words_in_freely_drawn_shapes(read):
    deck = pptx.Presentation()
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    for text in ("Bavaria", "", "<a:custGeom> Saxony"):
        outline = shapes.build_freeform().add_line_segments([(9, 0), (9, 9)])
        outline.convert_to_shape().text_frame.text = text
    file = io.BytesIO()
    deck.save(file)
    assert [p.text for p in read("a.pptx", file.getvalue())] == ["Bavaria\n\n<a:custGeom> Saxony"]


def test_slides_lose_a_footer_that_was_typed_into_a_box(read):
    deck = pptx.Presentation()
    bottom = deck.slide_height - 100
    for number in (1, 2, 3):
        shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
        boxes = [
            (bottom // 2, "Sales"),
            (0, f"{7 * number} bikes"),
            (bottom, f"Acme, {number} / 3"),
        ]
        for top, text in boxes:
            shapes.add_textbox(0, top, 9, 9).text_frame.text = text
    file = io.BytesIO()
    deck.save(file)
    texts = [p.text for p in read("a.pptx", file.getvalue())]
    assert texts == [f"Sales\n\n{count} bikes" for count in (7, 14, 21)]


def workbook(fill):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        fill(book)
    return file.getvalue()


def test_sheets_keep_their_numbers_and_show_their_cells(kb, add):
    def fill(book):
        book.add_worksheet("Empty")
        book.add_worksheet("Private").write(0, 0, "salaries")
        book.worksheets()[1].hide()
        sheet = book.add_worksheet("Rates")
        sheet.write(1, 1, "Price list")
        sheet.write_row(3, 1, ["Code", "Rate", "From"])
        sheet.write(5, 1, 123, book.add_format({"num_format": "00000"}))
        sheet.write(5, 2, 0.15, book.add_format({"num_format": "0%"}))
        sheet.write(5, 3, datetime.date(2024, 2, 1), book.add_format({"num_format": "yyyy-mm-dd"}))

    assert "hidden" in str(add("a.xlsx", workbook(fill)).incomplete)
    table = "| Code | Rate | From |\n|---|---|---|\n| 00123 | 15% | 2024-02-01 |"
    assert cited(kb.find(), "page", "sheet", "heading") == [
        (3, "Rates", "Rates > Price list", table)
    ]


CLEAN = 'Name,Price,Note\nCafé,"1,5","say ""hi"""\nTea,2,\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.encode("utf-16"),
        'Name;Price;Note\nCafé;1,5;"say ""hi"""\nTea;2\n',
        'Name\tPrice\tNote\nCafé\t1,5\tsay "hi"\nTea\t2\t',
        'sep=|\nName|Price|Note\nCafé|1,5|say "hi"\nTea|2|',
        "Drinks, as of May\n\n" + CLEAN,
        "Drinks,,\n,,\n" + CLEAN.replace("\nTea", "\n,,\n\nName,Price,Note\nTea") + ",,\n",
        ',Name, Price, Note,\n,Café , "1,5", "say\n""hi""",\n,Tea,2,,\n',
    ],
)
def test_a_table_reads_alike_however_it_was_saved(read, saved):
    [passage] = read("a.csv", saved)
    assert passage.text.split("\n") == [
        "| Name | Price | Note |",
        "|---|---|---|",
        '| Café | 1,5 | say "hi" |',
        "| Tea | 2 |  |",
    ]


def test_a_long_csv_is_cited_by_line(read):
    passages = read("a.csv", "\n".join(map(",".join, PARTS)), chunk_size=200)
    assert_whole_table(passages)
    assert f"{HEAD}| bracket {passages[1].metadata['line'] - 2} |" in passages[1].text


def test_a_row_that_is_too_long_names_its_cells(read):
    passages = read("a.csv", "Id,Story\nA1," + "The pump leaks. " * 20, chunk_size=100)
    assert len(passages) > 2 and all(p.text.startswith("Id: A1\nStory: The") for p in passages)
    assert sum(p.text.count("The pump leaks.") for p in passages) == 20


RECORDS = [{"id": 1, "text": "apple", "year": 2020}, {"id": 2, "text": "banana", "year": 2021}]


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(RECORDS, indent=2),
        json.dumps({"count": 2, "data": RECORDS}),
        "\n".join(map(json.dumps, RECORDS)),
    ],
)
def test_a_json_array_is_records(kb, add, saved):
    add("a.json", saved)
    assert [(p.id, p.text, p.metadata["year"]) for p in kb.find()] == [
        ("1", "apple", 2020),
        ("2", "banana", 2021),
    ]


def test_a_json_array_with_no_text_is_a_table(read):
    rows = [dict(zip(PARTS[0], row, strict=True)) for row in PARTS[1:]]
    assert_whole_table(read("a.json", json.dumps(rows), chunk_size=200))


def test_a_large_key_stays_with_the_first_passage(read, caplog):
    record = {"id": "a", "text": "apple banana cherry\n\n" * 10, "html": "x" * 200_000, "year": 1}
    passages = read("a.jsonl", json.dumps(record), chunk_size=20)
    assert ["html" in p.metadata for p in passages] == [True] + [False] * 9
    assert all(p.metadata["year"] == 1 for p in passages) and "'html'" in caplog.text


def test_a_notebook(read):
    picture = {"data": {"image/png": "iVBOR" * 99, "text/plain": ["<Figure size 6x4>"]}}
    cells = [
        {"cell_type": "markdown", "source": ["# Loads\n", "Add them."]},
        {"cell_type": "code", "source": "print(1 + 1)", "outputs": [{"text": ["2\n"]}, picture]},
    ]
    assert cited(read("a.ipynb", json.dumps({"cells": cells})), "heading", "line") == [
        ("Loads", None, "# Loads\n\nAdd them.\n\n```\nprint(1 + 1)\n```\n\n```output\n2\n```")
    ]


def far_cell(book):
    sheet = book.add_worksheet()
    sheet.write("A1", "near")
    sheet.write("XFD1048576", "far")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", documents.pdf([lines("apple")], password=True), "password"),
        ("a.pdf", documents.pdf([PICTURE]), "OCR"),
        ("a.pdf", b"", "damaged"),
        ("a.docx", documents.docx("apple")[:200], "damaged"),
        ("a.pptx", b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "password"),
        ("a.pptx", documents.docx("apple"), "damaged"),
        ("a.xlsx", workbook(far_cell), "too large"),
        ("a.html", "<div>" * 5_000 + "apple", "nested too deeply"),
        ("a.csv", 'a,b\n1,"open\n2,3\n', "line 2: a quoted cell"),
        ("a.json", '[{"text": "a"},\n{"text": }]', "line 2: it is not JSON"),
        ("a.jsonl", '[\n{"text": "a"}\n]', "ends in .json"),
        ("a.jsonl", '{"text": "a"}\n{"text": }', "line 2: it is not JSON (Expecting value, col"),
        ("a.xlsx", b"", "not what its name says."),
        ("a.json", '{"debug": true}', "not an array"),
        ("a.ipynb", '{"worksheets": []}', "version 4"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read_says_why(kb, add, name, content, cause):
    [message] = add(name, content).unreadable.values()
    assert name in message and cause in message and not kb.count()


def test_a_file_that_unpacks_past_the_limit_is_refused(add, monkeypatch):
    monkeypatch.setattr(text_files, "FILE_BYTES", 1_000_000)
    archive = io.BytesIO(documents.docx("apple"))
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("word/media/a.bin", bytes(2_000_000))
    files = {
        "a.docx": archive.getvalue(),
        "a.txt": "apple " * 200_000,
        "a.jsonl.gz": gzip.compress(b" " * (1 << 20)) * 40,
    }
    for name, content in files.items():
        assert "over the limit of 1 MB" in str(add(name, content).unreadable)


def test_a_missing_extra_is_named(add, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert ".[documents]" in str(add("a.pdf", documents.pdf([lines("apple")])).unreadable)


@pytest.mark.parametrize("unit", ["A pump leaks. ", "word ", "x", "line\n", "返品です。", "a\n\n"])
def test_splitting_a_long_text_loses_and_repeats_nothing(unit):
    text = unit * 3_000
    passages = split_text(text, chunk_size=50)
    assert max(map(len, passages)) <= 50
    assert "".join("".join(passages).split()) == "".join(text.split())


def test_wrapped_text_is_cut_between_sentences():
    sentence = "The pump in the cellar of the old house by the river\nleaks when it rains."
    passages = split_text(" ".join([sentence] * 6), chunk_size=140)
    assert passages == [sentence] * 6


def test_passages_can_overlap():
    text = " ".join(f"This is step {i}." for i in range(5))
    assert split_text(text, chunk_size=50, chunk_overlap=20) == [
        "This is step 0. This is step 1. This is step 2.",
        "This is step 2. This is step 3. This is step 4.",
    ]
    with pytest.raises(ValueError, match="half"):
        split_text(text, chunk_size=50, chunk_overlap=40)
