"""Cuts a document into passages, none of which is only a heading, front matter or a code fence."""

import bisect
import re

from semantic_text_splitter import MarkdownSplitter, TextSplitter

_FRONT_MATTER = re.compile(r"(---|\+\+\+)\n.*?\n\1$", re.DOTALL | re.MULTILINE)
_FENCE = re.compile(r"^ *(?:```|~~~).*", re.MULTILINE)
_HEADING = re.compile(r"^(?:#{1,6}(?: .*)?|(?:.+\n)?([-=~^*_])\1{2,})$", re.MULTILINE)


def split(text: str, size: int, *, markdown: bool) -> list[str]:
    """Such a scrap would outrank the text that it belongs to, so it joins that, beyond `size`."""
    front = _FRONT_MATTER.match(text) if markdown else None
    body = front.end() if front else 0
    fences = [fence.end() for fence in _FENCE.finditer(text)]
    spans: list[tuple[int, int]] = []
    waiting = False  # Whether the last span is a scrap that leads into the next.
    for start, chunk in (MarkdownSplitter if markdown else TextSplitter)(size).chunk_indices(text):
        end = start + len(chunk)
        scrap = not _HEADING.sub("", _FENCE.sub("", text[max(start, body) : end])).strip()
        closing = scrap and _FENCE.match(chunk) and bisect.bisect_right(fences, start) % 2
        if spans and (waiting or closing or (scrap and end == len(text))):
            start = spans.pop()[0]
        spans.append((start, end))
        waiting = scrap and not closing and end - start < 2 * size  # A list of headings must end.
    return [text[start:end] for start, end in spans]
