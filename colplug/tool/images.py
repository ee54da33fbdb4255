"""Fits the images of an answer's passages into a number of bytes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from colplug.collection import Collection
from colplug.errors import require_extra
from colplug.images.stored import StoredImage
from colplug.passages import Passage

IMAGE_BYTES = 700_000  # In base64, that is just under the megabyte that MCP clients often allow.
_LEAST_BYTES = 100_000  # A page in less cannot be read, so fewer images are given instead.
_LONGEST_SIDE = 1_568  # Language models shrink larger images anyway.

ImageState = Literal["attached", "left out"]
"""What became of a passage's image. The two are of one length, so either fits the text's budget."""


class Attachment(NamedTuple):
    """An image that goes to the model beside an answer's JSON."""

    id: str
    image: StoredImage


def most_images(budget: int) -> int:
    return max(1, budget // _LEAST_BYTES)


def attach(collection: Collection, passages: Sequence[Passage], budget: int) -> list[Attachment]:
    """The images of the first passages, shrunk to share `budget` bytes."""
    wanted = [passage for passage in passages if passage.has_image][: most_images(budget)]
    if not (wanted and budget):
        return []
    require_extra("PIL", "images")
    from colplug.images.files import shrunk

    share = budget // len(wanted)
    pairs = zip(wanted, collection.image_files(wanted), strict=True)
    fitted = (Attachment(p.id, shrunk(image, share, _LONGEST_SIDE)) for p, image in pairs if image)
    return [attachment for attachment in fitted if attachment.image.size <= share]
