"""How high a query's best hit scores by chance, in a table that is about something else.

A score is a mean over the query's words, so its spread falls with the square root of their number.
Among thousands of passages, a short query therefore finds a better stray match than a long one.
"""

import regex

from colplug.encoding.checkpoint import ALIASES

# For a query of one word. These were fitted with `benchmarks.quality threshold`, so that one
# threshold suits all three models. The usual one is ColBERTv2's.
_USUAL_MARGIN = 0.28
_MARGINS = {ALIASES["fast"]: 0.40, "intfloat/e5-small-v2": 0.13}
_FEWEST_WORDS = 4  # Hardly any query of the fit was shorter.

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")


def chance_margin(query: str, model: str) -> float:
    """What is taken off each of this query's hybrid scores."""
    words = max(len(_WORD.findall(query)), _FEWEST_WORDS)
    return float(_MARGINS.get(model, _USUAL_MARGIN) / words**0.5)
