"""Forks, exits, gevent and threads that outlive the main one. Most need a process of their own."""

import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.durability import WordHasher, stored
from colplug import Collection
from colplug.utils.locks import Lock
from colplug.utils.parallel import spread
from tests.fixtures.forks import in_fork

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.filterwarnings("ignore:lancedb fork support")


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_fork_waits_for_a_lock_and_for_its_holders_helpers():
    lock, steps, entered = Lock(), [], threading.Event()

    def helper(number):
        with Lock():
            steps.append(number)

    def hold():
        with lock:
            entered.set()
            time.sleep(0.3)
            spread(helper, [1, 2], threads=2)

    def child():
        with lock:
            assert sorted(steps) == [1, 2]

    threading.Thread(target=hold).start()
    entered.wait()
    assert in_fork(child) == 0


@pytest.mark.parametrize("work", ["add", "optimize"])
def test_a_fork_while_other_threads_write_and_search(tmp_path, work):
    kb, stop = Collection(tmp_path, model=WordHasher()), threading.Event()
    kb.add(["apple"], ids=["apple"])
    kb.warm()

    def repeat(call):
        while not stop.is_set():
            call()

    def child():
        kb.add([name], ids=[name])
        assert kb.search(name, 1)[0].id == name

    with ThreadPoolExecutor(2) as pool:
        write = kb.optimize if work == "optimize" else lambda: kb.add(["again"], ids=["again"])
        jobs = [pool.submit(repeat, call) for call in (write, lambda: kb.search("apple"))]
        try:
            for name in ("first", "second", "third"):  # noqa: B007
                time.sleep(0.1)
                assert in_fork(child) == 0
        finally:
            stop.set()
        for job in jobs:
            job.result()
    assert stored(tmp_path).keys() >= {"apple", "first", "second", "third"}


AFTER_MAIN = """
import sys, threading
from colplug import Collection

def work():
    threading.main_thread().join()
    from benchmarks.durability import WordHasher
    kb = Collection(sys.argv[1], model=WordHasher())
    kb.add([f"text {i}" for i in range(300)], ids=map(str, range(300)))
    kb.add(["apple"], ids=["7"])
    kb.optimize()
    print(*(hits[0].id for hits in kb.copy(None).search_many(["apple", "9"])))

threading.Thread(target=work).start()
"""


def test_a_thread_can_do_everything_after_the_main_one_has_ended(tmp_path):
    script = AFTER_MAIN.replace("import sys, ", "import concurrent.futures.process, sys, ")
    assert run(script, tmp_path).split() == ["7", "9"]


AT_EXIT = """
import atexit, os, queue, sys, threading, time

jobs = queue.Queue()
atexit.register(lambda: (jobs.put("last"), jobs.join()))  # This runs after colplug's handlers.

from benchmarks.durability import WordHasher
from colplug import Collection
from colplug.storage.backends.local import LocalBackend

kb = Collection(sys.argv[1], model=WordHasher())
kb.add(["apple"])
kb.warm()
sync, unsynced = LocalBackend.sync, []

def slow_sync(self, version):
    unsynced.append(version)
    time.sleep(0.1)
    sync(self, version)
    unsynced.pop()

class Witness:
    def __del__(self, write=os.write, unsynced=unsynced):
        write(1, b"cut short" if unsynced else b"at rest")

def repeat(call):
    while True:
        call()

def drain():
    name = jobs.get()
    kb.add([name], ids=[name])
    jobs.task_done()

LocalBackend.sync = slow_sync
sys.modules["witness"] = type(sys)("witness")
sys.modules["witness"].witness = Witness()
for call in (drain, lambda: kb.add(["more"]), lambda: kb.search("apple"), kb.find):
    threading.Thread(target=repeat, args=[call], daemon=True).start()
time.sleep(0.5)
"""


def test_the_exit_waits_for_daemon_threads_to_leave_the_table(tmp_path):
    assert run(AT_EXIT, tmp_path) == "at rest"
    assert "last" in stored(tmp_path)


APP = """
import json
from benchmarks.durability import WordHasher
from colplug import Collection

kb = Collection({folder!r}, model=WordHasher())
kb.add(["apple"], ids=["apple"])
kb.warm()

def app(environ, start_response):
    word = environ["PATH_INFO"][1:]
    kb.add([word], ids=[word])
    found = [hits[0].id for hits in kb.search_many([word, "apple"])]
    start_response("200 OK", [])
    return [json.dumps(found).encode()]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="gunicorn does not run there.")
@pytest.mark.parametrize("prelude", ["", "from gevent import monkey; monkey.patch_all()"])
def test_gunicorn_with_gevent_workers_and_a_preloaded_app(tmp_path, prelude):
    (tmp_path / "shop.py").write_text(prelude + APP.format(folder=str(tmp_path / "kb")))
    words = [f"word{i}" for i in range(12)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = f"-k gevent --preload -w 2 -t 100 -b fd://{listener.fileno()} --no-control-socket"
        command = [sys.executable, "-m", "gunicorn", *options.split(), "--pythonpath", tmp_path]
        server = subprocess.Popen([*command, "shop:app"], cwd=ROOT, pass_fds=[listener.fileno()])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(word):
        with opener.open(f"{address}/{word}", timeout=100) as response:
            return json.load(response)

    try:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(ask, words)) == [[word, "apple"] for word in words]
    finally:
        server.terminate()
        status = server.wait(100)
    assert status == 0
    assert stored(tmp_path / "kb").keys() == {"apple", *words}


MANY = """
import gc, re, sys
from pathlib import Path
from benchmarks.durability import WordHasher
from colplug import Collection

def kilobytes_after_opening(count):
    for _ in range(count):
        tables.append(kb := Collection(sys.argv[1], f"tenant{len(tables)}", model=WordHasher()))
        kb.add(["returns in thirty days"])
        kb.search("refund")
    gc.collect()
    return int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

tables = []
before = kilobytes_after_opening(10)
print((kilobytes_after_opening(30) - before) // 30)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_small_collection_takes_little_memory(tmp_path):
    assert int(run(MANY, tmp_path)) < 1_500


LATE_NATIVE_THREAD = """
import atexit, sys, threading, time
from colplug import Collection

atexit.register(lambda: kb.internals.snapshot().table.count())  # As tidying up does, at the exit.
from lancedb.background_loop import LOOP

kb = Collection()
wake_the_loop = LOOP.loop._write_to_self

def stall_after_waking():
    wake_the_loop()
    if threading.get_ident() != threading.main_thread().ident:
        time.sleep(0.3)  # As when the thread waits for a core.

class SlowToFinalize:
    def __del__(self, lock=threading.Lock()):  # By now, Windows can no longer call `time.sleep`.
        lock.acquire()
        lock.acquire(timeout=0.6)

sys.modules["slow"] = SlowToFinalize()
LOOP.loop._write_to_self = stall_after_waking
"""


def test_the_exit_waits_for_a_native_thread_that_is_handing_over_its_result():
    assert run(LATE_NATIVE_THREAD) == ""
