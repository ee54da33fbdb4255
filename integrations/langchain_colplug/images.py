"""Documents that have an image. LangChain's own have no place for one."""

import base64
from typing import Any

from langchain_core.documents import Document
from pydantic import Field

from colplug.adapters import StoredImage

AS_CHROMA = {"langchain": {"page_content": "base64"}}
"""The extras of a passage that `add_images` wrote. As in Chroma, its content is its base64."""

_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "UklGR")  # Of JPEG, PNG and WebP files.


class ImageDocument(Document):
    """A page or a picture. `page_content` is its text layer, or base64 if `add_images` added it."""

    base64: str = Field(repr=False)
    mime_type: str

    @property
    def image_block(self) -> dict[str, Any]:
        """The image, as a block of a message's content."""
        return {"type": "image", "base64": self.base64, "mime_type": self.mime_type}

    @classmethod
    def is_lc_serializable(cls) -> bool:
        """LangChain can load only its own classes, so it must not take this for a `Document`."""
        return False


def image_fields(image: StoredImage) -> dict[str, Any]:
    return {"base64": image.base64, "mime_type": image.mime_type}


def has_text_layer(document: Document) -> bool:
    """For a document with an image: whether its content is text, and not that image's base64."""
    return isinstance(document, ImageDocument) and document.page_content != document.base64


def image_in(document: Document) -> bytes | None:
    """The image of an `ImageDocument`, or of one of Chroma's, whose content is base64."""
    if isinstance(document, ImageDocument):
        return base64.b64decode(document.base64)
    if not str(document.page_content).startswith(_BASE64_STARTS):
        return None
    try:
        return base64.b64decode(document.page_content, validate=True)
    except ValueError:
        return None
