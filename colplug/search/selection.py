"""The select stage: which of the best passages become hits, given a floor, a cap and MMR."""

import collections
from collections.abc import Callable, Hashable

import numpy as np

from colplug.filters.tree import And, Condition, Field, Or
from colplug.search.mmr import diversify
from colplug.search.options import Mmr, SearchOptions
from colplug.search.ranking import NO_HITS, Ranking
from colplug.snapshots.snapshot import Snapshot
from colplug.storage import metadata
from colplug.storage.rows import Row
from colplug.utils import foreign
from colplug.utils.arrays import Mask

type Retrieve = Callable[[Mask, int], Ranking]
"""Gives the best k of the slots in a mask, best first."""

_DEPTH_GROWTH = 3  # With a cap, each round looks so many times as deep as the last.
# The first that a passage has counts. A file comes before a passage's own source, as LlamaIndex
# makes each page of a PDF a source of its own.
_DOCUMENT_NAMES: tuple[tuple[Field, str], ...] = (
    ("metadata", "file_path"),
    ("metadata", "file_name"),
    ("source", ""),
    ("metadata", "source"),
)


def select(
    retrieve: Retrieve,
    snapshot: Snapshot,
    mask: Mask,
    k: int,
    options: SearchOptions,
    mmr: Mmr | None,
) -> Ranking:
    """At most k hits out of the slots in `mask`."""
    min_score = options["min_score"]

    def relevant(among: Mask, depth: int) -> Ranking:
        found = retrieve(among, min(depth, snapshot.count))
        if min_score is None:
            return found
        return found.pick(found.scores.astype(np.float64) >= min_score)

    if mmr is not None and mmr.lambda_mult == 1:
        mmr = None
    wanted = k if mmr is None else max(k, mmr.fetch_k)
    if options["per_source"] is None:
        best = relevant(mask, wanted)
    else:
        best = _capped(relevant, snapshot, mask, wanted, options["per_source"])
    return best if mmr is None else diversify(snapshot, best, k, mmr.lambda_mult)


def _capped(retrieve: Retrieve, snapshot: Snapshot, mask: Mask, k: int, cap: int) -> Ranking:
    """The best k with at most `cap` from one document.

    While too few are left, the search is repeated without the documents that are full.
    """
    chosen = NO_HITS
    counts: collections.Counter[Hashable] = collections.Counter()
    depth = k
    while True:
        depth *= _DEPTH_GROWTH
        found = retrieve(mask, depth)
        documents = [_document_of(row) for row in snapshot.rows(found.slots)]
        within_cap = np.zeros(len(documents), bool)
        for i, document in enumerate(documents):
            counts[repr(document)] += 1
            within_cap[i] = document is None or counts[repr(document)] <= cap
        chosen = chosen.joined(found.pick(within_cap))
        if len(chosen.slots) >= k or len(found.slots) < depth:
            return chosen.pick(np.argsort(-chosen.scores, kind="stable")[:k])

        full = {repr(each): each for each in documents if each and counts[repr(each)] >= cap}
        mask = mask & ~snapshot.mask(_from_any(tuple(full.values())), mask)
        mask[found.slots] = False


def _document_of(row: Row) -> object:
    """What names a passage's document. With none of `_DOCUMENT_NAMES`, it stands alone."""
    for field, key in _DOCUMENT_NAMES:
        name = row.source if field == "source" else metadata.load_key(row.metadata, key, None)
        if not foreign.is_missing(name) and name != "":
            return name
    return None


def _from_any(documents: tuple[object, ...]) -> Or:
    """A filter for passages whose `_document_of` is one of these."""
    ways = []
    unnamed: list[Condition] = []
    for field, key in _DOCUMENT_NAMES:
        ways.append(And((*unnamed, Condition(key, "in", documents, field))))
        unnamed.append(Condition(key, "in", (None, ""), field))
    return Or(tuple(ways))
