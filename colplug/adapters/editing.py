"""Writing over a stored passage from a framework whose objects hold only a part of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from colplug.collection import Collection
from colplug.passages import Passage
from colplug.writing.batches import detached

_IDS_A_LOOKUP = 256


def over_stored(
    collection: Collection,
    passages: Iterable[Passage],
    merge: Callable[[Passage, Passage], Passage],
) -> Iterable[Passage]:
    """`merge(old, new)` in place of each passage whose id is stored.

    A list stays a list, so that the collection checks all of it before it writes any.
    """

    def merged(batch: list[Passage]) -> list[Passage]:
        stored = {old.id: old for old in collection.get([new.id for new in batch])}
        return [merge(stored[new.id], new) if new.id in stored else new for new in batch]

    def stream(remaining: Iterator[Passage]) -> Iterator[Passage]:
        while batch := list(itertools.islice(remaining, _IDS_A_LOOKUP)):
            yield from merged(batch)

    if isinstance(passages, Sized):
        return merged(list(passages))
    return stream(detached(passages))


def edited(old: Passage, new: Passage) -> Passage:
    """The old passage with the new one's text and metadata, and its image if it has one."""
    changes: dict[str, Any] = {
        "text": new.text,
        "metadata": new.metadata,
        "encoded_text": _encoded_text(old, new),
    }
    if new.image is not None:
        changes |= {"image": new.image, "extras": old.extras | new.extras}
    return old.model_copy(update=changes)


def _encoded_text(old: Passage, new: Passage) -> str | None:
    """What to encode for an edit: a title before the text stays, unless its metadata changed."""
    if not old.encoded_text:
        return None
    if not isinstance(new.text, str) or not isinstance(new.metadata, Mapping):
        return None  # The collection refuses the passage, and says why.
    title = old.encoded_text.removesuffix(old.text)
    for key, value in old.metadata.items():
        has_changed = repr(new.metadata.get(key)) != repr(value)
        if has_changed and str(value) in title:
            return None
    if old.encoded_text.endswith(old.text):
        return title + new.text
    return old.encoded_text if new.text == old.text else None
