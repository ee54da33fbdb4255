"""Cuts running text at paragraphs, or else sentences, or else words, in linear time."""

import re
from collections.abc import Iterator

from semantic_text_splitter import TextSplitter

# The library's time grows with the square of its input, so it gets this many chunks at a time.
_WINDOW_CHUNKS = 16
# A line break inside a sentence, in text that was wrapped to a width.
_WRAP = re.compile(r"(?<=[^\n]{40}[^\s.:!?])\n(?! *(?:\n|[-*•] |\d+[.)] ))")
_SURROGATE = re.compile("[\ud800-\udfff]")  # The library takes only valid Unicode.
_SENTENCE_END = re.compile(r"[.!?]\s")
_LONGEST_MEAN_SENTENCE = 400  # Text with fewer full stops is a log or a list, whose lines matter.


def cut_prose(text: str, size: int, overlap: int = 0) -> Iterator[tuple[int, str]]:
    """Chunks of at most `size` characters, each with its offset in `text`."""
    if len(text) <= size:
        if text.strip():
            yield len(text) - len(text.lstrip()), text.strip()
        return
    splitter = TextSplitter(size, overlap)
    start = 0
    while start < len(text):
        stop = start + _WINDOW_CHUNKS * size
        window = text[start:stop]
        chunks = splitter.chunk_indices(_SURROGATE.sub("?", _unwrapped(window)))
        if stop < len(text) and chunks and chunks[-1][0] > 0:
            stop = start + chunks.pop()[0]  # The window may have cut it short.
        for offset, chunk in chunks:
            yield start + offset, window[offset : offset + len(chunk)]
        start = stop


def _unwrapped(text: str) -> str:
    """Text of the same length, in which the splitter will not mistake a wrap for a good cut."""
    sentences = len(_SENTENCE_END.findall(text))
    if sentences * _LONGEST_MEAN_SENTENCE < len(text):
        return text
    return _WRAP.sub(" ", text)
