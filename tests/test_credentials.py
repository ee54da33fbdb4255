"""Where the keys for S3 come from, how they are renewed, and where they must not appear."""

# ruff: noqa: F811 - the fixtures are imported.

import datetime
import logging
import os
import pickle
import traceback

import pytest

from colplug import Collection
from colplug.errors import StorageError
from colplug.storage.backends import s3_credentials
from tests import s3
from tests.fixtures.forks import in_fork
from tests.issuer import SOURCES, Issuer
from tests.test_bucket import add, best, gateway, ids, own_settings, port, uri  # noqa: F401


@pytest.fixture
def issuer(gateway):
    issuer = Issuer()
    gateway.before = issuer.check
    yield issuer
    issuer.stop()


@pytest.fixture
def open_with(issuer, gateway, uri, tmp_path, monkeypatch):
    def open_with(source, **options):
        options = issuer.set_up(source, tmp_path, monkeypatch) | options
        return Collection(uri, storage_options={"endpoint": gateway.options["endpoint"]} | options)

    return open_with


def shown_by(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("source", ["options", "environment", "exported", "profile"])
def test_fixed_keys_come_from_each_source(uri, gateway, monkeypatch, tmp_path, source):
    keys = {f"aws_{key}": value for key, value in s3.KEYS.items()}
    options = {"endpoint_url": gateway.options["endpoint"]}
    if source == "options":
        options |= {key.upper(): value for key, value in keys.items()} | {"allow_http": True}
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE", "REGION"):
            monkeypatch.setenv(f"AWS_{name}", "another")
        (tmp_path / "config").write_text(
            "[profile another]\nendpoint_url = " + os.environ["AWS_METADATA_ENDPOINT"]
        )
    elif source == "profile":
        monkeypatch.setenv("AWS_PROFILE", "shop")
        settings = keys | {"region": "eu-west-1", "endpoint_url": options.popitem()[1]}
        lines = ["[shop]", *(f"{key} = {value}" for key, value in settings.items())]
        (tmp_path / "credentials").write_text("\n".join(lines))
    else:
        for name, value in (keys | {"aws_endpoint_url": options.popitem()[1]}).items():
            monkeypatch.setenv(name.upper(), value)
        if source == "exported":  # As by `aws configure export-credentials`.
            monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2999-01-01T00:00:00Z")
    signers, environment = set(), dict(os.environ)

    def watch(request):
        signer = request.headers["Authorization"].partition("=")[2].partition("/")[0]
        signers.add((signer, request.headers["X-Amz-Security-Token"]))

    gateway.before = watch
    add(kb := Collection(uri, storage_options=options), "a")
    assert (ids(kb), signers) == (["a"], {(s3.KEYS["access_key_id"], None)})
    assert keys.items() <= kb.spec().storage_options.items()  # Ray's workers get them.
    assert os.environ == environment


@pytest.mark.parametrize("source", SOURCES)
def test_an_open_handle_outlives_its_keys_and_shows_none(open_with, issuer, source, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    add(kb := open_with(source), "a")
    pinned = kb.internals.snapshot().table
    issuer.expire()
    assert pinned.scan(["id"]).to_pydict() == {"id": ["a"]}  # LanceDB's handle, not opened again.
    add(kb, "b")
    assert best(kb, "b") == "b"

    backend = kb.internals.backend
    shown = [caplog.text, *capfd.readouterr(), repr(kb), repr(vars(backend))]
    shown += [repr(backend._credentials.current()), repr(pickle.dumps(backend.options()))]
    assert "botocore" in caplog.text
    assert "hush" not in "".join(shown).lower()
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(backend)


@pytest.mark.parametrize(
    ("write", "kept"), [(lambda kb: add(kb, "c"), "abc"), (Collection.optimize, "ab")]
)
def test_keys_that_expire_in_the_middle_of_a_commit(open_with, issuer, gateway, write, kept):
    add(kb := open_with("assumed role"), "a")
    add(kb, "b")
    gateway.after = issuer.expire_after_an_upload
    write(kb)
    assert issuer.expired
    assert [best(kb, key) for key in ids(kb)] == ids(kb) == list(kept)


def test_keys_with_long_to_live_are_fetched_once(open_with, issuer, monkeypatch):
    monkeypatch.setattr(s3_credentials, "_RECHECK", 0.05)
    issuer.lifetime = datetime.timedelta(hours=1)
    add(kb := open_with("web identity"), "a")
    assert best(kb, "a") == "a"
    assert len(issuer.requests) == len(issuer.signers) == 1


@pytest.mark.filterwarnings("ignore:lancedb fork support")
def test_a_forked_child_renews_its_own_keys(open_with, issuer):
    add(kb := open_with("container"), "a")
    issuer.expire()
    assert in_fork(lambda: add(kb, "b")) == 0
    assert ids(kb) == ["a", "b"]


def test_a_failed_renewal_is_named_and_the_handle_recovers(open_with, issuer, monkeypatch):
    add(kb := open_with("process"), "a")
    with monkeypatch.context() as patch, pytest.raises(StorageError) as caught:
        patch.setattr(issuer, "before", lambda request: (503, b""))
        issuer.expire()
        kb.count()
    assert caught.match(r"(?s)Could not get credentials for .*custom-process.*503")
    assert kb.count() == 1


def test_a_store_that_quotes_renewed_keys_is_not_repeated(open_with, issuer, gateway):
    add(kb := open_with("container"), "a")
    issuer.expire()
    gateway.before = lambda request: (400, request.headers["X-Amz-Security-Token"].encode())
    with pytest.raises(StorageError, match=r"\*\*\*") as caught:
        kb.count()
    assert "hush" not in shown_by(caught)


@pytest.mark.parametrize("source", ["container", "instance"])
def test_a_machines_role_is_used_only_when_asked_for(open_with, issuer, gateway, source):
    with pytest.raises(StorageError, match=r"no credentials.*machine_role"):
        open_with(source, machine_role=None)
    assert issuer.requests == gateway.requests == []


def test_botocores_automatic_defaults_ask_no_metadata_address(open_with, own_settings, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    assert open_with("assumed role").count() == 0
    assert own_settings.requests == []


def test_a_profile_with_no_region_is_refused_where_lancedb_would_ask(uri, gateway, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "shop")
    with pytest.raises(StorageError, match=r"'shop', which has no region.*AWS_REGION"):
        Collection(uri, storage_options=gateway.options)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert Collection(uri, storage_options=gateway.options).count() == 0


def test_a_broken_settings_file_is_named_but_not_quoted(uri, gateway, tmp_path):
    (tmp_path / "credentials").write_text("aws_secret_access_key = hush")
    with pytest.raises(StorageError, match="credentials") as caught:
        Collection(uri, storage_options=gateway.options)
    assert caught.value.__context__ is None
    assert "hush" not in shown_by(caught)
