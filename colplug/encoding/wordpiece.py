"""BERT's tokenizer as a kernel, for finding the tokens of a search's hits again.

The tokenizers library takes longer over ten hits than the search that found them. Its tokens and
offsets are the same as these, and it remains the judge of what each character is.
"""

import enum
import unicodedata

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from colplug.simd.jit import brief_kernel, helper, inline
from colplug.simd.vector import Pointer, at
from colplug.utils.arrays import Array, Ints, offsets_of

_CODE_POINTS = 0x110000
_SLOTS_PER_PIECE = 2  # At least, in the hash table.
# A slot has a hash in its upper bits, and a token id plus one in these. A free one is 0.
_ID_MASK = np.uint64(2**24 - 1)
# A piece is known by its hash. One that continues a word starts from another seed.
_OPENING_SEED = np.uint64(0xCBF29CE484222325)
_CONTINUING_SEED = np.uint64(0x84222325CBF29CE4)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_BITS = np.uint64(32)
_ABSENT = -1

type _Pieces = tuple[Array, int, int, int]
"""A hash table of the pieces, the unknown token, and the longest piece and word."""


class _Kind(enum.IntEnum):
    """What the tokenizer does with a character."""

    NOT_ASKED = 0
    COMPLEX = 1  # It becomes several characters, or may change places with its neighbour.
    DROPPED = 2
    SPACE = 3
    ALONE = 4  # A word by itself, as punctuation is.
    LETTER = 5


class WordPiece:
    """Gives a BERT tokenizer's tokens and their offsets. Threads can share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._normalizer = tokenizer.normalizer
        self._pre_tokenizer = tokenizer.pre_tokenizer
        self._pieces: _Pieces | None = None  # Made on first use, as a plain search needs none.
        added = tokenizer.get_added_tokens_decoder().values()
        self._added = [token.content for token in added if not token.special]
        # By code point, filled in as characters are met.
        self._kinds = np.zeros(_CODE_POINTS, np.uint8)
        self._read_as = np.zeros(_CODE_POINTS, np.uint32)

    @staticmethod
    def of(tokenizer: Tokenizer) -> WordPiece | None:
        """None for a tokenizer of another kind. Special tokens in a text must be read as text."""
        is_bert = (
            isinstance(tokenizer.model, models.WordPiece)
            and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        )
        return WordPiece(tokenizer) if is_bert else None

    def tokenize(self, text: str) -> tuple[Ints, Ints] | None:
        """The tokens' ids and their (tokens, 2) offsets, or None if only the library can tell."""
        if self._added and self._may_hold_added_token(text):
            return None
        self._pieces = self._pieces or _pieces_of(self._tokenizer)
        points = _code_points(text)
        least_kind, ids, offsets = _tokenize(points, self._kinds, self._read_as, self._pieces)
        if least_kind == _Kind.NOT_ASKED:
            for point in np.unique(points[self._kinds[points] == _Kind.NOT_ASKED]).tolist():
                self._ask_about(chr(point))
            return self.tokenize(text)
        return None if least_kind == _Kind.COMPLEX else (ids, offsets)

    def _may_hold_added_token(self, text: str) -> bool:
        normalize = self._normalizer.normalize_str
        read = normalize(text)
        return any(token in text or normalize(token) in read for token in self._added)

    def _ask_about(self, character: str) -> None:
        """Learn a character's kind from how the library splits it between two letters."""
        read = self._normalizer.normalize_str(character)
        words = [word for word, _ in self._pre_tokenizer.pre_tokenize_str(f"a{read}a")]
        core = read.strip(" ")
        if not read:
            kind = _Kind.DROPPED
        elif words == ["a", "a"]:
            kind = _Kind.SPACE
        elif len(core) > 1 or unicodedata.combining(core):
            kind = _Kind.COMPLEX
        else:
            kind = _Kind.ALONE if words == ["a", core, "a"] else _Kind.LETTER
            self._read_as[ord(character)] = ord(core)
        self._kinds[ord(character)] = kind  # Last, as another thread may be reading.


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _pieces_of(tokenizer: Tokenizer) -> _Pieces:
    model = tokenizer.model
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    lengths = np.fromiter(map(len, vocabulary), np.int64)
    table = np.zeros(1 << (_SLOTS_PER_PIECE * len(vocabulary) + 1).bit_length(), np.uint64)
    _fill_table(
        _code_points("".join(vocabulary)),
        offsets_of(lengths),
        np.fromiter(vocabulary.values(), np.int32),
        _code_points(model.continuing_subword_prefix),
        table,
    )
    unknown = vocabulary[model.unk_token]
    return table, unknown, int(lengths.max()), model.max_input_chars_per_word


@inline
def _extended(key: np.uint64, point: np.uint32) -> np.uint64:
    """The hash of a piece that is one character longer."""
    mixed = (key ^ np.uint64(point)) * _MULTIPLIER
    return mixed ^ (mixed >> _HALF_BITS)


@inline
def _slot_of(key: np.uint64, table: Pointer, size: int) -> int:
    """The slot that holds this key, or else the free one where it belongs."""
    slot = np.int64(key) & (size - 1)
    while table[slot] and (table[slot] ^ key) > _ID_MASK:
        slot = (slot + 1) & (size - 1)
    return int(slot)


@brief_kernel
def _fill_table(points: Array, offsets: Ints, tokens: Array, prefix: Array, table: Array) -> None:
    """Enter each token, whose piece is `points[offsets[i] : offsets[i + 1]]`, in a hash table."""
    for i, token in enumerate(tokens):
        piece = points[offsets[i] : offsets[i + 1]]
        _enter(_OPENING_SEED, piece, token, table)
        shared = 0
        while shared < min(len(prefix), len(piece)) and piece[shared] == prefix[shared]:
            shared += 1
        if shared == len(prefix):
            _enter(_CONTINUING_SEED, piece[shared:], token, table)


@helper
def _enter(key: np.uint64, piece: Array, token: int, table: Array) -> None:
    for point in piece:
        key = _extended(key, point)
    table[_slot_of(key, at(table, 0), len(table))] = key & ~_ID_MASK | np.uint64(token + 1)


@brief_kernel
def _tokenize(
    points: Array, kinds: Array, read_as: Array, pieces: _Pieces
) -> tuple[int, Ints, Ints]:
    """The least `_Kind` among the (characters,) `points`, and then their ids and offsets."""
    table, unknown, longest_piece, longest_word = pieces
    # The text as the tokenizer reads it, and where each of those characters was.
    read = np.empty(len(points), np.uint32)
    places = np.empty(len(points), np.int64)
    opens_word = np.ones(len(points) + 1, np.bool_)
    size = 0
    least_kind = previous = _Kind.SPACE.value
    for place, point in enumerate(points):
        kind = int(np.int64(kinds[point]))
        least_kind = min(least_kind, kind)
        if kind >= _Kind.ALONE.value:
            read[size] = read_as[point]
            places[size] = place
            opens_word[size] = min(kind, previous) != _Kind.LETTER.value
            size += 1
        if kind != _Kind.DROPPED.value:
            previous = kind

    ids = np.empty(size, np.int64)
    offsets = np.empty((size, 2), np.int64)
    prefixes = np.empty(longest_piece, np.uint64)
    count = 0
    stop = 0
    while stop < size:
        word_start = start = stop
        word_count = count
        stop += 1
        while not opens_word[stop]:
            stop += 1
        while start < stop:
            # The longest piece that fits is taken. Where none does, the whole word is unknown.
            key = _OPENING_SEED if start == word_start else _CONTINUING_SEED
            length = min(stop - start, longest_piece) if stop - word_start <= longest_word else 0
            for i in range(length):
                key = _extended(key, read[start + i])
                prefixes[i] = key
            token = _ABSENT
            while length:
                slot = _slot_of(prefixes[length - 1], at(table, 0), len(table))
                token = int(np.int64(table[slot] & _ID_MASK)) - 1
                if token != _ABSENT:
                    break
                length -= 1
            if not length:
                token, count, start, length = unknown, word_count, word_start, stop - word_start
            ids[count] = token
            offsets[count, 0] = places[start]
            offsets[count, 1] = places[start + length - 1] + 1
            count += 1
            start += length
    return least_kind, ids[:count], offsets[:count]
