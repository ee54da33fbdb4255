"""A search, from queries to hits. `colplug.scoring.search` shows the idea first, in plain NumPy.

1. Check (`queries`): validate each query, and settle its mode.
2. Encode: turn the text or the image into token vectors, with the table's model.
3. Fuse (`fusion`): score every passage by BM25, which is cheap, and make one formula of that and
   MaxSim. Fusing comes before retrieving, so that the index ranks by the final score.
4. Retrieve (`retrieval`): shortlist candidates with the index, and rescore the best of them.
5. Select (`selection`): apply `min_score`, `per_source` and MMR, retrieving more if need be.
6. Fetch: read the chosen rows, and find their highlights.

Until the last stage, a passage is known only by its *slot*: its number in the order of writing. A
set of passages is a *mask*, with one boolean for each slot.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from colplug.encoding.protocol import TokenEncoder, encode_mixed
from colplug.encoding.resolver import SettingsResolver
from colplug.explain.excerpts import Tokens
from colplug.explain.explanation import Explanation
from colplug.explain.heat_maps import Page
from colplug.filters import Filter, FilterLike, parse_filter
from colplug.passages import Hit, Mode
from colplug.search import fusion
from colplug.search.explaining import explain_slots, model_highlights, tokens_for_excerpts
from colplug.search.fusion import ScoreFormula
from colplug.search.indexes import Indexes
from colplug.search.options import Mmr, SearchOptions, checked_k, checked_options
from colplug.search.queries import Question, question_of
from colplug.search.ranking import Ranking
from colplug.search.retrieval import Retriever
from colplug.search.selection import select
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.utils.arrays import Ints, Mask
from colplug.utils.parallel import spread

_BATCH_QUERIES = 256  # Encoded and searched at a time.


class Searcher:
    """Runs a collection's searches, each on the table's newest version."""

    def __init__(
        self, tracker: SnapshotTracker, indexes: Indexes, resolver: SettingsResolver
    ) -> None:
        self._tracker = tracker
        self._indexes = indexes
        self._resolver = resolver

    def search(
        self,
        queries: Sequence[Any],
        k: int,
        scope: Filter | None,
        filter: FilterLike | None,
        options: SearchOptions,
        mmr: Mmr | None = None,
    ) -> list[list[Hit]]:
        """Each query's hits. `scope` bounds BM25's statistics too, and `filter` only the hits."""
        k = checked_k(k)
        options = checked_options(options)
        tree = parse_filter(filter)

        def search_batch(numbers: range, snapshot: Snapshot) -> list[list[Hit]]:
            settings = snapshot.table.settings
            dimension = settings.dimension
            questions = [
                question_of(queries[i], _name(i, len(queries)), options, dimension) for i in numbers
            ]
            if any(question.image for question in questions):
                self._resolver.check_visual(self._resolver.effective_settings(settings))
            in_scope = snapshot.mask(scope)
            matching = snapshot.mask(tree, in_scope)
            if not np.count_nonzero(matching):
                return [[] for _ in questions]
            search = self._start(snapshot, in_scope, questions, options)
            encoded = search.encode(questions)
            return spread(lambda question: search.run(question, matching, k, mmr), encoded)

        found: list[list[Hit]] = []
        for first in range(0, len(queries), _BATCH_QUERIES):
            numbers = range(first, min(first + _BATCH_QUERIES, len(queries)))
            found += self._tracker.read(functools.partial(search_batch, numbers))
        return found

    def explain(
        self, query: str, passage_id: str, scope: Filter | None, mode: Mode | None = None
    ) -> Explanation:
        """How a search in this mode scores one passage."""
        if not isinstance(query, str):
            raise TypeError(f"The query must be a string, not {type(query).__name__}.")
        options = checked_options({"mode": mode})
        question = question_of(query, "the query", options, dimension=None)

        def explain_in(snapshot: Snapshot) -> Explanation:
            slots = snapshot.find("id", [passage_id], scope)
            if not slots:
                raise KeyError(f"There is no passage with the id {passage_id!r}.")
            search = self._start(snapshot, snapshot.mask(scope), [question], options)
            [encoded] = search.encode([question])
            slot = np.array([slots[passage_id]])
            [why] = search.explain(encoded, search.fuse(encoded), slot)
            [image] = snapshot.images(slot)
            if image is None:
                return why
            encoder = self._resolver.unchecked_encoder(snapshot.table.settings)
            return why.with_page(Page(question.text or "", image, encoder))

        return self._tracker.read(explain_in)

    def excerpt_tokens(
        self, query: str, hits: list[Hit], scope: Filter | None
    ) -> dict[str, Tokens]:
        """By id, what places each hit's excerpt. One that has changed or gone is left out."""
        question = Question("hybrid", query)
        texts = {hit.id: hit.text for hit in hits}

        def find_in(snapshot: Snapshot) -> dict[str, Tokens]:
            slots = np.array(list(snapshot.find("id", list(texts), scope).values()), np.int64)
            if not len(slots):
                return {}
            search = self._start(snapshot, snapshot.mask(scope), [question], checked_options({}))
            [encoded] = search.encode([question])
            pairs = zip(snapshot.rows(slots), search.excerpt_tokens(encoded, slots), strict=True)
            return {row.id: tokens for row, tokens in pairs if row.text == texts[row.id]}

        return self._tracker.read(find_in)

    def _start(
        self, snapshot: Snapshot, in_scope: Mask, questions: list[Question], options: SearchOptions
    ) -> _Search:
        """The model is loaded only if some question needs it."""
        needs_model = any(question.needs_encoding for question in questions)
        encoder = self._resolver.encoder(snapshot.table.settings) if needs_model else None
        return _Search(snapshot, self._indexes, encoder, in_scope, options)


class _Search(NamedTuple):
    """The stages, over one snapshot. The queries of one call share it."""

    snapshot: Snapshot
    indexes: Indexes
    encoder: TokenEncoder | None
    in_scope: Mask
    options: SearchOptions

    def encode(self, questions: list[Question]) -> list[Question]:
        """The questions, with vectors for those that the model is to read."""
        if self.encoder is None:
            return questions
        inputs = [q.image or q.text or "" for q in questions if q.needs_encoding]
        vectors = iter(encode_mixed(inputs, self.encoder, as_queries=True))
        return [q._replace(vectors=next(vectors)) if q.needs_encoding else q for q in questions]

    def run(self, question: Question, matching: Mask, k: int, mmr: Mmr | None) -> list[Hit]:
        """The hits for one encoded question, among the `matching` slots."""
        options = self.options
        if not question.is_blank:
            self.snapshot.load_if_worthwhile()
        formula = self.fuse(question)
        retriever = Retriever(
            self.snapshot, self.indexes, formula, options["exact"], options["effort"]
        )
        ranking = select(retriever.retrieve, self.snapshot, matching, k, options, mmr)
        return self.fetch(question, formula, ranking)

    def fuse(self, question: Question) -> ScoreFormula:
        """How passages are scored for this question. BM25 scores all of them here and now."""
        mode, text, vectors, _ = question
        table = self.snapshot.table
        if question.is_blank:
            return fusion.LISTING
        if mode == "maxsim":
            assert vectors is not None
            return fusion.by_maxsim(vectors, table)
        assert text is not None
        bm25_index = self.indexes.words.index(self.snapshot)
        bm25 = bm25_index.scores(self.snapshot, text, self.in_scope)
        if mode == "text":
            return fusion.by_bm25(bm25)
        assert vectors is not None and self.encoder is not None
        return fusion.by_both(text, vectors, bm25, self.encoder, table)

    def fetch(self, question: Question, formula: ScoreFormula, ranking: Ranking) -> list[Hit]:
        rows = self.snapshot.rows(ranking.slots)
        hits = [row.hit(score) for row, score in zip(rows, ranking.scores.tolist(), strict=True)]
        if not (hits and self.options["highlights"]):
            return hits
        found = model_highlights(self.snapshot, ranking.slots, question, formula, self.encoder)
        if found is None:
            found = [why.highlights for why in self.explain(question, formula, ranking.slots)]
        pairs = zip(hits, found, strict=True)
        return [hit.model_copy(update={"highlights": highlights}) for hit, highlights in pairs]

    def explain(self, question: Question, formula: ScoreFormula, slots: Ints) -> list[Explanation]:
        words = []
        if formula.bm25_share and question.text:
            index = self.indexes.words.index(self.snapshot)
            words = index.word_scores(self.snapshot, question.text, self.in_scope, slots)
        return explain_slots(self.snapshot, slots, question, formula, words, self.encoder)

    def excerpt_tokens(self, question: Question, slots: Ints) -> list[Tokens]:
        """The model places excerpts. On pages, or if it cannot read the question, BM25 does."""
        _, text, vectors, _ = question
        assert text is not None and vectors is not None and self.encoder is not None
        is_readable = len(vectors) and self.encoder.unknown_share(text) < 1
        if is_readable and not self.snapshot.table.settings.images:
            return tokens_for_excerpts(self.snapshot, slots, vectors, self.encoder)
        return [why.tokens for why in self.explain(question, self.fuse(question), slots)]


def _name(number: int, count: int) -> str:
    """What an error calls a query."""
    return f"query {number}" if count > 1 else "the query"
