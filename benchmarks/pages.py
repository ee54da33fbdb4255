"""Search among many simulated pages: python -m benchmarks.pages FOLDER WORK_FOLDER

A page has 1,000 patches: the vectors of some passages from `benchmarks.simulation`, and blank
paper for the rest. The queries are FOLDER's questions. Every system gets the same pages, pooled as
colplug pools them by default, and is held to exhaustive MaxSim on the patches before pooling.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.corpus import maxsim_scores, overlap
from benchmarks.measure import Searcher, report, report_machine, run, searcher, timed, warm
from benchmarks.simulation import Simulation
from colplug import Collection
from colplug.images.files import as_png
from colplug.quantization.codec import Codec, new_rotation
from colplug.quantization.pooling import PAGE_VECTORS, pool_page
from colplug.settings import DEFAULT_STORAGE
from colplug.utils.arrays import Array, Floats
from colplug.utils.parallel import spread

PAGES = 20_000
PATCHES = 1_000
PASSAGES_A_PAGE = 6
PAGES_A_BATCH = 250
DIMENSION = 128
BLANK_SPREAD = 0.02  # In each dimension, around one direction that all blank patches share.
QUERIES = 500
EXACT_QUERIES = 50
PEER_QUERIES = 30
EFFORTS = [*({"effort": effort} for effort in (1, 1.5, 2, 3, 5)), {"exact": True}]
LANCEDB_SETTINGS = [{"refine_factor": factor} for factor in (None, 5, 20)]
PLAID_SETTINGS = [
    {"n_ivf_probe": probes, "n_full_scores": scored}
    for probes, scored in [(8, 4_096), (4, 512), (2, 128), (1, 64)]  # The first is its default.
]


def simulate(simulation: Simulation, work: Path) -> None:
    """Save the pooled pages, and each one's exact score for the first queries."""
    shape = (PAGES, PAGE_VECTORS, DIMENSION)
    pooled = np.lib.format.open_memmap(work / "pages.npy", "w+", np.float16, shape)
    codec = Codec(DEFAULT_STORAGE, DIMENSION, new_rotation(DIMENSION))
    rng = np.random.default_rng(0)
    paper = _unit(rng.normal(size=DIMENSION))
    blanks = _unit(paper + rng.normal(0, BLANK_SPREAD, (50 * PATCHES, DIMENSION)))
    queries = simulation.encode(EXACT_QUERIES)
    scores = []
    batches = simulation.batches(PAGES * PASSAGES_A_PAGE, PAGES_A_BATCH * PASSAGES_A_PAGE)
    for first, batch in zip(itertools.count(0, PAGES_A_BATCH), batches):
        pages = []
        for passages in itertools.batched(batch.vectors, PASSAGES_A_PAGE, strict=True):
            filler = blanks[rng.integers(len(blanks), size=PATCHES)]
            pages.append(np.concatenate([*passages, filler])[:PATCHES])
        scores.append(maxsim_scores(queries, pages))
        for number, page in enumerate(spread(lambda page: pool_page(page, 1, codec), pages), first):
            pooled[number] = np.resize(page, shape[1:])  # Repeats, should there be fewer.
    pooled.flush()
    np.save(work / "scores.npy", np.hstack(scores))


def _unit(vectors: Array) -> Floats:
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def table(pages: Array, folder: Path) -> Collection:
    """A table of these pages. Their image is a dot, as a search does not read it."""
    kb = Collection(folder)
    if kb.count() < len(pages):
        dots = [as_png(Image.new("RGB", (1, 1)))] * len(pages)
        ids = list(map(str, range(len(pages))))
        _, seconds = timed(lambda: kb.add_images(dots, ids=ids, vectors=iter(pages)))
        report(f"{len(pages)} pages, colplug, build", seconds=seconds)
        kb.close()
    return kb


def truth_among(scores: Array, size: int) -> list[list[str]]:
    return np.argsort(-scores[:, :size], axis=1)[:, :10].astype(str).tolist()


def peer_searchers(name: str, pages: Array, folder: Path) -> dict[str, Searcher]:
    """Build a peer's index, and give a search for each of its settings."""
    ids = list(map(str, range(len(pages))))
    if name == "lancedb":
        index = peers.LanceIndex(folder, ids, list(pages))
        searchers = {str(each): index.searcher(**each) for each in LANCEDB_SETTINGS}
    else:
        index = peers.ProcessIndex("FastPlaid", ids, list(map(np.array, pages)), str(folder))
        searchers = {str(each): index.searcher(**each) for each in PLAID_SETTINGS}
    report(f"{len(pages)} pages, {name}, build", seconds=index.build_seconds)
    return searchers


def match(
    kb: Collection, truth: list[list[str]], queries: list[Array], wanted: float, peer_ms: float
) -> None:
    """Report colplug's least effort, from its default up, that reaches a peer's overlap."""
    for options in EFFORTS:
        ours = run(searcher(kb, **options), queries[:PEER_QUERIES], warm_up=queries[-5:])
        if (share := overlap(ours.found, truth)) >= wanted:
            break
    report(
        f"    colplug on {kb.count()} pages, {options}",
        median_ms=ours.median,
        overlap=share,
        faster_by=peer_ms / ours.median if share >= wanted else "(its overlap is lower)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder of at least 10,000 passages")
    parser.add_argument("work", type=Path)
    parser.add_argument("--lancedb", type=int, help="race LanceDB's index on so many pages")
    parser.add_argument("--fast-plaid", type=int, help="race fast-plaid on so many pages")
    options = parser.parse_args()
    report_machine()
    simulation = Simulation(options.folder)
    options.work.mkdir(parents=True, exist_ok=True)
    if not (options.work / "scores.npy").exists():
        simulate(simulation, options.work)
    pages = np.load(options.work / "pages.npy", mmap_mode="r")
    scores = np.load(options.work / "scores.npy")
    queries = simulation.encode(QUERIES)

    kb = warm(table(pages, options.work / "colplug"), queries)
    truth = truth_among(scores, PAGES)
    ours = run(searcher(kb), queries)
    share = overlap(ours.found, truth)
    report(
        f"{PAGES} pages, colplug", median_ms=ours.median, p95_ms=ours.percentile(95), overlap=share
    )
    exact = run(searcher(kb, exact=True), queries[:EXACT_QUERIES])
    report(
        f"{PAGES} pages, colplug, exact",
        median_ms=exact.median,
        overlap=overlap(exact.found, truth),
    )

    for name, size in {"lancedb": options.lancedb, "fast-plaid": options.fast_plaid}.items():
        if size is None:
            continue
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            tables = {PAGES: kb}
            if size < PAGES:
                tables[size] = warm(table(pages[:size], Path(folder, "colplug")), queries)
            for setting, search in peer_searchers(name, pages[:size], Path(folder, name)).items():
                search(queries[-1])
                theirs = run(search, queries[:PEER_QUERIES])
                share = overlap(theirs.found, truth_among(scores, size))
                report(f"{size} pages, {name}, {setting}", median_ms=theirs.median, overlap=share)
                for own_size, own in tables.items():
                    match(own, truth_among(scores, own_size), queries, share, theirs.median)


if __name__ == "__main__":
    main()
