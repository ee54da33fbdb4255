"""Checks what users give as an image: a file's path, its bytes or a PIL image."""

import os
import sys
from pathlib import Path

from colplug import limits
from colplug.errors import require_extra
from colplug.images.stored import PilImage, StoredImage

type ImageLike = str | os.PathLike[str] | bytes | PilImage | StoredImage


def is_image(given: object) -> bool:
    """Whether a query or a passage is an image. A string is always text there."""
    return isinstance(given, os.PathLike | bytes | StoredImage) or _is_pil_image(given)


def checked_image(given: object, what: str) -> StoredImage:
    """One image, ready to store. An error names it by its path, or else as `what`."""
    if isinstance(given, StoredImage):
        return given
    name, source = _source_of(given, what)
    from colplug.images.files import stored_pages

    first, *others = stored_pages(source, name, most=2)
    if others:
        raise ValueError(f"{name}: it has several pages. Add the file with add_files.")
    return first


def read_file(path: Path) -> bytes:
    """An image file's bytes, unless they are too many."""
    if not path.is_file():  # Reading a pipe would never end.
        raise FileNotFoundError(f"{path}: there is no such file. An address is never downloaded.")
    limits.check_image_bytes(path.stat().st_size, str(path))
    return path.read_bytes()


def _source_of(given: object, what: str) -> tuple[str, bytes | PilImage]:
    """An image's name for errors, and its bytes or its pixels."""
    require_extra("PIL", "images")
    from PIL import Image

    if isinstance(given, str | os.PathLike):
        if len(os.fspath(given)) > limits.ID_CHARACTERS:
            raise ValueError(f"{what} is too long for a path. If it is base64, decode it to bytes.")
        path = Path(given).expanduser()
        return str(path), read_file(path)
    if isinstance(given, bytes | bytearray | memoryview):
        limits.check_image_bytes(len(given), what)
        return what, bytes(given)
    if isinstance(given, Image.Image):
        return what, given
    raise TypeError(f"{what} must be a path, bytes or a PIL image, not a {type(given).__name__}.")


def _is_pil_image(given: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(given, module.Image)
