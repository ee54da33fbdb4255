"""The encoder against other runtimes: python -m benchmarks.encoding FOLDER [PART ...]

query     one query, with each system's cosine to float32
threads   queries a second when many threads ask at once, with and without helping cores
passages  passages a second, with each system's cosine to float32
pipeline  from a question to ten documents, against each runtime with tachiom
gpu       float16 against float32, and speed against the peer's best precision and batch size

The first four use ColBERTv2 on the CPU, and run by default. `gpu` takes --models.
"""

import argparse
import collections
import functools
import itertools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.corpus import load
from benchmarks.measure import race, report, report_machine, searcher, timed, warm
from benchmarks.runtimes import runtimes
from colplug import Collection, Encoder
from colplug.encoding.checkpoint import DEFAULT_MODEL
from colplug.encoding.gate import centred_cosines
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.evaluation.beir import read_beir
from colplug.utils.arrays import TokenVectors
from colplug.utils.cores import cores

QUERIES = 100
WARM_UP_QUERIES = 10
CPU_PASSAGES = 64
WARM_UP_PASSAGES = 4
GPU_PASSAGES = 2_000
GPU_BATCH_SIZES = (32, 64, 128, 256, 512)
GPU_PRECISIONS = ("float32", "float16", "bfloat16")
RUNS = 3  # The best one counts.


class Peer:
    """A model in sentence-transformers, giving token vectors as NumPy arrays, as colplug does."""

    def __init__(self, encoder: Encoder, device: str = "cpu", precision: str = "float32") -> None:
        from sentence_transformers import MultiVectorEncoder, SentenceTransformer

        options = {"device": device, "model_kwargs": {"dtype": precision}}
        if encoder.is_embedding_model:
            self._model: Any = SentenceTransformer(encoder.settings.model, **options)
        else:
            # It is set to read the same tokens: by default it cuts passages at 180, queries at 32.
            self._model = MultiVectorEncoder(encoder.settings.model, **options)
            self._model[0].document_length = DEFAULT_WINDOW
            self._model[0].query_expansion = self._model[0].query_expansion | {"strategy": "min"}

    def encode_query(self, text: str) -> TokenVectors:
        [vectors] = self._model.encode_query([text], output_value="token_embeddings")
        return vectors.float().cpu().numpy()

    def encode_documents(self, texts: list[str], batch_size: int = 32) -> list[TokenVectors]:
        tensors = self._model.encode_document(
            texts, batch_size=batch_size, output_value="token_embeddings"
        )
        return [vectors.float().cpu().numpy() for vectors in tensors]


class OneCore:
    """colplug's own encoder, with no other core to help."""

    def __init__(self) -> None:
        self._encoder = Encoder(device="cpu", threads=1)

    def encode_query(self, text: str) -> TokenVectors:
        return self._encoder.encode_queries([text])[0]


def questions_and_passages(folder: Path, encoder: Encoder, count: int) -> tuple[list[str], ...]:
    """Distinct questions, and passages from all over the corpus that the peer does not cut."""
    data = read_beir(folder, sample=QUERIES + WARM_UP_QUERIES)
    texts = list(data.passages.values())
    candidates = texts[:: max(1, len(texts) // (2 * count))]
    passages = [text for text in candidates if len(encoder.document_windows(text)) == 1]
    return list(dict.fromkeys(data.queries.values())), passages[:count]


def race_queries(ours: Encoder, others: dict[str, Any], questions: list[str]) -> None:
    """Report the median time for one query, which no system has seen before."""
    systems = {"colplug": lambda text: ours.encode_queries([text])[0]}
    systems |= {name: peer.encode_query for name, peer in others.items()}
    race(systems, questions[:WARM_UP_QUERIES])
    runs = race(systems, questions[WARM_UP_QUERIES:])
    exact = Encoder(ours.settings.model, precision="float32")
    reference = exact.encode_queries(questions[WARM_UP_QUERIES:])
    for name, result in runs.items():
        report(
            f"one query, {name}",
            ms=result.median,
            p95=result.percentile(95),
            colplug_is_faster_by=result.median / runs["colplug"].median,
            **cosines(result.found, reference),
        )


def cosines(fast: list[TokenVectors], exact: list[TokenVectors]) -> dict[str, str]:
    """How close some vectors are to their float32 versions."""
    ours, reference = (np.concatenate(vectors) for vectors in (fast, exact))
    ours, reference = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in (ours, reference))
    plain = float(np.einsum("ij,ij->i", ours, reference).mean())
    centred = centred_cosines({"all": ours}, {"all": reference})["all"]
    return {"cosine": f"{plain:.4f}", "centred_cosine": f"{centred:.4f}"}


def query(folder: Path) -> None:
    ours = Encoder(device="cpu")
    questions, _ = questions_and_passages(folder, ours, 1)
    others = {"colplug on one core": OneCore(), "sentence-transformers": Peer(ours)}
    race_queries(ours, others | dict(runtimes("query")), questions)


def threads(folder: Path) -> None:
    questions, _ = questions_and_passages(folder, Encoder(), 1)
    others = dict(runtimes("queries"))

    def a_second(encode: Callable[[str], object], callers: int) -> float:
        with ThreadPoolExecutor(callers) as pool:
            return len(questions) / timed(lambda: list(pool.map(encode, questions)))[1]

    for callers in (cores(), 4 * cores()):
        speeds = collections.defaultdict(list)
        for _ in range(RUNS):
            ours = Encoder(device="cpu")  # A new one remembers no query.
            systems = {"colplug": lambda text, ours=ours: ours.encode_queries([text])}
            peers_now = others | {"colplug with no helping cores": OneCore()}
            systems |= {name: peer.encode_query for name, peer in peers_now.items()}
            for name, encode in systems.items():
                speeds[name].append(a_second(encode, callers))
        for name, found in speeds.items():
            report(f"{callers} threads, {name}", queries_a_second=max(found))


def passages(folder: Path) -> None:
    """colplug is timed again before each peer, so that a slow spell hits both."""
    ours = Encoder(device="cpu")
    _, texts = questions_and_passages(folder, ours, CPU_PASSAGES)
    reference = Encoder(device="cpu", precision="float32").encode_documents(texts)
    report("passages, colplug", **cosines(ours.encode_documents(texts), reference))
    torch_peer = Peer(ours)
    others = itertools.chain(
        ((name, peer.encode_documents) for name, peer in runtimes("passages")),
        [("sentence-transformers", functools.partial(torch_peer.encode_documents, batch_size=4))],
    )
    for name, encode in others:
        encode(texts[:WARM_UP_PASSAGES])
        _, our_seconds = timed(lambda: ours.encode_documents(texts))
        vectors, seconds = timed(functools.partial(encode, texts))
        report(
            f"passages, {name}",
            a_second=len(texts) / seconds,
            colplug_a_second=len(texts) / our_seconds,
            colplug_is_faster_by=seconds / our_seconds,
            # sentence-transformers is the float32 reference, and keeps unknown tokens' vectors too.
            **({} if name == "sentence-transformers" else cosines(vectors, reference)),
        )


def pipeline(folder: Path) -> None:
    from llama_index.retrievers.colplug import ColplugRetriever

    from langchain_colplug import ColplugVectorStore

    corpus = load(folder)
    questions = list(dict.fromkeys(corpus.data.queries.values()))
    questions = questions[:: max(1, len(questions) // QUERIES)]
    search = peers.tachiom(corpus).searcher()
    systems = {
        f"{name} and tachiom": lambda text, runtime=runtime: search(runtime.encode_query(text))
        for name, runtime in runtimes("query")
    }
    rivals = list(systems)
    with tempfile.TemporaryDirectory() as table, Collection(table) as kb:
        kb.add(corpus.texts, ids=corpus.ids, vectors=corpus.passages)

        def opened() -> Collection:
            """Each has an encoder of its own, so none finds a query that another has encoded."""
            return warm(Collection(table), corpus.queries)

        systems |= {
            "core": searcher(opened()),
            "LangChain": ColplugVectorStore(collection=opened()).as_retriever(k=10).invoke,
            "LlamaIndex": ColplugRetriever(collection=opened(), similarity_top_k=10).retrieve,
        }
        race(systems, questions[:WARM_UP_QUERIES])
        runs = race(systems, questions[WARM_UP_QUERIES:])
    fastest_rival = min(runs[name].median for name in rivals)
    for name, result in runs.items():
        ratio = fastest_rival / result.median
        report(f"question to documents, {name}", ms=result.median, faster_by=ratio)


def gpu(folder: Path, model: str) -> None:
    ours = Encoder(model)
    if ours.device == "cpu":
        raise SystemExit("There is no GPU.")
    questions, passages = questions_and_passages(folder, ours, GPU_PASSAGES)
    report(model, device=ours.device, precision=ours.precision, passages=len(passages))
    exact = Encoder(model, precision="float32")
    report("passages", **cosines(ours.encode_documents(passages), exact.encode_documents(passages)))

    others = {f"peer in {name}": Peer(ours, ours.device, name) for name in GPU_PRECISIONS}
    race_queries(ours, others, questions)

    def passages_a_second(encode: Any, *arguments: int) -> float:
        seconds = min(timed(lambda: encode(passages, *arguments))[1] for _ in range(RUNS))
        return len(passages) / seconds

    our_speed = passages_a_second(ours.encode_documents)
    report("passages, colplug", a_second=our_speed)
    for (name, peer), size in itertools.product(others.items(), GPU_BATCH_SIZES):
        peer_speed = passages_a_second(peer.encode_documents, size)
        report(
            f"passages, {name}, in batches of {size}",
            a_second=peer_speed,
            colplug_is_faster_by=our_speed / peer_speed,
        )


def main() -> None:
    cpu_parts = {part.__name__: part for part in (query, threads, passages, pipeline)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(cpu_parts))
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL, "fast"])
    options = parser.parse_args()
    report_machine()
    for part in options.parts:
        if part == "gpu":
            for model in options.models:
                gpu(options.folder, model)
        else:
            cpu_parts[part](options.folder)


if __name__ == "__main__":
    main()
