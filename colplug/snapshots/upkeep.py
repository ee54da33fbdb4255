"""Keeping segments current while searches go on."""

import logging
import threading
import time
from collections.abc import Callable

from colplug.errors import StorageError

logger = logging.getLogger(__name__)

LOOK_SECONDS = 1.0  # How often a search looks at whether any upkeep is due.
THREAD_NAME = "colplug upkeep"


class Upkeep:
    """Runs one job at a time in the background."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._next_look = 0.0

    def is_time(self) -> bool:
        """Whether the caller is the one to look now. No one is, while a job runs."""
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + LOOK_SECONDS
        return self._thread is None or not self._thread.is_alive()

    def rest(self, seconds: float) -> None:
        """Put off the next look."""
        self._next_look = time.monotonic() + seconds

    def start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except StorageError as error:
                logger.debug("A later search goes on with the segments. %s", error)

        # A plain thread, so that a fork or an exit waits for one step of the job and not for all.
        self._thread = threading.Thread(target=run, name=THREAD_NAME, daemon=True)
        self._thread.start()
