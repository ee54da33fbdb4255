"""How a dataset's rows become passages."""

import hashlib
import json
import uuid
from typing import Any

import pyarrow as pa

from colplug.images.inputs import checked_image
from colplug.images.stored import StoredImage
from colplug.passages import Passage
from colplug.storage import metadata

_UUID_BYTES = 16


class ColumnMapping:
    """Which of a dataset's columns hold the text, the image, the id and the metadata.

    The arguments after `names`, the dataset's columns, are those of `index_dataset`.
    """

    def __init__(
        self,
        names: list[str],
        text_column: str,
        id_column: str | None,
        metadata_columns: list[str] | None,
        image_column: str | None = None,
    ) -> None:
        for name in (image_column or text_column, id_column, *(metadata_columns or ())):
            if name is not None and name not in names:
                raise ValueError(f"The dataset has no column {name!r}. It has {names}.")
        self._text_column = text_column
        self._image_column = image_column
        self._id_column = id_column or ("id" if "id" in names else None)
        self._metadata_columns = metadata_columns

    def passages(self, batch: pa.Table) -> list[Passage]:
        return [self._passage(row) for row in batch.to_pylist(maps_as_pydicts="strict")]

    def _passage(self, row: dict[str, Any]) -> Passage:
        text = row.get(self._text_column)
        fields = self._metadata(row)
        image = self._image(row)
        if image and text is None:
            text = ""
        row_id: object
        if self._id_column is None:
            row_id = _content_id(f"{image.digest} {text}" if image else text, fields)
        else:
            row_id = row.get(self._id_column)
        if type(row_id) not in (str, int):
            raise TypeError(
                f"The column {self._id_column!r} must hold strings or integers, not {row_id!r}."
            )
        if not isinstance(text, str):
            raise TypeError(
                f"The {self._text_column!r} of row {row_id!r} must be a string, not {text!r:.80}."
            )
        return Passage(id=str(row_id), text=text, metadata=fields, image=image)

    def _image(self, row: dict[str, Any]) -> StoredImage | None:
        given = None if self._image_column is None else row.get(self._image_column)
        if isinstance(given, dict):  # As Hugging Face's datasets hold an image.
            given = given.get("bytes") or given.get("path")
        if given is None:
            return None
        name = row.get(self._id_column or "path")
        return checked_image(given, f"The {self._image_column!r} of row {name!r}")

    def _metadata(self, row: dict[str, Any]) -> dict[str, Any]:
        names = self._metadata_columns
        if names is None:
            taken = self._text_column, self._id_column, self._image_column
            names = [name for name in row if name not in taken]
        fields: dict[str, Any] = _without_nulls({name: row.get(name) for name in names})
        if isinstance(fields.get("metadata"), dict):
            inner = fields.pop("metadata")
            fields = inner | fields
        return fields


def _without_nulls(value: Any) -> Any:
    """Drop dicts' nulls, as Arrow gives each row the keys of all the rows in its block."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _content_id(text: object, fields: dict[str, Any]) -> str:
    """An id that is the same on every run and every machine, so that a repeat adds nothing."""
    stored = json.loads(metadata.dump(fields, "The metadata of a row"))
    content = json.dumps([str(text), stored], sort_keys=True)
    return str(uuid.UUID(bytes=hashlib.sha256(content.encode()).digest()[:_UUID_BYTES]))
