"""Text to windows of token ids. Nothing is cut, and no text can become a control token."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict
from tokenizers import Encoding, Tokenizer

from colplug.utils.arrays import Ints, Mask


class Template(BaseModel):
    """What a checkpoint puts around the text of a query, or of a passage."""

    model_config = ConfigDict(frozen=True)

    opening: list[int]  # Control tokens, such as [CLS] and a marker.
    prompt: str  # Ordinary text that goes before the user's.
    closing: list[int]
    skipped: list[int]  # Tokens whose vectors are dropped.
    expand_to: int = 0
    expand_with: int = 0
    expansion_seen: bool = False

    def skips(self, ids: Ints) -> Mask:
        table = np.zeros(max(self.skipped, default=0) + 2, bool)
        table[self.skipped] = True
        return table.take(ids, mode="clip")


class ModelSpec(BaseModel):
    """All that is needed to feed a checkpoint and finish its vectors, without loading it."""

    model_config = ConfigDict(frozen=True)

    tokenizer: str  # In the JSON format of the tokenizers library.
    query: Template
    passage: Template
    positions: int  # The longest window that the model takes.
    dimension: int
    normalize: bool


class Window(NamedTuple):
    """One input to the model."""

    ids: Ints
    seen: int  # Tokens after these are query expansion that nothing attends to.
    kept: Mask  # Which tokens' vectors are kept.
    tokens: Ints  # Each token's position among the text's tokens; -1 for those not from the text.


class Splitter:
    """Tokenizes texts, and cuts those that are too long into even, overlapping windows."""

    def __init__(self, recipe: ModelSpec, window: int, overlap: int) -> None:
        self._tokenizer = Tokenizer.from_str(recipe.tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self._window, self._overlap = min(window, recipe.positions), overlap

    def split(self, text: str, frame: Template) -> list[Window]:
        return self._windows(self._tokenize(text, frame), frame)

    def spans(self, text: str, frame: Template) -> Ints:
        """The (start, end) in `text` of each vector's token; (0, 0) for one that is not from it."""
        encoding = self._tokenize(text, frame)
        windows = self._windows(encoding, frame)
        tokens = np.concatenate([np.zeros(0, np.int64), *(w.tokens[w.kept] for w in windows)])
        offsets = np.fromiter(itertools.chain(*encoding.offsets, (0, 0)), np.int64).reshape(-1, 2)
        spans: Ints = np.maximum(offsets[tokens] - len(frame.prompt), 0)
        return spans

    def _tokenize(self, text: str, frame: Template) -> Encoding:
        # The batch call is the one that releases the GIL, which matters only for long text.
        if len(text) > 10_000:
            return self._tokenizer.encode_batch([frame.prompt + text], add_special_tokens=False)[0]
        return self._tokenizer.encode(frame.prompt + text, add_special_tokens=False)

    def _windows(self, encoding: Encoding, frame: Template) -> list[Window]:
        ids = np.array(encoding.ids, np.int64)
        head = range(min(len(ids), 4 * len(frame.prompt)))  # A character has four bytes at most.
        spans = filter(None, map(encoding.token_to_chars, head))
        prompt = sum(end <= len(frame.prompt) for _, end in spans)
        opening = [*frame.opening, *ids[:prompt]]
        length = len(ids) - prompt
        if frame.skips(ids[prompt:]).all():
            return []  # Markers alone would match every query a little.
        room = self._window - len(opening) - len(frame.closing)
        if room < 2:
            raise ValueError(f"A window of {self._window} tokens leaves no room for text.")
        overlap = min(self._overlap, room // 2) if length > room else 0
        count = math.ceil((length - overlap) / (room - overlap))
        windows = []
        for i in range(count):
            start = prompt + i * (length - overlap) // count
            stop = prompt + (i + 1) * (length - overlap) // count + overlap
            tokens = np.arange(start, stop)
            # Each token of an overlap is kept once, from the window where it has more context.
            own = tokens >= (start + overlap // 2 if i else start)
            own &= tokens < (stop - overlap + overlap // 2 if i < count - 1 else stop)
            windows.append(self._frame(opening, ids[start:stop], tokens, own, frame))
        return windows

    def _frame(
        self, opening: Sequence[int], text: Ints, tokens: Ints, own: Mask, frame: Template
    ) -> Window:
        length = len(opening) + len(text) + len(frame.closing)
        expansion = [frame.expand_with] * (min(frame.expand_to, self._window) - length)
        ids = np.array([*opening, *text.tolist(), *frame.closing, *expansion], np.int64)
        inside = slice(len(opening), len(opening) + len(text))
        kept, places = ~frame.skips(ids), np.full(len(ids), -1, np.int64)
        kept[inside] &= own
        places[inside] = tokens
        return Window(ids, len(ids) if frame.expansion_seen else length, kept, places)
