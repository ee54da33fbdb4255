"""Works out from a tokenizer's vocabulary which tokens are words, and which scripts it reads."""

import collections
import functools
import unicodedata

from tokenizers import Tokenizer

from colplug.encoding.spec import Vocabulary

# An English vocabulary has a few hundred stray Chinese characters, and Russian letter by letter.
# A script counts as covered if it meets any one of these.
_MIN_SUBWORDS = 200  # Pieces of several letters.
_MIN_PIECES = 1_000  # Pieces of any length: Chinese is often read a character at a time.
_MIN_SHARE = 0.1  # Of all pieces with letters, for a small vocabulary.


def describe_vocabulary(tokenizer: Tokenizer, unknown: int | None) -> Vocabulary:
    """Survey every token. This takes seconds for a large vocabulary, so the result is cached."""
    size = max(tokenizer.get_vocab().values()) + 1
    continuation = getattr(tokenizer.model, "continuing_subword_prefix", None) or ""
    decoded = (tokenizer.decode([token], skip_special_tokens=False) for token in range(size))
    pieces = [piece.strip().removeprefix(continuation) for piece in decoded]
    wordless = [token for token, piece in enumerate(pieces) if not any(map(_has_meaning, piece))]
    return Vocabulary(
        size=size,
        unknown=unknown,
        wordless=tuple(wordless),
        scripts=_covered_scripts(set(pieces)),
    )


@functools.lru_cache(1 << 16)
def script_of(letter: str) -> str:
    """The first word of a letter's Unicode name, such as LATIN, CYRILLIC, CJK or HANGUL."""
    return unicodedata.name(letter, "").partition(" ")[0]


def _has_meaning(character: str) -> bool:
    """Letters and digits have, and so has a symbol such as an emoji. Punctuation has not."""
    if character.isascii():
        return character.isalnum()
    return unicodedata.category(character)[0] in "LNS"


def _covered_scripts(pieces: set[str]) -> frozenset[str]:
    totals: collections.Counter[str] = collections.Counter()
    subwords: collections.Counter[str] = collections.Counter()
    for piece in pieces:
        scripts = {script_of(character) for character in piece if character.isalpha()}
        totals.update(scripts)
        if len(piece) > 1:
            subwords.update(scripts)
    enough_pieces = min(_MIN_PIECES, _MIN_SHARE * totals.total())
    return frozenset(
        script
        for script, total in totals.items()
        if total >= enough_pieces or subwords[script] >= _MIN_SUBWORDS
    )
