"""Keeps a table quick and small with no call to `optimize`. A failure here never fails a write."""

import atexit
import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable

from colplug.errors import ColplugError
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.commits import RETENTION, Commits

logger = logging.getLogger(__name__)

_VERSIONS = 1_024  # The most commits between routine compactions.
_CROWDED = 90  # So many files call for one sooner. At 100, LanceDB prints a warning.
_CHECK = 8  # Commits between counts of the files.
_COMMIT_ROWS = 8  # What a commit itself leaves to tidy, counted in rows.
_UNINDEXED_ROWS = 256
_INDEXING_SHARE = 0.1  # Of a run of writes, the time that updating LanceDB's indexes may take.


class _Later(threading.Thread):
    """Work that is done after a pause, or at exit if that comes first, unless it is cancelled."""

    def __init__(self, work: Callable[[], None], pause: float) -> None:
        super().__init__(name="colplug-upkeep", daemon=True)
        self._work, self._pause, self._cancelled = work, pause, False
        self.due = threading.Event()
        self.start()
        _waiting().add(self)

    def run(self) -> None:
        self.due.wait(self._pause)
        if not self._cancelled:
            self._work()
        del self._work

    def cancel(self) -> None:
        self._cancelled = True
        self.due.set()


class Maintenance:
    def __init__(self, tracker: SnapshotTracker) -> None:
        self._tracker, self._backend = tracker, tracker.backend
        self._untidy = 0  # Roughly, the rows written or deleted since everything was tidy.
        self._unindexed = 0
        self._rested = 0.0  # The time from which indexing is within its share again.
        self._timer: _Later | None = None

    def after_commit(self, commits: Commits, before: int, rows: int) -> None:
        """Called under the lock, when `rows` have changed since version `before`."""
        self._cancel()
        self._untidy += rows + _COMMIT_ROWS
        self._unindexed += rows
        if commits.version // _CHECK > before // _CHECK:
            overdue = commits.version // _VERSIONS > before // _VERSIONS
            with contextlib.suppress(ColplugError):
                if overdue or commits.fragments() >= _CROWDED:
                    self._routine(commits)
        if self._untidy >= _UNINDEXED_ROWS:
            self._timer = _Later(self.finish, RETENTION)

    def after_write(self, total: int) -> None:
        """Updating LanceDB's indexes takes longer in a larger table, so it waits for more rows."""
        start = time.monotonic()
        if self._unindexed >= max(_UNINDEXED_ROWS, total // 20) and start >= self._rested:
            with self._backend.lock():
                self._routine(self._commits())
            self._rested = start + (time.monotonic() - start) / _INDEXING_SHARE

    def _routine(self, commits: Commits) -> None:
        self._unindexed = 0  # Even if this fails, or every later write would pay for another try.
        try:
            commits.tidy(RETENTION)
        except ColplugError as error:
            logger.warning("The write is safe, but tidying up failed. %s", error)

    def optimize(self, *, thorough: bool = True) -> None:
        """Called under the lock. It keeps no old version, as there may be no later chance."""
        self._commits().tidy(0, thorough=thorough)
        self.reset()

    def finish(self) -> None:
        """Do what was put off, once writing has paused. No work goes on after this returns."""
        self._cancel()
        try:
            if self._untidy >= _UNINDEXED_ROWS and self._backend.version_token() is not None:
                with self._backend.lock():
                    if self._untidy >= _UNINDEXED_ROWS:  # Unless another thread has just done it.
                        self.optimize(thorough=False)
        except ColplugError as error:
            logger.info("Tidying up is left to the next writer. %s", error)

    def reset(self) -> None:
        self._cancel()
        self._untidy = self._unindexed = 0

    def _commits(self) -> Commits:
        self._tracker.current()  # By now the table may be another, or even someone else's.
        return Commits(self._backend)

    def _cancel(self) -> None:
        if timer := self._timer:
            timer.cancel()


@functools.cache
def _waiting() -> weakref.WeakSet[_Later]:
    """What to finish at exit. No thread may be in LanceDB while the interpreter is taken down."""
    waiting: weakref.WeakSet[_Later] = weakref.WeakSet()

    @atexit.register
    def finish() -> None:
        for later in list(waiting):
            later.due.set()
            later.join(60)

    return waiting
