"""What the framework adapters share, beyond the public API.

An adapter imports from here, and from `colplug`, `colplug.errors`, `colplug.filters`,
`colplug.limits` and `colplug.tool`. The rest of the core can change without it.
"""

from colplug.adapters.editing import edited, over_stored
from colplug.adapters.opening import (
    DEFAULT_NAME,
    OPENING_ARGUMENTS,
    TableOptions,
    open_collection,
    refuse_unknown,
    take,
)
from colplug.adapters.other_stores import check_namespace, in_our_names, say_unused, set_once
from colplug.adapters.persist_folders import STORE_RECORD
from colplug.collection import Uri
from colplug.encoding.resolver import Model
from colplug.images.inputs import ImageLike
from colplug.images.stored import StoredImage
from colplug.passages import Highlight, Mode
from colplug.search.options import SearchOptions
from colplug.search.queries import Query
from colplug.storage.backends.locate import IN_MEMORY
from colplug.writing.batches import check_passages, image_passages_of, like, passages_of

SEARCH_OPTIONS = tuple(SearchOptions.__annotations__)

__all__ = [
    "DEFAULT_NAME",
    "IN_MEMORY",
    "OPENING_ARGUMENTS",
    "SEARCH_OPTIONS",
    "STORE_RECORD",
    "Highlight",
    "ImageLike",
    "Mode",
    "Model",
    "Query",
    "SearchOptions",
    "StoredImage",
    "TableOptions",
    "Uri",
    "check_namespace",
    "check_passages",
    "edited",
    "image_passages_of",
    "in_our_names",
    "like",
    "open_collection",
    "over_stored",
    "passages_of",
    "refuse_unknown",
    "say_unused",
    "set_once",
    "take",
]
