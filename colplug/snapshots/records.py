"""A passage's *record*: its mean, its codes and its row, in one run of bytes.

Each of the three is padded to whole stored tokens, so that kernels can read the codes in place.
"""

from collections.abc import Sequence

import numpy as np
import orjson

from colplug.quantization.codec import Codec, Packed
from colplug.simd.jit import brief_kernel
from colplug.simd.vector import at, prefetch
from colplug.snapshots.slots import Slots
from colplug.storage.rows import Row
from colplug.storage.table import packed_of, rows_of
from colplug.utils.arrays import CACHE_LINE, Array, Bytes, Ints

_MEAN_TYPE = np.dtype(np.float16)
_AHEAD = 8  # How many records ahead memory is asked for.


def read_passages(slots: Slots, which: Ints) -> tuple[list[Row], Packed]:
    """The rows and the vectors of some ascending live slots, from the table."""
    names = [*Row._fields, *slots.table.vector_columns]
    data = slots.read(which, names) if len(which) else slots.table.schema.empty_table()
    return rows_of(data), packed_of(data, slots.table.codec)


def dump_row(row: Row) -> bytes:
    return orjson.dumps(tuple(row))


def load_row(saved: memoryview) -> Row:
    return Row._make(orjson.loads(saved))


class RecordLayout:
    """Lays one table's records out. Their parts are measured in *units* of one stored token."""

    def __init__(self, codec: Codec) -> None:
        self.unit_bytes = codec.row_bytes
        self._mean_size = codec.rotated_dimension
        self.mean_units: int = self.units(self._mean_size * _MEAN_TYPE.itemsize)

    def units[Size: (int, Ints)](self, size: Size) -> Size:
        """How many units hold so many bytes."""
        return (size + self.unit_bytes - 1) // self.unit_bytes

    def pack(self, packed: Packed, rows: Sequence[bytes]) -> Bytes:
        """The records of some passages, end to end: (units, unit bytes)."""
        means = np.zeros((len(rows), self.mean_units * self.unit_bytes), np.uint8)
        means[:, : self._mean_size * _MEAN_TYPE.itemsize] = packed.means.view(np.uint8)
        spans = zip(packed.starts.tolist(), (packed.starts + packed.lengths).tolist(), strict=True)
        parts: list[bytes | Array] = []
        for mean, (start, stop), row in zip(means, spans, rows, strict=True):
            parts += mean, packed.codes[start:stop], row, bytes(-len(row) % self.unit_bytes)
        return np.frombuffer(bytearray().join(parts), np.uint8).reshape(-1, self.unit_bytes)

    def vectors(self, records: Bytes, starts: Ints, lengths: Ints) -> Packed:
        """The vectors in the records that start at these units. Their codes are not copied."""
        means = np.empty((len(starts), self._mean_size), _MEAN_TYPE)
        _copy_starts(records, starts, means.view(np.uint8))
        return Packed(records, starts + self.mean_units, lengths, means)


@brief_kernel
def _copy_starts(records: Bytes, starts: Ints, out: Bytes) -> None:
    """Fill each row of `out` with the first bytes of a record. `starts` are in units."""
    unit_bytes = records.shape[1]
    size = out.shape[1]
    for i in range(len(starts)):
        ahead = starts[min(i + _AHEAD, len(starts) - 1)] * unit_bytes
        for line in range(0, size + CACHE_LINE, CACHE_LINE):
            prefetch(records, ahead + line)
        record = at(records, starts[i] * unit_bytes)
        row = at(out, i * size)
        for j in range(size):
            row[j] = record[j]
