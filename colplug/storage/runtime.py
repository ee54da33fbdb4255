"""Keeps LanceDB's event loop working after the main thread has ended."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from colplug.utils.imports import defer_package
from colplug.utils.locks import threading_epoch
from colplug.utils.parallel import submit_ungated


class _LastingExecutor(ThreadPoolExecutor):
    """Runs jobs on plain threads. asyncio accepts only this base class, which is otherwise idle."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        loop = asyncio.get_running_loop()
        future = submit_ungated(functools.partial(work, *arguments, **named))
        # Under gevent every thread seems to be the loop's own, so asyncio would not wake the loop.
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(lambda: None))
        return future


def prepare_lancedb() -> None:
    """Call this before LanceDB is used. It acts once in each process.

    LanceDB converts the data of every write on its loop's default executor, and a standard executor
    refuses work once the main thread has ended.
    """
    _replace_executor(threading_epoch())


@functools.cache
def _replace_executor(_epoch: object) -> None:
    defer_package("lance_namespace_urllib3_client")  # A REST client, which is slow to import.
    from lancedb.background_loop import LOOP

    async def replace() -> None:
        asyncio.get_running_loop().set_default_executor(_LastingExecutor())

    LOOP.run(replace())
