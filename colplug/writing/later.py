"""Work that is put off for some seconds, but not past the end of the process."""

import atexit
import threading
import weakref
from collections.abc import Callable

from colplug.utils.locks import Lock, threading_epoch

_EXIT_PATIENCE = 60.0  # Seconds for which the exit waits for one piece of work.


class Later:
    """Does `work` on a thread after a pause, or at exit if that comes first, unless cancelled."""

    def __init__(self, work: Callable[[], None], pause: float) -> None:
        self._cancelled = False
        self._due = threading.Event()
        self._epoch = threading_epoch()
        self._thread = threading.Thread(
            target=self._run, args=[work, pause], name="colplug-upkeep", daemon=True
        )
        self._thread.start()
        with _started_lock:
            _started.add(self)

    @property
    def is_waiting(self) -> bool:
        """Whether the pause goes on. In a forked child it does not: the thread is the parent's."""
        return self._epoch == threading_epoch() and not self._due.is_set()

    def cancel(self) -> None:
        self._cancelled = True
        self._end_pause()

    def join(self, timeout: float | None = None) -> None:
        """Wait until the work is done, or would have been."""
        if self._epoch == threading_epoch():
            self._thread.join(timeout)

    def hurry(self) -> None:
        """Have the work done now, and wait for it."""
        self._end_pause()
        self.join(_EXIT_PATIENCE)

    def _end_pause(self) -> None:
        if self.is_waiting:
            self._due.set()

    def _run(self, work: Callable[[], None], pause: float) -> None:
        self._due.wait(pause)
        if not self._cancelled:
            work()


_started = weakref.WeakSet[Later]()  # Each stays for as long as its thread runs.
_started_lock = Lock()


@atexit.register
def _finish_all() -> None:
    with _started_lock:
        started = list(_started)
    for later in started:
        later.hurry()
