"""Keeps, when a framework writes a passage back, the parts that its own objects cannot carry."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized

from colplug.collection import Collection
from colplug.passages import Passage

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

    return merged(list(passages)) if isinstance(passages, Sized) else stream(iter(passages))


def edited(old: Passage, new: Passage) -> Passage:
    """The old passage with the new one's text and metadata."""
    encoded = old.encoded_text
    if encoded is not None and new.text != old.text:  # A title before the text stays before it.
        titled = isinstance(new.text, str) and encoded.endswith(old.text)
        encoded = encoded.removesuffix(old.text) + new.text if titled else None
    return old.model_copy(
        update={"text": new.text, "metadata": new.metadata, "encoded_text": encoded}
    )
