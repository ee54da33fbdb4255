"""The commands. Each converts its arguments, calls the library and prints.

What only one command needs is imported there, so that a search does not wait for it.
"""

import codecs
import contextlib
import importlib.metadata
import io
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from colplug.cli import output
from colplug.cli.arguments import (
    DEFAULT_NAME,
    AsJson,
    Count,
    MinScore,
    Model,
    Name,
    PerSource,
    PoolFactor,
    SearchMode,
    StorageKind,
    TrustRemoteCode,
    Uri,
    as_typed,
    given,
    json_object,
    model_argument,
)
from colplug.collection import Collection
from colplug.encoding.encoder import DEFAULT_MODEL, Encoder, reads_only_text
from colplug.encoding.protocol import TokenEncoder
from colplug.encoding.resolver import as_encoder
from colplug.errors import CollectionNotFoundError, ColplugError, require_extra
from colplug.filters import parse_json_filter
from colplug.ingest.finding import find
from colplug.ingest.options import CHUNK_SIZE, CODE_PAGE, SMALLEST_CHUNK, Options, Prune
from colplug.ingest.report import FileReport
from colplug.passages import stray_score
from colplug.tool import SearchTool
from colplug.tool.images import IMAGE_BYTES

app = typer.Typer(
    help="ColBERT retrieval on a LanceDB table: index files, search them, and serve agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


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
    paths: Annotated[list[str], Argument(help="Files and folders.")],
    name: Name = DEFAULT_NAME,
    model: Model = None,
    storage: StorageKind = None,
    pool_factor: PoolFactor = None,
    trust_remote_code: TrustRemoteCode = False,
    chunk_size: Annotated[
        int, Option(min=SMALLEST_CHUNK, help="The most characters in a passage.")
    ] = CHUNK_SIZE,
    chunk_overlap: Annotated[
        int, Option(min=0, help="The most characters that a passage repeats of the last.")
    ] = 0,
    encoding: Annotated[str, Option(help="For files that are not Unicode.")] = CODE_PAGE,
    text_key: Annotated[str | None, Option(help="The key of a JSON record's text.")] = None,
    metadata: Annotated[str | None, Option(help="A JSON object to add to every passage.")] = None,
    prune: Annotated[
        Prune, Option(help="Forget deleted files: in the given folders, all, or none.")
    ] = "folders",
    pages: Annotated[
        bool | None,
        Option(help="Index PDFs' pages and image files as images. A visual model does by default."),
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Go on, and take in each change.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add files to a collection. Run it again to take in what has changed."""
    from colplug.ingest import sync, watching

    try:
        codecs.lookup(encoding)
    except LookupError as error:
        raise typer.BadParameter(str(error), param_hint="--encoding") from None
    options = Options(
        chunk_size=chunk_size,
        chunk_overlap=chunk_overlap,
        encoding=encoding,
        text_key=text_key,
        metadata=json_object(metadata, "--metadata") or {},
        prune=prune,
        pages=pages,
    )
    chosen_model = model_argument(uri, name, model, trust_remote_code)
    table_options = given(model=chosen_model, storage=storage, pool_factor=pool_factor)
    try:
        kb = Collection(uri, name, create=False, **table_options)
    except CollectionNotFoundError:
        if pages and model is None:
            chosen_model = model_argument(uri, name, "visual", trust_remote_code)
        _check_before_creating(as_encoder(chosen_model), paths, options, watch)
        kb = Collection(uri, name, **table_options | given(model=chosen_model))

    with kb:
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                for report in watching.watch(kb, paths, options):
                    output.show_report(report, kb.count(), as_json=as_json)
            return
        report = sync.add_files(kb, paths, options)
        output.show_report(report, kb.count(), as_json=as_json)
    raise typer.Exit(1 if report.unreadable else 0)


def _check_before_creating(
    encoder: TokenEncoder, paths: list[str], options: Options, watch: bool
) -> None:
    """A mistyped path, or a model that cannot do the job, must leave no empty table behind."""
    found = find(paths)
    if not found.files and options.pages is not False:
        with_images = find(paths, images=True)
        if with_images.files and (options.pages or encoder.is_visual_model):
            found = with_images
    if not found.files and not (watch and found.folders):
        FileReport(skipped=found.skipped).log()
        raise ValueError(" ".join(["There is no file to index.", *found.problems.values()]))
    if options.pages and not encoder.is_visual_model:
        raise reads_only_text(encoder.settings.model)
    _ = encoder.dimension


@app.command()
def search(
    uri: Uri,
    query: Annotated[str, Argument(help="What to look for.")],
    k: Count = 4,
    mode: SearchMode = None,
    filter: Annotated[str | None, Option(help='JSON, such as {"year": {"$gte": 2020}}.')] = None,
    min_score: MinScore = None,
    per_source: PerSource = None,
    exact: Annotated[bool, Option("--exact", help="Score every passage.")] = False,
    explain: Annotated[bool, Option("--explain", help="Show each query word's match.")] = False,
    heat_maps: Annotated[
        Path | None,
        Option(file_okay=False, help="Save each page's heat maps here, as RANK.png."),
    ] = None,
    size: Annotated[int, Option(min=20, help="The most characters shown of a passage.")] = 500,
    name: Name = DEFAULT_NAME,
    trust_remote_code: TrustRemoteCode = False,
    as_json: AsJson = False,
) -> None:
    """Print the best passages, with the words that answer the query highlighted."""
    query = as_typed(query)
    tree = parse_json_filter(json_object(filter, "--filter"))
    options = given(mode=mode, min_score=min_score, per_source=per_source)
    model = model_argument(uri, name, None, trust_remote_code)
    with Collection(uri, name, model=model, create=False) as kb:
        hits = kb.search(query, k, filter=tree, exact=exact, highlights=as_json, **options)
        stray = stray_score(kb.count())
        if as_json:
            reasons = [kb.explain(query, hit.id, mode=mode) if explain else None for hit in hits]
            output.show_json(list(map(output.hit_as_json, hits, reasons, strict=True)))
        else:
            for rank, hit in enumerate(hits, 1):
                why = kb.explain(query, hit.id, mode=mode)
                output.show_hit(rank, hit, why, size=size, words=explain)
        if heat_maps:
            heat_maps.mkdir(parents=True, exist_ok=True)
            for rank, hit in enumerate(hits, 1):
                if hit.has_image:
                    kb.explain(query, hit.id, mode=mode).draw().save(heat_maps / f"{rank}.png")

    is_ranked_by_both = mode in (None, "hybrid") and query.strip()
    if not hits and min_score is not None:
        output.note(f"No passage matches with a score of {min_score:g} or more.")
    elif not hits:
        output.note("No passage matches.")
    elif is_ranked_by_both and min_score is None and hits[0].score < stray:
        output.note(f"Nothing looks relevant: every score is below {stray:.2f}.", "yellow")


@app.command()
def info(uri: Uri, name: Name = DEFAULT_NAME, as_json: AsJson = False) -> None:
    """Print a collection's model, counts and sizes."""
    with Collection(uri, name, create=False) as kb:
        if as_json:
            output.show_json(kb.info().model_dump())
        else:
            output.show_info(kb.info())


@app.command()
def prepare(
    folder: Annotated[Path, Argument(file_okay=False, help="A new folder, or one to add to.")],
    model: Model = None,
    revision: Annotated[
        str | None, Option(help="The hub's commit, as `colplug info` shows a table's.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write the model and the compiled kernels that a server needs. Point COLPLUG_CACHE there."""
    from colplug.preparation.folder import prepare_folder

    name = DEFAULT_MODEL if model is None else model
    encoder = Encoder(name, revision=revision, device="cpu", trust_remote_code=trust_remote_code)
    prepared = prepare_folder(folder.expanduser(), encoder)
    record = prepared.model
    output.say(f"Prepared {record.name} at {record.revision}, and {prepared.kernels} kernels.")
    if prepared.needs_torch:
        output.note(
            "The int8 kernels cannot run this model, so its server needs the default install and "
            "the checkpoint as well as this folder.",
            "yellow",
        )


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
    trust_remote_code: TrustRemoteCode = False,
    as_json: AsJson = False,
) -> None:
    """Compare MaxSim, hybrid search, BM25 and other models on your own queries."""
    from colplug.evaluation import comparison
    from colplug.evaluation.beir import read_beir

    chosen_model = model_argument(str(uri) if uri else None, name, model, trust_remote_code)
    options = comparison.Options(
        uri=uri,
        name=name,
        model=chosen_model,
        storage=storage,
        pool_factor=pool_factor,
        dense=dense,
        reranker=reranker,
        depth=depth,
    )
    results = comparison.compare(read_beir(folder, sample=sample, split=split), options)
    if as_json:
        output.show_json(results.model_dump())
    else:
        output.show_comparison(results)


@app.command()
def mcp(
    uri: Uri,
    scope: Annotated[str | None, Option(help="A JSON filter that no call can widen.")] = None,
    description: Annotated[str | None, Option(help="Tell the model what it can find.")] = None,
    tool_name: Annotated[str, Option(help="What the model calls the search tool.")] = "search",
    k: Count = 4,
    max_k: Annotated[int, Option(min=1, help="The most passages a model can ask for.")] = 20,
    max_characters: Annotated[int, Option(min=500, help="The largest answer.")] = 8_000,
    max_image_bytes: Annotated[
        int, Option(min=0, help="The most that an answer's images take.")
    ] = IMAGE_BYTES,
    mode: SearchMode = None,
    min_score: MinScore = None,
    per_source: PerSource = None,
    cache_bytes: Annotated[
        int | None, Option(min=1, help="Vectors and text stay in memory while they fit in this.")
    ] = None,
    name: Name = DEFAULT_NAME,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Serve the agents' tools to an MCP client, on standard input and output."""
    require_extra("mcp", "mcp")
    from colplug.servers.mcp import serve

    scope_filter = json_object(scope, "--scope")
    model = model_argument(uri, name, None, trust_remote_code)
    kb = Collection(uri, name, model=model, create=False, **given(cache_bytes=cache_bytes))
    tool = SearchTool(
        kb if scope_filter is None else kb.scoped(scope_filter),
        name=tool_name,
        description=description,
        k=k,
        max_k=max_k,
        max_characters=max_characters,
        max_image_bytes=max_image_bytes,
        **given(mode=mode, min_score=min_score, per_source=per_source),
    )
    serve(tool)


def run(arguments: Sequence[str] | None) -> None:
    """Run a command, and exit. An error that the user can mend is printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a passage's characters.
        sys.stdout.reconfigure(errors="replace")
    notes = output.Notes()
    logger = logging.getLogger("colplug")
    logger.addHandler(notes)
    for talkative in ("colplug.evaluation", "colplug.preparation"):
        logging.getLogger(talkative).setLevel(logging.INFO)
    try:
        app(arguments, prog_name="colplug")
    except (ColplugError, ImportError, OSError, ValueError) as error:
        output.fail(error)
        sys.exit(1)
    finally:
        logger.removeHandler(notes)
