"""The writers' lock on an object store: a lease, held by writing one object conditionally.

The holder rewrites the object every few seconds. A waiter that sees it unchanged for the lease's
whole term takes it over. Each side reads only its own clock, so clocks need not agree.
"""

import contextlib
import json
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

TERM = 20.0  # Seconds: how long a writer that was killed holds up the others.
_RENEWALS = 5  # In a term.
_LONGEST_PAUSE = 0.5


class Lease:
    """One thread at a time may hold it."""

    def __init__(self, store: S3Store, path: str) -> None:
        self._store, self._path = store, path
        self._tag: str | None = None  # Of the object as we last wrote it; None once it is lost.
        self._holder = ""
        self._renewed = 0.0
        self._renewing = threading.Lock()

    @contextlib.contextmanager
    def held(self, fence: Callable[[], None]) -> Iterator[None]:
        """`fence` is called after a takeover, to shut out a holder that was only slow."""
        taken_over, done = self._acquire(), threading.Event()
        beating = threading.Thread(target=self._beat, args=[done], name="colplug", daemon=True)
        beating.start()
        fenced = not taken_over
        try:
            if taken_over:
                fence()
                fenced = True
            yield
        finally:
            done.set()
            beating.join()
            # The release is a conditional write too: a delete could remove a successor's lease.
            # One that is not released runs out, and whoever takes it over does the fencing.
            if not fenced:
                self._tag = None
            with contextlib.suppress(BaseError, OSError):
                self._renew(0)

    def is_held(self) -> bool:
        """The store is asked only if the renewals have fallen behind."""
        if time.monotonic() - self._renewed > TERM / 2:
            self._renew(TERM)
        return self._tag is not None

    def _acquire(self) -> bool:
        """Wait for the lease. Returns whether it was taken from a holder."""
        self._holder = uuid.uuid4().hex
        if self._tag is not None and self._write(self._tag, TERM):
            return False  # Nobody has held it since we did.
        seen, since, pause = None, 0.0, 0.01
        while True:
            tag, _, term = self._read()
            if tag != seen:
                seen, since = tag, time.monotonic()
            if time.monotonic() - since >= term and self._write(tag, TERM):
                return term > 0
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(TERM / _RENEWALS):
            with contextlib.suppress(BaseError, OSError):  # `is_held` reports a lasting failure.
                self._renew(TERM)

    def _renew(self, term: float) -> None:
        with self._renewing:
            if self._tag is not None:
                self._write(self._tag, term)

    def _read(self) -> tuple[str | None, str, float]:
        """The object's tag, its holder and its term, which is 0 if it is free."""
        try:
            found = self._store.get(self._path)
        except FileNotFoundError:
            return None, "", 0
        tag = found.meta["e_tag"]
        try:
            record = json.loads(bytes(found.bytes()))
            return tag, str(record["holder"]), float(record["term"])
        except (ValueError, KeyError, TypeError):
            return tag, "", TERM

    def _write(self, tag: str | None, term: float) -> bool:
        # A tag is a hash of the content, so no two writes may have the same.
        record = {"holder": self._holder, "term": term, "nonce": uuid.uuid4().hex}
        started = time.monotonic()
        self._tag = _put_if(self._store, self._path, json.dumps(record).encode(), tag)
        if self._tag is None:  # An earlier write of ours may have landed, with its answer lost.
            tag, holder, found = self._read()
            if holder != self._holder:
                return False
            self._tag = tag
            return found == term or self._write(tag, term)
        self._renewed = started
        return True


def _put_if(store: S3Store, path: str, content: bytes, tag: str | None) -> str | None:
    """Write if the object has this tag, or with `None` is missing. Returns the new tag if so."""
    try:
        return store.put(path, content, mode="create" if tag is None else {"e_tag": tag})["e_tag"]
    except (AlreadyExistsError, PreconditionError, FileNotFoundError):
        return None


def honours_conditions(store: S3Store, prefix: str) -> bool:
    """Some stores accept a conditional write and ignore the condition, which loses commits."""
    path = f"{prefix}-{uuid.uuid4().hex}"
    first = store.put(path, b"1")["e_tag"]
    try:
        return (
            _put_if(store, path, b"2", None) is None
            and _put_if(store, path, b"3", first) is not None
            and _put_if(store, path, b"4", first) is None
        )
    finally:
        with contextlib.suppress(BaseError, OSError):
            store.delete(path)
