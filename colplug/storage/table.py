"""The LanceDB table: its schema, and reading one version of it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from colplug.errors import IncompatibleTableError, StorageError
from colplug.images.stored import StoredImage
from colplug.quantization.codec import Codec, Packed, even_parts
from colplug.settings import DEFAULT_STORAGE, FORMAT, Settings
from colplug.storage.backends.base import Backend
from colplug.storage.rows import Row
from colplug.utils.arrays import Array, Ints, offsets_of

RECORD = "colplug"  # The key of the field metadata that holds the settings and the rotation.
IMAGE = "image"  # A column that is added when the first image is written.
_PART_IMAGE_BYTES = 32 << 20


def new_schema(settings: Settings) -> pa.Schema:
    """The columns of a new table. Those for vectors are added once their dimension is known."""
    metadata = {
        "id": {"lance-schema:unenforced-primary-key": "true"},
        "text": {RECORD: record_of(settings)},
    }
    strings = [pa.field(n, pa.string(), n != "id", metadata.get(n)) for n in Row._fields]
    return pa.schema([*strings, pa.field("stamp", pa.int64()), pa.field("length", pa.int64())])


def record_of(settings: Settings) -> str:
    return settings.model_dump_json(exclude={"dimension"})


def vector_fields(codec: Codec) -> list[pa.Field]:
    """The columns that hold vectors stored by this codec."""
    record = {RECORD: json.dumps({"dimension": codec.dimension, "rotation": codec.signs})}
    if codec.bits == 16:
        vector = pa.list_(pa.float16(), codec.dimension)
        return [pa.field("vectors", pa.list_(vector), metadata=record)]
    return [
        pa.field("vectors", pa.list_(pa.list_(pa.uint8(), codec.row_bytes)), metadata=record),
        pa.field("mean", pa.list_(pa.from_numpy_dtype(codec.mean_type), codec.mean_size)),
    ]


class Contents(NamedTuple):
    """All that is written for some rows."""

    rows: Sequence[Row]
    packed: Packed  # It must be compact.
    images: Sequence[StoredImage | None]

    def pick(self, which: list[int]) -> Contents:
        rows = [self.rows[i] for i in which]
        images = [self.images[i] for i in which]
        return Contents(rows, self.packed.pick(np.array(which)).compact(), images)


def to_stream(
    contents: Contents, stamps: Ints, schema: pa.Schema, codec: Codec
) -> pa.Table | pa.RecordBatchReader:
    """`to_arrow`, but a part at a time if the images are too many to hold at once."""
    parts = even_parts(np.array([i.size if i else 0 for i in contents.images]), _PART_IMAGE_BYTES)
    if len(parts) == 1:
        return to_arrow(contents, stamps, schema, codec)
    numbers = list(range(len(stamps)))
    tables = (to_arrow(contents.pick(numbers[p]), stamps[p], schema, codec) for p in parts)
    batches = (batch for table in tables for batch in table.to_batches())
    return pa.RecordBatchReader.from_batches(schema, batches)


def to_arrow(contents: Contents, stamps: Ints, schema: pa.Schema, codec: Codec) -> pa.Table:
    """Rows in the table's schema."""
    rows, packed, images = contents
    vector = schema.field("vectors").type.value_type
    values = packed.codes.view(vector.value_type.to_pandas_dtype()).ravel()
    columns: dict[str, Any] = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    columns |= {"stamp": stamps, "length": packed.lengths}
    columns["vectors"] = pa.ListArray.from_arrays(
        offsets_of(packed.lengths), pa.FixedSizeListArray.from_arrays(values, type=vector)
    )
    if codec.spec.quantized:
        means = codec.store_means(packed.means)
        columns["mean"] = pa.FixedSizeListArray.from_arrays(means.ravel(), codec.mean_size)
    if IMAGE in schema.names:
        columns[IMAGE] = [image and image.read() for image in images]
    return pa.table(columns, schema=schema)


def rows_of(data: pa.Table) -> list[Row]:
    return list(map(Row, *(data[name].to_pylist() for name in Row._fields), strict=True))


def images_of(data: pa.Table) -> list[StoredImage | None]:
    if IMAGE not in data.column_names:
        return [None] * len(data)
    return [file and StoredImage.of(file) for file in data[IMAGE].to_pylist()]


def packed_of(data: pa.Table, codec: Codec) -> Packed:
    """A copy of the stored vectors in some rows."""
    vectors = _whole(data["vectors"])
    offsets = vectors.offsets.to_numpy().astype(np.int64)
    codes = vectors.flatten().flatten().to_numpy().view(np.uint8).reshape(-1, codec.row_bytes)
    return Packed(codes.copy(), offsets[:-1] - offsets[0], np.diff(offsets), means_of(data, codec))


def means_of(data: pa.Table, codec: Codec) -> Array:
    """A copy of some rows' mean vectors. In `float16` storage they have no columns."""
    if not codec.spec.quantized:
        return np.zeros((len(data), 0), np.float16)
    stored = _whole(data["mean"]).flatten().to_numpy()
    return codec.load_means(stored.reshape(-1, codec.mean_size))


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class Table:
    """One version of a table. It never moves on, so threads can share it.

    Where `previous` has the same records, its settings and codec are reused.
    """

    def __init__(self, backend: Backend, lance: Any, previous: Table | None = None) -> None:
        self.backend = backend
        self.lance = lance
        self.version: int = lance.version
        self.schema: pa.Schema = lance.schema
        self.records: tuple[bytes | None, ...] = self._record("text"), self._record("vectors")
        """The settings and the rotation as stored. Where they are equal, so are stored vectors."""
        if previous is not None and previous.records == self.records:
            self.settings: Settings = previous.settings
            self._codec: Codec | None = previous._codec
            return
        record, vectors = (json.loads(text or "{}") for text in self.records)
        self.settings = _read_settings(record, vectors.get("dimension"), backend)
        self._codec = Codec(self.settings.storage, **vectors) if vectors else None

    @staticmethod
    def open(
        backend: Backend, previous: Table | None = None, *, fresh: bool = False
    ) -> Table | None:
        """The newest version, or `None` if there is no table.

        LanceDB's caches go by version number. With `fresh` they are dropped, which is needed
        wherever the table may have another history than the one that they were filled from.
        """
        with backend.translate_errors("open"):
            lance = backend.open(fresh=fresh)
            return None if lance is None else Table(backend, lance, previous)

    def _record(self, column: str) -> bytes | None:
        metadata = self.schema.field(column).metadata if column in self.schema.names else None
        return (metadata or {}).get(RECORD.encode())

    def stores_like(self, other: Table) -> bool:
        """Whether the same stored bytes stand for the same vectors in both."""
        same_storage = self.settings.storage == other.settings.storage
        return same_storage and self._record("vectors") == other._record("vectors")

    @property
    def codec(self) -> Codec:
        if self._codec is None:
            raise StorageError(f"The table {self.backend} has no vectors yet.")
        return self._codec

    @property
    def vector_columns(self) -> list[str]:
        return ["vectors", "mean"] if self.codec.spec.quantized else ["vectors"]

    @property
    def image_columns(self) -> list[str]:
        """Empty until an image has been written."""
        return [IMAGE] if self.settings.images and IMAGE in self.schema.names else []

    def count(self) -> int:
        with self.backend.translate_errors("read"):
            return int(self.lance.count_rows())

    def scan(self, columns: list[str], where: str | None = None) -> pa.Table:
        """Some columns of the rows that match an SQL condition, or of all."""
        with self.backend.translate_errors("read"):
            query = self.lance.search().select(columns)
            return (query.where(where) if where else query).to_arrow()

    def take(self, row_ids: Ints, columns: list[str]) -> pa.Table:
        """The rows with these LanceDB ids, in no particular order."""
        with self.backend.translate_errors("read"):
            return self.lance.take_row_ids(row_ids.tolist()).select(columns).to_arrow()


def _read_settings(record: dict[str, Any], dimension: int | None, backend: Backend) -> Settings:
    """The settings in a table's record, unless it is someone else's or a newer colplug's."""
    if "format" not in record:
        raise IncompatibleTableError(
            f"The table {backend} was not made by colplug, so it is left alone. Use another name."
        )
    if isinstance(record["format"], int) and record["format"] > FORMAT:
        raise IncompatibleTableError(
            f"The table {backend} has format {record['format']}, and this colplug reads up to "
            f"{FORMAT}. Upgrade colplug."
        )
    try:
        # A record that does not say who chose its storage had it chosen, unless it is the default.
        implied = {"storage_named": record.get("storage") != DEFAULT_STORAGE}
        return Settings.model_validate(implied | record | {"dimension": dimension})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0]) if error.errors()[0]["loc"] else "settings"
        raise IncompatibleTableError(
            f"The table {backend} has {name}={record.get(name)!r}, which this colplug does not "
            "know. Upgrade colplug."
        ) from None


def one_of(column: str, numbers: Ints) -> str:
    """An SQL condition. SQL is built from numbers alone, never from a user's text."""
    return f"{column} IN ({','.join(map(str, numbers.tolist()))})"
