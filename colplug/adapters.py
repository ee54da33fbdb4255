"""What the framework adapters share, beyond the public API."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from colplug.collection import Collection, Uri
from colplug.filters import FilterLike
from colplug.passages import Passage
from colplug.writing.batches import detached

_LOOKUP = 256  # Ids looked up at a time in a stream.


def open_collection(
    uri: Uri | None,
    name: str,
    collection: Collection | None,
    scope: FilterLike | None,
    *,
    create: bool,
    **options: Any,
) -> Collection:
    """The collection that an adapter's arguments name. `options` are those of `Collection`."""
    given = {key: value for key, value in options.items() if value is not None}
    if collection is None:
        if uri is None and not create:
            raise ValueError("Pass uri= for a saved collection, or collection=.")
        collection = Collection(uri, name, create=create, **given)
    elif not isinstance(collection, Collection):
        raise TypeError(
            f"collection must be a colplug Collection, not a {type(collection).__name__}."
        )
    elif uri is not None or given:
        raise ValueError(f"Pass collection= or {next(iter(given), 'uri')}=, not both.")
    return collection if scope is None else collection.scoped(scope)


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
