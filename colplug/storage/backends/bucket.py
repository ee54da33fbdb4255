"""The requests that colplug itself makes to an S3 bucket, beside LanceDB's. obstore sends them."""

import datetime
import functools
import importlib.util
import math
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

from obstore import _obstore

from colplug.storage.backends.s3_credentials import Credentials
from colplug.storage.backends.s3_options import client_arguments

_IMPORTING_PROCESS = os.getpid()
_THROTTLED = "429 Too Many Requests"
_THROTTLED_PAUSE = 1.0  # Seconds. Cloudflare R2 takes one write a second to a key.
_THROTTLED_ATTEMPTS = 10


class Bucket:
    """The objects under one prefix. Making it sends no request.

    A missing object is a `FileNotFoundError`. A tag is an object's ETag.
    """

    def __init__(
        self, bucket: str, prefix: str, options: Mapping[str, str], credentials: Credentials
    ) -> None:
        self._bucket = bucket
        self._arguments = {
            "prefix": prefix or None,
            "credential_provider": functools.partial(_keys_for_obstore, credentials),
            **client_arguments(options),
        }
        self._stores: dict[int, Any] = {}  # By process: a fork must not share connections.
        self._store()  # Bad options are refused at once.

    def _store(self) -> Any:
        process = os.getpid()
        if process not in self._stores:
            self._stores[process] = _engine(process)._store.S3Store(self._bucket, **self._arguments)
        return self._stores[process]

    def _request(self, name: str, *arguments: Any, **named: Any) -> Any:
        return getattr(_engine(os.getpid()), name)(self._store(), *arguments, **named)

    def first(self, folder: str) -> tuple[str, str] | None:
        """The path and tag of the object that is listed first, in one request."""
        for (found,) in self._request("list", folder, chunk_size=1):
            return found["path"], found["e_tag"]
        return None

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every object under a folder, by its path."""
        return {found["path"]: found["size"] for found in self._request("list", folder).collect()}

    def entries(self) -> list[str]:
        """The names of the folders and objects at the top."""
        listed = self._request("list_with_delimiter")
        return [*listed["common_prefixes"], *(found["path"] for found in listed["objects"])]

    def size(self, path: str) -> int:
        return int(self._request("head", path)["size"])

    def tag(self, path: str) -> str:
        return str(self._request("head", path)["e_tag"])

    def get(self, path: str) -> tuple[bytes, str]:
        """An object's content and tag."""
        found = self._request("get", path)
        tag = found.meta["e_tag"]
        return bytes(found.bytes()), tag

    def get_range(self, path: str, start: int, length: int) -> bytes:
        return bytes(self._request("get_range", path, start=start, length=length))

    def put(self, path: str, file: IO[bytes]) -> str:
        """Write a whole file. Returns the object's tag."""

        def write() -> str:
            file.seek(0)
            return str(self._request("put", path, file)["e_tag"])

        return _patiently(write)

    def put_if(self, path: str, content: bytes, tag: str | None) -> str | None:
        """Write if the object has this tag, or with `None` is missing. If so, gives the new tag."""
        errors = _engine(os.getpid()).exceptions
        mode = "create" if tag is None else {"e_tag": tag}
        try:
            return str(_patiently(lambda: self._request("put", path, content, mode=mode))["e_tag"])
        except errors.AlreadyExistsError, errors.PreconditionError, FileNotFoundError:
            return None

    def delete(self, paths: str | list[str]) -> None:
        _patiently(lambda: self._request("delete", paths))


def _keys_for_obstore(credentials: Credentials) -> dict[str, Any]:
    keys = credentials.current()
    expiry = None
    if math.isfinite(keys.use_until):
        expiry = datetime.datetime.fromtimestamp(keys.use_until, datetime.UTC)
    return {
        "access_key_id": keys.id,
        "secret_access_key": keys.secret,
        "token": keys.token or None,
        "expires_at": expiry,
    }


def _patiently[T](write: Callable[[], T]) -> T:
    """Repeat a write for as long as the store says that it came too soon after the last."""
    for _ in range(_THROTTLED_ATTEMPTS):
        try:
            return write()
        except Exception as error:
            if _THROTTLED not in str(error):
                raise
        time.sleep(_THROTTLED_PAUSE * random.uniform(0.5, 1.0))
    return write()


@functools.cache
def _engine(process: int) -> Any:
    """obstore's native module, with a runtime that works in this process.

    The module starts its threads once, so in a forked child every request would wait for ever. A
    copy of its file is another library to the system, and starts threads of its own.
    """
    if process == _IMPORTING_PROCESS:
        return _obstore
    originals = {
        name: sys.modules[name] for name in list(sys.modules) if name.startswith("obstore")
    }
    with tempfile.TemporaryDirectory(prefix="colplug-") as folder:
        twin = shutil.copy(_obstore.__file__, folder)
        spec = importlib.util.spec_from_file_location(_obstore.__name__, twin)
        assert spec is not None and spec.loader is not None
        engine = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(engine)
    sys.modules.update(originals)  # The copy registers its submodules under the same names.
    return engine
