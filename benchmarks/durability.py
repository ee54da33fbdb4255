"""Kills writers at random moments, and runs many at once. Any lost or mixed-up row is an error.

    python -m benchmarks.durability kills --rounds 100
    python -m benchmarks.durability writers --rounds 60

The tests run the same drivers for a few rounds. No model is loaded: a word's vector is its hash.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing.forkserver
import random
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import lancedb
import numpy as np

from colplug import Collection, Hit, Passage, maxsim
from colplug.encoding.protocol import EncoderSettings
from colplug.utils.arrays import Ints, TokenVectors

DIMENSION = 32
_KILLED = -15 if sys.platform == "win32" else -9  # The exit code that multiprocessing reports.
type State = dict[str, tuple[str, str | None]]  # Each id's text and source.


def vectors_of(text: str) -> TokenVectors:
    """A unit vector for each word, the same in every process."""
    seeds = np.array([zlib.crc32(word.encode()) for word in text.split()], np.float64)
    vectors = np.sin(np.outer(seeds, np.sqrt(np.arange(2, DIMENSION + 2)) * np.e))
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)


class WordHasher:
    """An encoder with no weights."""

    dimension = DIMENSION
    device = "cpu"
    precision = "float32"
    is_embedding_model = False
    is_visual_model = False

    def __init__(self, name: str = "word-hasher", revision: str = "1") -> None:
        self.settings = EncoderSettings(model=name)
        self.model_digest = f"{name} {revision}"
        self.encoded: list[str] = []
        self._revision = revision

    @property
    def revision(self) -> str:
        return self._revision

    def encode_queries(self, texts: Iterable[str]) -> list[TokenVectors]:
        return list(map(vectors_of, texts))

    def encode_documents(self, texts: Iterable[str]) -> list[TokenVectors]:
        given = list(texts)
        self.encoded += given
        return list(map(vectors_of, given))

    def query_spans(self, text: str) -> Ints:
        spans = [word.span() for word in re.finditer(r"\S+", text)]
        return np.array(spans, np.int64).reshape(-1, 2)

    document_spans = query_spans

    def unknown_share(self, text: str) -> float:
        return 0.0

    def background(self) -> list[TokenVectors]:
        return [vectors_of(f"background{i} filler{i}") for i in range(32)]


def words(rng: random.Random, count: int) -> str:
    return " ".join(f"w{rng.randrange(10**6)}" for _ in range(count))


def check_scores(query: str, hits: list[Hit]) -> None:
    """Each score of a search in the mode "maxsim" must be that of the hit's own text."""
    vectors = vectors_of(query)
    for hit in hits:
        expected = maxsim(vectors, vectors_of(hit.text)) / len(vectors)
        assert abs(hit.score - expected) < 0.08, f"{hit.id} scored {hit.score}, not {expected}"


def stored(folder: Path) -> State:
    """The table as LanceDB itself reads it."""
    table = lancedb.connect(folder).open_table("passages")
    rows = table.search().select(["id", "text", "source"]).to_list()
    state = {row["id"]: (row["text"], row["source"]) for row in rows}
    assert len(state) == len(rows), "an id is stored twice"
    return state


def _processes() -> Any:
    """Children are forked from a process that has only done the imports, which take seconds."""
    if sys.platform == "win32":  # It has no fork.
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["colplug.collection", "lancedb"])
    # LanceDB warns at every fork, even where, as here, it has yet to start a thread.
    with mock.patch.object(sys, "warnoptions", ["ignore:lancedb fork support"]):
        multiprocessing.forkserver.ensure_running()
    return context


class Step(NamedTuple):
    """One call. Each is a single commit, so it must take effect wholly or not at all."""

    kind: str
    texts: dict[str, str]
    source: str | None = None

    def run(self, kb: Collection) -> None:
        if self.kind == "delete":
            kb.delete(list(self.texts))
        elif self.kind == "optimize":
            kb.optimize()
        elif self.source:
            kb.replace({self.source: [Passage(id=k, text=t) for k, t in self.texts.items()]})
        else:
            kb.add(list(self.texts.values()), ids=list(self.texts))

    def after(self, state: State) -> State:
        if self.kind == "delete":
            return {key: row for key, row in state.items() if key not in self.texts}
        kept = {key: row for key, row in state.items() if not self.source or row[1] != self.source}
        return kept | {key: (text, self.source) for key, text in self.texts.items()}


def _steps(seed: int) -> Iterator[Step]:
    """A bulk step rewrites enough vectors for the search index to be trained again."""
    rng = random.Random(seed)
    while True:
        kind = rng.choice(["add", "add", "delete", "replace", "optimize", "bulk"])
        count = {"optimize": 0, "bulk": 250}.get(kind, rng.randint(1, 12))
        texts = {f"id{key}": words(rng, 100) for key in rng.sample(range(500), count)}
        yield Step(kind, texts, f"source{rng.randrange(3)}" if kind == "replace" else None)


def _victim(folder: Path, seed: int, acknowledge: Connection) -> None:
    Collection(model=WordHasher()).add(["loads the kernels"])
    acknowledge.send(0)
    kb = Collection(folder, model=WordHasher())
    for done, step in enumerate(_steps(seed), 1):
        step.run(kb)
        acknowledge.send(done)


def kills(folder: Path, rounds: int, seed: int = 0) -> collections.Counter[str]:
    """Kill a writer again and again, and check the table each time. Counts the calls cut short."""
    rng = random.Random(seed)
    context = _processes()
    state: State = {}
    interrupted: collections.Counter[str] = collections.Counter()
    for number in range(rounds):
        reader, writer = context.Pipe(duplex=False)
        victim = context.Process(target=_victim, args=(folder, plan := rng.getrandbits(32), writer))
        victim.start()
        writer.close()
        try:
            for _ in range(1 + (rng.randrange(4) if number else 0)):  # The first dies creating.
                done = reader.recv()
            time.sleep(rng.random() ** 2 * 0.4)
        finally:
            victim.kill()
            victim.join()
        assert victim.exitcode == _KILLED, "the writer failed by itself"
        with reader, contextlib.suppress(EOFError):
            while True:
                done = reader.recv()
        *acknowledged, last = itertools.islice(_steps(plan), done + 1)
        for step in acknowledged:
            state = step.after(state)
        interrupted[last.kind] += 1
        with Collection(folder, model=WordHasher()) as kb:
            allowed, state = (state, last.after(state)), stored(folder)
            assert state in allowed, f"round {number}: a write was lost, or {last.kind} half done"
            _check_searches(kb, state, rng)
    return interrupted


def _check_searches(kb: Collection, state: State, rng: random.Random) -> None:
    assert {passage.id: (passage.text, passage.source) for passage in kb.find()} == state
    for key in rng.sample(sorted(state), min(3, len(state))):
        query = " ".join(state[key][0].split()[:16])
        check_scores(query, hits := kb.search(query, mode="maxsim"))
        assert hits[0].id == kb.search(query, mode="text")[0].id == key


def _write(folder: Path, name: str, rounds: int, start: Any) -> State:
    """Returns the rows that this writer alone has written."""
    rng = random.Random(name)
    own: State = {}
    start.wait()
    with Collection(folder, model=WordHasher()) as kb:
        for number in range(rounds):
            tag = f"{name}-{number}"
            step = Step("add", {f"{tag}-{i}": words(rng, 100) for i in range(30)})
            Step("add", step.texts | {f"shared-{number}": words(rng, 8)}).run(kb)
            own = step.after(own)
            chunks = {f"chunk-{tag}-{i}": f"{tag} {words(rng, 8)}" for i in range(3)}
            Step("replace", chunks, "contested").run(kb)
            gone = rng.choice(sorted(own))
            assert kb.delete([gone]) == 1
            del own[gone]
    return own


def _check_source(kb: Collection) -> None:
    chunks = kb.find({"$source": "contested"})
    tags = {chunk.text.split()[0] for chunk in chunks}
    assert (len(chunks), len(tags)) in [(0, 0), (3, 1)], f"mixed chunks: {tags}"


def _read(kb: Collection, rng: random.Random) -> None:
    query = words(rng, 4)
    hits = kb.search(query, 10, mode="maxsim")
    check_scores(query, hits)
    assert len({hit.id for hit in hits}) == len(hits)
    for hit in hits[:1]:
        word = hit.text.split()[-1]
        # BM25 also matches the parts of "w4". The "w" scores far less than this, but a tag has "4".
        for found in kb.search(word, mode="text", min_score=0.1):
            assert word[1:] in found.text, f"{word} found {found.id}, at {found.score:.3f}"
    _check_source(kb)


def _optimize(kb: Collection, rng: random.Random) -> None:
    kb.optimize()
    time.sleep(rng.random() / 2)


def _repeat(
    work: Callable[[Collection, random.Random], None],
    folder: Path,
    cache: int,
    start: Any,
    stop: Any,
) -> int:
    start.wait()
    rng = random.Random(cache)
    done = 0
    with Collection(folder, model=WordHasher(), cache_bytes=cache) as kb:
        while not stop.wait(0.02):
            work(kb, rng)
            done += 1
    return done


def writers(folder: Path, rounds: int) -> dict[str, int]:
    """Four writers, two readers and `optimize`, all starting before the table exists."""
    context = _processes()
    with context.Manager() as manager, ProcessPoolExecutor(7, context) as pool:
        start = manager.Barrier(7)
        stop = manager.Event()
        others = [
            pool.submit(_repeat, work, folder, cache, start, stop)
            for work, cache in [(_read, 1 << 30), (_read, 1), (_optimize, 1 << 30)]
        ]
        try:
            jobs = [pool.submit(_write, folder, name, rounds, start) for name in "abcd"]
            own = {key: row for job in jobs for key, row in job.result().items()}
        finally:
            stop.set()
        *reads, optimizations = (job.result() for job in others)
    state = stored(folder)
    chunks = {key for key, (_, source) in state.items() if source}
    assert len(chunks) == 3
    assert state.keys() - chunks == own.keys() | {f"shared-{number}" for number in range(rounds)}
    assert own.items() <= state.items()
    with Collection(folder, model=WordHasher()) as kb:
        _check_source(kb)
        _check_searches(kb, state, random.Random(0))
    return {"rows": len(state), "reads": sum(reads), "optimizations": optimizations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=["kills", "writers"])
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        check = kills if arguments.check == "kills" else writers
        print("Nothing was lost.", dict(check(Path(folder), arguments.rounds)))


if __name__ == "__main__":
    main()
