"""The collection: passages in a LanceDB table, searched by MaxSim."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from colplug import limits
from colplug.encoding.protocol import TokenEncoder
from colplug.encoding.resolver import Model, SettingsResolver
from colplug.errors import CollectionNotFoundError, ScopeError
from colplug.explain.explanation import Explanation
from colplug.filters import Filter, FilterLike, all_of, parse_filter
from colplug.filters.parse import parse_selective
from colplug.images.inputs import ImageLike
from colplug.images.stored import PilImage, StoredImage
from colplug.ingest.finding import Paths
from colplug.ingest.options import FileOptions, Options
from colplug.ingest.report import FileReport
from colplug.internals import CollectionSpec, Internals
from colplug.passages import Hit, Mode, Passage, Source
from colplug.search.indexes import Indexes
from colplug.search.options import Mmr, SearchOptions
from colplug.search.queries import Query
from colplug.search.searcher import Searcher
from colplug.settings import Info, Settings, Storage
from colplug.snapshots.catalog import Catalog
from colplug.snapshots.long_reads import read_one_version
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage import hints, metadata
from colplug.storage.backends.locate import locate
from colplug.storage.rows import Row
from colplug.utils.arrays import Ints, Mask
from colplug.utils.locks import Busy
from colplug.writing import copying
from colplug.writing.batches import (
    Batch,
    Item,
    Sources,
    image_passages_of,
    items_of,
    like,
    passages_of,
    replacements,
)
from colplug.writing.spool import Spool
from colplug.writing.writer import Writer

logger = logging.getLogger(__name__)

Uri = str | os.PathLike[str]
CACHE_BYTES = 1 << 30
_WARM_QUERY = "what is the first time that people use a new word"
_WARM_MMR = Mmr(fetch_k=4, lambda_mult=0.5)


class Collection:
    """Passages and their token vectors. Threads can share one, and processes can share a table.

    Args:
        uri: A folder or an `s3://` address. With `None` the table is kept in memory.
        name: The table's name there.
        model: "fast", "multilingual", "visual", the name or folder of a ColBERT checkpoint or of an
            embedding model, or an `Encoder`. The default is ColBERTv2.
        storage: "float16", "int4", "int2" or "int1". The default is "int4", or "int1" for a model
            of 256 dimensions or more.
        pool_factor: Merge similar tokens, to store this many times fewer vectors.
        storage_options: An object store's endpoint, region and keys.
        create: Whether a missing table is made. If not, it is an error.
        cache_bytes: The most memory of its own that a process keeps vectors, text and metadata in.
            Larger tables are shared between processes, in files of up to 32 times this.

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
        cache_bytes = limits.check_count(cache_bytes, "cache_bytes")
        self._tracker = SnapshotTracker(self._backend, cache_bytes, self._resolver.check_compatible)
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
    def encoder(self) -> TokenEncoder:
        """The table's encoder. It loads the model when it is first used."""
        return self._resolver.unchecked_encoder(self.settings)

    @property
    def is_visual(self) -> bool:
        """Whether the table's model reads images."""
        return self._resolver.is_visual(self.settings)

    @property
    def internals(self) -> Internals:
        """The parts that this is made of. They are not part of the public API."""
        parts = self._backend, self._tracker, self._indexes, self._searcher, self._writer
        return Internals(*parts, self._scope)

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

    def add_images(
        self,
        images: Iterable[ImageLike],
        *,
        texts: Iterable[str] | None = None,
        ids: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
        vectors: Iterable[ArrayLike] | None = None,
    ) -> list[str]:
        """`add` for pages and pictures, given as paths, bytes or PIL images.

        The model reads the images, so it must be a visual one, unless there are `vectors`. `texts`
        are what each image says, for BM25 and for excerpts.
        """
        return self.add_passages(image_passages_of(images, texts, ids, metadatas), vectors=vectors)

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
        groups = like(items, (Batch([item], []) for item in items))
        return self._writer.write(groups, self._scope, total, index=build_index)

    def add_files(self, paths: Paths, **options: Unpack[FileOptions]) -> FileReport:
        """Read, split and add these files and folders, as `colplug index` does.

        Call it again to take in what has changed. A file that cannot be read is logged and
        reported, and never stops the rest.
        """
        from colplug.ingest import sync  # The readers are slow to import, and a server needs none.

        return sync.add_files(self, paths, Options.model_validate(options))

    def add_from(self, other: Collection) -> list[str]:
        """`add` one version of another collection. Its vectors are kept if its model is ours."""
        if not isinstance(other, Collection):
            raise TypeError(f"add_from takes a Collection, not a {type(other).__name__}.")
        self._writer.snapshot()  # Like any write, this makes a table that was dropped.
        source = other.internals
        if copying.is_same_table(self._tracker, source.tracker):
            return [item.row.id for item in self._checked(other.find(), None)]
        with Spool(source.tracker, source.scope) as spool:
            return copying.transfer(spool, self._writer, self._scope, self.encoder)

    def replace(self, sources: Sources) -> list[str]:
        """Make each source's passages these and no others, in one commit a source."""
        groups = replacements(sources)
        if not isinstance(groups, list):
            return self._writer.write(groups, self._scope, None)
        items = [item for group in groups for item in group.items]
        self._writer.check(items, self._scope)
        return self._writer.write(groups, self._scope, len(items))

    def update_metadata(self, metadatas: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the metadata of the passages with these ids, in one commit. None is encoded."""
        if not isinstance(metadatas, Mapping):
            raise TypeError("metadatas must be a dict from each id to its new metadata.")
        ids = limits.check_ids(list(metadatas))
        new = {
            passage_id: metadata.dump(value, f"The metadata of {passage_id!r}")
            for passage_id, value in zip(ids, metadatas.values(), strict=True)
        }

        def change(snapshot: Snapshot) -> tuple[Ints, list[Row]]:
            found = snapshot.find("id", ids, self._scope)
            if missing := new.keys() - found.keys():
                raise KeyError(f"There is no passage with the id {min(missing)!r}.")
            slots = np.array(list(found.values()), np.int64)
            return slots, [row._replace(metadata=new[row.id]) for row in snapshot.rows(slots)]

        self._writer.rewrite(change, self._scope)

    def delete(self, ids: Iterable[str] | None = None, *, filter: FilterLike | None = None) -> int:
        """Delete the passages that have these ids and match this filter. Returns how many."""
        if ids is None and filter is None:
            raise ValueError("delete needs ids or a filter. To delete everything, call clear().")
        selected = None if filter is None else parse_selective(filter, "delete")
        tree = all_of(self._scope, selected)
        wanted = None if ids is None else limits.check_ids(ids)

        def choose(snapshot: Snapshot) -> Mask:
            return snapshot.mask(tree, None if wanted is None else snapshot.having("id", wanted))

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
        query: Query,
        k: int = 4,
        *,
        filter: FilterLike | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """The best k passages that match `filter`, best first.

        Args:
            query: Text, a (tokens, dimension) array, or an image as a `Path`, bytes or a PIL image.
                A blank query lists passages, at score 0.
            k: How many. There are fewer only if the filter or an option leaves fewer.
            filter: A dict, a function of the metadata, or a tree from `colplug.filters`.
            options: `mode` and the other `SearchOptions`.
        """
        return self._searcher.search([query], k, self._scope, filter, options)[0]

    def search_many(
        self,
        queries: Iterable[Query],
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
        query: Query,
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

    def explain(self, query: str, id: str, *, mode: Mode | None = None) -> Explanation:
        """Which words of a passage answered which words of the query, in a search of this mode."""
        return self._searcher.explain(query, limits.check_ids([id])[0], self._scope, mode)

    def get(self, ids: Iterable[str]) -> list[Passage]:
        """The passages with these ids, in this order. Unknown and repeated ids are left out."""
        wanted = list(dict.fromkeys(limits.check_ids(ids)))

        def read(snapshot: Snapshot) -> list[Passage]:
            found = snapshot.find("id", wanted, self._scope)
            slots = [found[passage_id] for passage_id in wanted if passage_id in found]
            return list(_passages(snapshot, np.array(slots, np.int64)))

        return self._tracker.read(read)

    def image(self, id: str) -> PilImage:
        """The image of the passage with this id, upright and in RGB."""
        [passage_id] = limits.check_ids([id])

        def read(snapshot: Snapshot) -> StoredImage:
            slots = snapshot.find("id", [passage_id], self._scope)
            if not slots:
                raise KeyError(f"There is no passage with the id {passage_id!r}.")
            [image] = snapshot.images(np.array([slots[passage_id]]))
            if image is None:
                raise KeyError(f"The passage {passage_id!r} has no image.")
            return image

        return self._tracker.read(read).open()

    def image_files(self, passages: Iterable[Passage]) -> list[StoredImage | None]:
        """Each hit's or passage's image as it is stored, or `None` if it has none any more."""
        digests = [passage.image_digest or "" for passage in passages]
        found = {}
        if wanted := set(filter(None, digests)):
            found = self._tracker.read(lambda snapshot: snapshot.find_images(wanted, self._scope))
        return list(map(found.get, digests))

    def find(
        self, filter: FilterLike | None = None, *, limit: int | None = None, offset: int = 0
    ) -> list[Passage]:
        """The passages that match, in the order in which they were last written."""
        tree = self._tree(filter)
        start = limits.check_count(offset, "offset") if offset else 0
        stop = None if limit is None else start + limits.check_count(limit, "limit")
        _, passages = read_one_version(self._tracker, tree, _passages, slice(start, stop))
        return passages

    def sources(self, names: Iterable[str] | None = None) -> dict[str, Source]:
        """The hash and the passages' ids of these sources, or of all."""
        wanted = None if names is None else list(limits.check_many(names, "names"))
        return self._tracker.read(lambda snapshot: snapshot.sources(wanted, self._scope))

    def catalog(self) -> Catalog:
        """The documents, pages and metadata keys within the scope, as agents' tools show them."""
        return Catalog(self._tracker, self._scope)

    def count(self, filter: FilterLike | None = None) -> int:
        """How many passages match."""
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

    def warm(self) -> None:
        """Load the model, the kernels, the indexes and the cache now, so that no search waits.

        A table that holds only the caller's own vectors loads no model.
        """
        self._tracker.read(self._indexes.warm)
        settings = self.settings
        if settings.revision is None and settings.dimension is not None:
            vectors = np.eye(1, settings.dimension, dtype=np.float32)
            self._searcher.search([vectors], 1, None, None, {}, _WARM_MMR)
        else:
            with Busy():
                encoder = self._resolver.encoder(settings)
                encoder.encode_queries([_WARM_QUERY])
                encoder.background()
            options: SearchOptions = {"highlights": not encoder.is_visual_model}
            self._searcher.search([_WARM_QUERY], 2, None, None, options, _WARM_MMR)
        self._searcher.search([_WARM_QUERY], 1, None, None, {"mode": "text"})

    def optimize(self) -> None:
        """Compact the table, erase deleted passages and old versions, and update the indexes."""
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
        overwrite: copying.Overwrite = False,
    ) -> Collection:
        """Copy one version of the passages to another table, and return that.

        Text is encoded only if it must be. What others write to the target meanwhile is kept.
        With `overwrite`, a table that is there ends up with these passages and no others (within
        this view's scope, which the result then keeps). Its old ones are deleted last, so a crash
        loses nothing. `overwrite="saved"` does that only to an earlier such copy, and not if that
        would delete passages that were added to it since.
        """
        old = self.settings
        keeps_vectors = model is None and old.dimension is not None
        if storage is None and (keeps_vectors or old.storage_named):
            storage = old.storage  # Otherwise the model's default applies.
        target = Collection(
            uri,
            self.name if name is None else name,
            model=self.encoder if model is None else model,
            storage=storage,
            pool_factor=old.pool_factor if pool_factor is None else pool_factor,
            storage_options=storage_options,
            cache_bytes=self._tracker.cache_bytes,
        )
        parts = target.internals
        if copying.is_same_table(self._tracker, parts.tracker):
            return self
        new_model = None if model is None else target.encoder
        copying.copy_table(self._tracker, parts.writer, self._scope, new_model, overwrite)
        parts.maintenance.finish()  # The folder may be about to be zipped or uploaded.
        if overwrite and self._scope is not None:  # The table may hold others' passages.
            return target.scoped(self._scope)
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
        """The passages as items to write. A list is checked now, and a stream as it is read."""
        items = items_of(passages, vectors, self._writer.settings().dimension)
        if isinstance(items, list):
            self._writer.check(items, self._scope)
        return items


def _passages(snapshot: Snapshot, slots: Ints) -> Iterator[Passage]:
    return (row.passage() for rows in snapshot.batches(slots) for row in rows)
