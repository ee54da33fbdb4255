"""Holds one version of a table while it is copied.

Writing a copy can take hours where text is encoded again, and the source's writers remove old
versions within seconds. So the version is read first, at full speed, into a temporary file.
"""

import itertools
import tempfile
from collections.abc import Iterator
from typing import NamedTuple, Self

import pyarrow as pa

from colplug.filters.tree import Filter
from colplug.images.stored import StoredImage
from colplug.quantization.codec import Packed
from colplug.snapshots.loaded import READ_ROWS
from colplug.snapshots.long_reads import read_one_version
from colplug.snapshots.read_size import ReadSize
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.rows import Row
from colplug.storage.table import IMAGE, images_of, packed_of, rows_of
from colplug.utils.arrays import Ints
from colplug.utils.cache_folders import scratch_folder

_PART_VECTORS = 250_000
_MEMORY_BYTES = 64 << 20  # A larger version passes through the disk.


class _Part(NamedTuple):
    """Some rows in the file, as an Arrow stream."""

    start: int
    size: int


class _Spooled(NamedTuple):
    """Where one passage is."""

    id: str
    part: _Part
    row: int


class Spool:
    """The passages that match `scope`, as of one version. Use it in a `with` block."""

    def __init__(self, source: SnapshotTracker, scope: Filter | None) -> None:
        self._backend = source.backend
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, dir=scratch_folder())  # noqa: SIM115
        self._read_size = ReadSize(READ_ROWS)
        self.has_images = False
        try:
            self.table, self._passages = read_one_version(source, scope, self._append)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def ids(self) -> list[str]:
        return [passage.id for passage in self._passages]

    def __len__(self) -> int:
        return len(self._passages)

    def __iter__(self) -> Iterator[tuple[Row, Packed, StoredImage | None]]:
        """Each passage's row, stored vectors and image, in the order of writing."""
        for part, passages in itertools.groupby(self._passages, lambda passage: passage.part):
            with self._backend.translate_errors("read the temporary copy of"):
                self._file.seek(part.start)
                data = pa.ipc.open_stream(self._file.read(part.size)).read_all()
                rows = rows_of(data)
                packed = packed_of(data, self.table.codec)
                images = images_of(data)
            for passage in passages:
                yield rows[passage.row], packed.passage(passage.row), images[passage.row]

    def _append(self, snapshot: Snapshot, slots: Ints) -> Iterator[_Spooled]:
        lengths = snapshot.lengths[slots]
        contents = [*Row._fields, *snapshot.table.image_columns]
        start = 0
        while start < len(slots):
            stop = start + self._read_size.rows_within(lengths[start:], _PART_VECTORS)
            data = snapshot.read(slots[start:stop], [*contents, *snapshot.table.vector_columns])
            self._read_size.observe(len(data), data.select(contents).nbytes)
            self.has_images |= IMAGE in contents and data[IMAGE].null_count < len(data)
            part = self._write(data)
            for row, passage_id in enumerate(data["id"].to_pylist()):
                yield _Spooled(passage_id, part, row)
            start = stop

    def _write(self, data: pa.Table) -> _Part:
        with self._backend.translate_errors("make a temporary copy of"):
            start = self._file.tell()
            with pa.ipc.new_stream(self._file, data.schema) as stream:
                stream.write_table(data)
            return _Part(start, self._file.tell() - start)
