"""A passage in the form in which it is stored."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from colplug import limits
from colplug.passages import Hit, Passage
from colplug.storage import metadata
from colplug.text.normalization import normalize

# How the digest of a row with an image starts: the model encoded it, or the user gave its vectors.
IMAGE_MARK = ":"
ENCODED_IMAGE = f"image{IMAGE_MARK}"
GIVEN_IMAGE = f"image+vectors{IMAGE_MARK}"

_DIGEST_CHARACTERS = 32
_ROW_OVERHEAD_BYTES = 500  # Of the tuple, and of its strings' headers.

# These take half the time of the classes' constructors, which counts in a search of a millisecond.
_validate_passage: Callable[[object], Passage] = Passage.__pydantic_validator__.validate_python
_validate_hit: Callable[[object], Hit] = Hit.__pydantic_validator__.validate_python


class Row(NamedTuple):
    """The table's string columns."""

    id: str
    text: str
    metadata: str
    encoded_text: str | None
    source: str | None
    source_hash: str | None
    extras: str
    digest: str | None  # Of the image or the text. None for text whose vectors the user gave.

    @staticmethod
    def of(passage: Passage, what: str) -> Row:
        """The row for a passage, if it can be stored. `what` names it in an error."""
        passage_id = limits.check_text(passage.id, f"The id of {what}", limits.ID_CHARACTERS)
        if not passage_id:
            raise ValueError(f"The id of {what} is empty.")
        text = _text(passage.text, f"The text of {what}")
        text_to_encode = text
        if passage.encoded_text is not None:
            text_to_encode = _text(passage.encoded_text, f"The encoded_text of {what}")
        return Row(
            id=passage_id,
            text=text,
            metadata=metadata.dump(passage.metadata, f"The metadata of {what}"),
            encoded_text=None if text_to_encode == text else text_to_encode,
            source=_optional_name(passage.source, f"The source of {what}"),
            source_hash=_optional_name(passage.source_hash, f"The source_hash of {what}"),
            extras=metadata.dump(passage.extras, f"The extras of {what}"),
            digest=_digest(passage, text_to_encode, what),
        )

    @property
    def text_to_encode(self) -> str:
        return self.text if self.encoded_text is None else self.encoded_text

    @property
    def image_digest(self) -> str | None:
        return self.digest and (self.digest.partition(IMAGE_MARK)[2] or None)

    @property
    def is_encoded(self) -> bool:
        """Whether its vectors are the model's, and not the user's own."""
        return self.digest is not None and not self.digest.startswith(GIVEN_IMAGE)

    def to_encode(self) -> Row:
        """This row, as one whose vectors the model is to make."""
        image = self.image_digest
        digest = ENCODED_IMAGE + image if image else digest_of(self.text_to_encode)
        return self._replace(digest=digest)

    def with_given_vectors(self) -> Row:
        image = self.image_digest
        return self._replace(digest=image and GIVEN_IMAGE + image)

    @property
    def size(self) -> int:
        """Roughly the bytes that it takes in memory."""
        return _ROW_OVERHEAD_BYTES + sum(map(len, filter(None, self)))

    def passage(self) -> Passage:
        return _validate_passage(self._fields_of_passage())

    def hit(self, score: float) -> Hit:
        fields = self._fields_of_passage()
        fields["score"] = score
        return _validate_hit(fields)

    def _fields_of_passage(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "text": self.text,
            "metadata": metadata.load(self.metadata),
            "encoded_text": self.encoded_text,
            "source": self.source,
            "source_hash": self.source_hash,
            "extras": metadata.load(self.extras),
            "image_digest": self.image_digest,
        }


def _digest(passage: Passage, text_to_encode: str, what: str) -> str:
    image = _optional_name(passage.image_digest, f"The image_digest of {what}")
    return ENCODED_IMAGE + image if image else digest_of(text_to_encode)


def _text(text: object, what: str) -> str:
    return limits.clean_text(text, what, limits.PASSAGE_CHARACTERS)


def _optional_name(name: object, what: str) -> str | None:
    return None if name is None else limits.check_text(name, what, limits.ID_CHARACTERS)


def digest_of(text: str) -> str:
    """Identifies the text as the model reads it. Rows with one digest can share their vectors."""
    return hashlib.sha256(normalize(text).encode()).hexdigest()[:_DIGEST_CHARACTERS]
