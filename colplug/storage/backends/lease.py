"""The writers' lock on an object store: a lease, held by writing one object conditionally.

The holder rewrites the object every few seconds. A waiter that sees it unchanged for the lease's
whole term takes it over. Each side reads only its own clock, so clocks need not agree.
"""

import contextlib
import io
import json
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from colplug.storage.backends.bucket import Bucket
from colplug.utils.locks import Lock
from colplug.utils.parallel import start_thread

TERM = 20.0  # Seconds: how long a writer that was killed holds up the others.
_RELEASED = 0.0  # The term of a lease that is free.
_RENEWALS_A_TERM = 5
_FIRST_PAUSE = 0.01  # Seconds between a waiter's reads. It doubles each time.
_LONGEST_PAUSE = 0.5


class _Record(NamedTuple):
    """What the object says. Its tag is `None` if there is no object."""

    tag: str | None
    holder: str
    term: float


class Lease:
    """One table's lease. One thread at a time may hold it."""

    def __init__(self, bucket: Bucket, path: str) -> None:
        self._bucket = bucket
        self._path = path
        self._tag: str | None = None  # Of the object as we last wrote it; None once it is lost.
        self._holder = ""
        self._renewed_at = 0.0
        self._renewing = Lock()

    @contextlib.contextmanager
    def held(self, fence: Callable[[], None]) -> Iterator[None]:
        """Hold the lease. After a takeover, `fence` shuts out a holder that was only slow."""
        must_fence = self._acquire()
        done = threading.Event()
        renewer = start_thread(lambda: self._keep_renewing(done))
        try:
            if must_fence:
                fence()
                must_fence = False
            yield
        finally:
            done.set()
            renewer.join()
            if must_fence:  # Left to run out, so that whoever takes it over does the fencing.
                self._tag = None
            # The release is a conditional write too: a delete could remove a successor's lease.
            with contextlib.suppress(Exception):
                self._renew(_RELEASED)

    def is_held(self) -> bool:
        """Whether the lease is still ours. The store is asked only if renewals are behind."""
        if time.monotonic() - self._renewed_at > TERM / 2:
            self._renew(TERM)
        return self._tag is not None

    def _acquire(self) -> bool:
        """Wait for the lease. Returns whether it was taken from a holder."""
        self._holder = uuid.uuid4().hex
        if self._tag is not None and self._write(self._tag, TERM):
            return False  # Nobody has held it since we did.
        seen_tag = None
        seen_at = 0.0
        pause = _FIRST_PAUSE
        while True:
            record = self._read()
            if record.tag != seen_tag:
                seen_tag = record.tag
                seen_at = time.monotonic()
            if time.monotonic() - seen_at >= record.term and self._write(record.tag, TERM):
                return record.term != _RELEASED
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(TERM / _RENEWALS_A_TERM):
            with contextlib.suppress(Exception):  # `is_held` reports a lasting failure.
                self._renew(TERM)

    def _renew(self, term: float) -> None:
        with self._renewing:
            if self._tag is not None:
                self._write(self._tag, term)

    def _read(self) -> _Record:
        try:
            content, tag = self._bucket.get(self._path)
        except FileNotFoundError:
            return _Record(None, "", _RELEASED)
        try:
            fields = json.loads(content)
            return _Record(tag, str(fields["holder"]), float(fields["term"]))
        except ValueError, KeyError, TypeError:
            return _Record(tag, "", TERM)

    def _write(self, tag: str | None, term: float) -> bool:
        """Set the term if the object still has this tag. Returns whether the lease is ours."""
        # A tag is a hash of the content, so no two writes may have the same.
        fields = {"holder": self._holder, "term": term, "nonce": uuid.uuid4().hex}
        started_at = time.monotonic()
        self._tag = self._bucket.put_if(self._path, json.dumps(fields).encode(), tag)
        if self._tag is None:  # An earlier write of ours may have landed, with its answer lost.
            record = self._read()
            if record.holder != self._holder:
                return False
            self._tag = record.tag
            return record.term == term or self._write(record.tag, term)
        self._renewed_at = started_at
        return True


def honours_conditions(bucket: Bucket, prefix: str) -> bool:
    """Whether conditional writes work. Some stores ignore the condition, which loses commits."""
    path = f"{prefix}-{uuid.uuid4().hex}"
    first_tag = bucket.put(path, io.BytesIO(b"1"))
    try:
        return (
            bucket.put_if(path, b"2", None) is None
            and bucket.put_if(path, b"3", first_tag) is not None
            and bucket.put_if(path, b"4", first_tag) is None
        )
    finally:
        with contextlib.suppress(Exception):
            bucket.delete(path)
