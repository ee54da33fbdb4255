"""Keeps, when a framework writes a passage back, the parts that its own objects cannot carry."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized

from colplug.collection import Collection
from colplug.passages import Passage
from colplug.writing.items import detached

_LOOKUP = 256  # Ids looked up at a time in a stream.


def over_stored(
    collection: Collection,
    passages: Iterable[Passage],
    merge: Callable[[Passage, Passage], Passage],
) -> Iterable[Passage]:
    """`merge(old, new)` in place of each passage whose id is stored. A list stays a list."""

    def merged(some: list[Passage]) -> list[Passage]:
        stored = {old.id: old for old in collection.get([new.id for new in some])}
        return [merge(stored[new.id], new) if new.id in stored else new for new in some]

    def stream(rest: Iterator[Passage]) -> Iterator[Passage]:
        while some := list(itertools.islice(rest, _LOOKUP)):
            yield from merged(some)

    return merged(list(passages)) if isinstance(passages, Sized) else stream(detached(passages))


def edited(old: Passage, new: Passage) -> Passage:
    """The old passage with the new one's text and metadata."""
    changes = {"text": new.text, "metadata": new.metadata, "encoded_text": _encoded(old, new)}
    return old.model_copy(update=changes)


def _encoded(old: Passage, new: Passage) -> str | None:
    """A title that was encoded before the text stays there, unless its metadata has changed."""
    if not (old.encoded_text and isinstance(new.text, str) and isinstance(new.metadata, Mapping)):
        return None
    title = old.encoded_text.removesuffix(old.text)
    for key, value in old.metadata.items():
        if repr(new.metadata.get(key)) != repr(value) and str(value) in title:
            return None
    if old.encoded_text.endswith(old.text):
        return title + new.text
    return old.encoded_text if new.text == old.text else None
