"""`model="fast"` against the stack that users would leave: python -m benchmarks.stack FOLDER

That stack is all-MiniLM-L6-v2 under sentence-transformers, in Chroma, joined with BM25 by
LangChain's EnsembleRetriever. It needs langchain-chroma, langchain-huggingface and bm25s.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import bm25s
import Stemmer
from chromadb.config import Settings
from langchain_chroma import Chroma
from langchain_classic.retrievers import EnsembleRetriever
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_huggingface import HuggingFaceEmbeddings

from benchmarks.measure import race, report, report_machine, timed
from colplug.evaluation.beir import read_beir
from langchain_colplug import ColplugVectorStore

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
K = 10
QUESTIONS = 500
WARM_UP = 30
BATCH_SIZES = (4, 8, 16, 32, 64)
TUNING_PASSAGES = 200
CHROMA_BATCH = 5_000  # Chroma refuses much more in one call.


class Bm25Retriever(BaseRetriever):
    """BM25 by bm25s, which is far quicker than the rank_bm25 of LangChain's own retriever."""

    documents: list[Document]
    index: Any
    stemmer: Any

    @classmethod
    def of(cls, texts: list[str]) -> Bm25Retriever:
        stemmer = Stemmer.Stemmer("english")
        index = bm25s.BM25()
        index.index(
            bm25s.tokenize(texts, stemmer=stemmer, show_progress=False), show_progress=False
        )
        return cls(documents=list(map(Document, texts)), index=index, stemmer=stemmer)

    def _get_relevant_documents(self, query: str, **_: Any) -> list[Document]:
        words = bm25s.tokenize(query, stemmer=self.stemmer, return_ids=False, show_progress=False)
        [best], _ = self.index.retrieve(words, k=K, show_progress=False)
        return [self.documents[i] for i in best]


def quickest_embeddings(texts: list[str]) -> HuggingFaceEmbeddings:
    """The peer's model, at the batch size that encodes a sample soonest."""
    embeddings = HuggingFaceEmbeddings(model_name=MODEL)
    sample = texts[:: 1 + len(texts) // TUNING_PASSAGES]
    embeddings.embed_documents(sample[:WARM_UP])
    seconds = {}
    for size in BATCH_SIZES:
        embeddings.encode_kwargs = {"batch_size": size}
        seconds[size] = timed(lambda: embeddings.embed_documents(sample))[1]
    embeddings.encode_kwargs = {"batch_size": min(seconds, key=seconds.__getitem__)}
    report("the peer's quickest setting", **embeddings.encode_kwargs)
    return embeddings


def chroma_store(texts: list[str], embeddings: HuggingFaceEmbeddings, folder: Path) -> Chroma:
    private = Settings(anonymized_telemetry=False, is_persistent=True)
    store = Chroma("passages", embeddings, str(folder), client_settings=private)
    for first in range(0, len(texts), CHROMA_BATCH):
        store.add_texts(texts[first : first + CHROMA_BATCH])
    store.similarity_search("is it ready")
    return store


def colplug_store(texts: list[str], model: str | None, folder: Path) -> ColplugVectorStore:
    store = ColplugVectorStore.from_texts(texts, uri=folder, model=model)
    store.similarity_search("is it ready")
    return store


def compare(texts: list[str], questions: list[str], folder: Path) -> None:
    embeddings = quickest_embeddings(texts)
    for model in ("fast", None):  # Loading models and kernels is left out, as it is for the peer.
        colplug_store([f"{text} " for text in texts[:500]], model, folder / f"warm-{model}")
    chroma, chroma_seconds = timed(lambda: chroma_store(texts, embeddings, folder / "chroma"))
    fast, fast_seconds = timed(lambda: colplug_store(texts, "fast", folder / "fast"))
    default, default_seconds = timed(lambda: colplug_store(texts, None, folder / "default"))
    report(
        f"{len(texts)} passages from text to searchable, seconds",
        fast=fast_seconds,
        default=default_seconds,
        Chroma=chroma_seconds,
        fast_over_default=default_seconds / fast_seconds,
        fast_over_Chroma=chroma_seconds / fast_seconds,
    )

    dense = chroma.as_retriever(search_kwargs={"k": K})
    systems = {
        "fast": fast.as_retriever(k=K).invoke,
        "default": default.as_retriever(k=K).invoke,
        "Chroma": dense.invoke,
        "ensemble": EnsembleRetriever(retrievers=[dense, Bm25Retriever.of(texts)]).invoke,
    }
    for store in (fast, default):
        store.collection.close()  # Tidying up must not run beside the race.
        store.collection.warm()
    race(systems, questions[:WARM_UP])
    medians = {name: run.median for name, run in race(systems, questions[WARM_UP:]).items()}
    ratio = medians["ensemble"] / medians["fast"]
    report("question to ten documents, median ms", **medians, fast_over_ensemble=ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    data = read_beir(parser.parse_args().folder, sample=QUESTIONS + WARM_UP)
    report_machine()
    questions = list(dict.fromkeys(data.queries.values()))  # colplug would remember a repeat.
    with tempfile.TemporaryDirectory() as folder:
        compare(list(data.passages.values()), questions, Path(folder))


if __name__ == "__main__":
    main()
