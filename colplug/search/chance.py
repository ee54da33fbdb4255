"""Discounts the scores of short queries, whose best hit can be good by chance.

A score is a mean over the query's words, so its spread falls with the square root of their number.
Among thousands of passages, a short query therefore finds a better stray match than a long one.
"""

import math

import regex

from colplug.encoding.checkpoint import ALIASES

# How prone a model is to stray matches. These were fitted with `benchmarks.quality threshold`, so
# that one threshold suits all three models. The usual one is ColBERTv2's.
_USUAL_CHANCE = 0.84
_CHANCES = {ALIASES["fast"]: 1.2, "intfloat/e5-small-v2": 0.39}
_FEWEST_WORDS = 4  # Hardly any query of the fit was shorter.

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")


def chance_discount(query: str, model: str) -> float:
    """The factor on each of this query's hybrid scores. It nears 1 for a long query."""
    words = max(len(_WORD.findall(query)), _FEWEST_WORDS)
    return 1 / (1 + _CHANCES.get(model, _USUAL_CHANCE) / math.sqrt(words))
