"""Spreading kernels, which release the GIL, over the cores that this process may use.

The standard library's pools refuse work once the main thread has ended, though a server's other
threads may run for days after that. So the threads here are plain ones.
"""

import collections
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from colplug.utils.cores import cores
from colplug.utils.locks import Busy, threading_epoch

_Inbox = queue.SimpleQueue[Callable[[], None]]

_IDLE_THREADS = 64  # At most this many are kept for reuse.


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread that helps this one. A fork or an exit waits for it to end."""
    caller = threading.get_ident()

    def run() -> None:
        with Busy(helping=caller):
            work()

    thread = threading.Thread(target=run, name="colplug", daemon=True)
    thread.start()
    return thread


def spread[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], threads: int | None = None
) -> list[Result]:
    """`work` applied to each job, in order. Each call has its own threads, so none has to queue."""
    threads = 1 if len(jobs) <= 1 else min(threads or len(jobs), cores(), len(jobs))
    if threads == 1:
        return [work(job) for job in jobs]
    waiting = collections.deque(enumerate(jobs))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def take_jobs() -> None:
        while not errors:
            try:
                number, job = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = work(job)
            except BaseException as error:
                errors[number] = error

    with Busy():
        try:
            for thread in [start_thread(take_jobs) for _ in range(threads)]:
                thread.join()
        finally:
            waiting.clear()  # After Ctrl-C, no further job is begun.
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(jobs))]


def submit[Result](work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Have another thread help this one with `work`. A fork or an exit waits for it to end."""
    caller = threading.get_ident()

    def run() -> Result:
        with Busy(helping=caller):
            return work(*arguments)

    return submit_ungated(run)


def submit_ungated[Result](work: Callable[[], Result]) -> Future[Result]:
    """Run `work` on an idle thread, or on a new one. Reusing a thread saves half a millisecond."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    idle = _idle_threads(threading_epoch())
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox, idle], name="colplug", daemon=True).start()
    inbox.put(run)
    return future


def in_background[Result](work: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """Start some brief work. What is returned waits for it, or does it if no core was free."""
    started = submit(work, *arguments)
    return lambda: work(*arguments) if started.cancel() else started.result()


def in_parts[Result](work: Callable[[int], Result], parts: int) -> list[Result]:
    """`spread` over `range(parts)`, for work too brief to start threads for."""
    others = [in_background(work, part) for part in range(1, parts)]
    return [work(0), *(wait() for wait in others)]


@functools.cache
def _idle_threads(_epoch: object) -> list[_Inbox]:
    """The inboxes of the threads that are waiting for work."""
    return []


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        inbox.get()()
        if len(idle) >= _IDLE_THREADS:
            return
        idle.append(inbox)
