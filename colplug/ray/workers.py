"""The actors that encode and write, and how many of them a cluster holds."""

import contextlib
import dataclasses
import functools
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from colplug.collection import Collection
from colplug.encoding.encoder import Encoder
from colplug.errors import CollectionNotFoundError
from colplug.internals import CollectionSpec
from colplug.ray.columns import ColumnMapping

_MAX_DEFAULT_CPUS = 4  # For each worker. Each holds a model, so fewer and larger ones save memory.


class PoolSize(NamedTuple):
    """How many actors there are, and what each reserves."""

    workers: int
    cpus_per_worker: float


class PoolOptions(BaseModel):
    """The arguments of `index_dataset` that size the pool of actors, checked."""

    model_config = ConfigDict(frozen=True, title="index_dataset")

    workers: Annotated[int, Field(ge=1)] | None
    cpus_per_worker: Annotated[float, Field(gt=0)] | None
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)]
    batch_size: Annotated[int, Field(ge=1)]

    def fit(self, resources: dict[str, float]) -> PoolSize:
        """Fill in what was left out, so that the pool uses a cluster with these resources."""
        cluster_cpus = resources.get("CPU", 0)
        gpus = self.gpus_per_worker
        room_by_gpus = int(resources.get("GPU", 0) / gpus) if gpus else None

        cpus = self.cpus_per_worker
        if cpus is None:
            even_share = cluster_cpus // (self.workers or room_by_gpus or 1)
            cpus = max(1, min(_MAX_DEFAULT_CPUS, even_share))

        workers = self.workers
        if workers is None:
            workers = int(cluster_cpus / cpus)
            if room_by_gpus is not None:
                workers = min(workers, room_by_gpus)
        if not workers:
            raise ValueError(
                f"This cluster has no room for a worker with {cpus:g} CPUs and {gpus:g} GPUs. "
                "If it grows on demand, pass workers=."
            )
        return PoolSize(workers, cpus)


def spec_for_workers(collection: Collection, threads: int, *, on_gpu: bool) -> CollectionSpec:
    """The collection's spec, with an encoder for a worker's hardware in place of the driver's."""
    spec = collection.spec()
    hardware: dict[str, Any] = {"threads": threads, "device": "cuda" if on_gpu else "cpu"}
    encoder = Encoder(**spec.encoder.settings.model_dump() | hardware)
    return dataclasses.replace(spec, encoder=encoder)


def open_in_worker(spec: CollectionSpec) -> Collection:
    """The driver's collection. Another table at the same path, on this node's disk, will not do."""
    with contextlib.suppress(CollectionNotFoundError):
        found = Collection(
            spec.uri,
            spec.name,
            model=spec.encoder,
            storage_options=spec.storage_options,
            create=False,
        )
        if found.settings.table_id == spec.table_id:
            return found if spec.scope is None else found.scoped(spec.scope)
    raise CollectionNotFoundError(
        f"A worker does not see the collection {spec.name!r} in {spec.uri}. On several "
        "machines, use a bucket, or a folder that they share."
    )


class IndexPassages:
    """The actor. Ray repeats the batch of one that dies, and ids make the repeat harmless.

    Ray logs an actor's arguments, which is why a `CollectionSpec` shows no keys.
    """

    def __init__(self, spec: CollectionSpec, columns: ColumnMapping) -> None:
        # Opened by the first batch, so that a failure is reported rather than retried as a crash.
        self._collection = functools.cache(functools.partial(open_in_worker, spec))
        self._columns = columns

    def __call__(self, batch: Any) -> Any:
        self._collection().add_passages(self._columns.passages(batch), build_index=False)
        return {"rows": [len(batch)]}
