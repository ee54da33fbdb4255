"""Keeps a table quick and small with no call to `optimize`. A failure here never fails a write."""

import contextlib
import gc
import logging
import time

import numpy as np

from colplug.errors import ColplugError
from colplug.snapshots.segments import Segments
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.commits import RETENTION, Commits
from colplug.utils.arrays import Ints
from colplug.writing.later import Later

logger = logging.getLogger(__name__)

_NO_STAMPS = np.zeros(0, np.int64)
_VERSIONS = 1_024  # The most commits between routine compactions.
_CROWDED = 90  # So many files call for one sooner. At 100, LanceDB prints a warning.
_CHECK = 8  # Commits between counts of the files.
_COMMIT_ROWS = 8  # What a commit itself leaves to tidy, counted in rows.
_UNINDEXED_ROWS = 256
_UNINDEXED_SHARE = 0.05  # Or this much of a large table, where updating the index takes longer.
_INDEXING_SHARE = 0.1  # Of a run of writes, the time that updating LanceDB's index may take.


class Maintenance:
    """Decides when one handle compacts its table, and removes old versions."""

    def __init__(self, tracker: SnapshotTracker) -> None:
        self._tracker = tracker
        self._backend = tracker.backend
        self._untidy = 0  # Roughly, the rows written or deleted since everything was tidy.
        self._unindexed = 0  # The rows that LanceDB's index of ids lacks.
        self._rested_at = 0.0  # The time from which indexing is within its share again.
        self._may_have_text_index = True  # As older tables have. Our first commit removes it.
        self.pending: Later | None = None
        """The tidying up that follows a pause in writing."""

    def after_commit(self, commits: Commits, before: int, rows: int) -> None:
        """Count a commit of `rows` rows on version `before`, and compact if that is due.

        The caller holds the lock.
        """
        self._cancel()
        self._untidy += rows + _COMMIT_ROWS
        self._unindexed += rows
        if self._may_have_text_index:
            self._may_have_text_index = False
            with contextlib.suppress(ColplugError):
                commits.drop_text_index()
        if commits.version // _CHECK > before // _CHECK:
            overdue = commits.version // _VERSIONS > before // _VERSIONS
            with contextlib.suppress(ColplugError):
                if overdue or commits.fragments() >= _CROWDED:
                    self._routine(commits)
        if self._untidy >= _UNINDEXED_ROWS:
            self.pending = Later(self.finish, RETENTION)

    def after_write(self, total: int) -> None:
        """Tidy up if the write was large for a table that now has `total` rows."""
        if not total:
            self._erase_segments(*self._segments_and_stamps())
        start = time.monotonic()
        if (
            self._unindexed >= max(_UNINDEXED_ROWS, total * _UNINDEXED_SHARE)
            and start >= self._rested_at
        ):
            with self._backend.lock():
                self._routine(self._commits())
            self._rested_at = start + (time.monotonic() - start) / _INDEXING_SHARE

    def _routine(self, commits: Commits) -> None:
        self._unindexed = 0  # Even if this fails, or every later write would pay for another try.
        try:
            commits.tidy(RETENTION)
        except ColplugError as error:
            logger.warning("The write is safe, but tidying up failed. %s", error)

    def optimize(self, *, thorough: bool = True) -> None:
        """Tidy up, and keep no old version: there may be no later chance. It needs the lock."""
        self._commits().tidy(0, thorough=thorough)
        self.reset()
        if thorough:
            self._erase_segments(*self._segments_and_stamps())

    def drop(self) -> None:
        """Remove the table, and this machine's segments of it. It needs the lock."""
        self.reset()
        segments, _ = self._segments_and_stamps()  # Only a table of ours is ever removed.
        with self._backend.translate_errors("drop"):
            self._backend.drop()
        self._erase_segments(segments, _NO_STAMPS)

    def _segments_and_stamps(self) -> tuple[Segments, Ints]:
        snapshot = self._tracker.current()
        return snapshot.caches.segments, snapshot.stamps[snapshot.live]

    def _erase_segments(self, segments: Segments, live_stamps: Ints) -> None:
        """Remove those that hold a deleted row. Windows allows that only once none is mapped."""
        if segments.erase(live_stamps):
            return
        self._tracker.forget()
        gc.collect()
        if not segments.erase(live_stamps):
            logger.warning(
                "Deleted passages of %s stay in this machine's segments until the processes that "
                "have them open search again.",
                self._backend,
            )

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
        """Note that there is nothing left to tidy."""
        self._cancel()
        self._untidy = self._unindexed = 0

    def _commits(self) -> Commits:
        self._tracker.current()  # By now the table may be another, or even someone else's.
        return Commits(self._backend)

    def _cancel(self) -> None:
        if pending := self.pending:
            pending.cancel()
