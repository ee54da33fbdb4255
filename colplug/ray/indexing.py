"""The driver's side of indexing a Ray Dataset."""

import math
from collections.abc import Iterable, Iterator, Sequence

import ray
from ray.data import ActorPoolStrategy, Dataset

from colplug import limits
from colplug.collection import Collection
from colplug.passages import Passage
from colplug.ray.columns import ColumnMapping
from colplug.ray.workers import IndexPassages, PoolOptions, spec_for_workers
from colplug.writing.batches import check_passages

_BATCH_TEXTS = 512
_BATCH_IMAGES = 16


def index_dataset(
    dataset: Dataset,
    collection: Collection,
    *,
    text_column: str = "text",
    image_column: str | None = None,
    id_column: str | None = None,
    metadata_columns: Sequence[str] | None = None,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float = 0,
    batch_size: int | None = None,
) -> int:
    """Add each row of `dataset` as a passage, then optimize. Returns the number of rows.

    Every row is checked before any is written, and one id on different rows is an error.
    Running it again, after a failure or on newer data, encodes only text that the table lacks.

    Args:
        dataset: The rows.
        collection: In a bucket, or in a folder that every node sees at the same path.
        text_column: The column of text. Beside images, it is optional.
        image_column: A column of image files' bytes or paths, for a visual model.
        id_column: A column of strings or integers; by default "id". Without one, a passage's id is
            derived from its text and metadata.
        metadata_columns: By default, all the others. Nulls are left out, and a column of dicts
            called "metadata" gives its keys.
        workers: How many actors. By default, as many as fit the cluster.
        cpus_per_worker: By default, up to 4.
        gpus_per_worker: 1, or a fraction to share a GPU. With 0, CPUs encode.
        batch_size: The rows that a worker takes at a time. By default 512, or 16 with images.
    """
    if not isinstance(dataset, Dataset) or not isinstance(collection, Collection):
        raise TypeError("index_dataset takes a Ray Dataset and then a colplug Collection.")
    if collection.uri is None:
        raise ValueError("Workers cannot reach a collection in memory. Give it a uri.")
    if image_column is not None:
        collection.internals.writer.check_visual()
    if metadata_columns is not None:
        metadata_columns = list(limits.check_many(metadata_columns, "metadata_columns"))
    if batch_size is None:
        batch_size = _BATCH_TEXTS if image_column is None else _BATCH_IMAGES
    options = PoolOptions(
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        batch_size=batch_size,
    )
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init(), or use local_cluster().")
    pool = options.fit(ray.cluster_resources())

    # Reading is quick beside the work of encoding. With the reading done first, the actors can
    # have every core without starving the tasks that feed them.
    blocks = dataset.repartition(target_num_rows_per_block=options.batch_size).materialize()
    row_count = int(blocks.count())
    if not row_count:
        return 0
    names = blocks.columns() or []
    columns = ColumnMapping(names, text_column, id_column, metadata_columns, image_column)
    batches = blocks.iter_batches(batch_size=None, batch_format="pyarrow")
    check_passages(_within_scope(collection, map(columns.passages, batches)))

    threads = math.ceil(pool.cpus_per_worker)
    spec = spec_for_workers(collection, threads, on_gpu=options.gpus_per_worker > 0)
    batch_count = math.ceil(row_count / options.batch_size)
    blocks.map_batches(
        IndexPassages,
        fn_constructor_args=(spec, columns),
        batch_size=options.batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=min(pool.workers, batch_count)),
        num_cpus=pool.cpus_per_worker,
        num_gpus=options.gpus_per_worker,
    ).materialize()
    collection.optimize()
    return row_count


def _within_scope(collection: Collection, batches: Iterable[list[Passage]]) -> Iterator[Passage]:
    """The passages, each after a check that a view may write it."""
    for passages in batches:
        if collection.is_scoped:
            collection.internals.check(passages)
        yield from passages
