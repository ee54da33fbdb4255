"""Tells the user, once, when a model cannot read much of what is written to its table."""

import logging
from collections.abc import Sequence

from colplug.encoding.checkpoint import ALIASES
from colplug.encoding.protocol import TokenEncoder

logger = logging.getLogger(__name__)

_MUCH = 0.25  # Of the letters that were sampled.
_MIN_LETTERS = 12  # Fewer may be a stray name or a formula.
_SAMPLED_TEXTS = 16  # From each batch.
_SAMPLED_CHARACTERS = 200  # From the middle of each text, past any title.


class UnreadableTextWarning:
    """Samples the text that one collection writes, and keeps a running count."""

    def __init__(self) -> None:
        self._letters = 0
        self._unreadable = 0.0
        self._has_warned = False

    def observe(self, encoder: TokenEncoder, texts: Sequence[str]) -> None:
        if self._has_warned:
            return
        for text in texts[:: max(1, len(texts) // _SAMPLED_TEXTS)]:
            start = max(0, (len(text) - _SAMPLED_CHARACTERS) // 2)
            sample = text[start : start + _SAMPLED_CHARACTERS]
            letters = sum(map(str.isalpha, sample))
            self._letters += letters
            self._unreadable += letters * encoder.unknown_share(sample)
        if self._unreadable >= max(_MIN_LETTERS, _MUCH * self._letters):
            self._has_warned = True
            self._warn(encoder.settings.model)

    def _warn(self, model: str) -> None:
        advice = 'To search it by meaning too, make the collection with model="multilingual".'
        if model == ALIASES["multilingual"]:
            advice = "To search it by meaning too, use a model that was trained on its language."
        logger.warning(
            "%s cannot read about %.0f%% of the text being written, which will be found by its "
            "exact words only. %s",
            model,
            100 * self._unreadable / self._letters,
            advice,
        )
