"""The largest inputs that are accepted, and the checks that every input goes through."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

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

T = TypeVar("T")


def check_text(text: object, what: str, limit: int) -> str:
    """Return `text` if it is a string that can be stored. `what` names it in the error."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text):,} characters; the limit is {limit:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} has a lone surrogate at character {error.start}, which is not valid Unicode."
        ) from None
    return text


def check_many(items: Iterable[T], what: str) -> Iterable[T]:
    """Refuse one string or dict where several belong: it would be read a letter at a time."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{what} must be a list, not a single {type(items).__name__}.")
    return items


def check_ids(ids: Iterable[str]) -> list[str]:
    many = enumerate(check_many(ids, "ids"))
    return [check_text(key, f"The id at index {i}", ID_CHARACTERS) for i, key in many]


def check_count(count: int, what: str) -> int:
    """Return `count` if it is a whole number of at least 1."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {count!r}.")
    return int(count)


def check_vectors(vectors: Any, what: str, limit: int, dimension: int | None) -> Array:
    """`vectors` as a (tokens, dimension) array of floats."""
    try:
        array = np.asarray(vectors)
        if array.dtype.kind != "f":
            array = array.astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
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
    wide = array.astype(np.float32) if array.itemsize < 4 else array
    if not np.einsum("ij,ij->i", wide, wide).max(initial=0) <= VECTOR_LENGTH**2:
        raise ValueError(f"{what} hold NaN, infinity or a vector longer than {VECTOR_LENGTH:,.0f}.")
    return array
