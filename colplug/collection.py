"""The collection: passages in a LanceDB table, searched by MaxSim."""

import copy
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Literal, NoReturn, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from colplug import limits
from colplug.encoding.encoder import Encoder
from colplug.encoding.resolver import Model, SettingsResolver
from colplug.errors import CollectionNotFoundError, ScopeError
from colplug.explain.explanation import Explanation
from colplug.filters import Filter, FilterLike, all_of, parse_filter
from colplug.filters.parse import parse_selective
from colplug.passages import Hit, Passage, Source
from colplug.search.indexes import Indexes
from colplug.search.options import Mmr, SearchOptions
from colplug.search.searcher import Searcher
from colplug.settings import Info, Settings, Storage
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage import hints, metadata
from colplug.storage.backends.locate import locate
from colplug.storage.rows import Row
from colplug.utils.arrays import Ints, Mask
from colplug.writing import copying
from colplug.writing.batches import Batch, Item, items_of, passages_of, replacement
from colplug.writing.writer import Writer, check_scope

logger = logging.getLogger(__name__)

Uri = str | os.PathLike[str]
CACHE_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True, repr=False)
class CollectionSpec:
    """What another process needs to open a collection. It holds credentials, so it has no repr."""

    uri: str | None
    name: str
    storage_options: dict[str, str]
    scope: Filter | None
    table_id: str
    encoder: Encoder


class Collection:
    """Passages and their token vectors. Threads can share one, and processes can share a table.

    Args:
        uri: A folder or an `s3://` address. With `None` the table is kept in memory.
        name: The table's name there.
        model: A late-interaction checkpoint's name or folder, or an `Encoder`.
        storage: "int4" (the default), "int2" or "float16".
        pool_factor: Merge similar tokens, to store this many times fewer vectors.
        storage_options: An object store's endpoint, region and keys.
        create: Whether a missing table is made. If not, it is an error.
        cache_bytes: Vectors and text are kept in memory while they fit in this.

    An existing table records `model`, `storage` and `pool_factor`, so they can be left out. Its
    first write settles the model: until then, it can be opened with another.
    """

    def __init__(
        self,
        uri: Uri | None = None,
        name: str = "passages",
        *,
        model: Model | None = None,
        storage: Storage | None = None,
        pool_factor: float | None = None,
        storage_options: Mapping[str, str] | None = None,
        create: bool = True,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._backend = locate(uri, name, storage_options)
        self._resolver = SettingsResolver(model, storage, pool_factor)
        self._cache_bytes = limits.check_count(cache_bytes, "cache_bytes")
        self._tracker = SnapshotTracker(
            self._backend, self._cache_bytes, self._resolver.check_compatible
        )
        self._indexes = Indexes(self._backend)
        self._writer = Writer(self._tracker, self._indexes, self._resolver, create)
        self._searcher = Searcher(self._tracker, self._indexes, self._resolver)
        self._scope: Filter | None = None
        hints.refuse_table_folder(self._backend)
        try:
            empty = not self._writer.snapshot().count
        except CollectionNotFoundError as error:
            found = hints.hints(self._backend, tables=True)
            raise CollectionNotFoundError(" ".join([str(error), *found])) from None
        if empty and (found := hints.hints(self._backend, tables=False)):
            logger.warning("The collection %s is empty. %s", self._backend, " ".join(found))

    @property
    def uri(self) -> str | None:
        return self._backend.uri

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def is_scoped(self) -> bool:
        return self._scope is not None

    @property
    def settings(self) -> Settings:
        return self._resolver.effective_settings(self._tracker.current().table.settings)

    @property
    def encoder(self) -> Encoder:
        """The table's encoder. It loads the model when it is first used."""
        return self._resolver.unchecked_encoder(self.settings)

    def spec(self) -> CollectionSpec:
        """A description that can be pickled and sent to a worker."""
        return CollectionSpec(
            uri=self.uri,
            name=self.name,
            storage_options=self._backend.options(),
            scope=self._scope,
            table_id=self.settings.table_id,
            encoder=self.encoder,
        )

    def add(
        self,
        texts: Iterable[str],
        *,
        ids: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
        vectors: Iterable[ArrayLike] | None = None,
    ) -> list[str]:
        """Add passages, or replace those with the same ids. Returns the ids, made up if not given.

        A list is checked whole before anything is written. Long work is committed as it goes, and
        text that the table has already encoded is not encoded again. `vectors`, one
        (tokens, dimension) array a passage, are stored in place of the model's.
        """
        return self.add_passages(passages_of(texts, ids, metadatas), vectors=vectors)

    def add_passages(
        self,
        passages: Iterable[Passage],
        *,
        vectors: Iterable[ArrayLike] | None = None,
        build_index: bool = True,
    ) -> list[str]:
        """`add` for whole passages. Many parallel writers can leave the index to `optimize`."""
        items = self._checked(passages, vectors)
        total = len(items) if isinstance(items, Sized) else None
        groups = (Batch([item], []) for item in items)
        return self._writer.write(groups, self._scope, total, index=build_index)

    def add_from(self, other: "Collection") -> list[str]:
        """`add` another collection's passages. Their vectors are kept if its model is the same."""
        if not isinstance(other, Collection):
            raise TypeError(f"add_from takes a Collection, not a {type(other).__name__}.")
        self._writer.snapshot()  # Like any write, this makes a table that was dropped.
        if copying.is_same_table(self._tracker, other._tracker):
            return [item.row.id for item in self._checked(other.find(), None)]
        source = other._tracker, other._scope
        return copying.transfer(*source, self._writer, self._scope, self.encoder)

    def replace(
        self, sources: Mapping[str, Iterable[Passage]] | Iterable[tuple[str, Iterable[Passage]]]
    ) -> list[str]:
        """Make each source's passages these and no others, in one commit a source."""
        if not isinstance(sources, Mapping):
            pairs = limits.check_many(sources, "sources")
            return self._writer.write(map(replacement, pairs), self._scope, None)
        groups = list(map(replacement, sources.items()))
        self._check_scope([item for each in groups for item in each.items])
        return self._writer.write(groups, self._scope, sum(len(each.items) for each in groups))

    def update_metadata(self, metadatas: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the metadata of the passages with these ids, in one commit. None is encoded."""
        if not isinstance(metadatas, Mapping):
            raise TypeError("metadatas must be a dict from each id to its new metadata.")
        new = {
            key: metadata.dump(value, f"The metadata of {key!r}")
            for key, value in metadatas.items()
        }

        def change(snapshot: Snapshot) -> tuple[Ints, list[Row]]:
            found = snapshot.find("id", limits.check_ids(list(new)), self._scope)
            if missing := new.keys() - found.keys():
                raise KeyError(f"There is no passage with the id {min(missing)!r}.")
            slots = np.array(list(found.values()), np.int64)
            return slots, [row._replace(metadata=new[row.id]) for row in snapshot.rows(slots)]

        self._writer.rewrite(change, self._scope)

    def delete(self, ids: Iterable[str] | None = None, *, filter: FilterLike | None = None) -> int:
        """Delete the passages that have these ids and match this filter. Returns how many."""
        if ids is None and filter is None:
            raise ValueError("delete needs ids or a filter. To delete everything, call clear().")
        tree = all_of(self._scope, None if filter is None else parse_selective(filter, "delete"))
        keys = None if ids is None else limits.check_ids(ids)

        def choose(snapshot: Snapshot) -> Mask:
            return snapshot.mask(tree, None if keys is None else snapshot.having("id", keys))

        return self._writer.delete(choose)

    def clear(self) -> int:
        """Delete every passage, and keep the table and its settings. Returns how many."""
        return self._writer.delete(lambda snapshot: snapshot.mask(self._scope))

    def drop(self) -> None:
        """Remove the table itself."""
        if self._scope is not None:
            raise ScopeError("A scoped view cannot drop its table. Use clear().")
        self._writer.drop()

    def search(
        self,
        query: str | ArrayLike,
        k: int = 4,
        *,
        filter: FilterLike | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """The best k passages that match `filter`, best first.

        Args:
            query: Text, or a (tokens, dimension) array. A blank query lists passages, at score 0.
            k: How many. There are fewer only if fewer match.
            filter: A dict, a function of the metadata, or a tree from `colplug.filters`.
            options: `mode` and the other `SearchOptions`.
        """
        return self._searcher.search([query], k, self._scope, filter, options)[0]

    def search_many(
        self,
        queries: Iterable[str | ArrayLike],
        k: int = 4,
        *,
        filter: FilterLike | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[list[Hit]]:
        """`search` for each query. They are encoded in batches, and searched on all cores."""
        many = list(limits.check_many(queries, "queries"))
        return self._searcher.search(many, k, self._scope, filter, options)

    def search_mmr(
        self,
        query: str | ArrayLike,
        k: int = 4,
        *,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: FilterLike | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """k unlike passages out of the best `fetch_k`. With `lambda_mult=1`, just the best k."""
        mmr = Mmr(fetch_k=fetch_k, lambda_mult=lambda_mult)
        return self._searcher.search([query], k, self._scope, filter, options, mmr)[0]

    def explain(self, query: str, id: str) -> Explanation:
        """Which words of a passage answered which words of the query."""
        return self._searcher.explain(query, limits.check_ids([id])[0], self._scope)

    def get(self, ids: Iterable[str]) -> list[Passage]:
        """The passages with these ids, in this order. Unknown and repeated ids are left out."""
        keys = list(dict.fromkeys(limits.check_ids(ids)))

        def choose(snapshot: Snapshot) -> Ints:
            found = snapshot.find("id", keys, self._scope)
            return np.array([found[key] for key in keys if key in found], np.int64)

        return self._passages(choose)

    def find(
        self, filter: FilterLike | None = None, *, limit: int | None = None, offset: int = 0
    ) -> list[Passage]:
        """The passages that match, in the order in which they were last written."""
        tree, offset = self._tree(filter), limits.check_count(offset, "offset") if offset else 0
        stop = None if limit is None else offset + limits.check_count(limit, "limit")
        return self._passages(lambda snapshot: np.flatnonzero(snapshot.mask(tree))[offset:stop])

    def sources(self, names: Iterable[str] | None = None) -> dict[str, Source]:
        """The hash and the passages' ids of these sources, or of all."""
        wanted = None if names is None else list(limits.check_many(names, "names"))
        return self._tracker.read(lambda snapshot: snapshot.sources(wanted, self._scope))

    def count(self, filter: FilterLike | None = None) -> int:
        tree = self._tree(filter)
        return self._tracker.read(lambda snapshot: int(np.count_nonzero(snapshot.mask(tree))))

    def info(self) -> Info:
        """The settings, the counts within the scope, and the sizes of the whole table."""
        lengths = self._tracker.read(lambda snapshot: snapshot.lengths[snapshot.mask(self._scope)])
        with self._backend.translate_errors("measure"):
            return Info(
                settings=self.settings,
                passages=len(lengths),
                vectors=int(lengths.sum()),
                table_bytes=self._backend.table_bytes(),
                index_bytes=self._indexes.saved_bytes(),
            )

    def scoped(self, filter: FilterLike) -> Self:
        """A view through which nothing outside `filter` can be read, changed or deleted."""
        view = copy.copy(self)
        view._scope = all_of(self._scope, parse_selective(filter, "scope"))
        return view

    def optimize(self) -> None:
        """Compact the table, remove its old versions and update its indexes, now and fully."""
        self._writer.optimize()

    def copy(
        self,
        uri: Uri | None,
        name: str | None = None,
        *,
        model: Model | None = None,
        storage: Storage | None = None,
        pool_factor: float | None = None,
        storage_options: Mapping[str, str] | None = None,
        overwrite: bool | Literal["saved"] = False,
    ) -> "Collection":
        """Copy the passages to another table, and return it. Text is encoded only if it must be.

        With `overwrite`, a table that is there ends up with these passages and no others (within
        this view's scope, which the result then keeps). Its old ones are deleted last, so a crash
        loses nothing. `overwrite="saved"` does that only to an earlier such copy, and not if that
        would delete passages that were added to it since.
        """
        old = self.settings
        target = Collection(
            uri,
            self.name if name is None else name,
            model=self.encoder if model is None else model,
            storage=old.storage if storage is None else storage,
            pool_factor=old.pool_factor if pool_factor is None else pool_factor,
            storage_options=storage_options,
            cache_bytes=self._cache_bytes,
        )
        if copying.is_same_table(self._tracker, target._tracker):
            return self
        scope, other = self._scope, None if model is None else target.encoder
        with copying.claim(target._tracker, overwrite, self._tracker, scope):
            ids = copying.transfer(self._tracker, scope, target._writer, scope, other)
            target._writer.delete(lambda now: now.mask(scope) & ~now.having("id", ids))
        target._writer.maintenance.finish()  # The folder may be about to be zipped or uploaded.
        target._scope = scope if overwrite else None  # The table may hold others' passages.
        return target

    def close(self) -> None:
        """Finish tidying up, and free the memory. Every write was already saved."""
        if self._scope is None:
            self._writer.maintenance.finish()
            self._tracker.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Collection({self.uri!r}, {self.name!r}){' scoped' if self.is_scoped else ''}"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, _: object) -> Self:
        """Frameworks copy their components. A copy of a handle is a handle to the same table."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Collection cannot be pickled, as it may hold credentials. Open it again by its uri, "
            "or save one that is in memory with copy(uri)."
        )

    def _tree(self, filter: FilterLike | None) -> Filter | None:
        return all_of(self._scope, parse_filter(filter))

    def _checked(
        self, passages: Iterable[Passage], vectors: Iterable[Any] | None
    ) -> Iterable[Item]:
        items = items_of(passages, vectors, self._writer.settings().dimension)
        if isinstance(items, list):
            self._check_scope(items)
        return items

    def _check_scope(self, items: list[Item]) -> None:
        if self._scope is not None:
            rows = [item.row for item in items]
            self._tracker.read(lambda snapshot: check_scope(snapshot, rows, self._scope))

    def _passages(self, choose: Callable[[Snapshot], Ints]) -> list[Passage]:
        def read(snapshot: Snapshot) -> list[Passage]:
            return [row.passage() for rows in snapshot.batches(choose(snapshot)) for row in rows]

        return self._tracker.read(read)
