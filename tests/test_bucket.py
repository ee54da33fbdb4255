"""Collections on a real S3 server."""

import json
import logging
import os
import shutil
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from colplug import Collection, Passage
from colplug.errors import CollectionNotFoundError, StorageError
from colplug.index.centroids import Centroids
from colplug.storage.backends import lease
from colplug.storage.backends import s3 as s3_backend
from colplug.storage.backends.locate import locate
from colplug.storage.commits import Commits
from tests import s3
from tests.fixtures.forks import in_fork
from tests.visual_checkpoints import noise

DENIED = 403, b"<Error><Code>AccessDenied</Code></Error>"
IMPATIENT = {"client_max_retries": "1"}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """This machine's AWS settings are hidden, and a hunt for a role or a store reaches loopback."""
    for name in [name for name in os.environ if name.upper().startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    roles = s3.Gateway(None)
    roles.before = lambda request: (404, b"")
    for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT", "AWS_ENDPOINT"):
        monkeypatch.setenv(name, roles.options["endpoint"])
    yield roles
    roles.stop()
    assert roles.requests == []


@pytest.fixture
def gateway(port):
    yield (gateway := s3.Gateway(port))
    gateway.stop()


@pytest.fixture
def direct(port):
    """Options for a way to the server that no test breaks."""
    yield (gateway := s3.Gateway(port)).options
    gateway.stop()


@pytest.fixture
def uri():
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}/kb"


@pytest.fixture
def short_term(monkeypatch):
    monkeypatch.setattr(lease, "TERM", 1.0)


def vectors(key, tokens=4):
    made = np.random.default_rng(list(key.encode())).normal(size=(tokens, 32))
    return made / np.linalg.norm(made, axis=1, keepdims=True)


def add(kb, *keys, tokens=4):
    kb.add(keys, ids=keys, vectors=[vectors(key, tokens) for key in keys])


def ids(kb):
    return sorted(passage.id for passage in kb.find())


def best(kb, key):
    return kb.search(vectors(key), 1)[0].id


def is_commit(request):
    return request.command == "PUT" and request.path.endswith(".manifest")


def objects(port, uri):
    listed = s3.client(port).list_objects_v2(Bucket=s3.BUCKET, Prefix=uri.split("/", 3)[3])
    return [found["Key"] for found in listed.get("Contents", []) if found["Size"]]


def test_a_bucket_answers_as_a_folder_does(uri, direct, kb, tiny_model, port):
    remote = Collection(uri, model=tiny_model, storage_options=direct)
    for each in (kb, remote):
        texts = ["apple banana", "cherry delta", "eagle forest"]
        each.add(texts, ids="a b c".split(), metadatas=[{"n": n} for n in range(3)])
        each.replace({"doc": [Passage(id="d", text="apple river")]})
        each.update_metadata({"a": {"n": 7}})
        each.delete(filter={"n": 1})
        each.optimize()
    reopened = Collection(uri + "/", storage_options=direct, create=False)
    assert reopened.find() == kb.find() != []
    for mode in ("maxsim", "text", "hybrid"):
        assert reopened.search("apple", mode=mode) == kb.search("apple", mode=mode) != []
    assert reopened.info().table_bytes > 0
    assert ids(remote.copy(None)) == ["a", "c", "d"]

    remote.drop()
    assert [key.rpartition("/")[2] for key in objects(port, uri)] == [".passages.lock"]
    with pytest.raises(CollectionNotFoundError):
        reopened.count()
    kb.copy(uri, storage_options=direct)
    assert reopened.search("eagle", 1)[0].id == "c"


@pytest.mark.parametrize("prefix", ["", "/año 2=x/a+b@c:d,e"])
def test_both_clients_agree_on_a_prefix(direct, prefix):
    uri, name = f"s3://{s3.BUCKET}{prefix}", uuid.uuid4().hex
    writer, reader = (Collection(uri, name, storage_options=direct) for _ in range(2))
    add(writer, "a")
    assert ids(reader) == ["a"]


def test_read_only_replicas_share_the_index_and_search_in_one_request(
    uri, direct, gateway, monkeypatch
):
    monkeypatch.setattr(s3_backend, "_PART_BYTES", 50_000)
    writer = Collection(uri, storage_options=direct)
    add(writer, *map(str, range(400)), tokens=100)
    assert writer.info().index_bytes > s3_backend._PART_BYTES
    train = Centroids.train
    monkeypatch.setattr(Centroids, "train", None)
    gateway.before = lambda request: None if request.command in ("GET", "HEAD") else DENIED
    for cache_bytes in (1 << 30, 700_000):  # The second cannot hold every vector.
        replica = Collection(uri, storage_options=gateway.options, cache_bytes=cache_bytes)
        assert best(replica, "17") == best(replica, "17") == "17"
        assert {method for method, _ in gateway.requests} <= {"GET", "HEAD"}
        gateway.requests.clear()
        assert best(replica, "17") == "17"
        assert len(gateway.requests) == 1
    add(writer, "new")
    assert best(replica, "new") == "new"
    with pytest.raises(StorageError, match=r"write to .*(403|privileges)"):
        add(replica, "refused")

    monkeypatch.setattr(Centroids, "train", train)
    for name in writer.internals.backend.files():
        writer.internals.backend.delete_file(name)
    assert best(Collection(uri, storage_options=gateway.options), "17") == "17"


def test_writers_that_create_one_table_lose_nothing(uri, direct):
    start = threading.Barrier(3)

    def write(name):
        start.wait()
        kb = Collection(uri, storage_options=direct)
        for step in range(2):
            add(kb, f"{name}{step}", f"shared{step}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    expected = [f"{name}{step}" for name in ("a", "b", "c", "shared") for step in range(2)]
    assert ids(Collection(uri, storage_options=direct)) == expected


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_a_store_that_ignores_conditions_is_only_read(uri, direct, gateway, port, header):
    add(Collection(uri, storage_options=direct), "a")
    before = objects(port, uri)

    def strip(request):
        del request.headers[header]
        if request.command == "PUT" and ".probe" in request.path:  # The signature covered it.
            key = request.path.split("/", 2)[2]
            if "If-Match" not in request.headers and "If-None-Match" not in request.headers:
                put = s3.client(port).put_object(Bucket=s3.BUCKET, Key=key, Body=request.body)
                return 200, b"", ("ETag", put["ETag"])
        return None

    gateway.before = strip
    kb = Collection(uri, storage_options=gateway.options)
    for write in (lambda: add(kb, "b"), kb.clear, kb.drop):
        with pytest.raises(StorageError, match="conditional writes"):
            write()
    with pytest.raises(StorageError, match="conditional writes"):
        Collection(uri, "other", storage_options=gateway.options)
    assert ids(kb) == ["a"]
    assert objects(port, uri) == before


@pytest.mark.parametrize(
    ("moment", "path", "kept"),
    [("before", "/data/", "a"), ("before", ".manifest", "a"), ("after", ".manifest", "abc")],
)
def test_a_server_that_stops_in_a_write_leaves_the_table_whole(
    uri, gateway, short_term, moment, path, kept
):
    kb = Collection(uri, storage_options=gateway.options | IMPATIENT)
    add(kb, "a")

    def stop(request):
        if request.command == "PUT" and path in request.path:
            gateway.stop()
            return s3.HANG_UP
        return None

    setattr(gateway, moment, stop)
    with pytest.raises(StorageError, match=f"Could not write to 'passages' in {uri}"):
        add(kb, "b", "c")
    with pytest.raises(StorageError, match="Could not reach"):
        kb.count()
    setattr(gateway, moment, lambda request: None)
    gateway.start()
    other = Collection(uri, storage_options=gateway.options)
    assert ids(kb) == ids(other) == list(kept)
    add(other, "b")  # This takes over the lease, which could not be released.
    add(kb, "c")
    assert [best(kb, key) for key in "abc"] == ids(other) == list("abc")


def test_a_server_that_never_answers_is_given_up_on(uri, gateway):
    over = threading.Event()
    gateway.before = lambda request: over.wait(120) and s3.HANG_UP
    options = gateway.options | {"timeout": "100ms", "client_max_retries": "0"}
    with pytest.raises(StorageError, match="Could not reach"):
        Collection(uri, storage_options=options)
    over.set()


def test_a_large_derived_file_comes_back_whole(uri, direct, monkeypatch):
    monkeypatch.setattr(s3_backend, "_SPOOL_BYTES", 1 << 20)
    place, content = locate(uri, "passages", direct), np.random.default_rng(0).bytes(17 << 20)
    with place.write_file("large") as file:
        file.write(content)
    with place.read_file("large") as file:
        assert file.read() == content
    assert place.files() == {"large": len(content)}


@pytest.mark.skipif(not shutil.which("weed"), reason="moto's server does not check keys")
def test_wrong_keys_are_reported_and_not_repeated(uri, direct):
    with pytest.raises(StorageError, match="SignatureDoesNotMatch") as caught:
        Collection(uri, storage_options=direct | {"secret_access_key": "hush"})
    assert "hush" not in str(caught.value)


def test_a_drop_that_is_cut_short_leaves_no_broken_table(uri, direct, gateway):
    kb = Collection(uri, storage_options=gateway.options)
    add(kb, "a")
    gateway.before = lambda request: DENIED if b"/data/" in request.body else None
    with pytest.raises(StorageError, match="drop"):
        kb.drop()
    add(kb := Collection(uri, storage_options=direct), "b")
    assert ids(kb) == ["b"]


def test_a_live_holder_keeps_the_lease_past_its_term(uri, direct, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 2.0)
    first, second = (locate(uri, "passages", direct) for _ in range(2))
    order = []

    def wait():
        with second.lock():
            order.append("second")

    with ThreadPoolExecutor(1) as pool:
        with first.lock():
            waiting = pool.submit(wait)
            time.sleep(1.7 * lease.TERM)
            order.append("first")
        waiting.result()
    assert order == ["first", "second"]


def test_a_lease_whose_answer_was_lost_is_still_ours(uri, gateway, caplog):
    kb = Collection(uri, storage_options=gateway.options)
    failures = [(503, b"")]
    gateway.after = lambda request: failures.pop() if failures and ".lock" in request.path else None
    add(kb, "a")
    assert (ids(kb), failures) == (["a"], [])
    assert "Taking over" not in caplog.text


def test_a_writer_that_lost_its_lease_starts_no_commit(uri, direct, gateway, short_term):
    slow = Collection(uri, storage_options=gateway.options)
    add(slow, "a")
    with slow.internals.backend.lock():
        commits = Commits(slow.internals.backend)
        gateway.before = lambda request: DENIED
        add(other := Collection(uri, storage_options=direct), "b")
        gateway.before = lambda request: None
        with pytest.raises(StorageError, match="taken over"):
            commits.delete(None)
    add(slow, "c")
    assert ids(other) == ["a", "b", "c"]


@pytest.mark.parametrize("write", [lambda kb: add(kb, "late"), lambda kb: kb.delete(["a"])])
def test_a_commit_under_way_fails_once_its_lease_is_taken(uri, direct, gateway, short_term, write):
    slow = Collection(uri, storage_options=gateway.options)
    add(slow, "a", "b")
    stalled, resumed = threading.Event(), threading.Event()

    def stall(request):
        if is_commit(request):
            stalled.set()
        if stalled.is_set():
            resumed.wait(60)

    gateway.before = stall
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(write, slow)
        assert stalled.wait(60)
        add(other := Collection(uri, storage_options=direct), "c")
        resumed.set()
        with pytest.raises(StorageError):
            late.result()
    assert ids(slow) == ids(other) == ["a", "b", "c"]


def test_a_commit_that_beats_the_takeover_is_kept(uri, direct, gateway):
    slow = Collection(uri, storage_options=direct)
    add(slow, "a")
    once = [lambda: add(slow, "b")]
    gateway.before = lambda request: once.pop()() if once and is_commit(request) else None
    locate(uri, "passages", gateway.options)._fence()
    add(slow, "c")
    assert [best(slow, key) for key in "abc"] == ids(slow) == list("abc")


def test_a_store_that_takes_one_write_a_second_to_a_key(uri, gateway, port, caplog):
    gateway.before = throttle = s3.OneWriteASecond()
    options = gateway.options | {"client_max_retries": "0"}
    source = Collection()
    add(source, "a")
    first = source.copy(uri, storage_options=options, overwrite="saved")
    second = Collection(uri, storage_options=options)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, (first, second), "bc"))
    assert ids(first) == ids(second) == list("abc")
    assert throttle.refused
    assert "Taking over" not in caplog.text
    assert not [key for key in objects(port, uri) if ".probe" in key]


@pytest.mark.filterwarnings("ignore:lancedb fork support")
def test_a_forked_child_uses_its_parents_handle(uri, direct):
    add(kb := Collection(uri, storage_options=direct), "a")
    assert best(kb, "a") == "a"

    def child():
        add(kb, "b")
        assert best(kb, "b") == "b"

    assert in_fork(child) == 0
    add(kb, "c")
    assert ids(kb) == list("abc")


def test_a_handle_follows_a_backup_restored_over_its_prefix(uri, direct, port):
    def copy_objects(source, target):
        client = s3.client(port)
        for key in objects(port, source):
            new = key.replace(source.split("/", 3)[3], target.split("/", 3)[3])
            body = client.get_object(Bucket=s3.BUCKET, Key=key)["Body"].read()
            client.put_object(Bucket=s3.BUCKET, Key=new, Body=body)

    backup = uri.replace("/kb", "/backup")
    add(live := Collection(uri, storage_options=direct), "a")
    copy_objects(uri, backup)
    add(live, "live")
    assert best(live, "live") == "live"
    add(Collection(backup, storage_options=direct), "new")
    copy_objects(backup, uri)
    assert [best(live, key) for key in ("a", "new")] == ids(live) == ["a", "new"]


def test_credentials_appear_nowhere(uri, gateway, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    kb = Collection(uri, storage_options=gateway.options)
    add(kb, "a")
    secrets, shown = [*s3.KEYS.values(), "passing-token"], [repr(kb), repr(kb.internals.backend)]

    def quote_back(request):
        return 400, f"<Error>{request.headers} {s3.KEYS}</Error>".encode()

    def fails(call):
        with pytest.raises(StorageError, match="400") as caught:
            call()
        assert caught.value.__context__ is None
        shown.extend(traceback.format_exception(caught.value))

    gateway.before = lambda request: quote_back(request) if "/data/" in request.path else None
    fails(lambda: add(kb, "b"))  # In LanceDB.
    gateway.before = quote_back
    fails(kb.count)  # In obstore.
    fails(lambda: Collection(uri, storage_options=gateway.options | {"token": secrets[-1]}))
    everything = "".join([*shown, caplog.text, *capfd.readouterr()])
    assert "***" in everything
    assert [secret for secret in secrets if secret in everything] == []


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("s3://id:hush/hush@shop/kb", {}, "storage_options"),
        ("s3://shop/kb?token=hush", {}, "storage_options"),
        ("gs://id:hush@shop/kb", {}, "gs:// addresses are not supported"),
        ("s3://", {}, "needs a bucket"),
        ("s3://shop/a/../b", {}, "prefix"),
        (Path("s3://shop/hush"), {}, "starts with s3://"),
        (b"s3://id:hush@shop", {}, "not a bytes"),
        ("s3://shop", {"endpoint": "http://id:hush@127.0.0.1"}, "no keys"),
        ("s3://shop", {"secret_access_key": None}, "both"),
        ("s3://shop", {"secret_access_key": b"hush"}, "must be a string"),
        ("s3://shop", {"token": "hush\nhush"}, "control character"),
        ("s3://shop", {"secert": "hush"}, "secert"),
        ("s3://shop", dict.fromkeys(s3.KEYS), "no credentials"),
    ],
)
def test_bad_arguments_are_refused_unsent_and_unquoted(gateway, address, options, message):
    with pytest.raises((ValueError, TypeError, StorageError), match=message) as caught:
        Collection(address, storage_options=gateway.options | options)
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert gateway.requests == []


def test_a_missing_bucket_or_table_is_named(uri, direct, port):
    with pytest.raises(CollectionNotFoundError, match=uri):
        Collection(uri, storage_options=direct, create=False)
    assert objects(port, uri) == []
    with pytest.raises(OSError, match=r"s3://absent/kb: the store answered NoSuchBucket[^<]*$"):
        Collection("s3://absent/kb", storage_options=direct, create=False)
    Collection(uri, "help", storage_options=direct)
    with pytest.raises(CollectionNotFoundError, match="Tables there: 'help'"):
        Collection(uri, storage_options=direct, create=False)
    with pytest.raises(ValueError, match="the name 'help'"):
        Collection(f"{uri}/help.lance", storage_options=direct)


def test_rows_in_a_bucket_keep_their_ids_through_compaction(uri, direct):
    kb = Collection(uri, storage_options=direct)
    for key in "abc":
        add(kb, key)

    def row_ids():
        return kb.internals.snapshot().table.scan(["id", "_rowid"]).sort_by("id")

    before = row_ids()
    kb.optimize()
    assert row_ids() == before
    assert Commits(kb.internals.backend).fragments() == 1


def test_a_public_bucket_is_read_without_keys(uri, direct, gateway, port):
    add(Collection(uri, storage_options=direct), "a")
    anyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    anyone["Resource"] = [f"arn:aws:s3:::{s3.BUCKET}", f"arn:aws:s3:::{s3.BUCKET}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [anyone]})
    s3.client(port).put_bucket_policy(Bucket=s3.BUCKET, Policy=policy)
    gateway.before = lambda request: DENIED if "Authorization" in request.headers else None
    options = {"endpoint": gateway.options["endpoint"], "skip_signature": "true"}
    try:
        assert best(Collection(uri, storage_options=options), "a") == "a"
    finally:
        s3.client(port).delete_bucket_policy(Bucket=s3.BUCKET)


def test_images_are_kept_in_a_bucket(uri, direct):
    kb = Collection(uri, storage_options=direct)
    add(kb, "text")
    kb.add_images([noise(0)], ids=["page"], vectors=[vectors("page")])
    kb.update_metadata({"page": {"n": 1}})
    kb.optimize()
    other = Collection(uri, storage_options=direct)
    assert other.search(vectors("page"), 1)[0].id == "page"
    assert other.image("page") == other.copy(None).image("page") == noise(0)
