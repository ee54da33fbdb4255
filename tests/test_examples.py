"""Every example script runs, and so does the code of the core's docs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from colplug.encoding.checkpoint import ALIASES

ROOT = Path(__file__).parents[1]
EXPECTED = {
    "explain.py": "mean-pooled",
    "langchain_agent.py": "returns.md",
    "langchain_qa.py": "[1] warranty.md",
    "langchain_rerank.py": "errors.md",
    "langchain_swap.py": "after:  ['returns.md'",
    "llamaindex_qa.py": "[1] battery.md",
    "llamaindex_rerank.py": "battery.md",
    "llamaindex_swap.py": "1 of 8 documents had to be encoded again",
    "quickstart.py": "tyres?\n  manual.pdf, page 2",
    "ray_serve.py": " returns.md\n",
    "search_pages.py": "manual.pdf, page 2",
}


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_gives_its_answer(script, tmp_path, request):
    command = [sys.executable, script]
    if script.name == "search_pages.py":  # The tiny model sees nothing, so BM25 finds the page.
        command.append(request.getfixturevalue("visual_model"))
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=900)
    assert EXPECTED[script.name] in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", "returns within thirty days if broken\n" * 3),
        ("docs/collection.md", "returns 0."),
        ("docs/deployment.md", "1\n"),
        ("docs/encoder.md", "(32, 128) (10, 128)"),
    ],
)
def test_the_code_of_a_page_runs(page, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})
    assert capsys.readouterr().out.startswith(expected)


def test_the_code_of_the_page_on_documents_cites_a_page(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples/sample", tmp_path / "examples/sample")
    expected = "9 indexed, 0 unchanged, 0 removed, 0 unreadable, 0 skipped\n"
    expected += f"{tmp_path / 'examples/sample/manual.pdf'} 2\n"
    test_the_code_of_a_page_runs("docs/documents.md", expected, tmp_path, monkeypatch, capsys)


def test_the_code_of_the_page_on_images_runs(visual_model, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples/sample", tmp_path / "examples/sample")
    monkeypatch.setitem(ALIASES, "visual", str(visual_model))
    test_the_code_of_a_page_runs("docs/images.md", "2\n", tmp_path, monkeypatch, capsys)
    assert (tmp_path / "why.png").exists()


def anchor_of(heading):
    """As GitHub makes it, without the punctuation."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in map(anchor_of, headings), f"{page}: {anchor}"
