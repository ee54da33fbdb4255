"""Makes stored images, from users' files and from pixels."""

import contextlib
import io
import itertools
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from colplug import limits
from colplug.images.decoding import STORED_FORMATS, on_white
from colplug.images.stored import StoredImage

# Pillow knows more formats, but runs another program for some, such as EPS.
_READ_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF")
_PHOTO_FORMATS = ("JPEG", "MPO", "AVIF")  # As PNG, these would take ten times the room.
_UPRIGHT = 1  # In EXIF.
_PHOTO_QUALITY = 95
_JPEG_QUALITY = 85
_JPEG_LONGEST_SIDE = 65_500
_SHRINK_MARGIN = 0.9


def stored_pages(
    source: bytes | Image.Image, name: str, most: int | None = None
) -> Iterator[StoredImage]:
    """The image, upright, in the form to store. Only a TIFF file can give several."""
    if isinstance(source, Image.Image):
        yield _stored(source, None, name)
        return
    with _naming_damage(name):
        image = Image.open(io.BytesIO(source), formats=_READ_FORMATS)
        count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    frames = ImageSequence.Iterator(image)
    for number in itertools.islice(range(count), most):
        with _naming_damage(name):
            frame = frames[number]
        yield _stored(frame, source, name)


def as_jpeg(image: Image.Image, quality: int = _JPEG_QUALITY) -> StoredImage:
    return _saved(image, "JPEG", quality=quality)


def as_png(image: Image.Image) -> StoredImage:
    return _saved(image, "PNG", compress_level=3)


def shrunk(stored: StoredImage, most_bytes: int, longest_side: int) -> StoredImage:
    """A JPEG file within both limits. It holds none of the original's EXIF data."""
    image = stored.open()
    side = min(longest_side, max(image.size))
    while True:
        image.thumbnail((side, side))
        smaller = as_jpeg(image)
        if smaller.size <= most_bytes or side == 1:
            return smaller
        side = max(1, int(side * _SHRINK_MARGIN * (most_bytes / smaller.size) ** 0.5))


def _stored(image: Image.Image, file: bytes | None, name: str) -> StoredImage:
    """The file itself where it will do, and otherwise its pixels, written anew."""
    limits.check_image_size(*image.size, name)  # Before the pixels are decoded.
    with _naming_damage(name):
        image.load()
        is_upright = image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT) == _UPRIGHT
        is_still = not getattr(image, "is_animated", False)
        if file is not None and image.format in STORED_FORMATS and is_upright and is_still:
            return StoredImage.of(file)
        upright = on_white(ImageOps.exif_transpose(image))
    if image.format in _PHOTO_FORMATS and max(upright.size) <= _JPEG_LONGEST_SIDE:
        stored = as_jpeg(upright, _PHOTO_QUALITY)
    else:
        stored = as_png(upright)
    limits.check_image_bytes(stored.size, name)
    return stored


def _saved(image: Image.Image, file_format: str, **options: int) -> StoredImage:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return StoredImage.of(file.getvalue())


@contextlib.contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise ValueError(f"{name}: it has over {limits.IMAGE_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise ValueError(
            f"{name}: it is damaged, or not a JPEG, PNG, WebP, TIFF, GIF, BMP or AVIF image."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"{name}: the image is damaged ({error}).") from error
