"""Search against peers on the same vectors: python -m benchmarks.search FOLDER [PART ...]

The parts are colplug, tachiom, tuned_tachiom, lemur, exhaustive and lancedb. tachiom's and LEMUR's
indexes are kept in the cache, so their build times are reported only once.
"""

import argparse
import functools
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.corpus import Corpus, load, overlap
from benchmarks.measure import (
    Run,
    Searcher,
    one_core,
    race,
    report,
    report_machine,
    run,
    searcher,
    timed,
    warm,
)
from colplug import Collection
from colplug.utils.cores import cores

type Points = dict[str, list[tuple[float, float]]]  # For each system: median latency and overlap.
SLOW_QUERIES = 30
TUNING_QUERIES = 100
TUNED_OVERLAP = 0.93
EFFORTS = 0.3, 0.4, 0.5, 0.7, 1, 1.5, 3
LEMUR_BACKENDS = "faiss", "faiss SQ8", "numpy", "torch"
LEMUR_THREADS = (1, 1), (cores(), 1), (1, cores())  # For its model, and for its index.
LEMUR_RERANKED = 15, 20, 25, 30, 35, 40, 50, 60, 75, 100, 150, 200, 400
LEMUR_TRAINING_PASSAGES = 512  # txtai's 8,192, for its 100 epochs, take hours on two cores.
LEMUR_EPOCHS = 20
MAXSIM_CPU_VECTORS = 32  # On a longer query it crashes, or gives wrong scores.


class Benchmark:
    """One corpus in a colplug table, to be raced against each peer."""

    def __init__(self, corpus: Corpus, folder: Path, lemur_epochs: int) -> None:
        self.corpus = corpus
        self.lemur_epochs = lemur_epochs
        self.folder = folder
        self.queries = corpus.queries
        self.points: Points = {}
        self._overlaps: dict[float, float] = {}
        self._build(folder / "compile", 1_000).search(self.queries[0])
        self.kb, self.seconds = timed(lambda: self._build(folder / "colplug", len(corpus.ids)))
        self.kb.optimize()
        warm(self.kb, self.queries)

    def _build(self, folder: Path, rows: int) -> Collection:
        corpus = self.corpus
        kb = Collection(folder)
        kb.add(corpus.texts[:rows], ids=corpus.ids[:rows], vectors=corpus.passages[:rows])
        kb.search(self.queries[0])
        return kb

    def note(self, system: str, setting: str, result: Run, ours: Run | None = None) -> float:
        share = overlap(result.found, self.corpus.truth)
        self.points.setdefault(system, []).append((result.median, share))
        figures = {"median_ms": result.median, "p95_ms": result.percentile(95), "overlap": share}
        figures["nDCG@10"] = self.corpus.ndcg(result.found)
        if ours:
            figures["colplug_is_faster_by"] = result.median / ours.median
        report(f"{system}, {setting}, {len(result.found)} queries", **figures)
        return share

    def colplug(self) -> None:
        truth = self.corpus.truth
        plain = searcher(self.kb)
        report("exhaustive, unquantized", **{"nDCG@10": self.corpus.ndcg(truth)})
        report("colplug, from vectors to searchable", seconds=self.seconds)
        for effort in (1, 0.1, 0.3, 3):
            self.note(
                "colplug", f"effort {effort}", run(searcher(self.kb, effort=effort), self.queries)
            )
        deep = run(searcher(self.kb, 100), self.queries)
        report("colplug, k=100", median_ms=deep.median, overlap=overlap(deep.found, truth, 100))

        def seconds(threads: int) -> float:
            shares = [self.queries[i::threads] * 3 for i in range(threads)]
            with ThreadPoolExecutor(threads) as pool:
                return timed(lambda: list(pool.map(lambda some: run(plain, some), shares)))[1]

        gains = [seconds(1) / seconds(2) for _ in range(5)]
        report("colplug, two threads against one", throughput=float(np.median(gains)))

    def race_against(self, system: str, setting: str, search: Searcher, trip: float) -> None:
        """Race a peer, whose times are taken less the `trip` to its process.

        colplug runs with its defaults, and with the least effort that reaches the peer's overlap.
        """
        reached = overlap(run(search, self.queries).found, self.corpus.truth)
        effort = next((each for each in EFFORTS if self.overlap_at(each) >= reached), EFFORTS[-1])
        ours = {"default": searcher(self.kb), "matched": searcher(self.kb, effort=effort)}
        runs = race({**ours, "peer": search}, self.queries)
        theirs = runs["peer"]._replace(times=[time - trip for time in runs["peer"].times])
        self.note(system, setting, theirs)
        for name, label in ("default", "defaults"), ("matched", f"effort {effort}"):
            report(
                f"  colplug beside it, {label}",
                median_ms=runs[name].median,
                overlap=overlap(runs[name].found, self.corpus.truth),
                colplug_is_faster_by=theirs.median / runs[name].median,
            )

    def overlap_at(self, effort: float) -> float:
        if effort not in self._overlaps:
            found = run(searcher(self.kb, effort=effort), self.queries).found
            self._overlaps[effort] = overlap(found, self.corpus.truth)
        return self._overlaps[effort]

    def round_trip(self, index: peers.ProcessIndex) -> float:
        """The milliseconds that it takes to send a query to a peer's process, and hear back."""
        return run(functools.partial(index.call, None), self.queries).median

    @functools.cached_property
    def tachiom(self) -> peers.ProcessIndex:
        return peers.tachiom(self.corpus)

    def against_tachiom(self) -> None:
        corpus = self.corpus
        index = self.tachiom
        both = {"colplug": searcher(self.kb), "tachiom": index.searcher()}
        self.race_against("tachiom", "defaults", both["tachiom"], self.round_trip(index))
        with one_core(index.process.pid):
            runs = race(both, self.queries[:300])
        ours = runs["colplug"].median
        theirs = runs["tachiom"].median
        report("one core", colplug_ms=ours, tachiom_ms=theirs, colplug_is_faster_by=theirs / ours)
        deep = run(index.searcher(100), self.queries[:100])
        report(
            "tachiom, k=100", median_ms=deep.median, overlap=overlap(deep.found, corpus.truth, 100)
        )

    def against_tuned_tachiom(self) -> None:
        corpus = self.corpus
        index = self.tachiom
        good = []
        for centroids, scored in itertools.product((5, 10, 20), (20, 35, 50, 75, 100, 200)):
            search = index.searcher(k_centroids=centroids, k_docs_to_score=scored)
            result = run(search, self.queries[:TUNING_QUERIES])
            share = overlap(result.found, corpus.truth)
            self.points.setdefault("tachiom", []).append((result.median, share))
            if share >= TUNED_OVERLAP:
                good.append((result.median, f"{centroids} centroids, {scored} scored", search))
        if good:
            _, setting, search = min(good)
            setting = f"quickest at {TUNED_OVERLAP}: {setting}"
            self.race_against("tachiom", setting, search, self.round_trip(index))
        else:
            report("tachiom", settings_that_reach_the_overlap=0)

    def against_lemur(self) -> None:
        """LEMUR at its quickest, and then with the fewest reranked that reach colplug's overlap."""
        training = {"epochs": self.lemur_epochs, "trainsubsetsize": LEMUR_TRAINING_PASSAGES}
        index = peers.lemur(self.corpus, **training)
        index.call("use_threads", 1, 1)
        for enough in LEMUR_RERANKED:
            found = run(index.searcher(backend="faiss SQ8", reranked=enough), self.queries).found
            if overlap(found, self.corpus.truth) >= self.overlap_at(1):
                break
        for reranked in 0, enough:
            timings = []
            for threads, backend in itertools.product(LEMUR_THREADS, LEMUR_BACKENDS):
                index.call("use_threads", *threads)
                search = index.searcher(backend=backend, reranked=reranked)
                median = run(search, self.queries[:SLOW_QUERIES]).median
                timings.append((median, threads, backend, search))
            _, threads, backend, search = min(timings)
            index.call("use_threads", *threads)
            setting = f"{backend}, threads {threads}, {reranked} reranked"
            self.race_against("LEMUR", setting, search, self.round_trip(index))

    def against_exhaustive(self) -> None:
        exact = searcher(self.kb, exact=True)
        self.note("colplug, exact", "all rows", run(exact, self.queries))
        if not peers.PEER_PYTHON:
            return
        index = peers.ProcessIndex("MaxsimCpu", self.corpus.ids, self.corpus.passages)
        short = [query for query in self.queries if len(query) <= MAXSIM_CPU_VECTORS]
        runs = race({"colplug": exact, "peer": index.searcher()}, short[:SLOW_QUERIES])
        ratio = runs["peer"].median / runs["colplug"].median
        report("maxsim-cpu, exhaustive", median_ms=runs["peer"].median, exact_is_faster_by=ratio)

    def against_lancedb(self) -> None:
        corpus = self.corpus
        some = self.queries[:SLOW_QUERIES]
        index = peers.LanceIndex(self.folder, corpus.ids, corpus.passages)
        report("LanceDB, build", seconds=index.build_seconds)
        for factor in (None, 5):
            result = run(index.searcher(factor), some, warm_up=self.queries[-5:])
            self.note(
                "LanceDB IVF_PQ", f"refine factor {factor}", result, run(searcher(self.kb), some)
            )


def draw(points: Points, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for system, measured in points.items():
        front = []  # The settings that no quicker one beats.
        for point in sorted(measured):
            if not front or point[1] > front[-1][1]:
                front.append(point)
        [line] = axes.plot(*zip(*front, strict=True), "o-", markersize=4, label=system)
        if system in ("colplug", "tachiom"):
            axes.plot(*measured[0], "*", markersize=14, color=line.get_color())
    axes.set(xscale="log", title=title, xlabel="median milliseconds a query (★ default settings)")
    axes.set_ylabel("top-10 overlap with exhaustive MaxSim")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


PARTS = {
    "colplug": Benchmark.colplug,
    "tachiom": Benchmark.against_tachiom,
    "tuned_tachiom": Benchmark.against_tuned_tachiom,
    "lemur": Benchmark.against_lemur,
    "exhaustive": Benchmark.against_exhaustive,
    "lancedb": Benchmark.against_lancedb,
}
IN_PEER_PYTHON = "tachiom", "tuned_tachiom", "lemur"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--cut", type=int, help="end passages at so many tokens")
    parser.add_argument("--first", type=int, help="ask the first so many queries, not a sample")
    parser.add_argument("--lemur-epochs", type=int, default=LEMUR_EPOCHS)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    possible = [name for name in PARTS if peers.PEER_PYTHON or name not in IN_PEER_PYTHON]
    corpus = load(options.folder, cut=options.cut, first=options.first)
    report_machine()
    report(corpus.data.name, passages=len(corpus.ids), vectors=sum(map(len, corpus.passages)))
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(corpus, Path(folder), options.lemur_epochs)
        for name in options.parts or possible:
            PARTS[name](benchmark)
    if options.chart:
        draw(benchmark.points, f"{corpus.data.name}, ColBERTv2 vectors", options.chart)


if __name__ == "__main__":
    main()
