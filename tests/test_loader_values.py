"""Values as data frames, Parquet readers, PDF readers and models really send them."""

import datetime as dt
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from benchmarks.durability import WordHasher, vectors_of
from colplug import Collection, Passage, limits
from colplug.storage import metadata

NOON = dt.datetime(2024, 3, 1, 12)


@pytest.fixture
def hashed():
    return Collection(model=WordHasher())


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (pd.NA, None),
        (pd.NaT, None),
        (np.datetime64("NaT", "ns"), None),
        (np.timedelta64("NaT", "s"), None),
        (np.ma.masked, None),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (pd.Timestamp("2024-03-01 12:00:00.000000001"), NOON),
        (pd.Timestamp(NOON, tz="UTC"), NOON.replace(tzinfo=dt.UTC)),
        (pd.Timedelta(hours=1), dt.timedelta(hours=1)),
        (np.datetime64("2024-03-01"), NOON.date()),
        (np.datetime64(NOON, "ns"), NOON),
        (np.timedelta64(3_000, "ns"), dt.timedelta(microseconds=3)),
        (np.array([NOON, "NaT"], "datetime64[ns]"), [NOON, None]),
        (np.array(NOON, "datetime64[ns]"), NOON),
        (np.array(["a", None, np.array([1], object)], object), ["a", None, [1]]),
        (np.array([b"a"]), [b"a"]),
        (np.longdouble(0.5), 0.5),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series({"a": 1, "b": pd.NaT}, dtype=object), {"a": 1, "b": None}),
        (pd.Series([1, 2], index=["a", "a"]), [1, 2]),
        (pd.Categorical(["a", "b"]), ["a", "b"]),
        (pd.to_datetime([NOON]), [NOON]),
        (pa.scalar("a"), "a"),
        (pa.scalar(None, pa.int8()), None),
        (pa.scalar(NOON, pa.timestamp("ns")), NOON),
        (pa.scalar({"a": [1]}), {"a": [1]}),
        (pa.scalar([("a", 1)], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        (pa.chunked_array([[1], [None, 2]]), [1, None, 2]),
        (torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True), [0.5]),
        (torch.tensor(3), 3),
        ({np.str_("a"): np.bool_(True)}, {"a": True}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_metadata_comes_back_as_plain_values(given, plain):
    stored = metadata.load(metadata.dump({"cell": given}, "It"))
    assert repr(stored) == repr({"cell": plain})


def test_the_columns_of_a_parquet_file_can_be_added_and_filtered(hashed):
    written = pd.DataFrame(
        {
            "id": ["a", "b"],
            "text": ["apple", "pear"],
            "tags": [["red", "ripe"], None],
            "picked": pd.to_datetime([NOON, None]),
            "vectors": [vectors_of(text).tolist() for text in ("apple", "pear")],
        }
    )
    data = pd.read_parquet(io.BytesIO(written.to_parquet()))
    table = pa.Table.from_pandas(data)
    rows = [row for _, row in data[["tags", "picked"]].iterrows()]
    structs = table.select(["tags", "picked"]).to_struct_array()
    for columns, metadatas in ((data, rows), (table, structs)):
        hashed.clear()
        given = {"ids": columns["id"], "metadatas": metadatas, "vectors": columns["vectors"]}
        assert hashed.add(columns["text"], **given) == ["a", "b"]
        assert [passage.metadata for passage in hashed.get(columns["id"])] == [
            {"tags": ["red", "ripe"], "picked": NOON},
            {"tags": None, "picked": None},
        ]
        assert hashed.search(vectors_of("pear"))[0].text == "pear"
        assert hashed.count({"picked": {"$gte": np.datetime64(NOON, "ns")}}) == 1
        assert hashed.count({"picked": pd.NaT}) == 1
        assert hashed.count({"$id": columns["id"]}) == 2


def test_an_empty_cell_is_an_id_or_metadata_left_out(hashed):
    ids = hashed.add(["a", "b", "c"], ids=[pd.NA, np.nan, None], metadatas=[np.nan, pd.NA, None])
    assert [passage.metadata for passage in hashed.get(ids)] == [{}, {}, {}]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_tensors_are_vectors(hashed, dtype):
    def tensor(text):
        return torch.tensor(vectors_of(text), dtype=dtype, requires_grad=True) * 1

    hashed.add(["apple", "pear"], vectors=torch.stack([tensor("apple"), tensor("pear")]))
    hashed.add(["plum"], vectors=[list(tensor("plum"))])
    for text in ("apple", "pear", "plum"):
        best = hashed.search(tensor(text))[0]
        assert (best.text, best.score) == (text, pytest.approx(1, abs=0.03))


def test_reading_values_imports_neither_pandas_nor_torch():
    program = """
import sys, uuid
from colplug import limits
from colplug.storage import metadata
metadata.dump({"id": uuid.uuid4()}, "It")
limits.check_vectors([[1.0]], "They", 1, 1)
assert not {"pandas", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("given", "cleaned"),
    [
        ("a\ud835", "a\ufffd"),
        ("\udc00\ud835b", "\ufffd\ufffdb"),
        ("\ud835\ud835\udc00", "\ufffd\U0001d400"),
        ("\ufeffé😀", "\ufeffé😀"),
    ],
    ids=ascii,
)
def test_half_a_surrogate_pair_is_replaced(hashed, given, cleaned):
    def passage(text):
        fields = {text: [text]}
        return Passage(id="a", text=text, encoded_text=f"A {text}", metadata=fields, extras=fields)

    assert limits.clean_text(given, "It", 10) == cleaned
    hashed.add_passages([passage(given)])
    assert hashed.find() == [passage(cleaned)]


def test_text_that_the_model_reads_alike_is_encoded_once(kb, encoded):
    kb.add(["a fine apple"])
    kb.add(["a \ufb01ne ap\u00adple", "A fine apple"])
    assert encoded == ["a fine apple", "A fine apple"]
