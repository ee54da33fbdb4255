"""From text to the terms that BM25 counts.

A *word* is a run of letters and digits, with any punctuation that joins it into a name, such as
`pool_idle_timeout`, `E-4012` or `C++`. A plain word has one *term*, its stem. A joined name has a
term for the whole and one for each part, so a search finds the parts and prefers the whole.
Scripts without spaces have a term for each character and each pair of neighbours.

Passages and queries have the same terms. Only a query uses their weights, and drops stop words.
"""

import functools
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

import regex

from colplug.text.normalization import SOFT_HYPHEN, normalize_with_offsets
from colplug.text.stemming import stem

VERSION = 1
"""Raise it when any text would get other terms, so that saved indexes are made again."""

# Finding words.
_LETTER = r"[\p{L}\p{M}\p{N}]"
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED = rf"[[\p{{L}}\p{{Nl}}]&&[{''.join(rf'[[:scx={s}:]]' for s in _UNSPACED_SCRIPTS)}]]"
_SPACED = rf"[{_LETTER}--{_UNSPACED}]"
_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*", regex.VERSION1)

_ATOM = rf"(?!\p{{M}}){_SPACED}++(?:\+\+|[+#](?!{_SPACED}))?"  # With the signs of C++ and C#.
_JOINT = rf"[-./\\@&'{SOFT_HYPHEN}]|_++|::?|(?<=\d),(?=\d)"
_LEADING_DOT = rf"(?<!{_SPACED}|[.)\]])\.(?=[A-Za-z])"  # As in .NET and .env.
_NAME = rf"(?:{_LEADING_DOT})?{_ATOM}(?:(?:{_JOINT}){_ATOM})*+"
_EMOJI = r"[\p{Extended_Pictographic}--[©®™]]"
_WORD = regex.compile(rf"(?P<unspaced>(?:{_CHARACTER.pattern})++)|{_NAME}|{_EMOJI}", regex.VERSION1)

# Telling what kind of word one is.
_POSSESSIVE = regex.compile(rf"'[sS](?!{_LETTER})")
_GROUPED = r"[1-9]\d{0,2}(?:,\d\d(?=,))*+(?:[,']\d{3})++"  # 12,500 and 12'500 and 1,25,000.
_THOUSANDS = regex.compile(rf"(?<![\d,'.]){_GROUPED}(?![,']?\d)")
_DOTTED_THOUSANDS = regex.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")
_NUMBER = regex.compile(r"\d+(?:[.,']\d+)+")
_LETTER_WITH_SIGN = regex.compile(r"\p{L}(?:\+\+|#)")  # C++ is no kind of C.
_PREFIXED = regex.compile(r"\p{L}{1,2}-\p{L}+")  # E-mail and co-operate are also written solid.
_COMPOUND = regex.compile(r"(?:\d+|\p{Lu}?\p{Ll}+)(?:[-/']\p{Lu}?\p{Ll}+)+")
_CONTRACTION = regex.compile(r"(?:(?<!^[cC]a)n't|'(?:t|s|m|re|ve|ll|d))$")
_HAN = regex.compile(r"\p{Han}")
# A name's spelling may vary in all punctuation but that between digits, and C++'s and .NET's.
_OPTIONAL_JOINTS = regex.compile(rf"(?<=\D)[-./\\@&':_{SOFT_HYPHEN}]|[-./\\@&':](?=\D)(?<!^.)|_")

# Where a name comes apart, from the loosest joint to the tightest.
_JOINTS = [
    regex.compile(pattern, regex.VERSION1)
    for pattern in (
        r"[/\\@:]+",
        r"(?<!\d)\.|\.(?!\d)",
        r"_+",
        r"-",
        rf"[+#&{SOFT_HYPHEN}]+|(?<!\d)'|'(?!\d)",
        r"(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})",  # fetchInvoice, HTTPServer
        r"(?<=\d)(?=\p{L})|(?<=\p{L})(?=\d)",
        r"\.",
        r"[,']",
    )
]

STOP_WORDS = frozenset(
    """
    a about am an and any are as at be been being but by can could did do does doing for from had
    has have he her him his how i if in into is it its me my of on or our she should so some such
    than that the their them then there these they this those to us was we were what when where
    which who whom whose why with would you your
    """.split()
)


class _Shares(NamedTuple):
    """What a query gives to the whole of a word and to each part, where a plain word gets 1."""

    whole: float
    part: float


_NAME_SHARES = _Shares(whole=0.75, part=0.5)
_COMPOUND_SHARES = _Shares(whole=0.25, part=0.75)  # Other writers put a space for the hyphen.
_NUMBER_SHARES = _Shares(whole=1.0, part=0.1)  # 12,500 has little to do with 500.
_PAIR_WEIGHT = 0.5
_SOUND_WEIGHT = 0.25  # For a letter or syllable among others. A Chinese character is a word.

_RECENT_QUERIES = 8
_REMEMBERED_WORDS = 1 << 15  # A few thousand words make up most of any text.
_LONGEST_REMEMBERED = 40


class Term(NamedTuple):
    """What BM25 counts, and how much it weighs in a query."""

    text: str
    weight: float


class Word(NamedTuple):
    """`text[start:end]` of the text as given, and its terms."""

    start: int
    end: int
    terms: list[Term]


def plain_form(text: str) -> str:
    """The form of a text that `terms_of` takes, whole or cut at any spaces."""
    return normalize_with_offsets(text, mark_breaks=True).text


def terms_of(plain: str) -> Iterable[str]:
    """The terms of some text in its `plain_form`, once for each occurrence."""
    if _is_simple(plain):  # Most calls are for one such word.
        return [stem(plain)]
    return (term.text for found in _WORD.finditer(plain) for term in _terms_of_word(found))


@functools.lru_cache(_RECENT_QUERIES)
def query_words(query: str) -> list[Word]:
    """The words that a query is searched for: all but its stop words, if it has any others.

    The stages of one search share the list, so it must not be changed.
    """
    plain = normalize_with_offsets(query, mark_breaks=True)
    words = list(_WORD.finditer(plain.text))
    stops = [_is_stop_word(words, position) for position in range(len(words))]
    if not all(stops):
        words = [word for word, stop in zip(words, stops, strict=True) if not stop]
    spans = plain.original_spans([word.span() for word in words]).tolist()
    return [
        Word(start, end, list(_terms_of_word(word)))
        for (start, end), word in zip(spans, words, strict=True)
    ]


def passage_words(text: str, wanted: Set[str] | None = None) -> list[Word]:
    """The words of a text in order. In scripts without spaces, each term counts as a word.

    Given some `wanted` terms, words that have none of them may be left out, which is far quicker.
    """
    plain = normalize_with_offsets(text, mark_breaks=True)
    stretches = [(0, len(plain.text))] if wanted is None else _stretches_with(wanted, plain.text)
    words: list[Word] = []
    for found in (found for span in stretches for found in _WORD.finditer(plain.text, *span)):
        if found["unspaced"]:
            words += _characters_and_pairs(found, wanted)
        else:
            words.append(Word(found.start(), found.end(), list(_terms_of_word(found))))
    spans = plain.original_spans([word[:2] for word in words]).tolist()
    return [Word(start, end, word.terms) for (start, end), word in zip(spans, words, strict=True)]


def _stretches_with(wanted: Set[str], plain: str) -> list[tuple[int, int]]:
    """The spans between spaces that may hold one of these terms."""
    spans = []
    start = 0
    for stretch in plain.split(" "):
        end = start + len(stretch)
        terms = _remembered_terms(stretch) if end - start <= _LONGEST_REMEMBERED else None
        if terms is None or not wanted.isdisjoint(terms):
            spans.append((start, end))
        start = end + 1
    return spans


@functools.lru_cache(_REMEMBERED_WORDS)
def _remembered_terms(stretch: str) -> tuple[str, ...] | None:
    """None in a script without spaces, where a stretch is no word and will hardly come again."""
    if not stretch.isascii() and _CHARACTER.search(stretch):
        return None
    return tuple(terms_of(stretch))


def _is_simple(word: str) -> bool:
    """Whether it is ASCII digits, or ASCII letters that are all small after the first."""
    if not word.isascii():
        return False
    return word.isdigit() or (word.isalpha() and (word.islower() or word.istitle()))


def _is_stop_word(words: list[regex.Match[str]], position: int) -> bool:
    """IT and WHO are names. So is the A of vitamin A, but not one that follows no other word."""
    word = _CONTRACTION.sub("", words[position][0])
    if word.lower() not in STOP_WORDS:
        return False
    if word in ("A", "I"):
        return position == 0 or words[position - 1][0].lower() in STOP_WORDS
    return not word.isupper()


def _terms_of_word(found: regex.Match[str]) -> Iterable[Term]:
    if _is_simple(word := found[0]):
        return [Term(stem(word), 1.0)]
    if found["unspaced"]:
        return (gram.terms[0] for gram in _characters_and_pairs(found))
    return _terms_of_name(_POSSESSIVE.sub("", word) if "'" in word else word, 1.0)


def _characters_and_pairs(run: regex.Match[str], wanted: Set[str] | None = None) -> Iterator[Word]:
    text = run.string
    previous = None
    end = run.start()
    for character in _CHARACTER.findall(text, run.start(), run.end()):
        start, end = end, end + len(character)
        if previous is not None and (wanted is None or text[previous:end] in wanted):
            yield Word(previous, end, [Term(text[previous:end], _PAIR_WEIGHT)])
        if wanted is None or character in wanted:
            is_word = _HAN.match(character) or (start, end) == run.span()
            yield Word(start, end, [Term(character, 1.0 if is_word else _SOUND_WEIGHT)])
        previous = start


def _terms_of_name(name: str, weight: float) -> Iterator[Term]:
    """The whole, and then the terms of each part."""
    if not (parts := _parts(name)):
        yield Term(stem(name), weight)
        if len(name) > 1 and name.isupper() and name.lower() in STOP_WORDS:
            yield Term(name, weight)  # No stem is in capitals, so this tells IT from it.
        return
    shares = _shares(name)
    yield Term(stem(_solid(name)), weight * shares.whole)
    if _DOTTED_THOUSANDS.fullmatch(name):  # In much of the world it is no decimal.
        parts.append(name.replace(".", ""))
    for part in parts:
        yield from _terms_of_name(part, weight * shares.part)


def _solid(name: str) -> str:
    """A name without the punctuation in which its spellings differ."""
    if "," in name or "'" in name:
        name = _THOUSANDS.sub(lambda number: number[0].replace(",", "").replace("'", ""), name)
    return _OPTIONAL_JOINTS.sub("", name)


def _shares(name: str) -> _Shares:
    if _NUMBER.fullmatch(name):
        return _NUMBER_SHARES
    if _COMPOUND.fullmatch(name) and not _PREFIXED.fullmatch(name):
        return _COMPOUND_SHARES
    return _NAME_SHARES


def _parts(name: str) -> list[str]:
    """A name cut at its loosest kind of joint, or nothing if it has no joint."""
    is_one_kind = name.isdecimal() or (name.isalpha() and (name.isupper() or name[1:].islower()))
    if is_one_kind or len(name) == 1 or _LETTER_WITH_SIGN.fullmatch(name):
        return []
    for joint in _JOINTS:
        if len(parts := joint.split(name)) > 1:
            return [part for part in parts if part]
    return []
