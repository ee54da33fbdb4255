"""PDFs and image files as pages, from Python and from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from colplug import Collection, Encoder
from colplug.cli import main
from colplug.encoding.checkpoint import ALIASES
from colplug.ingest.saving import LARGE_IMAGES
from tests.documents import PICTURE, lines, pdf, write
from tests.visual_checkpoints import noise


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()


def manual(second="Pump the tyres to four bar."):
    pages = [lines("Oil the chain weekly."), lines(second), PICTURE]
    return pdf(pages, title="Bicycle manual", bookmarks=[("Tyres", 2)])


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_a_visual_model_gets_pages_and_pictures_beside_text(pages):
    write({"docs/manual.pdf": manual(), "docs/scan.pdf": pdf([PICTURE]), "docs/a.md": "apple"})
    noise(0).save("docs/photo.JPG")
    noise(1).save("docs/fax.tiff", save_all=True, append_images=[noise(2)])
    report = pages.add_files("docs")
    assert (len(report.indexed), report.unreadable, report.incomplete) == (5, {}, {})
    found = {each.id: (each.has_image, each.metadata.get("page")) for each in pages.find()}
    assert found == {
        "a.md": (False, None),
        "photo.JPG": (True, None),
        "scan.pdf": (True, 1),
        **{f"fax.tiff{mark}": (True, page) for page, mark in enumerate(["", "#2"], 1)},
        **{f"manual.pdf{mark}": (True, page) for page, mark in enumerate(["", "#2", "#3"], 1)},
    }
    [hit] = pages.search("four bar", 1, mode="text")
    assert (hit.id, hit.metadata["heading"]) == ("manual.pdf#2", "Tyres")
    rendered = np.asarray(pages.image(hit.id))
    assert rendered.shape[0] == 1_600 and rendered.min() < 50 and np.median(rendered) == 255
    assert pages.search(noise(2), 1)[0].id == "fax.tiff#2"


def test_a_ribbon_of_a_page_is_padded(pages):
    write({"docs/a.pdf": pdf([PICTURE]).replace(b"612 792", b"900 003")})
    pages.add_files("docs")
    assert pages.image("a.pdf").size == (1_600, 32)


def test_only_changed_pages_are_encoded_again(pages, encoded_images):
    write({"docs/manual.pdf": manual()})
    pages.add_files("docs")
    assert len(pages.add_files("docs").unchanged) == 1
    write({"docs/manual.pdf": manual("Pump the tyres to five bar.")})
    pages.add_files("docs")
    Path("docs").rename("moved")
    pages.add_files("moved")
    assert (len(encoded_images), pages.count()) == (4, 3)


@pytest.mark.parametrize("had_old_version", [False, True])
def test_a_stopped_run_resumes_inside_a_long_file(pages, monkeypatch, had_old_version):
    def save(seeds):
        first, *others = (noise(seed, (32, 32)) for seed in seeds)
        first.save("docs/fax.tiff", save_all=True, append_images=others)

    if had_old_version:
        save([100, 101])
        pages.add_files("docs")
    save(range(LARGE_IMAGES + 4))
    encoded, encode = [], Encoder.encode_images

    def stop_once(self, images):
        encoded.extend(images)
        if len(encoded) == LARGE_IMAGES + 1:
            raise KeyboardInterrupt
        return encode(self, images)

    monkeypatch.setattr(Encoder, "encode_images", stop_once)
    with pytest.raises(KeyboardInterrupt):
        pages.add_files("docs")
    pages.add_files("docs")
    assert (pages.count(), len(encoded)) == (LARGE_IMAGES + 4, LARGE_IMAGES + 5)


def test_a_damaged_file_is_named_and_keeps_its_old_pages(pages):
    noise(0).save("docs/a.png")
    pages.add_files("docs")
    write({"docs/a.png": Path("docs/a.png").read_bytes()[:300], "docs/b.pdf": b"%PDF-1.4 no"})
    noise(1).save("docs/c.png")
    report = pages.add_files("docs")
    assert [path.name for path in report.unreadable] == ["a.png", "b.pdf"]
    assert all("damaged" in message for message in report.unreadable.values())
    assert [passage.id for passage in pages.find()] == ["a.png", "c.png"]


def test_without_pages_an_image_is_skipped_with_the_remedy(kb, pages):
    write({"docs/manual.pdf": manual()})
    noise(0).save("docs/a.png")
    for report in (kb.add_files("docs"), pages.add_files("docs", pages=False)):
        assert '"visual"' in report.skipped[Path("docs/a.png").resolve()]
    assert not any(passage.has_image for passage in [*kb.find(), *pages.find()])
    assert '"visual"' in next(iter(kb.add_files("docs/a.png").unreadable.values()))


def test_the_command_line_indexes_pages_and_draws_heat_maps(visual_model, monkeypatch, capsys):
    monkeypatch.setitem(ALIASES, "visual", str(visual_model))
    write({"docs/manual.pdf": manual()})
    assert run("index", "kb", "docs", "--pages") == 0
    assert run("index", "kb", "docs") == 0  # The table's model decides, so the pages stay.
    assert [passage.has_image for passage in Collection("kb").find()] == [True] * 3
    capsys.readouterr()
    assert run("search", "kb", "pump tyres", "--heat-maps", "why", "--explain") == 0
    assert "manual.pdf, page 2" in capsys.readouterr().out.splitlines()[0]
    assert Image.open("why/1.png").format == "PNG"
    assert run("search", "kb", "pump tyres", "--json") == 0
    assert json.loads(capsys.readouterr().out)[0]["metadata"]["page"] == 2


def test_pages_with_a_text_model_leave_no_table(tiny_model, visual_model, capsys):
    noise(0).save("docs/a.png")
    assert run("index", "kb", "docs", "--pages", "--model", tiny_model) == 1
    assert 'model="visual"' in capsys.readouterr().err and not Path("kb").exists()
    assert run("index", "kb", "docs", "--model", visual_model) == 0
