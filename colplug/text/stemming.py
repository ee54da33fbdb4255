"""One form for all the spellings and inflections of a word."""

import unicodedata

import regex
import Stemmer

# A word's script is all that is known of its language, so each script gets its commonest one.
_LANGUAGE_OF_SCRIPT = {
    "Latin": "english",
    "Cyrillic": "russian",
    "Greek": "greek",
    "Arabic": "arabic",
    "Devanagari": "hindi",
    "Tamil": "tamil",
    "Armenian": "armenian",
}
_LANGUAGE = regex.compile(
    "|".join(rf"(?P<{name}>\p{{{script}}})" for script, name in _LANGUAGE_OF_SCRIPT.items())
)
# The marks that writers may leave out: accents, Hebrew points, and Arabic vowels and stretching.
# The breve of the Cyrillic short i makes another letter, as do the marks of Indic scripts.
_OPTIONAL_MARKS = regex.compile(
    r"(?!(?<=\u0438)\u0306)[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f\u0670]"
)
_UNDECOMPOSED_LETTERS = str.maketrans(
    {"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "\u0131": "i"}
)
_OTHER_DIGIT = regex.compile(r"(?![0-9])\d")
# With no cache of its own, a stemmer holds the GIL for a whole call, so threads can share it.
_STEMMERS = {name: Stemmer.Stemmer(name, maxCacheSize=0) for name in _LANGUAGE_OF_SCRIPT.values()}

STEMMER_VERSION: str = Stemmer.version()


def stem(word: str) -> str:
    """The stem of a normalized word, in lower case and without accents."""
    if word.isascii():
        return _stem("english", word.lower())
    word = _folded(word) or word
    script = _LANGUAGE.match(word)
    return _stem(script.lastgroup, word) if script and script.lastgroup else word


def _stem(language: str, word: str) -> str:
    stemmed: str = _STEMMERS[language].stemWord(word)
    return stemmed or word


def _folded(word: str) -> str:
    word = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFD", word.casefold()))
    word = _OTHER_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], digit[0])), word)
    return unicodedata.normalize("NFC", word.translate(_UNDECOMPOSED_LETTERS))
