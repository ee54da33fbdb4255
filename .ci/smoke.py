"""A quick run through each dependency, for the lowest versions that pyproject.toml allows.

It runs in a folder with a copy of tests/checkpoints.py, where colplug has no extras.
"""

import datetime
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import checkpoints

from colplug import Collection, Encoder

DAY = datetime.date(2024, 3, 1)
WANTED = " ".join(checkpoints.WORDS[18:])  # No other passage has these words.


def write_reopen_and_search(folder: Path, model: Path) -> None:
    """There are enough vectors for the search index to be built, saved and loaded."""
    filler = [" ".join(checkpoints.WORDS[i % 10 : 18] * 6) + f" {i}" for i in range(1_000)]
    with Collection(folder, model=model) as kb:
        kb.add(filler)
        kb.add(["old", "gone"], ids=["a", "b"])
        kb.add([WANTED], ids=["a"], metadatas=[{"day": DAY, "by": {"name": "Ann"}}])
        assert kb.delete(["b"]) == 1
        kb.optimize()
        assert kb.info().index_bytes > 0
    with Collection(folder, create=False) as kb:
        assert kb.count() == len(filler) + 1
        for mode in ("maxsim", "hybrid", "text"):
            best = kb.search(WANTED, mode=mode, highlights=True)[0]
            assert (best.id, best.metadata.get("day")) == ("a", DAY), (mode, best)
        assert kb.count({"by.name": {"$ilike": "a%"}}) == 1
        assert kb.copy(None, pool_factor=2).search(WANTED)[0].id == "a"


def index_and_search_files(folder: Path, model: Path) -> None:
    command = Path(sys.executable).with_name("colplug")
    assert b"--filter" in subprocess.check_output([command, "search", "--help"])
    (folder / "pages").mkdir(parents=True)
    (folder / "pages/fruit.md").write_text("# Fruit\n\napple banana cherry\n")
    (folder / "pages/cats.txt").write_text("tiger jungle\n")
    index = [command, "index", folder / "kb", folder / "pages", "--model", model]
    subprocess.run(index, check=True, stdout=subprocess.DEVNULL)
    found = subprocess.check_output([command, "search", folder / "kb", "tiger", "--json"])
    assert "tiger jungle" in json.loads(found)[0]["text"], found


with tempfile.TemporaryDirectory() as temporary:
    top = Path(temporary)
    (top / "model").mkdir()
    tiny_model = checkpoints.stanford(top / "model")
    assert Encoder(tiny_model, precision="float32").encode_queries(["apple"])[0].shape[1] == 128
    write_reopen_and_search(top / "kb", tiny_model)
    index_and_search_files(top / "files", tiny_model)
