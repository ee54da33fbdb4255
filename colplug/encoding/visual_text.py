"""Prepares text for a visual model, whose processor wraps it in a template of its own."""

import difflib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from colplug.encoding.windows import WindowSize
from colplug.text.normalization import Normalized, normalize_with_offsets
from colplug.utils.arrays import Ints

_CONTROL_NAMES = ("image_token", "video_token", "fake_image_token", "end_of_utterance_token")


class Piece(NamedTuple):
    """A part of a plain text that the model reads at once."""

    text: str
    start: int


class TextPreparer:
    """Cuts text into pieces, and finds those pieces again among a template's tokens."""

    def __init__(self, processor: Any) -> None:
        self._tokenizer = processor.tokenizer
        added = self._tokenizer.added_tokens_decoder.values()
        controls = {token.content for token in added if token.special}
        controls |= {str(getattr(processor, name, None) or "") for name in _CONTROL_NAMES}
        choices = "|".join(map(re.escape, filter(None, controls)))
        self._control_start = re.compile(f"(?={choices})." if choices else "(?!)", re.DOTALL)

    def pieces(self, text: str, size: WindowSize) -> tuple[Normalized, list[Piece]]:
        """The text's plain form, and that in pieces. A blank text has none.

        Text that spells a control token, such as `<img>`, has its first character blanked. So it
        is read as text, and every other character keeps its place.
        """
        plain = normalize_with_offsets(text)
        safe = self._control_start.sub(" ", plain.text)
        if not safe.strip():
            return plain, []
        _, spans = self._tokens(safe)
        if len(spans) <= size.tokens:
            return plain, [Piece(safe, 0)]
        stride = size.tokens - min(size.overlap, size.tokens // 2)
        pieces = []
        for first in range(0, len(spans) - size.tokens + stride, stride):
            start = int(spans[first, 0])
            end = int(spans[first : first + size.tokens, 1].max())
            pieces.append(Piece(safe[start:end], start))
        return plain, pieces

    def spans(self, piece: Piece, ids: Sequence[int]) -> Ints:
        """For each of the model's `ids`, its span in the plain text; (0, 0) for the template's."""
        # A template that ends in a space changes the piece's first token, so both ways are tried.
        bare = self._aligned(piece, "", ids)
        spaced = self._aligned(piece, " ", ids)
        return max(bare, spaced, key=lambda spans: int(np.ptp(spans, axis=1).sum()))

    def _aligned(self, piece: Piece, before: str, ids: Sequence[int]) -> Ints:
        own_ids, own_spans = self._tokens(before + piece.text)
        own_spans = np.maximum(own_spans - len(before), 0) + piece.start
        spans = np.zeros((len(ids), 2), np.int64)
        matcher = difflib.SequenceMatcher(None, own_ids, ids, autojunk=False)
        for own, found, count in matcher.get_matching_blocks():
            spans[found : found + count] = own_spans[own : own + count]
        spans[spans[:, 0] == spans[:, 1]] = 0
        return spans

    def _tokens(self, text: str) -> tuple[list[int], Ints]:
        tokens = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return tokens["input_ids"], np.array(tokens["offset_mapping"], np.int64).reshape(-1, 2)
