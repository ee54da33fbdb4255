"""The guides for people who come from other libraries, run as they are printed."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text("utf-8")
GUIDES = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


@pytest.mark.parametrize("library", ["RAGatouille", "PyLate", "Qdrant", "Pinecone"])
def test_a_guide_prints_what_its_comments_say(library, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", GUIDES[library], re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})
        [expected] = re.findall(r"\)  # (.*)", block)
        assert capsys.readouterr().out == f"{expected}\n"
