"""From rows of the table to a segment.

Arrow cuts the texts at spaces and finds the distinct pieces. Only those are read in Python, and
most are remembered from earlier texts. One sort then turns the occurrences into posting lists.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from colplug.lexical.fields import searched_fields
from colplug.lexical.segment import MOST_FREQUENCY, MOST_ROWS, ROW_BITS, Segment, run_starts
from colplug.quantization.codec import even_parts
from colplug.snapshots.snapshot import Snapshot
from colplug.text.terms import plain_form, terms_of
from colplug.utils.arrays import Array, Ints, offsets_of, ranges

_COLUMNS = ["text", "encoded_text", "metadata", "extras"]
_FEW_ROWS = 32  # So few are taken from the snapshot's cache.
_BATCH_BYTES = 4_000_000  # Of text, indexed at a time. Indexing takes many times that in memory.
_FIELD_BITS = 2  # A row has up to four `searched_fields`.
_REMEMBERED_PIECES = 1 << 17
_LONGEST_REMEMBERED = 40
_HASH_BYTES = 8


def term_hashes(terms: Iterable[str]) -> Array:
    """The 64-bit numbers by which segments know these terms."""
    return _as_numbers(_hashed(terms))


def read_segments(snapshot: Snapshot, slots: Ints) -> Iterator[Segment]:
    """Segments of up to `MOST_ROWS` live slots, which must ascend."""
    if len(slots) <= _FEW_ROWS:
        rows = snapshot.rows(slots)
        columns = [[getattr(row, name) for row in rows] for name in _COLUMNS]
    else:
        data = snapshot.read(slots, _COLUMNS)
        columns = [data[name].to_pylist() for name in _COLUMNS]
    fields = list(map(searched_fields, *columns, strict=True))
    sizes = np.array([len("".join(texts).encode()) for texts in fields])
    for batch in even_parts(sizes, _BATCH_BYTES):
        yield build_segment(snapshot.stamps[slots[batch]], fields[batch])


def build_segment(stamps: Ints, fields: Sequence[Sequence[str]]) -> Segment:
    """Index up to `MOST_ROWS` rows, of which each has up to four texts.

    A row's texts often repeat each other, so a term counts as often as in the one that has it most.
    """
    texts = [plain_form(text) for own in fields for text in own]
    # Each text's row, and below that its place among the row's texts.
    owners = ranges(np.arange(len(fields)) << _FIELD_BITS, np.array(list(map(len, fields))))
    terms, found, text_numbers = _occurrences(texts)
    keys = np.sort(found << (ROW_BITS + _FIELD_BITS) | owners[text_numbers])

    firsts = run_starts(keys)
    frequencies = np.diff(firsts, append=len(keys))
    postings = keys[firsts] >> _FIELD_BITS
    if len(texts) > len(fields):
        firsts = run_starts(postings)
        frequencies = np.maximum.reduceat(frequencies, firsts)
        postings = postings[firsts]

    rows = postings & (MOST_ROWS - 1)
    return Segment(
        stamps=stamps,
        lengths=np.bincount(rows, frequencies, len(fields)).astype(np.int32),
        terms=terms,
        starts=np.append(run_starts(postings >> ROW_BITS), len(postings)),
        rows=rows.astype(np.uint16),
        frequencies=np.minimum(frequencies, MOST_FREQUENCY).astype(np.uint8),
    )


def _occurrences(texts: list[str]) -> tuple[Array, Ints, Ints]:
    """The distinct term hashes, ascending, and each occurrence's term number and text number."""
    split = pc.ascii_split_whitespace(pa.array(texts, pa.large_string()))
    # Punctuation that is never part of a word would only make more pieces distinct.
    pieces = pc.ascii_rtrim(pc.ascii_ltrim(split.flatten(), '("'), '.,;:!?)"').dictionary_encode()
    hashed = [
        _remembered_hashes(piece) if len(piece) <= _LONGEST_REMEMBERED else _hashes(piece)
        for piece in pieces.dictionary.to_pylist()
    ]
    terms, term_numbers = np.unique(_as_numbers(b"".join(hashed)), return_inverse=True)
    sizes = np.fromiter(map(len, hashed), np.int64, len(hashed)) // _HASH_BYTES

    piece_numbers = pieces.indices.to_numpy().astype(np.int64)
    counts = sizes[piece_numbers]
    found = term_numbers[ranges(offsets_of(sizes)[piece_numbers], counts)]
    return terms, found, np.repeat(pc.list_parent_indices(split).to_numpy(), counts)


def _hashes(piece: str) -> bytes:
    return _hashed(terms_of(piece))


_remembered_hashes = functools.lru_cache(_REMEMBERED_PIECES)(_hashes)


def _hashed(terms: Iterable[str]) -> bytes:
    hashed = bytearray()
    for term in terms:
        hashed += xxhash.xxh3_64_digest(term.encode())
    return bytes(hashed)


def _as_numbers(hashed: bytes) -> Array:
    return np.frombuffer(hashed, ">u8").astype(np.uint64)
