"""Keeps a collection current with some folders. It polls, which works on any file system."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from colplug.ingest.finding import Found, Paths, as_paths, find
from colplug.ingest.options import Options
from colplug.ingest.report import FileReport
from colplug.ingest.stored import Store
from colplug.ingest.sync import for_model, sync
from colplug.ingest.versions import status_of

POLL_SECONDS = 1.0
_PAUSE_FACTOR = 10  # A pause is at least this many times as long as a look at a large folder.


def watch(store: Store, paths: Paths, options: Options) -> Iterator[FileReport]:
    """Index the files now, and again after each change, for as long as reports are asked for."""
    paths = as_paths(paths)
    options = for_model(options, store)
    look = functools.partial(find, paths, images=bool(options.pages))
    found = look()
    report = FileReport()
    while True:
        indexed = _statuses(found)
        earlier = report
        report = sync(store, found, options)
        report.log(earlier)
        yield report
        found = _next_change(look, indexed)


def _next_change(look: Callable[[], Found], indexed: dict[Path, str]) -> Found:
    """Waits for a change, and then for one more pause, in which a save or a copy can finish."""
    has_changed = False
    while True:
        start = time.monotonic()
        found = look()
        if has_changed:
            return found
        has_changed = _statuses(found) != indexed
        time.sleep(max(POLL_SECONDS, _PAUSE_FACTOR * (time.monotonic() - start)))


def _statuses(found: Found) -> dict[Path, str]:
    statuses = dict(found.skipped)
    for path in found.files:
        with contextlib.suppress(OSError):
            statuses[path] = status_of(path.stat())
    return statuses
