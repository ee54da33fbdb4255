"""Indexing on a real local Ray cluster, with two workers."""

import contextlib
import datetime
import itertools
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray

from colplug import Collection, Encoder
from colplug.errors import CollectionNotFoundError, ModelError, ScopeError
from colplug.ray import index_dataset, indexing, local_cluster
from colplug.ray.columns import ColumnMapping
from colplug.ray.workers import IndexPassages, PoolOptions, open_in_worker, spec_for_workers
from tests import s3
from tests.checkpoints import WORDS
from tests.issuer import Issuer
from tests.visual_checkpoints import noise

TEXTS = [" ".join(pair) for pair in itertools.islice(itertools.combinations(WORDS, 2), 48)]
KINDS = [
    {"year": 2020, "tags": ["a", "b"], "by": {"name": "x"}},
    {"price": 1.5, "new": True, "by": {"age": 3}},
    {"when": datetime.datetime(2024, 5, 6, 7, 8), "tags": []},
    {},
]
METADATAS = [KINDS[i % len(KINDS)] for i in range(len(TEXTS))]


@pytest.fixture(scope="module")
def logs():
    """Starts the cluster. Its folder's path must be short, as it holds sockets."""
    folder = tempfile.mkdtemp(prefix="ray")
    with pytest.MonkeyPatch.context() as patch, web_trap(patch) as asked:
        patch.setenv("RAY_worker_niceness", "0")  # Otherwise a busy machine starves them.
        for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"):
            patch.delenv(name, raising=False)
        patch.setenv("RAY_AUTH_TOKEN", "0" * 64)  # Otherwise Ray keeps one in the home folder.
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")  # `ray.init` sets it.
        environment = dict(os.environ)
        with local_cluster(num_cpus=2, object_store_memory=200 << 20, _temp_dir=folder):
            assert environment.items() <= os.environ.items()  # Ray adds some of its own.
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield Path(folder, "session_latest", "logs")
        assert asked == []
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def web_trap(patch):
    """A web request for any other host would come to this proxy, and go no further."""
    proxy = s3.Gateway(None)
    proxy.before = lambda request: (404, b"")
    for name in ("http_proxy", "HTTP_PROXY"):
        patch.setenv(name, proxy.options["endpoint"])
    for name in ("no_proxy", "NO_PROXY"):
        patch.setenv(name, "127.0.0.1,localhost")
    yield proxy.requests
    proxy.stop()


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """Workers note what they encode. The first to finish its second batch is killed."""
    path, killed = tmp_path / "journal", tmp_path / "killed"

    class Watched(IndexPassages):
        def __init__(self, *args):
            super().__init__(*args)
            self.batches = 0
            encode = Encoder.encode_documents

            def note(encoder, texts):
                with path.open("a") as file:
                    file.write(json.dumps([os.getpid(), encoder.settings.threads, texts]) + "\n")
                return encode(encoder, texts)

            Encoder.encode_documents = note

        def __call__(self, batch):
            done = super().__call__(batch)
            self.batches += 1
            if self.batches == 2:
                with contextlib.suppress(FileExistsError):
                    killed.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            return done

    monkeypatch.setattr(indexing, "IndexPassages", Watched)
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]


def contents(kb):
    return {passage.id: (passage.text, passage.metadata) for passage in kb.find()}


def test_a_killed_worker_and_a_second_run_give_what_a_local_add_does(
    logs, journal, kb, tiny_model, tmp_path, capfd
):
    ids = [str(i) for i in range(len(TEXTS))]
    kb.add(TEXTS, ids=ids, metadatas=METADATAS)
    rows = [{"id": i, "text": text, "metadata": METADATAS[i]} for i, text in enumerate(TEXTS)]
    dataset = ray.data.from_items(rows, override_num_blocks=16)  # Blocks differ in their keys.
    with s3.server(tmp_path) as port, contextlib.ExitStack() as stack:
        stack.callback((gateway := s3.Gateway(port)).stop)
        remote = Collection("s3://shop/kb", model=tiny_model, storage_options=gateway.options)
        for _ in range(2):
            assert index_dataset(dataset, remote, workers=2, batch_size=8) == len(TEXTS)
            assert remote.count() == len(TEXTS)
            assert contents(remote) == contents(kb)
            assert sorted(text for *_, texts in journal() for text in texts) == sorted(TEXTS)
        for query in ("apple cherry", "banana river"):
            found, expected = ({h.id: h.score for h in c.search(query, 48)} for c in (remote, kb))
            assert found == pytest.approx(expected, abs=0.02)
    assert (tmp_path / "killed").exists()
    assert len({pid for pid, *_ in journal()}) >= 2
    assert {threads for _, threads, _ in journal()} == {1}

    written = [path.read_text(errors="replace") for path in logs.rglob("*") if path.is_file()]
    everything = "".join([*written, *capfd.readouterr()])
    assert "MapBatches(Watched)" in everything
    assert [secret for secret in s3.KEYS.values() if secret in everything] == []


def test_workers_renew_keys_that_expire(logs, tiny_model, tmp_path, monkeypatch):
    with s3.server(tmp_path) as port, contextlib.ExitStack() as stack:
        stack.callback((gateway := s3.Gateway(port)).stop)
        stack.callback((issuer := Issuer()).stop)
        gateway.before = issuer.check
        (tmp_path / "config").write_text(f"[default]\n{issuer.process_profile()}")
        files = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "none"}
        variables = {name: str(tmp_path / file) for name, file in files.items()}

        class OnANodeWithTheProfile(IndexPassages):
            def __init__(self, *args):
                super().__init__(*args)
                os.environ.update(variables)

        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(indexing, "IndexPassages", OnANodeWithTheProfile)
        options = {"endpoint": gateway.options["endpoint"]}
        remote = Collection("s3://shop/kb", model=tiny_model, storage_options=options)
        gateway.after = issuer.expire_after_an_upload
        dataset = ray.data.from_items([{"text": text} for text in TEXTS[:8]])
        assert index_dataset(dataset, remote, workers=1, batch_size=4) == remote.count() == 8
        assert issuer.expired


def test_a_dataframe_without_ids_goes_to_a_folder(logs, kb):
    frame = pd.DataFrame(
        {
            "body": ["apple", "banana", "apple", "apple"],
            "year": pd.array([2020, None, 2021, 2020], "Int64"),
            "price": np.array([1.5, np.nan, 2.5, 1.5], np.float32),
            "shelf": ["top", None, "low", "top"],
        }
    )
    assert index_dataset(ray.data.from_pandas(frame), kb, text_column="body") == 4
    assert sorted(map(repr, contents(kb).values())) == [
        "('apple', {'year': 2020, 'price': 1.5, 'shelf': 'top'})",
        "('apple', {'year': 2021, 'price': 2.5, 'shelf': 'low'})",
        "('banana', {})",
    ]


def test_bad_arguments_are_refused_before_any_worker_starts(logs, kb):
    dataset = ray.data.from_items([{"text": "apple"}])
    for options, message in [
        ({"text_column": "body"}, "no column 'body'"),
        ({"metadata_columns": "text"}, "metadata_columns"),
        ({"workers": 0}, "workers"),
        ({"cpus_per_worker": 3}, "no room"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            index_dataset(dataset, kb, **options)
    with pytest.raises(ValueError, match="in memory"):
        index_dataset(dataset, Collection())
    assert index_dataset(dataset.limit(0), kb) == kb.count() == 0


def test_one_id_on_different_rows_is_refused_before_a_write(logs, kb):
    rows = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
    dataset = ray.data.from_items([*rows, {"id": 0, "text": "another"}], override_num_blocks=2)
    with pytest.raises(ValueError, match="id '0' is given to different passages"):
        index_dataset(dataset, kb, batch_size=8)
    assert kb.count() == 0


def test_a_row_outside_the_scope_is_refused_before_a_write(logs, kb):
    rows = [{"text": text, "shop": 1} for text in TEXTS]
    dataset = ray.data.from_items([*rows, {"text": "another", "shop": 2}], override_num_blocks=2)
    with pytest.raises(PermissionError, match="scope"):
        index_dataset(dataset, kb.scoped({"shop": 1}), batch_size=8)
    assert kb.count() == 0


def test_a_derived_id_depends_on_the_row_alone():
    def key(*rows):
        table = pa.Table.from_struct_array(pa.array(rows))
        return ColumnMapping(table.column_names, "text", None, None).passages(table)[0].id

    row = {"text": "apple", "a": 1, "b": {"c": 2, "d": 3}}
    beside = {"text": "banana", "z": 1, "b": {"e": 4}}
    assert key(row) == key(row, beside) == key({"b": {"d": 3, "c": 2}, "a": 1, "text": "apple"})
    assert len({key(row), key(row | {"a": 2}), key(row | {"text": "pear"})}) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [({"id": None, "text": "a"}, "'id' must hold"), ({"id": 7, "text": None}, "'text' of row 7")],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(TypeError, match=message):
        ColumnMapping(list(row), "text", None, None).passages(pa.Table.from_pylist([row]))


@pytest.mark.parametrize(
    ("workers", "gpus", "cluster", "expected"),
    [
        (None, 0, {"CPU": 2}, (1, 2)),
        (None, 0, {"CPU": 64}, (16, 4)),
        (32, 0, {"CPU": 64}, (32, 2)),
        (None, 0.5, {"CPU": 8, "GPU": 2}, (4, 2)),
        (3, 1, {}, (3, 1)),
    ],
)
def test_the_pool_fits_the_cluster(workers, gpus, cluster, expected):
    pool = PoolOptions(workers=workers, cpus_per_worker=None, gpus_per_worker=gpus, batch_size=1)
    assert pool.fit(cluster) == expected


def test_a_worker_keeps_to_the_scope_and_to_the_same_table(kb, tiny_model):
    spec = ray.cloudpickle.loads(
        ray.cloudpickle.dumps(spec_for_workers(kb.scoped({"shop": 1}), 1, on_gpu=False))
    )
    with pytest.raises(ScopeError):
        open_in_worker(spec).add(["apple"], metadatas=[{"shop": 2}])
    kb.drop()
    Collection(kb.uri, model=tiny_model)
    with pytest.raises(CollectionNotFoundError, match="does not see"):
        open_in_worker(spec)


def test_a_column_with_no_name_is_metadata():
    [passage] = ColumnMapping(["", "text"], "text", None, None).passages(
        pa.table({"": [7], "text": ["a"]})
    )
    assert passage.metadata == {"": 7}


def test_a_column_of_images_is_indexed_once(logs, pages, kb, tmp_path):
    (tmp_path / "images").mkdir()
    for n in range(3):
        noise(n).save(tmp_path / "images" / f"{n}.png")
    dataset = ray.data.read_binary_files(str(tmp_path / "images"), include_paths=True)
    with pytest.raises(ModelError, match='model="visual"'):
        index_dataset(dataset, kb, image_column="bytes")
    assert index_dataset(dataset, pages, image_column="bytes", workers=1) == 3
    [hit] = pages.search(noise(1), 1)
    assert hit.metadata == {"path": str(tmp_path / "images" / "1.png")}
    assert pages.image(hit.id) == noise(1)
    columns = ColumnMapping(dataset.columns(), "text", None, None, "bytes")
    batches = dataset.iter_batches(batch_format="pyarrow")
    ids = {passage.id for batch in batches for passage in columns.passages(batch)}
    assert ids == {passage.id for passage in pages.find()}
