"""The commands' arguments. Each command converts them, calls the library and prints."""

import atexit
import codecs
import gc
import importlib.metadata
import io
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from colplug.adapters import open_collection
from colplug.cli import output
from colplug.collection import Collection
from colplug.encoding.encoder import DEFAULT_MODEL, Encoder
from colplug.errors import CollectionNotFoundError, ColplugError, require_extra
from colplug.evaluation.beir import read_beir
from colplug.evaluation.comparison import Options, compare
from colplug.filters import parse_filter, with_spellings
from colplug.ingest import documents, sync
from colplug.ingest.text_files import CODE_PAGE
from colplug.passages import Mode
from colplug.settings import Storage
from colplug.tool import SearchTool

app = typer.Typer(
    help="ColBERT retrieval on a LanceDB table: index files, search them, and serve agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Uri = Annotated[str, Argument(help="The collection's folder, or an s3:// address.")]
Name = Annotated[str, Option(help="The table's name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
SearchMode = Annotated[Mode, Option(help="By meaning (maxsim), by BM25 (text), or by both.")]
Count = Annotated[int, Option("-k", "--k", min=1, help="How many passages.")]
Model = Annotated[str | None, Option(help="A late-interaction checkpoint's name or folder.")]
StorageKind = Annotated[Storage | None, Option(help="How a new table stores vectors.")]
PoolFactor = Annotated[float | None, Option(help="Store this many times fewer vectors.")]


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"colplug {importlib.metadata.version('colplug')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def index(
    uri: Uri,
    paths: Annotated[
        list[Path], Argument(readable=False, help="Folders; text, Markdown and JSON Lines files.")
    ],
    name: Name = "passages",
    model: Model = None,
    storage: StorageKind = None,
    pool_factor: PoolFactor = None,
    chunk_size: Annotated[int, Option(min=20, help="The most characters a passage.")] = 1_000,
    encoding: Annotated[str, Option(help="For files that are not Unicode.")] = CODE_PAGE,
    text_key: Annotated[str | None, Option(help="The key of a JSON record's text.")] = None,
    prune: Annotated[
        sync.Prune, Option(help="Forget deleted files: in the given folders, all, or none.")
    ] = "folders",
) -> None:
    """Add files to a collection. Run it again to take in what has changed."""
    try:
        reader = documents.Reader(chunk_size, codecs.lookup(encoding).name, text_key)
    except LookupError as error:
        raise typer.BadParameter(str(error), param_hint="--encoding") from None
    found = documents.find(paths)
    try:
        kb = Collection(
            uri, name, model=model, storage=storage, pool_factor=pool_factor, create=False
        )
    except CollectionNotFoundError:
        if not found.files:
            raise ValueError(" ".join(["There is no file to index.", *found.problems])) from None
        _ = Encoder(model or DEFAULT_MODEL).dimension  # A misspelt name must not be recorded.
        kb = Collection(uri, name, model=model, storage=storage, pool_factor=pool_factor)
    with kb:
        report = sync.index(kb, found, reader, prune)
        for problem in report.problems:
            output.note(f"Could not read {problem}", "red")
        output.say(
            f"Files: {report.indexed:,} indexed, {report.unchanged:,} unchanged, "
            f"{report.removed:,} removed, {len(report.problems):,} unreadable, "
            f"{len(found.others):,} of other formats. Passages: {kb.count():,}."
        )
    raise typer.Exit(1 if report.problems else 0)


@app.command()
def search(
    uri: Uri,
    query: Annotated[str, Argument(help="What to look for.")],
    k: Count = 4,
    mode: SearchMode = "maxsim",
    filter: Annotated[str | None, Option(help='JSON, such as {"year": {"$gte": 2020}}.')] = None,
    exact: Annotated[bool, Option("--exact", help="Score every passage.")] = False,
    explain: Annotated[bool, Option("--explain", help="Show each query word's match.")] = False,
    size: Annotated[int, Option(min=20, help="The most characters shown of a passage.")] = 500,
    name: Name = "passages",
    as_json: AsJson = False,
) -> None:
    """Print the best passages, with the words that answer the query highlighted."""
    query = _typed(query)
    tree = with_spellings(parse_filter(_json_object(filter, "--filter")))
    with Collection(uri, name, create=False) as kb:
        hits = kb.search(query, k, filter=tree, mode=mode, exact=exact, highlights=as_json)
        if as_json:
            reasons = [kb.explain(query, hit.id) if explain else None for hit in hits]
            output.show_json(list(map(output.hit_as_json, hits, reasons)))
            return
        for rank, hit in enumerate(hits, 1):
            output.show_hit(rank, hit, kb.explain(query, hit.id), size=size, words=explain)
        if not hits:
            output.note("No passage matches.")


@app.command()
def info(uri: Uri, name: Name = "passages", as_json: AsJson = False) -> None:
    """Print a collection's model, counts and sizes."""
    with Collection(uri, name, create=False) as kb:
        if as_json:
            output.show_json(kb.info().model_dump())
        else:
            output.show_info(kb.info())


@app.command("eval")
def evaluate(
    folder: Annotated[
        Path, Argument(exists=True, file_okay=False, help="A test collection in BEIR's layout.")
    ],
    sample: Annotated[int | None, Option(min=1, help="Use only this many queries.")] = None,
    split: Annotated[str, Option(help="Which file of qrels/ to use.")] = "test",
    dense: Annotated[str | None, Option(help="A single-vector model to compare with.")] = None,
    reranker: Annotated[str | None, Option(help="A cross-encoder to rerank --dense.")] = None,
    depth: Annotated[int, Option(min=10, help="How many passages the reranker reads.")] = 50,
    uri: Annotated[Path | None, Option(help="Keep the vectors in this folder.")] = None,
    name: Name = "eval",
    model: Model = None,
    storage: StorageKind = None,
    pool_factor: PoolFactor = None,
    as_json: AsJson = False,
) -> None:
    """Compare MaxSim, hybrid search, BM25 and other models on your own queries."""
    options = Options(uri, name, model, storage, pool_factor, dense, reranker, depth)
    comparison = compare(read_beir(folder, sample=sample, split=split), options)
    if as_json:
        output.show_json(comparison.model_dump())
    else:
        output.show_comparison(comparison)


@app.command()
def mcp(
    uri: Uri,
    scope: Annotated[str | None, Option(help="A JSON filter that no call can widen.")] = None,
    description: Annotated[str | None, Option(help="Tell the model what it can find.")] = None,
    tool_name: Annotated[str, Option(help="What the model calls the tool.")] = "search",
    k: Count = 4,
    max_k: Annotated[int, Option(min=1, help="The most passages a model can ask for.")] = 20,
    max_characters: Annotated[int, Option(min=500, help="The largest answer.")] = 8_000,
    mode: SearchMode = "maxsim",
    name: Name = "passages",
) -> None:
    """Serve the search tool to an MCP client, on standard input and output."""
    require_extra("mcp", "mcp")
    from colplug.servers.mcp import serve

    kb = open_collection(uri, name, None, _json_object(scope, "--scope"), create=False)
    limits = {"k": k, "max_k": max_k, "max_characters": max_characters}
    serve(SearchTool(kb, name=tool_name, description=description, mode=mode, **limits))


def _typed(argument: str) -> str:
    """Under an ASCII locale, the bytes of other characters arrive escaped."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _json_object(given: str | None, option: str) -> dict[str, Any] | None:
    """`null` or an empty string, from a shell variable that is not set, must not mean no filter."""
    if given is None:
        return None
    try:
        if isinstance(value := json.loads(_typed(given)), dict):
            return value
    except (ValueError, RecursionError):
        pass
    message = f'{given!r:.80} is not a JSON object, such as {{"topic": "billing"}}.'
    raise typer.BadParameter(message, param_hint=option)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 for success, 1 for a failure, and 2 for a mistake in the arguments."""
    # Collecting garbage among the libraries' many lasting objects takes a quarter of a search.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a passage's characters.
        sys.stdout.reconfigure(errors="replace")
    logger, notes = logging.getLogger("colplug"), output.Notes()
    logger.addHandler(notes)
    logging.getLogger("colplug.evaluation").setLevel(logging.INFO)
    try:
        app(arguments, prog_name="colplug")
    except (ColplugError, ImportError, OSError, ValueError) as error:
        output.fail(error)
        sys.exit(1)
    finally:
        logger.removeHandler(notes)
