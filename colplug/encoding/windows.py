"""Text to windows of token ids. Nothing is cut, and no text can become a control token."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from colplug.encoding.spec import ModelSpec, Template
from colplug.encoding.vocabulary import script_of
from colplug.encoding.wordpiece import WordPiece
from colplug.text.normalization import normalize, normalize_with_offsets
from colplug.utils.arrays import Ints, Mask
from colplug.utils.cores import chosen_threads

Task = Literal["query", "document"]

NOT_FROM_TEXT = -1
_NO_SPAN = np.zeros((1, 2), np.int64)  # It goes last, where `NOT_FROM_TEXT` points.
_BATCH_CHARACTERS = 10_000
_BATCH_TEXTS = 1_024  # A tokenizer's output is large, so only this many are held at once.
_MAX_TOKENS_A_CHARACTER = 4  # One for each byte of its UTF-8.


class Window(NamedTuple):
    """One input to the model. Each array has an entry for each token."""

    ids: Ints
    attended: int  # Tokens after these are query expansion that nothing attends to.
    kept: Mask  # Which tokens' vectors are kept.
    token_positions: Ints  # Each token's place among the text's tokens, or `NOT_FROM_TEXT`.


class WindowSize(NamedTuple):
    """The most tokens in a window, and how many of them neighbouring windows share."""

    tokens: int
    overlap: int


class Splitter:
    """Tokenizes texts for one model, and cuts those that are too long into overlapping windows."""

    def __init__(self, spec: ModelSpec) -> None:
        self._tokenizer = Tokenizer.from_str(spec.tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self._wordpiece = WordPiece.of(self._tokenizer)
        self._positions = spec.positions
        self._vocabulary = spec.vocabulary
        self._templates: dict[Task, Template] = {"query": spec.query, "document": spec.passage}
        # These are look-up tables by token id.
        unknown = spec.vocabulary.unknown
        self._is_unknown = self._table([] if unknown is None else [unknown])
        self._is_kept = {
            task: ~self._table(template.skipped) for task, template in self._templates.items()
        }
        is_word = ~self._is_unknown & ~self._table(spec.vocabulary.wordless)
        self._is_kept_word = {task: is_word & kept for task, kept in self._is_kept.items()}

    def split(self, texts: Sequence[str], task: Task, size: WindowSize) -> list[list[Window]]:
        """The model's inputs for each text. One with no word that the model knows has none."""
        prompt = self._templates[task].prompt
        split = []
        for start in range(0, len(texts), _BATCH_TEXTS):
            plain = [normalize(text) for text in texts[start : start + _BATCH_TEXTS]]
            encodings = self._tokenize([prompt + text for text in plain])
            for text, encoding in zip(plain, encodings, strict=True):
                ids = np.array(encoding.ids, np.int64)
                first = _count_prompt_tokens(encoding, prompt)
                split.append([] if text.isspace() else self._windows(ids, first, task, size))
        return split

    def spans(self, text: str, task: Task, size: WindowSize) -> Ints:
        """The (start, end) in `text` of each vector's token; (0, 0) for one that is not from it."""
        prompt = self._templates[task].prompt
        plain = normalize_with_offsets(text)
        ids, offsets = self._tokens_with_offsets(prompt + plain.text)
        first = 0
        if prompt:
            first = int(np.count_nonzero(offsets[:, 1] <= len(prompt)))
            offsets = np.maximum(offsets - len(prompt), 0)
        windows = [] if plain.text.isspace() else self._windows(ids, first, task, size)
        if not windows:
            return np.zeros((0, 2), np.int64)
        spans = np.concatenate([plain.original_spans(offsets), _NO_SPAN])
        parts = [spans.take(window.token_positions[window.kept], axis=0) for window in windows]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def count_letters(self, text: str) -> tuple[int, int]:
        """How many of a text's letters the model cannot read, and how many letters there are."""
        plain = normalize(text)
        letters = sum(map(str.isalpha, plain))
        readable = self._without_unknown_tokens(plain)
        unreadable = letters - sum(map(str.isalpha, readable))
        for character, count in collections.Counter(readable).items():
            if character.isalpha() and script_of(character) not in self._vocabulary.scripts:
                unreadable += count
        return unreadable, letters

    def _without_unknown_tokens(self, text: str) -> str:
        [encoding] = self._tokenize([text])
        ids = encoding.ids
        if self._vocabulary.unknown not in ids:
            return text
        parts = []
        done = 0
        for token, (start, end) in zip(ids, encoding.offsets, strict=True):
            if token == self._vocabulary.unknown:
                parts.append(text[done:start])
                done = end
        return "".join([*parts, text[done:]])

    def _table(self, tokens: Iterable[int]) -> Mask:
        table = np.zeros(self._vocabulary.size, bool)
        table[list(tokens)] = True
        return table

    def _tokenize(self, texts: list[str]) -> list[Encoding]:
        """The batch call releases the GIL and uses every core, which pays only for much text."""
        if sum(map(len, texts)) < _BATCH_CHARACTERS or chosen_threads():
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        encodings: list[Encoding] = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return encodings

    def _tokens_with_offsets(self, text: str) -> tuple[Ints, Ints]:
        """The tokens' ids, and their (start, end)."""
        if self._wordpiece and (tokens := self._wordpiece.tokenize(text)):
            return tokens
        [encoding] = self._tokenize([text])
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)
        return np.array(encoding.ids, np.int64), offsets.reshape(-1, 2)

    def _windows(self, ids: Ints, first: int, task: Task, size: WindowSize) -> list[Window]:
        """Cut a prompt of `first` tokens and a text into even windows. Each repeats the prompt."""
        template = self._templates[task]
        text_ids = ids[first:]
        if not np.count_nonzero(self._is_kept_word[task][text_ids]):
            return []  # Markers alone would match every query a little.

        opening = [*template.opening, *ids[:first].tolist()]
        longest = min(size.tokens, self._positions)
        room = longest - len(opening) - len(template.closing)
        if room < 2:
            raise ValueError(f"A window of {longest} tokens leaves no room for text.")
        if len(text_ids) <= room:
            return [self._wrap(opening, text_ids, first, task, longest)]
        overlap = min(size.overlap, room // 2)
        advance = len(text_ids) - overlap
        count = math.ceil(advance / (room - overlap))

        windows = []
        for i in range(count):
            start = first + i * advance // count
            stop = first + (i + 1) * advance // count + overlap
            window = self._wrap(opening, ids[start:stop], start, task, longest)
            # Each token of an overlap is kept once, from the window where it has more context.
            kept_text = window.kept[len(opening) : len(opening) + stop - start]
            if i > 0:
                kept_text[: overlap // 2] = False
            if i < count - 1:
                kept_text[len(kept_text) - overlap + overlap // 2 :] = False
            windows.append(window)
        return windows

    def _wrap(
        self, opening: list[int], text_ids: Ints, start: int, task: Task, longest: int
    ) -> Window:
        """Put the template around a text's tokens, the first of which is at position `start`."""
        template = self._templates[task]
        text = slice(len(opening), len(opening) + len(text_ids))
        length = text.stop + len(template.closing)
        expanded_length = max(length, min(template.expand_to, longest))

        tail = [*template.closing, *[template.expand_with] * (expanded_length - length)]
        ids = np.empty(expanded_length, np.int64)
        ids[: text.start] = opening
        ids[text] = text_ids
        ids[text.stop :] = tail

        kept = self._is_kept[task][ids]
        kept[text][self._is_unknown[text_ids]] = False  # Or unknown words would match each other.
        positions = np.arange(start - text.start, start - text.start + expanded_length)
        positions[: text.start] = positions[text.stop :] = NOT_FROM_TEXT
        attended = expanded_length if template.expansion_attended else length
        return Window(ids, attended, kept, positions)


def _count_prompt_tokens(encoding: Encoding, prompt: str) -> int:
    """How many of the first tokens lie wholly inside the prompt."""
    candidates = range(min(len(encoding), _MAX_TOKENS_A_CHARACTER * len(prompt)))
    spans = filter(None, map(encoding.token_to_chars, candidates))
    return sum(end <= len(prompt) for _, end in spans)
