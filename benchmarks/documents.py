"""Indexing real files: python -m benchmarks.documents FOLDER [answers] [reading] [unchanged]

FOLDER holds `files/`, and `questions.jsonl` with lines such as
    {"question": "...", "file": "a.pdf", "answers": ["one wording", "another"], "page": 3}
where a text file has "line" in place of "page", and a format with no such numbers has neither.

answers    How often the top 4 hold the answer, for `add_files` and for LangChain's stock loaders
           and splitter. It needs langchain-community, pypdf, docx2txt and jq.
reading    The share of indexing time that goes into reading and splitting.
unchanged  The time to check a folder of 10,000 files of which none has changed.
"""

import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import chosen_parts, report, timed
from benchmarks.vector_cache import CachingEncoder
from colplug import Collection, Hit, Passage
from colplug.encoding.encoder import DEFAULT_MODEL

MODELS = (DEFAULT_MODEL, "fast")
TOP = 4
UNCHANGED_FILES = 10_000
EACH_OBJECT = 'if type == "array" then .[] else .[][] end'  # In jq: of an array, bare or wrapped.


def stock_loader(path: Path) -> Any:
    """LangChain's loader for a file. Its others need `unstructured`, which sends telemetry."""
    from langchain_community import document_loaders as loaders

    match path.suffix:
        case ".pdf":
            return loaders.PyPDFLoader(path)
        case ".html":
            return loaders.BSHTMLLoader(path, open_encoding="utf-8")
        case ".docx":
            return loaders.Docx2txtLoader(path)
        case ".csv":
            return loaders.CSVLoader(path)
        case ".tsv":
            return loaders.CSVLoader(path, csv_args={"delimiter": "\t"})
        case ".json":
            return loaders.JSONLoader(path, jq_schema=EACH_OBJECT, text_content=False)
        case ".ipynb":
            return loaders.NotebookLoader(path, include_outputs=True, max_output_length=2_000)
        case ".epub" | ".pptx" | ".xlsx":
            return None
    return loaders.TextLoader(path, encoding="utf-8")


def add_with_langchain(kb: Collection, files: Path) -> None:
    """With the tutorials' splitter. Its offsets and rows are turned into lines, to its credit."""
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    splitter = RecursiveCharacterTextSplitter(
        chunk_size=1_000, chunk_overlap=200, add_start_index=True
    )
    passages = []
    for path in sorted(files.iterdir()):
        loader = stock_loader(path)
        for document in loader.load() if loader else []:
            for part in splitter.split_documents([document]):
                given = part.metadata
                above = document.page_content.count("\n", 0, given["start_index"])
                metadata = {
                    "source": str(path),
                    "page": given.get("page", 0) + 1,
                    "line": given["row"] + 2 if "row" in given else above + 1,
                }
                passages.append(Passage(text=part.page_content, metadata=metadata))
    kb.add_passages(passages)


def letters(text: str) -> str:
    """Readers differ in their spaces and punctuation, which must not decide."""
    return re.sub(r"[\W_]", "", text).lower()


def is_answer(hit: Hit, question: dict[str, Any]) -> bool:
    if Path(hit.metadata["source"]).name != question["file"]:
        return False
    if "page" in question and hit.metadata.get("page") != question["page"]:
        return False
    first_line = hit.metadata.get("line", 0)
    if "line" in question and not 0 <= question["line"] - first_line <= hit.text.count("\n"):
        return False
    return any(letters(answer) in letters(hit.text) for answer in question["answers"])


def answers(folder: Path) -> None:
    lines = (folder / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    questions = list(map(json.loads, lines))
    readable = [stock_loader(folder / "files" / each["file"]) is not None for each in questions]
    for model in MODELS:
        for name, add in {
            "add_files": Collection.add_files,
            "LangChain": add_with_langchain,
        }.items():
            kb = Collection(model=CachingEncoder(model))
            add(kb, folder / "files")
            rankings = kb.search_many([each["question"] for each in questions], TOP)
            right = [
                any(is_answer(hit, question) for hit in hits)
                for question, hits in zip(questions, rankings, strict=True)
            ]
            shared = [found for found, both in zip(right, readable, strict=True) if both]
            report(
                f"{model}, {name}",
                passages=kb.count(),
                answered=f"{sum(right)} of {len(right)}",
                in_formats_that_both_read=f"{sum(shared)} of {len(shared)}",
                missed=[number for number, found in enumerate(right, 1) if not found],
            )


class Discarding:
    """A collection that keeps nothing, which leaves `add_files` only its reading and splitting."""

    is_scoped = False
    is_visual = False

    def sources(self) -> dict[str, Any]:
        return {}

    def get(self, ids: Any) -> list[Passage]:
        return []

    def add_passages(self, passages: Any) -> list[str]:
        return [passage.id for passage in passages]

    def replace(self, sources: Any) -> list[str]:
        return [key for _, passages in sources for key in self.add_passages(passages)]


def reading(folder: Path) -> None:
    """The readers' imports and the models' loading are timed apart."""
    files = folder / "files"
    _, cold = timed(lambda: Collection.add_files(Discarding(), files))
    _, seconds = timed(lambda: Collection.add_files(Discarding(), files))
    report("reading and splitting", seconds=seconds, with_imports=cold)
    for model in MODELS:
        with tempfile.TemporaryDirectory() as uri, Collection(uri, model=model) as kb:
            kb.add(["This loads the model and the kernels."])
            _, whole = timed(lambda kb=kb: kb.add_files(files))
            report(model, passages=kb.count() - 1, seconds=whole, share_of_reading=seconds / whole)


def unchanged(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "files")
        for number in range(UNCHANGED_FILES):
            path = files / str(number // 100) / f"{number}.md"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("Oil the chain every two weeks.", encoding="utf-8")
        time.sleep(2)  # Files that are newer than this are always read.
        with Collection(Path(scratch, "kb"), model="fast") as kb:
            kb.add_files(files)
        processor = time.process_time()
        done, seconds = timed(lambda: Collection(Path(scratch, "kb")).add_files(files))
        report(str(done), seconds=seconds, processor_seconds=time.process_time() - processor)


if __name__ == "__main__":
    chosen_folder, parts = chosen_parts(__doc__, answers, reading, unchanged)
    for part in parts:
        part(chosen_folder)
