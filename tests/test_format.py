"""Tables of every format always open, and the docs say truly how they are stored."""

import json
import re
import shutil
from pathlib import Path

import lancedb
import numpy as np
import pytest
from lancedb.index import FTS
from PIL import Image

from benchmarks.durability import WordHasher
from colplug import Collection, Passage, limits, maxsim
from colplug.errors import IncompatibleTableError
from tests.fixtures.folders import contents
from tests.fixtures.format_1 import FOLDER, PASSAGES, VECTORS

DOCS = Path(__file__).parents[1] / "docs"
ERRORS = {"int4": 0.12, "int2": 0.4, "float16": 0.001}  # Of a vector of length 1.
INT1_ERROR = 0.8


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "old")


def decoded(folder, name):
    """Each id's vectors, by the function in the docs."""
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (DOCS / "format.md").read_text(), re.S):
        exec(code, names)
    data = lancedb.connect(folder).open_table(name).to_arrow()
    return {row["id"]: names["decode"](row, data.schema) for row in data.to_pylist()}


@pytest.mark.parametrize("storage", ERRORS)
def test_a_table_of_format_1_can_be_read_and_written(old, storage):
    kb, vectors = Collection(old, storage, create=False), decoded(old, storage)
    assert (kb.settings.format, kb.settings.storage, kb.settings.dimension) == (1, storage, 50)
    assert kb.find() == PASSAGES
    assert [hit.id for hit in kb.search("apple", mode="text")] == ["apple"]
    hits = kb.search(VECTORS[2])
    assert [hit.id for hit in hits] == ["zebra", "apple", "empty"]
    for hit in hits[:2]:
        assert hit.score == pytest.approx(maxsim(VECTORS[2], vectors[hit.id]) / 4, abs=0.01)
    assert contents(old) == contents(FOLDER)
    kb.add(["twin"], ids=["twin"], vectors=[VECTORS[2]])
    kb.delete(["apple"])
    kb.optimize()
    assert [hit.id for hit in kb.search(VECTORS[2])][2:] == ["empty"]
    errors = np.linalg.norm(decoded(old, storage)["twin"] - VECTORS[2], axis=1)
    assert (errors < ERRORS[storage]).all()


@pytest.mark.parametrize("storage", ERRORS)
def test_the_docs_suffice_to_decode_vectors(old, storage):
    vectors = decoded(old, storage)
    for passage, given in zip(PASSAGES, VECTORS, strict=True):
        assert vectors[passage.id].shape == given.shape
        assert (np.linalg.norm(vectors[passage.id] - given, axis=1) < ERRORS[storage]).all()


@pytest.mark.parametrize("storage", ERRORS)
def test_a_new_table_has_the_layout_of_format_1(old, tmp_path, storage):
    Collection(tmp_path, storage, storage=storage).add_passages(PASSAGES, vectors=VECTORS)
    new, fixture = (lancedb.connect(folder).open_table(storage) for folder in (tmp_path, old))
    assert new.schema.equals(fixture.schema)
    assert new.uses_v2_manifest_paths()
    assert new.schema.field("id").metadata[b"lance-schema:unenforced-primary-key"] == b"true"
    # LanceDB copies this into every manifest and data file.
    assert sum(len(value) for f in new.schema for value in (f.metadata or {}).values()) < 1_000
    for name in new.schema.names:
        assert f"`{name}`" in (DOCS / "format.md").read_text()


def test_a_table_with_images_can_be_read_and_written(tmp_path):
    shutil.copytree(FOLDER.with_name("format-2"), tmp_path / "kb")
    kb = Collection(tmp_path / "kb", "images", create=False)
    assert [(each.id, each.has_image) for each in kb.find()] == [("text", False), ("red", True)]
    assert kb.search(VECTORS[2], 1)[0].id == "red"
    kb.update_metadata({"red": {"page": 2}})
    kb.optimize()
    assert kb.image("red").getcolors() == [(64, (255, 0, 0))]


def test_an_image_can_be_added_to_a_table_of_format_1(old):
    kb = Collection(old, "int4")
    kb.add_images([Image.new("RGB", (8, 8))], ids=["page"], vectors=[VECTORS[2]])
    assert kb.find()[:-1] == PASSAGES and kb.image("page").size == (8, 8)


def test_row_ids_outlast_compaction(tmp_path):
    def row_ids():
        table = lancedb.connect(tmp_path).open_table("passages")
        return {
            row["id"]: row["_rowid"] for row in table.search().select(["id", "_rowid"]).to_list()
        }

    kb = Collection(tmp_path)
    for passage, vectors in zip(PASSAGES, VECTORS, strict=True):
        kb.add_passages([passage], vectors=[vectors])
    kb.delete(["apple"])
    before = row_ids()
    kb.optimize()
    assert row_ids() == before


def secret_passage(number):
    return Passage(
        id=f"qzid{number}",
        text=f"the qzword{number} of a kind",
        metadata={f"qzkey{number}": f"qzvalue{number}"},
        source=f"qzsource{number}",
    )


def secrets_in(folder):
    """What `secret_passage` leaves in any file. The files of saved arrays are opened too."""
    found = set()
    for path, data in contents(folder).items():
        found |= set(re.findall(rb"qz[a-z]+\d", data))
        if path.suffix == ".npz":
            with np.load(folder / path) as arrays:
                found |= {
                    s for a in arrays.values() for s in re.findall(rb"qz[a-z]+\d", a.tobytes())
                }
    return found


@pytest.mark.parametrize("history", ["indexed", "unindexed", "replaced", "cleared", "old"])
def test_optimize_erases_a_deleted_passage_from_every_file(tmp_path, history):
    kb = Collection(tmp_path, model=WordHasher())
    kb.add([f"filler {i}" for i in range(40)], ids=[f"f{i}" for i in range(40)])
    kb.add_passages([secret_passage(1), secret_passage(2)])
    if history == "old":
        table = lancedb.connect(tmp_path).open_table("passages")
        table.create_index("text", config=FTS(base_tokenizer="icu"))
    elif history != "unindexed":
        kb.optimize()
    assert kb.search("qzword1", mode="text")[0].id == "qzid1"
    if history == "cleared":
        kb.clear()
        kb.add_passages([secret_passage(2)])
    elif history == "replaced":
        kb.update_metadata({"qzid1": {"n": 1}})
        kb.replace({"qzsource1": []})
    else:
        kb.delete(["qzid1"])
    assert {b"qzid1", b"qzword1", b"qzvalue1"} <= secrets_in(tmp_path)
    kb.optimize()
    left = secrets_in(tmp_path)
    assert {secret[-1:] for secret in left} == {b"2"}, left


@pytest.mark.parametrize("write", ["delete", "optimize"])
def test_an_old_table_loses_its_full_text_index_at_its_next_write(old, write):
    def indexed():
        indexes = lancedb.connect(old).open_table("int4").list_indices()
        return sorted(column for index in indexes for column in index.columns)

    kb = Collection(old, "int4")
    assert kb.search("zebra", mode="text")[0].id == "zebra"
    assert indexed() == ["id", "text"]
    kb.optimize() if write == "optimize" else kb.delete(["apple"])
    assert indexed() == ["id"]
    assert kb.search("zebra", mode="text")[0].id == "zebra"


@pytest.mark.parametrize("need", [{"format": 99}, {"storage": "int3"}, {"pool_factor": "auto"}])
def test_a_table_that_needs_a_newer_version_says_so(old, need):
    table = lancedb.connect(old).open_table("int4")
    record = json.loads(table.schema.field("text").metadata[b"colplug"]) | need
    table.update_field_metadata({"path": "text", "metadata": {"colplug": json.dumps(record)}})
    with pytest.raises(IncompatibleTableError, match=f"{next(iter(need))}.* Upgrade colplug"):
        Collection(old, "int4")


def test_a_table_of_format_2_can_be_read_and_written(tmp_path):
    folder = shutil.copytree(FOLDER.with_name("format-2"), tmp_path / "old")
    kb, vectors = Collection(folder, "int1", create=False), decoded(folder, "int1")
    assert (kb.settings.format, kb.settings.storage, kb.settings.dimension) == (2, "int1", 50)
    assert kb.find() == PASSAGES
    for passage, given in zip(PASSAGES, VECTORS, strict=True):
        assert vectors[passage.id].shape == given.shape
        assert (np.linalg.norm(vectors[passage.id] - given, axis=1) < INT1_ERROR).all()
    hits = kb.search(VECTORS[2])
    assert [hit.id for hit in hits] == ["zebra", "apple", "empty"]
    for hit in hits[:2]:
        expected = min(maxsim(VECTORS[2], vectors[hit.id]) / 4, 1)
        assert hit.score == pytest.approx(expected, abs=0.02)
    kb.add(["twin"], ids=["twin"], vectors=[VECTORS[2]])
    assert np.allclose(decoded(folder, "int1")["twin"], vectors["zebra"], atol=1e-3)


def test_the_docs_state_every_limit():
    rows = re.findall(r"\| ([\d,]+) \| `(\w+)` \|", (DOCS / "limits.md").read_text())
    stated = {name: int(number.replace(",", "")) for number, name in rows}
    assert stated == {n: v for n, v in vars(limits).items() if isinstance(v, int | float)}


def test_a_copy_of_an_old_table_under_a_wide_model_gets_that_models_default_storage(old):
    assert Collection(old, "int4").copy(None, model="fast").settings.storage == "int1"
    assert Collection(old, "int2").copy(None, model="fast").settings.storage == "int2"


def test_storage_can_be_named_until_the_first_write(tmp_path):
    Collection(tmp_path)
    Collection(tmp_path, storage="int1").add([""], vectors=VECTORS[:1])
    settings = Collection(tmp_path).settings
    assert (settings.storage, settings.format) == ("int1", 2)
