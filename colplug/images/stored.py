"""An image in the form in which a table holds it."""

import base64
import hashlib
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from colplug.errors import require_extra
from colplug.utils.cache_folders import scratch_folder
from colplug.utils.locks import Lock

if TYPE_CHECKING:
    from PIL import Image

type PilImage = Image.Image

_DIGEST_CHARACTERS = 32
_SHELF_MEMORY_BYTES = 32 << 20
_MIME_TYPES = {b"\xff\xd8\xff": "image/jpeg", b"\x89PNG": "image/png", b"RIFF": "image/webp"}


@dataclass(frozen=True)
class StoredImage:
    """An upright JPEG, PNG or WebP file that has been checked. `checked_image` makes one."""

    digest: str
    size: int  # In bytes.
    read: Callable[[], bytes] = field(compare=False, repr=False)

    @staticmethod
    def of(data: bytes) -> StoredImage:
        digest = hashlib.sha256(data).hexdigest()[:_DIGEST_CHARACTERS]
        return StoredImage(digest, len(data), data.__bytes__)

    @property
    def mime_type(self) -> str:
        data = self.read()
        return next(name for start, name in _MIME_TYPES.items() if data.startswith(start))

    @property
    def base64(self) -> str:
        return base64.b64encode(self.read()).decode()

    def open(self) -> PilImage:
        """The pixels, in RGB."""
        require_extra("PIL", "images")
        from colplug.images.decoding import decode

        return decode(self.read())


class ImageShelf:
    """Keeps many checked images in a temporary file until they are written, to bound memory."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._file = tempfile.SpooledTemporaryFile(_SHELF_MEMORY_BYTES, dir=scratch_folder())  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, self._file.close)

    def put(self, image: StoredImage) -> StoredImage:
        """The same image, with its bytes on the shelf."""
        size = image.size
        with self._lock:
            start = self._file.seek(self._end)
            self._end += self._file.write(image.read())
        return StoredImage(image.digest, size, lambda: self._read(start, size))

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)
