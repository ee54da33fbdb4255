"""From a stored image to its pixels."""

import io

import numpy as np
from PIL import Image

STORED_FORMATS = ("JPEG", "PNG", "WEBP")  # Browsers and language models read these.


def decode(data: bytes) -> Image.Image:
    """A stored image's pixels, in RGB."""
    return on_white(Image.open(io.BytesIO(data), formats=STORED_FORMATS))


def on_white(image: Image.Image) -> Image.Image:
    """RGB as a viewer shows it. A plain conversion would turn clear parts black."""
    if image.mode.startswith("I;16"):  # Pillow would clip these levels, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
