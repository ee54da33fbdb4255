"""A prepared folder serves after a move, with no torch, no checkpoint and no compiling."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from colplug import Collection, Encoder
from colplug.encoding import runtime
from colplug.encoding.checkpoint import locate
from colplug.encoding.model_records import ModelRecord
from colplug.errors import ModelError
from tests import checkpoints

# It prints the kernels that preparing did not reach, other than those that only kernels call.
PREPARE = """
import gc, importlib, pkgutil, sys
import colplug
from colplug.cli.commands import app
from colplug.simd.jit import Kernel

app(["prepare", sys.argv[1], "--model", sys.argv[2]], standalone_mode=False)
for module in pkgutil.walk_packages(colplug.__path__, "colplug."):
    if "colplug.simd.jit" in open(module.module_finder.find_spec(module.name).origin).read():
        importlib.import_module(module.name)
compiled = [each for each in gc.get_objects() if issubclass(type(each), Kernel.__base__)]
called = {name for each in compiled for name in each.py_func.__code__.co_names}
kernels = [each for each in compiled if type(each) is Kernel and each.__name__ not in called]
print("Not reached:", [each.__name__ for each in kernels if not each.signatures])
"""

# Unlike the rehearsal in its passages' lengths and in its options, and taken for a huge table.
SERVE = """
import logging, sys
sys.modules.update(torch=None, transformers=None, sentence_transformers=None)
logging.basicConfig(format="%(message)s", stream=sys.stdout)
logging.getLogger("colplug.simd").setLevel("DEBUG")
from colplug import Collection, Reranker
from colplug.index import budget

budget.SCAN_ENTRIES = budget.PASSAGES_PER_CORE = budget.VECTORS_PER_CORE = 100
words = sys.argv[2:]
with Collection(sys.argv[1], create=False) as kb:
    kb.warm()
    kb.add([" ".join(words[i % 7 : 15] * 4) + f" {i}" for i in range(900)])
    for table in [kb, *(kb.copy(None, storage=s, pool_factor=1.2) for s in ("int2", "int1"))]:
        table.search_many(words, 30, highlights=True, effort=0.05)
        table.search_mmr(" ".join(words * 3), filter=lambda metadata: True)
        table.search(table.encoder.encode_queries(words)[0], 1000, min_score=0.1)
        print(table.search("tiger")[0].id)
    print(Reranker(kb.encoder).rerank("tiger", ["apple", "tiger"])[0][0])
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A moved folder, a table whose model's own folder is gone, and what preparing printed."""
    root = tmp_path_factory.mktemp("prepared")
    model = checkpoints.stanford(tmp_path_factory.mktemp("model"))
    with Collection(root / "kb", model=model, storage="float16") as kb:
        kb.add(["tiger"], ids=["cat"])
    command = [sys.executable, "-c", PREPARE, root / "built", model]
    printed = subprocess.check_output(command, text=True)
    shutil.rmtree(model)
    return (root / "built").rename(root / "moved"), root / "kb", printed


@pytest.fixture
def slim(monkeypatch, tmp_path):
    """An install without torch, whose cache is empty."""
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.setenv("COLPLUG_CACHE", str(tmp_path))
    runtime.forget_models()
    yield
    runtime.forget_models()


def test_preparing_reaches_every_kernel(prepared):
    assert "Not reached: []" in prepared[2]


def test_a_moved_folder_serves_alone_and_is_not_written_to(prepared, tmp_path):
    folder, table, _ = prepared
    files = sorted(folder.rglob("*"))
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "HF_HOME", "COLPLUG_SEGMENTS"], str(tmp_path))
    environment = os.environ | places | {"COLPLUG_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
    words = [word for word in checkpoints.WORDS if word != "tiger"]
    command = [sys.executable, "-c", SERVE, shutil.copytree(table, tmp_path / "kb"), *words]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed.splitlines() == ["cat", "cat", "cat", "1"]
    assert sorted(folder.rglob("*")) == files


def test_a_slim_install_says_what_needs_torch(prepared, tiny_model, slim, monkeypatch):
    with pytest.raises(ImportError, match=r"has not prepared .* needs torch.*colplug prepare"):
        Encoder(tiny_model).encode_queries(["apple"])

    folder, table, _ = prepared
    monkeypatch.setenv("COLPLUG_CACHE", str(folder))
    name = Collection(table).settings.model
    assert Encoder(name).precision == "int8"
    for options, cause in (({"precision": "float32"}, "float32"), ({"device": "cuda"}, "cuda")):
        with pytest.raises(ImportError, match=f"{cause}. needs torch"):
            Encoder(name, **options).encode_queries(["apple"])
    with pytest.raises(ModelError, match="no model folder") as refusal:
        Encoder(f"{name}-2").encode_queries(["apple"])
    assert f"holds {name} (revision" in str(refusal.value)


def test_a_record_stands_in_for_the_hub_at_its_own_revision(slim, tmp_path):
    for asked, commit in ((None, "a" * 40), ("v1", "b" * 40)):
        names = {"name": "some/model", "asked_revision": asked, "revision": commit}
        ModelRecord(**names, kind="embedding", fingerprint=commit, model_digest="d").save(tmp_path)
    (tmp_path / "model-damaged.json").write_text(json.dumps({"name": "some/model"}))
    for asked, letter in {None: "a", "v1": "b", "a" * 40: "a", "b" * 40: "b"}.items():
        checkpoint = locate("some/model", asked, False)
        assert (checkpoint.fingerprint(), checkpoint.model_digest()) == (letter * 40, "d")


def langchain_store(kb):
    from langchain_colplug import ColplugVectorStore

    return ColplugVectorStore(collection=kb)


def llamaindex_store(kb):
    from llama_index.vector_stores.colplug import ColplugVectorStore

    return ColplugVectorStore(collection=kb)


def llamaindex_index(kb):
    from llama_index.vector_stores.colplug import ColplugIndex

    return ColplugIndex.from_vector_store(llamaindex_store(kb))


@pytest.mark.parametrize("wrap", [langchain_store, llamaindex_store, llamaindex_index])
def test_a_framework_s_store_loads_the_model_when_warmed(kb, wrap, monkeypatch):
    store = wrap(kb)
    runtime.forget_models()
    store.warm()
    monkeypatch.setattr(runtime, "Loader", None)
    assert len(kb.encoder.encode_queries(["apple"])) == 1
