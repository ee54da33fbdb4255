"""The first stage of a search: check what the caller asked, and settle its mode."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from colplug import limits
from colplug.images.inputs import ImageLike, checked_image, is_image
from colplug.images.stored import StoredImage
from colplug.passages import Mode
from colplug.search.options import SearchOptions
from colplug.utils.arrays import TokenVectors

type Query = str | ArrayLike | ImageLike


class Question(NamedTuple):
    """One query as the caller gave it. Text or an image gets `vectors` when it is encoded."""

    mode: Mode
    text: str | None = None
    vectors: TokenVectors | None = None
    image: StoredImage | None = None

    @property
    def is_blank(self) -> bool:
        """Whether it asks for nothing, and so only lists what the filter matches."""
        if self.text is not None:
            return not self.text.strip()
        return self.image is None and (self.vectors is None or not len(self.vectors))

    @property
    def needs_encoding(self) -> bool:
        if self.image:
            return True
        return self.text is not None and self.mode != "text" and not self.is_blank


def question_of(query: Any, name: str, options: SearchOptions, dimension: int | None) -> Question:
    """The checked query. With no mode, text gets hybrid search, and the rest MaxSim.

    `name` says which query it is in an error, and `dimension` is the table's.
    """
    mode = options["mode"]
    if isinstance(query, str) or query is None:  # None gets the error for missing text.
        text = limits.clean_text(query, name.capitalize(), limits.QUERY_CHARACTERS)
        return Question(mode or "hybrid", text=text)

    is_list = isinstance(query, list | tuple)
    if is_list and query and isinstance(query[0], str):
        raise TypeError("A query is one string. For several, call search_many.")
    if not (is_list or hasattr(query, "__array__") or is_image(query)):
        raise TypeError(
            f"A query is a string, an image or token vectors, not a {type(query).__name__}."
        )
    if mode not in (None, "maxsim") or options["highlights"]:
        raise ValueError("Hybrid search, text search and highlights need the query as text.")
    if not isinstance(query, np.ndarray) and is_image(query):
        return Question("maxsim", image=checked_image(query, f"The image of {name}"))
    vectors = limits.check_vectors(query, f"The vectors of {name}", limits.QUERY_VECTORS, dimension)
    return Question("maxsim", vectors=vectors)
