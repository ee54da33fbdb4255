"""The largest inputs that are accepted, and the checks that every input goes through."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from colplug.utils import foreign
from colplug.utils.arrays import Array

PASSAGE_CHARACTERS = 2_000_000
QUERY_CHARACTERS = 50_000
ID_CHARACTERS = 4_096
PASSAGE_VECTORS = 4_000_000
QUERY_VECTORS = 100_000
DIMENSION = 4_096
VECTOR_LENGTH = 10_000.0
METADATA_CHARACTERS = 4_000_000
METADATA_DEPTH = 64
FILTER_VALUES = 200_000
FILTER_CONDITIONS = 2_000
FILTER_DEPTH = 64
IMAGE_BYTES = 64_000_000
IMAGE_PIXELS = 80_000_000
IMAGE_ASPECT = 100


def clean_text(text: object, what: str, limit: int) -> str:
    """A passage's text or a query, ready to store or encode. `what` names it in an error.

    Half a surrogate pair, which PDF readers and cut-off JSON leave behind, becomes U+FFFD.
    """
    return replace_surrogates(_check_string(text, what, limit))


def check_text(text: object, what: str, limit: int) -> str:
    """An id or another name, if it can be stored exactly as it is. `what` names it in an error.

    Half a surrogate pair is refused, as replacing it could make two names one.
    """
    name = _check_string(text, what, limit)
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} has a lone surrogate at character {error.start}, which is not valid Unicode."
        ) from None
    return name


def replace_surrogates(text: str) -> str:
    """`text` as valid Unicode: two adjacent halves are joined, and a lone one becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _check_string(text: object, what: str, limit: int) -> str:
    string = foreign.plain_scalar(text)
    if not isinstance(string, str):
        found = "a missing value" if foreign.is_missing(text) else type(text).__name__
        raise TypeError(f"{what} must be a string, not {found}.")
    if len(string) > limit:
        raise ValueError(f"{what} has {len(string):,} characters; the limit is {limit:,}.")
    return string


def check_many[T](items: Iterable[T], what: str) -> Iterable[T]:
    """Return `items`, unless iterating it would give letters, keys or columns instead of items."""
    kind = type(items).__name__
    if not isinstance(items, list | tuple) and foreign.is_table(items):
        raise TypeError(
            f"{what} must be a list, not a whole {kind}. Pass one of its columns, "
            "or for metadata a list of its rows as dicts."
        )
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{what} must be a list, not a single {kind}.")
    return items


def check_ids(ids: Iterable[str]) -> list[str]:
    """The ids as a list, if each is a string that can be stored."""
    numbered = enumerate(check_many(ids, "ids"))
    return [check_text(given, f"The id at index {i}", ID_CHARACTERS) for i, given in numbered]


def check_count(count: int, what: str) -> int:
    """Return `count` if it is a whole number of at least 1."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {count!r}.")
    return int(count)


def check_image_bytes(size: int, name: str) -> None:
    if size > IMAGE_BYTES:
        raise ValueError(f"{name}: it takes {size:,} bytes; the limit is {IMAGE_BYTES:,}.")


def check_image_size(width: int, height: int, name: str) -> None:
    """Refuse an image that is too large to decode, or too thin for a model to cut into patches."""
    if width * height > IMAGE_PIXELS:
        raise ValueError(f"{name}: it has over {IMAGE_PIXELS:,} pixels.")
    if not 0 < max(width, height) <= IMAGE_ASPECT * min(width, height):
        raise ValueError(
            f"{name}: it has {width:,} by {height:,} pixels. One side may be at most "
            f"{IMAGE_ASPECT} times the other."
        )


def check_vectors(vectors: Any, what: str, limit: int, dimension: int | None) -> Array:
    """`vectors`, an array, a tensor or nested lists, as a (tokens, dimension) array of floats."""
    try:
        array = foreign.to_numpy(vectors)
        if array.dtype.kind != "f":
            array = array.astype(np.float32, casting="same_kind")
    except TypeError, ValueError:
        raise ValueError(f"{what} must be a (tokens, dimension) array of numbers.") from None
    if array.ndim != 2 or not 1 <= array.shape[1] <= DIMENSION:
        raise ValueError(
            f"{what} must have shape (tokens, dimension), not {array.shape}. ColBERT uses one "
            f"vector for each token, of up to {DIMENSION:,} dimensions, so a single "
            "embedding will not do."
        )
    if dimension not in (None, array.shape[1]):
        raise ValueError(f"{what} have {array.shape[1]} dimensions, where {dimension} are needed.")
    if len(array) > limit:
        raise ValueError(f"{what} number {len(array):,}; the limit is {limit:,}.")
    widened = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    squared_lengths = np.einsum("ij,ij->i", widened, widened)
    if not squared_lengths.max(initial=0) <= VECTOR_LENGTH**2:  # NaN fails this too.
        raise ValueError(f"{what} hold NaN, infinity or a vector longer than {VECTOR_LENGTH:,.0f}.")
    return array
