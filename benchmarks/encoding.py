"""The encoder against sentence-transformers: python -m benchmarks.encoding FOLDER [PART ...]

speed     one query, passages a second, and a new process's first answer and memory
quality   cosine and nDCG@10 against float32
pipeline  from text to searchable, and from question to documents, against that encoder and tachiom
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.corpus import load, token_ids
from benchmarks.measure import chosen_parts, race, report, run, searcher, timed, warm
from colplug import Collection, Encoder
from colplug.encoding.checkpoint import DEFAULT_MODEL
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.evaluation.beir import read_beir

PASSAGES = 128
_MEMORY = "print(open('/proc/self/status').read().split('VmRSS:')[1].split()[0])"
_OURS = (
    "from colplug import Collection; kb = Collection({folder!r});"
    "[kb.search(f'why is the sky blue {{i}}') for i in range({queries})]"
)
_THEIRS = (
    "from sentence_transformers import MultiVectorEncoder as M;"
    "m = M({model!r}, local_files_only=True);"
    "[m.encode_query(f'why is the sky blue {{i}}') for i in range({queries})]"
)


def reference() -> Any:
    """The peer, set to read the same tokens: by default it cuts passages at 180, queries at 32."""
    from sentence_transformers import MultiVectorEncoder

    model = MultiVectorEncoder(DEFAULT_MODEL, device="cpu")
    model[0].document_length = DEFAULT_WINDOW
    model[0].query_expansion = model[0].query_expansion | {"strategy": "min"}
    return model


def arrays(tensors: Any) -> list[Any]:
    return [np.asarray(tensor, np.float32) for tensor in tensors]


def speed(folder: Path) -> None:
    data, ours, theirs = read_beir(folder, sample=210), Encoder(), reference()
    questions, texts = list(dict.fromkeys(data.queries.values())), list(data.passages.values())
    systems = {"colplug": lambda text: ours.encode_queries([text]), "peer": theirs.encode_query}
    race(systems, questions[-10:])
    mine, peer = (result.median for result in race(systems, questions[:-10]).values())
    report("one query", colplug_ms=mine, peer_ms=peer, faster_by=peer / mine)

    spread = texts[:: len(texts) // (2 * PASSAGES)]
    some = [text for text in spread if len(theirs.tokenizer(text).input_ids) < DEFAULT_WINDOW][
        :PASSAGES
    ]
    vectors, seconds = timed(lambda: ours.encode_documents(some))
    report("passages, colplug", a_second=len(some) / seconds, vectors=sum(map(len, vectors)))
    for size in (32, 1, 4, 8):  # The first is its default.
        vectors, peer = timed(lambda size=size: theirs.encode_document(some, batch_size=size))
        figures = {"a_second": len(some) / peer, "vectors": sum(map(len, vectors))}
        report(
            f"passages, peer in batches of {size}", **figures, colplug_is_faster_by=peer / seconds
        )

    with tempfile.TemporaryDirectory() as table:
        corpus = load(folder)
        with Collection(table) as kb:
            kb.add(corpus.texts, vectors=corpus.passages)
        for name, code in (("colplug", _OURS), ("peer", _THEIRS)):
            first, serving = (
                code.format(folder=table, model=DEFAULT_MODEL, queries=n) for n in (1, 50)
            )
            seconds = run(megabytes_after, [first] * 3).median / 1e3
            report(
                f"new process, {name}",
                first_answer_seconds=seconds,
                serving_MB=megabytes_after(serving),
            )


def megabytes_after(code: str) -> float:
    command = [sys.executable, "-c", f"{code}; {_MEMORY}"]
    return int(subprocess.check_output(command, stderr=subprocess.DEVNULL)) * 1.024e-3


def quality(folder: Path) -> None:
    exact, fast = load(folder), load(folder, "auto")
    for kind in ("queries", "passages"):
        a, b = (np.concatenate(getattr(corpus, kind)) for corpus in (exact, fast))
        report(kind, mean_cosine=float(np.einsum("ij,ij->i", a, b).mean()))
    for name, corpus in (("float32", exact), (Encoder().precision, fast)):
        (kb := Collection()).add(corpus.texts, ids=corpus.ids, vectors=corpus.passages)
        found = run(searcher(kb), corpus.queries).found
        report(f"nDCG@10, {name}", exhaustive=corpus.ndcg(corpus.truth), search=corpus.ndcg(found))


def pipeline(folder: Path) -> None:
    from llama_index.retrievers.colplug import ColplugRetriever

    from langchain_colplug import ColplugVectorStore

    data, theirs = read_beir(folder, sample=200), reference()
    ids, texts = list(data.passages), list(data.passages.values())
    tokens = token_ids(texts)
    with tempfile.TemporaryDirectory() as table, Collection(table) as kb:
        mine = timed(lambda: kb.add(texts, ids=ids))[1]
        vectors, encoding = timed(lambda: arrays(theirs.encode_document(texts)))
        tokens = [each[: len(cut)] for each, cut in zip(tokens, vectors, strict=True)]
        index, building = timed(lambda: peers.Tachiom(ids, vectors, tokens))
        figures = {"colplug_seconds": mine, "peer_encoding": encoding, "peer_building": building}
        report("from text to searchable", **figures, faster_by=(encoding + building) / mine)

        warm(kb, vectors)
        search = index.searcher()
        # Each has an encoder of its own, so that none finds a query that another has encoded.
        one, two, three = (warm(Collection(table), vectors) for _ in range(3))
        systems = {
            "peer": lambda text: search(np.asarray(theirs.encode_query(text), np.float32)),
            "core": searcher(one),
            "LangChain": ColplugVectorStore(collection=two).as_retriever(k=10).invoke,
            "LlamaIndex": ColplugRetriever(collection=three, similarity_top_k=10).retrieve,
        }
        runs = race(systems, list(dict.fromkeys(data.queries.values())))
        for name, result in runs.items():
            report(
                f"question to documents, {name}",
                ms=result.median,
                faster_by=runs["peer"].median / result.median,
            )


def main() -> None:
    folder, parts = chosen_parts(__doc__, speed, quality, pipeline)
    for part in parts:
        part(folder)


if __name__ == "__main__":
    main()
