"""Locks that survive a fork and gevent, and the gate that makes forks and exits safe.

A fork copies one thread. Whatever the others were doing stays half done in the child: a lock held,
an array half appended to, LanceDB in the middle of a call. An exit is worse: it kills daemon
threads inside native code, which aborts the process. So work of that kind is done inside
`with Busy():`, which every `Lock` implies. A fork or an exit closes the gate, so that no thread
becomes busy, and waits for those that are.
"""

import atexit
import concurrent.futures.thread  # noqa: F401 - for the order of the fork hooks: see below.
import logging  # noqa: F401
import os
import sys
import threading
import time
from typing import Any

import filelock  # noqa: F401

_PATIENCE = 60.0  # Seconds for which a fork or an exit waits for busy threads.
_POLL = 0.002  # Seconds. Waiting by sleeping needs no lock, and lets gevent switch.

_depths: dict[int, int] = {}  # For each busy thread, how many `Busy` blocks it is in.
_closers: set[int] = set()  # The threads that are forking or exiting.
_process = object()  # Replaced in a forked child.


def threading_epoch() -> object:
    """A value that changes when threads and locks made so far can no longer be used.

    That is after a fork, and after gevent has patched `threading`, as gunicorn has it do in each
    worker. A greenlet that waited for an unpatched lock would stop the one that holds it too.
    """
    return _process, threading.Lock


class Busy:
    """A block that a fork or the process's exit waits for. Blocks can be nested.

    A thread that helps another names it in `helping`. It is let through a closed gate while the
    other is busy, as the other is waiting for it.
    """

    def __init__(self, helping: int | None = None) -> None:
        self._helping = helping

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if thread in _depths:
            _depths[thread] += 1
            return
        while True:
            _depths[thread] = 1  # Set before the gate is checked, so a closer cannot miss it.
            if not _closers or thread in _closers:
                return
            if self._helping in _depths or self._helping in _closers:
                return
            del _depths[thread]
            time.sleep(_POLL)

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        if _depths.get(thread, 0) > 1:
            _depths[thread] -= 1
        else:
            _depths.pop(thread, None)


_BUSY = Busy()


class Lock:
    """`threading.Lock` for a `with` block. A fork waits until it is free, so its data are whole."""

    def __init__(self) -> None:
        self._locks: dict[object, Any] = {}  # By `threading_epoch()`.
        self._held: Any = None

    def _new_lock(self) -> Any:
        return threading.Lock()

    def __enter__(self) -> None:
        _BUSY.__enter__()
        try:
            epoch = threading_epoch()
            lock = self._locks.get(epoch) or self._locks.setdefault(epoch, self._new_lock())
            lock.acquire()
        except BaseException:
            _BUSY.__exit__()
            raise
        self._held = lock

    def __exit__(self, *_: object) -> None:
        self._held.release()
        _BUSY.__exit__()


class RLock(Lock):
    """A `Lock` that its holder can take again."""

    def _new_lock(self) -> Any:
        return threading.RLock()


def _close_gate() -> None:
    thread = threading.get_ident()
    _closers.add(thread)
    if thread in _depths:  # The others may be waiting for a lock that this thread holds.
        return
    deadline = time.monotonic() + _PATIENCE
    while (_depths or _is_result_under_way()) and time.monotonic() < deadline:
        time.sleep(_POLL)


def _is_result_under_way() -> bool:
    """Whether a native thread is still inside the call that gave its result to an event loop.

    LanceDB's threads end each operation so, and its caller can be done before they are.
    """
    for frame in sys._current_frames().values():
        while frame.f_back is not None:
            frame = frame.f_back
        if frame.f_code.co_name == "call_soon_threadsafe":
            return True
    return False


def _open_gate() -> None:
    _closers.discard(threading.get_ident())


def _start_child() -> None:
    global _process  # noqa: PLW0603
    _process = object()
    _closers.clear()
    for thread in _depths.keys() - {threading.get_ident()}:
        del _depths[thread]


class _LastAtExit:
    """Closes the gate after every other exit handler, as one may wait for a thread that writes.

    `atexit` lets go of its handlers once it has called them all, and that is when this acts.
    """

    exiting = False

    def __call__(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:  # multiprocessing drops the handlers in a child, without calling them.
            _close_gate()


atexit.register(_LastAtExit())
if hasattr(os, "register_at_fork"):
    # The last hook to be registered runs first. The modules imported above take locks in theirs
    # that a busy thread may need, so this one has to run before those.
    os.register_at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_start_child)
