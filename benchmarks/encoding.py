"""The encoder against sentence-transformers: python -m benchmarks.encoding FOLDER [PART ...]

speed     one query, passages a second, and a new process's first answer and memory
quality   the cosine to float32
pipeline  from text to searchable, and from question to documents, against that encoder and tachiom
gpu       float16 against float32, and speed against the peer's best precision and batch size

The first three use ColBERTv2 on the CPU, and run by default. `gpu` takes --models.
"""

import argparse
import functools
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.corpus import load, token_ids
from benchmarks.measure import race, report, report_machine, run, searcher, timed, warm
from colplug import Collection, Encoder
from colplug.encoding.checkpoint import DEFAULT_MODEL
from colplug.encoding.gate import centred_cosines
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.evaluation.beir import read_beir
from colplug.utils.arrays import TokenVectors

QUERIES = 100
WARM_UP_QUERIES = 10
CPU_PASSAGES = 64
COSINE_TEXTS = 50
CPU_BATCH_SIZES = (32, 1, 4, 8)  # The first is the peer's default.
GPU_PASSAGES = 2_000
GPU_BATCH_SIZES = (32, 64, 128, 256, 512)
GPU_PRECISIONS = ("float32", "float16", "bfloat16")
GPU_RUNS = 3  # The best one counts.

_PRINT_KIBIBYTES = "print(open('/proc/self/status').read().split('VmRSS:')[1].split()[0])"
_OUR_PROGRAM = (
    "from colplug import Collection; kb = Collection({folder!r});"
    "[kb.search(f'why is the sky blue {{i}}') for i in range({queries})]"
)
_PEER_PROGRAM = (
    "from sentence_transformers import MultiVectorEncoder as M;"
    "m = M({model!r}, local_files_only=True);"
    "[m.encode_query(f'why is the sky blue {{i}}') for i in range({queries})]"
)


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


def questions_and_passages(folder: Path, encoder: Encoder, count: int) -> tuple[list[str], ...]:
    """Distinct questions, and passages from all over the corpus that the peer does not cut."""
    data = read_beir(folder, sample=QUERIES + WARM_UP_QUERIES)
    texts = list(data.passages.values())
    candidates = texts[:: max(1, len(texts) // (2 * count))]
    passages = [text for text in candidates if len(encoder.document_windows(text)) == 1]
    return list(dict.fromkeys(data.queries.values())), passages[:count]


def race_queries(ours: Encoder, others: dict[str, Peer], questions: list[str]) -> None:
    """Report the median time for one query, which no system has seen before."""
    systems = {"colplug": lambda text: ours.encode_queries([text])}
    systems |= {name: peer.encode_query for name, peer in others.items()}
    race(systems, questions[:WARM_UP_QUERIES])
    runs = race(systems, questions[WARM_UP_QUERIES:])
    for name, result in runs.items():
        ratio = result.median / runs["colplug"].median
        report(f"one query, {name}", ms=result.median, colplug_is_faster_by=ratio)


def speed(folder: Path) -> None:
    ours = Encoder(device="cpu")
    peer = Peer(ours)
    questions, passages = questions_and_passages(folder, ours, CPU_PASSAGES)
    race_queries(ours, {"peer": peer}, questions)

    vectors, our_seconds = timed(lambda: ours.encode_documents(passages))
    report(
        "passages, colplug", a_second=len(passages) / our_seconds, vectors=sum(map(len, vectors))
    )
    for size in CPU_BATCH_SIZES:
        vectors, seconds = timed(functools.partial(peer.encode_documents, passages, size))
        report(
            f"passages, peer in batches of {size}",
            a_second=len(passages) / seconds,
            vectors=sum(map(len, vectors)),
            colplug_is_faster_by=seconds / our_seconds,
        )

    with tempfile.TemporaryDirectory() as table:
        corpus = load(folder)
        with Collection(table) as kb:
            kb.add(corpus.texts, vectors=corpus.passages)
        for name, program in (("colplug", _OUR_PROGRAM), ("peer", _PEER_PROGRAM)):
            one_answer = program.format(folder=table, model=DEFAULT_MODEL, queries=1)
            serving = program.format(folder=table, model=DEFAULT_MODEL, queries=50)
            report(
                f"new process, {name}",
                first_answer_seconds=run(megabytes_after, [one_answer] * 3).median / 1e3,
                serving_MB=megabytes_after(serving),
            )


def megabytes_after(program: str) -> float:
    """Run a program in a new process, and give the memory that it holds at its end."""
    command = [sys.executable, "-c", f"{program}; {_PRINT_KIBIBYTES}"]
    return int(subprocess.check_output(command, stderr=subprocess.DEVNULL)) * 1024 / 1e6


def quality(folder: Path) -> None:
    fast = Encoder(device="cpu")
    exact = Encoder(device="cpu", precision="float32")
    questions, passages = questions_and_passages(folder, fast, COSINE_TEXTS)
    questions = questions[:COSINE_TEXTS]
    report_cosines("queries", fast.encode_queries(questions), exact.encode_queries(questions))
    report_cosines("passages", fast.encode_documents(passages), exact.encode_documents(passages))


def report_cosines(label: str, fast: list[TokenVectors], exact: list[TokenVectors]) -> None:
    """Report how close some unit vectors are to their float32 versions."""
    ours = np.concatenate(fast)
    reference = np.concatenate(exact)
    plain = float(np.einsum("ij,ij->i", ours, reference).mean())
    centred = centred_cosines({label: ours}, {label: reference})[label]
    report(label, mean_cosine=f"{plain:.6f}", centred_cosine=f"{centred:.6f}")


def pipeline(folder: Path) -> None:
    from llama_index.retrievers.colplug import ColplugRetriever

    from langchain_colplug import ColplugVectorStore

    data = read_beir(folder, sample=QUERIES)
    peer = Peer(Encoder())
    ids = list(data.passages)
    texts = list(data.passages.values())
    with tempfile.TemporaryDirectory() as table, Collection(table) as kb:
        _, our_seconds = timed(lambda: kb.add(texts, ids=ids))
        vectors, encoding = timed(lambda: peer.encode_documents(texts))
        tokens = [each[: len(cut)] for each, cut in zip(token_ids(texts), vectors, strict=True)]
        index = peers.ProcessIndex("Tachiom", ids, vectors, tokens)
        building = index.build_seconds
        report(
            "from text to searchable",
            colplug_seconds=our_seconds,
            peer_encoding=encoding,
            peer_building=building,
            faster_by=(encoding + building) / our_seconds,
        )

        def opened() -> Collection:
            """Each has an encoder of its own, so none finds a query that another has encoded."""
            return warm(Collection(table), vectors)

        search = index.searcher()
        systems = {
            "peer": lambda text: search(peer.encode_query(text)),
            "core": searcher(opened()),
            "LangChain": ColplugVectorStore(collection=opened()).as_retriever(k=10).invoke,
            "LlamaIndex": ColplugRetriever(collection=opened(), similarity_top_k=10).retrieve,
        }
        runs = race(systems, list(dict.fromkeys(data.queries.values())))
        for name, result in runs.items():
            ratio = runs["peer"].median / result.median
            report(f"question to documents, {name}", ms=result.median, faster_by=ratio)


def gpu(folder: Path, model: str) -> None:
    ours = Encoder(model)
    if ours.device == "cpu":
        raise SystemExit("There is no GPU.")
    questions, passages = questions_and_passages(folder, ours, GPU_PASSAGES)
    report(model, device=ours.device, precision=ours.precision, passages=len(passages))
    exact = Encoder(model, precision="float32")
    report_cosines("passages", ours.encode_documents(passages), exact.encode_documents(passages))

    others = {f"peer in {name}": Peer(ours, ours.device, name) for name in GPU_PRECISIONS}
    race_queries(ours, others, questions)

    def passages_a_second(encode: Any, *arguments: int) -> float:
        seconds = min(timed(lambda: encode(passages, *arguments))[1] for _ in range(GPU_RUNS))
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
    cpu_parts = {"speed": speed, "quality": quality, "pipeline": pipeline}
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
