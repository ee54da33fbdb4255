"""Makes up for what Wine 8 lacks. `scripts/platforms` installs this as `sitecustomize`."""

import _winapi
import sys
import threading
from asyncio.proactor_events import BaseProactorEventLoop

# Python can do without these two.
sys.modules["_wmi"] = None
del _winapi.CopyFile2

# A thread wakes an event loop by sending it a byte. Wine refuses the byte while another thread is
# sending one, and asyncio ignores the error. The loop then sleeps on, and a call to LanceDB hangs.
_sending = threading.RLock()
_wake = BaseProactorEventLoop._write_to_self


def _wake_in_turn(loop: BaseProactorEventLoop) -> None:
    with _sending:
        _wake(loop)


BaseProactorEventLoop._write_to_self = _wake_in_turn
