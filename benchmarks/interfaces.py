"""Each feature through each interface: python -m benchmarks.interfaces FOLDER [--uri TABLE]

FOLDER gives the questions, and the passages too unless there is a table from benchmarks.scale.
The encoder has seen every question, so its time is left out, except on the command line.
Simulated vectors do not line up with their text, so highlights and excerpts are then left out.
"""

import argparse
import asyncio
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mcp
import numpy as np
from llama_index.core.schema import TextNode
from llama_index.retrievers.colplug import ColplugRetriever
from llama_index.vector_stores.colplug import ColplugVectorStore as LlamaStore

from benchmarks.corpus import load
from benchmarks.measure import race, report, report_machine, run, searcher, warm
from colplug import Collection
from colplug.evaluation.beir import read_beir
from colplug.tool import SearchTool
from langchain_colplug import ColplugVectorStore

K = 10
QUESTIONS = 200
TOOL_ROOM = 8_000  # Characters.
AMPLE_ROOM = 100_000
COMMAND = [sys.executable, "-m", "colplug"]
FEATURES: dict[str, dict[str, Any]] = {
    "search": {},
    "filter": {"filter": {"shard": {"$lt": 300}}},
    "maxsim": {"mode": "maxsim"},
    "per source": {"per_source": 1},
    "text": {"mode": "text"},
    "highlights": {"highlights": True},
    "MMR": {"mode": "mmr"},
}
FOR_AGENTS = "search", "filter", "maxsim", "text"


def searches(kb: Collection, feature: str, room: int) -> dict[str, Callable[[str], Any]]:
    """One feature through each interface. `room` is the tool's budget in characters."""
    options = FEATURES[feature]
    store = ColplugVectorStore(collection=kb)
    theirs = {"filters" if key == "filter" else key: value for key, value in options.items()}
    core = searcher(kb, K, **options)
    chain = options
    tool = SearchTool(kb, k=K, max_characters=room)
    if feature == "MMR":
        core = functools.partial(kb.search_mmr, k=K)
        chain = {"search_type": "mmr"}
        theirs["vector_store_kwargs"] = {"mmr_prefetch_k": 20}
    systems = {
        "core": core,
        "LangChain": store.as_retriever(k=K, **chain).invoke,
        "LlamaIndex": ColplugRetriever(collection=kb, similarity_top_k=K, **theirs).retrieve,
    }
    if feature in FOR_AGENTS:
        systems["tool"] = lambda text: tool.run({"query": text, **options})
    return systems


def added(kb: Collection, questions: list[str]) -> None:
    """What highlights, MMR and excerpts add, as the median of each question's difference.

    Nothing keeps a hit's tokens from one search to the next, so each hit is as new.
    """
    cutting = SearchTool(kb, k=K, max_characters=TOOL_ROOM)
    whole = SearchTool(kb, k=K, max_characters=AMPLE_ROOM)
    systems = {
        "search": searcher(kb, K),
        "highlights": searcher(kb, K, highlights=True),
        "MMR": functools.partial(kb.search_mmr, k=K),
        "whole": lambda text: whole.run({"query": text}),
        "excerpts": lambda text: cutting.run({"query": text}),
    }
    times = {name: np.array(result.times) for name, result in race(systems, questions).items()}
    bases = {"highlights": "search", "MMR": "search", "excerpts": "whole"}
    extra = {name: float(np.median(times[name] - times[base])) for name, base in bases.items()}
    report("added to a search, ms", **extra)


def writes(kb: Collection, text: str) -> dict[str, Callable[[int], Any]]:
    """One add and one delete. The table has the text's vectors, so nothing is encoded."""
    chain = ColplugVectorStore(collection=kb)
    llama = LlamaStore(collection=kb)
    return {
        "core": lambda _: kb.delete(kb.add([text])),
        "LangChain": lambda _: chain.delete(chain.add_texts([text])),
        "LlamaIndex": lambda _: llama.delete_nodes(llama.add([TextNode(text=text)])),
    }


async def over_mcp(uri: str, questions: list[str], patience: float, room: int) -> None:
    arguments = [*COMMAND[1:], "mcp", uri, "-k", str(K), f"--max-characters={room}"]
    server = mcp.StdioServerParameters(command=COMMAND[0], args=arguments, env=dict(os.environ))
    async with mcp.Client(server) as client:

        async def median(options: dict[str, Any]) -> float:
            times = []
            for text in questions:
                start = time.perf_counter()
                assert not (await client.call_tool("search", {"query": text, **options})).is_error
                times.append(1e3 * (time.perf_counter() - start))
            return float(np.median(times))

        await median({})
        await asyncio.sleep(patience)  # It fills its cache.
        report("MCP, median ms", **{name: await median(FEATURES[name]) for name in FOR_AGENTS})


def commands(uri: str, question: str) -> None:
    def seconds(*arguments: str) -> float:
        def start(_: int) -> None:
            subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)

        return run(start, range(3)).median / 1e3

    figures = {"help": seconds("--help"), "info": seconds("info", uri)}
    for name in FOR_AGENTS:
        flags = [
            f"--{key}={value if key == 'mode' else json.dumps(value)}"
            for key, value in FEATURES[name].items()
        ]
        figures[name] = seconds("search", uri, question, "-k", str(K), *flags)
    report("command line, seconds", **figures)


def measure(kb: Collection, questions: list[str], simulated: bool) -> None:
    room = AMPLE_ROOM if simulated else TOOL_ROOM
    start = time.perf_counter()
    warm(kb, kb.encoder.encode_queries(questions))
    warming = time.perf_counter() - start
    if not simulated:
        added(kb, questions)
    for feature in FEATURES:
        if simulated and feature == "highlights":
            continue
        runs = race(searches(kb, feature, room), questions)
        report(f"{feature}, median ms", **{name: result.median for name, result in runs.items()})
    kept = kb.add([questions[0]])
    runs = race(writes(kb, questions[0]), range(50))
    report("add and delete, median ms", **{name: result.median for name, result in runs.items()})
    kb.delete(kept)
    kb.close()
    asyncio.run(over_mcp(str(kb.uri), questions, 1.5 * warming, room))
    commands(str(kb.uri), questions[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--uri", type=Path)
    options = parser.parse_args()
    report_machine()
    with tempfile.TemporaryDirectory() as scratch:
        kb = Collection(options.uri or scratch, create=not options.uri)
        if not options.uri:
            corpus = load(options.folder, first=1)
            shards = [{"shard": i % 1_000, "source": i // 5} for i in range(len(corpus.ids))]
            kb.add(corpus.texts, ids=corpus.ids, vectors=corpus.passages, metadatas=shards)
        questions = read_beir(options.folder, sample=QUESTIONS).queries.values()
        measure(kb, list(questions), simulated=bool(options.uri))


if __name__ == "__main__":
    main()
