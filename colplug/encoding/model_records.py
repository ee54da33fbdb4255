"""What a prepared folder knows of its models, so that a server needs none of their files."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from colplug.encoding.layout import Kind
from colplug.utils.cache_folders import cache_folder


class ModelRecord(BaseModel):
    """A `Checkpoint`'s identity, as `colplug prepare` found it."""

    name: str
    asked_revision: str | None  # Such as a tag, which stood for `revision` then.
    revision: str
    kind: Kind
    fingerprint: str
    model_digest: str

    def save(self, folder: Path) -> None:
        digest = hashlib.sha256(f"{self.name} {self.asked_revision}".encode()).hexdigest()
        (folder / f"model-{digest[:32]}.json").write_text(self.model_dump_json(), encoding="utf-8")


def saved_records() -> list[ModelRecord]:
    """The models that were prepared in the cache folder."""
    records = []
    for file in sorted(cache_folder().glob("model-*.json")):
        try:
            records.append(ModelRecord.model_validate_json(file.read_bytes()))
        except OSError, ValidationError:
            continue
    return records


def find_record(name: str, revision: str | None) -> ModelRecord | None:
    """The record of this revision. For `None`, a model's only record serves too."""
    records = [record for record in saved_records() if record.name == name]
    for record in records:
        if revision in (record.asked_revision, record.revision):
            return record
    return records[0] if revision is None and len(records) == 1 else None
