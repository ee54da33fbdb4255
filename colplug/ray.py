"""Indexing a Ray Dataset. Each actor holds one encoder, and writes to the table as any process."""

import contextlib
import functools
import hashlib
import json
import math
import os
import secrets
import site
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from colplug import limits
from colplug.collection import Collection
from colplug.encoding.encoder import Encoder
from colplug.errors import CollectionNotFoundError, require_extra
from colplug.passages import Passage
from colplug.storage import metadata

require_extra("ray", "ray")

import ray  # noqa: E402
from ray._private import ray_constants  # noqa: E402
from ray.data import ActorPoolStrategy, Dataset  # noqa: E402


class _Pool(BaseModel):
    model_config = ConfigDict(frozen=True, title="index_dataset")

    workers: Annotated[int, Field(ge=1)] | None
    cpus_per_worker: Annotated[float, Field(gt=0)] | None
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)]
    batch_size: Annotated[int, Field(ge=1)]

    def fit(self, resources: dict[str, float]) -> tuple[int, float]:
        """How many workers, and the CPUs of each. Each holds a model, so fewer are better."""
        cpus, gpus = resources.get("CPU", 0), self.gpus_per_worker
        workers = self.workers or (int(resources.get("GPU", 0) / gpus) if gpus else 0)
        each = self.cpus_per_worker or max(1, min(4, cpus // (workers or 1)))
        if self.workers is None:
            workers = min(workers, int(cpus / each)) if gpus else int(cpus / each)
        if not workers:
            raise ValueError(
                f"This cluster has no room for a worker with {each:g} CPUs and {gpus:g} GPUs. "
                "If it grows on demand, pass workers=."
            )
        return workers, each


def index_dataset(
    dataset: Dataset,
    collection: Collection,
    *,
    text_column: str = "text",
    id_column: str | None = None,
    metadata_columns: Sequence[str] | None = None,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float = 0,
    batch_size: int = 512,
) -> int:
    """Add each row of `dataset` as a passage, then optimize. Returns the number of rows.

    Running it again, after a failure or on newer data, encodes only text that the table lacks.

    Args:
        dataset: The rows.
        collection: In a bucket, or in a folder that every node sees at the same path.
        text_column: The column of text.
        id_column: A column of strings or integers; by default "id". Without one, a passage's id is
            derived from its text and metadata.
        metadata_columns: By default, all the others. Nulls are left out, and a column of dicts
            called "metadata" gives its keys.
        workers: How many actors. By default, as many as fit the cluster.
        cpus_per_worker: By default, up to 4.
        gpus_per_worker: 1, or a fraction to share a GPU. With 0, CPUs encode.
        batch_size: The rows that a worker takes at a time.
    """
    if not isinstance(dataset, Dataset) or not isinstance(collection, Collection):
        raise TypeError("index_dataset takes a Ray Dataset and then a colplug Collection.")
    if collection.uri is None:
        raise ValueError("Workers cannot reach a collection in memory. Give it a uri.")
    if metadata_columns is not None:
        metadata_columns = list(limits.check_many(metadata_columns, "metadata_columns"))
    pool = _Pool(
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        batch_size=batch_size,
    )
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init(), or use local_cluster().")
    workers, cpus = pool.fit(ray.cluster_resources())
    # Text is small beside the work of encoding it. With the reading done first, the actors can
    # have every core without starving the tasks that feed them.
    blocks = dataset.repartition(target_num_rows_per_block=pool.batch_size).materialize()
    if not (rows := blocks.count()):
        return 0
    columns = _Columns(blocks.columns() or [], text_column, id_column, metadata_columns)
    target = _Target(collection, math.ceil(cpus), on_gpu=pool.gpus_per_worker > 0)
    blocks.map_batches(
        IndexPassages,
        fn_constructor_args=(target, columns),
        batch_size=pool.batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=min(workers, math.ceil(rows / pool.batch_size))),
        num_cpus=cpus,
        num_gpus=pool.gpus_per_worker,
    ).materialize()
    collection.optimize()
    return int(rows)


class _Columns:
    """How a row becomes a passage."""

    def __init__(
        self, names: list[str], text: str, key: str | None, others: list[str] | None
    ) -> None:
        for name in (text, key, *(others or ())):
            if name is not None and name not in names:
                raise ValueError(f"The dataset has no column {name!r}. It has {names}.")
        self._text, self._key = text, key or ("id" if "id" in names else None)
        self._others = others

    def passages(self, batch: pa.Table) -> list[Passage]:
        return [self._passage(row) for row in batch.to_pylist(maps_as_pydicts="strict")]

    def _passage(self, row: dict[str, Any]) -> Passage:
        names = self._others
        if names is None:
            names = [name for name in row if name not in (self._text, self._key)]
        fields = _without_nulls({name: row.get(name) for name in names})
        if isinstance(fields.get("metadata"), dict):
            fields = fields.pop("metadata") | fields
        text = row.get(self._text)
        key = _content_id(text, fields) if self._key is None else row.get(self._key)
        if type(key) not in (str, int):
            raise TypeError(f"The column {self._key!r} must hold strings or integers, not {key!r}.")
        if not isinstance(text, str):
            raise TypeError(
                f"The {self._text!r} of row {key!r} must be a string, not {text!r:.80}."
            )
        return Passage(id=str(key), text=text, metadata=fields)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each row the keys of all the rows in its block, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _content_id(text: object, fields: dict[str, Any]) -> str:
    stored = json.loads(metadata.dump(fields, "The metadata of a row"))
    content = json.dumps([str(text), stored], sort_keys=True)
    return str(uuid.UUID(bytes=hashlib.sha256(content.encode()).digest()[:16]))


class _Target:
    """What a worker needs to open the collection. Ray logs arguments, and this shows nothing."""

    def __init__(self, collection: Collection, threads: int, *, on_gpu: bool) -> None:
        self._uri, self._name, self._scope = collection.uri, collection.name, collection._scope
        self._options, self._table_id = collection._backend.options(), collection.settings.table_id
        hardware: dict[str, Any] = {"threads": threads, "device": "cuda" if on_gpu else "cpu"}
        self._encoder = Encoder(**collection.encoder.settings.model_dump() | hardware)

    def open(self) -> Collection:
        with contextlib.suppress(CollectionNotFoundError):
            found = Collection(
                self._uri,
                self._name,
                model=self._encoder,
                storage_options=self._options,
                create=False,
            )
            if found.settings.table_id == self._table_id:
                return found if self._scope is None else found.scoped(self._scope)
        raise CollectionNotFoundError(
            f"A worker does not see the collection {self._name!r} in {self._uri}. On several "
            "machines, use a bucket, or a folder that they share."
        )


class IndexPassages:
    """The actor. Ray repeats the batch of one that dies, and ids make the repeat harmless."""

    def __init__(self, target: _Target, columns: _Columns) -> None:
        # Opened by the first batch, so that a failure is reported rather than retried as a crash.
        self._collection, self._columns = functools.cache(target.open), columns

    def __call__(self, batch: Any) -> Any:
        self._collection().add_passages(self._columns.passages(batch), build_index=False)
        return {"rows": [len(batch)]}


@contextlib.contextmanager
def local_cluster(*, num_cpus: int | None = None, **options: Any) -> Iterator[None]:
    """Run Ray on this machine, contacting no other. `options` go to `ray.init`.

    Even with usage statistics off, a plain `ray.init()` asks three clouds' metadata addresses
    where it is running, and finds its own address by a route to a public one.
    """
    with tempfile.TemporaryDirectory() as home:
        # Ray skips the metadata addresses only if this file is in the home folder. It is given a
        # folder of its own while it starts, and the workers get the real one back.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variable = "USERPROFILE" if os.name == "nt" else "HOME"
        runtime = dict(options.pop("runtime_env", None) or {})
        runtime["env_vars"] = {variable: str(Path.home()), **runtime.get("env_vars", {})}
        quiet = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
            "RAY_AUTH_TOKEN": _token(),  # Otherwise it is kept in the home folder.
            "PYTHONUSERBASE": site.getuserbase(),
        }
        with _environment(quiet), contextlib.ExitStack() as stack:
            before = ray_constants.ENABLE_RAY_CLUSTER  # Ray has read it, on import.
            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", before)
            ray_constants.ENABLE_RAY_CLUSTER = False
            with _environment({variable: home}):
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    resources={"TPU": 0, **options.pop("resources", {})},  # Described by metadata.
                    runtime_env=runtime,
                    include_dashboard=False,
                    **options,
                )
            stack.callback(ray.shutdown)
            yield


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _token() -> str:
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
