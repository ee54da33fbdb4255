"""The LanceDB table: its schema, and reading one version of it."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from colplug.errors import IncompatibleTableError, StorageError
from colplug.quantization.codec import Codec, Packed
from colplug.settings import FORMAT, Settings
from colplug.storage.backends.base import Backend
from colplug.storage.rows import Row
from colplug.utils.arrays import Floats, Ints, offsets_of

RECORD = "colplug"  # The key of the field metadata that holds the settings and the rotation.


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
    record = {RECORD: json.dumps({"dimension": codec.dimension, "rotation": codec.signs})}
    if codec.bits == 16:
        vector = pa.list_(pa.float16(), codec.dimension)
        return [pa.field("vectors", pa.list_(vector), metadata=record)]
    return [
        pa.field("vectors", pa.list_(pa.list_(pa.uint8(), codec.row_bytes)), metadata=record),
        pa.field("mean", pa.list_(pa.float16(), codec.rotated)),
    ]


def to_arrow(rows: Sequence[Row], packed: Packed, stamps: Ints, schema: pa.Schema) -> pa.Table:
    """`packed` must be compact."""
    vector = schema.field("vectors").type.value_type
    values = packed.codes.view(vector.value_type.to_pandas_dtype()).ravel()
    columns: dict[str, Any] = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    columns |= {"stamp": stamps, "length": packed.lengths}
    columns["vectors"] = pa.ListArray.from_arrays(
        offsets_of(packed.lengths), pa.FixedSizeListArray.from_arrays(values, type=vector)
    )
    if size := packed.means.shape[1]:
        columns["mean"] = pa.FixedSizeListArray.from_arrays(packed.means.ravel(), size)
    return pa.table(columns, schema=schema)


def rows_of(data: pa.Table) -> list[Row]:
    return list(map(Row, *(data[name].to_pylist() for name in Row._fields)))


def packed_of(data: pa.Table, codec: Codec) -> Packed:
    vectors = _whole(data["vectors"])
    offsets = vectors.offsets.to_numpy().astype(np.int64)
    codes = vectors.flatten().flatten().to_numpy().view(np.uint8).reshape(-1, codec.row_bytes)
    means = np.zeros((len(data), codec.rotated), np.float16)
    if codec.rotated:
        means[:] = _whole(data["mean"]).flatten().to_numpy().reshape(means.shape)
    return Packed(codes.copy(), offsets[:-1] - offsets[0], np.diff(offsets), means)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def read_through(lance: Any, since: int) -> None:
    """Open every file of a version, and read the rows written after version `since`."""
    lance.search().select(["stamp"]).to_arrow()
    if since:
        for _ in lance.search().where(f"_row_last_updated_at_version > {since}").to_batches():
            pass
    if "vectors" in lance.schema.names:  # The indexes are made before this column.
        lance.count_rows("id > ''")
        lance.search("any", query_type="fts").select(["_score"]).limit(1).to_arrow()


def is_damage(error: Exception) -> bool:
    """Whether LanceDB found a file missing or torn. Its errors differ only in their words."""
    damage = r"corrupt file|Invalid range|Not found|LanceError\(Arrow\)"
    return bool(re.search(damage, str(error))) and not re.search(r"os error (?!2\))", str(error))


class Table:
    """One version of a table. It never moves on, so threads can share it."""

    def __init__(self, place: Backend, lance: Any, previous: "Table | None" = None) -> None:
        self.backend, self.lance = place, lance
        self.version: int = lance.version
        self.schema: pa.Schema = lance.schema
        self._records = self._record("text"), self._record("vectors")
        if previous is not None and previous._records == self._records:
            self.settings: Settings = previous.settings
            self._codec: Codec | None = previous._codec
            return
        record, vectors = (json.loads(text or "{}") for text in self._records)
        if "format" not in record:
            raise IncompatibleTableError(
                f"The table {place} was not made by colplug, so it is left alone. Use another name."
            )
        if record["format"] > FORMAT:
            raise IncompatibleTableError(
                f"The table {place} has format {record['format']}, and this colplug reads up to "
                f"{FORMAT}. Upgrade colplug."
            )
        self.settings = Settings(**record, dimension=vectors.get("dimension"))
        self._codec = Codec(self.settings.storage, **vectors) if vectors else None

    @staticmethod
    def open(place: Backend, previous: "Table | None" = None) -> "Table | None":
        """LanceDB's caches go by version number, so they are kept only while history goes on."""
        with place.translate_errors("open"):
            if (lance := place.open(fresh=previous is None)) is None:
                return None
            table = Table(place, lance, previous)
        if previous is None or (
            previous.settings.table_id == table.settings.table_id
            and previous.version <= table.version
        ):
            return table
        return Table.open(place)

    def _record(self, column: str) -> bytes | None:
        metadata = self.schema.field(column).metadata if column in self.schema.names else None
        return (metadata or {}).get(RECORD.encode())

    @property
    def codec(self) -> Codec:
        if self._codec is None:
            raise StorageError(f"The table {self.backend} has no vectors yet.")
        return self._codec

    @property
    def vector_columns(self) -> list[str]:
        return ["vectors", "mean"] if self.codec.rotated else ["vectors"]

    def count(self) -> int:
        with self.backend.translate_errors("read"):
            return int(self.lance.count_rows())

    def scan(self, columns: list[str], where: str | None = None) -> pa.Table:
        with self.backend.translate_errors("read"):
            query = self.lance.search().select(columns)
            return (query.where(where) if where else query).to_arrow()

    def take(self, row_ids: Ints, columns: list[str]) -> pa.Table:
        """In no particular order."""
        with self.backend.translate_errors("read"):
            return self.lance.take_row_ids(row_ids.tolist()).select(columns).to_arrow()

    def match(self, text: str, limit: int, row_ids: Ints | None) -> tuple[Ints, Floats]:
        """The row ids and BM25 scores of the best matches, among `row_ids` if they are given."""
        from lancedb.query import MatchQuery

        with self.backend.translate_errors("search the text of"):
            query = self.lance.search(MatchQuery(text, "text"), query_type="fts")
            if row_ids is not None:
                query = query.where(one_of("_rowid", row_ids))
            found = query.select(["_score"]).with_row_id(True).limit(limit).to_arrow()
        return found["_rowid"].to_numpy().astype(np.int64), found["_score"].to_numpy()


def one_of(column: str, numbers: Ints) -> str:
    """SQL is built from numbers alone, never from a user's text."""
    return f"{column} IN ({','.join(map(str, numbers.tolist()))})"
