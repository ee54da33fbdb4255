"""Finds a model's files, on the hub or in a folder, and identifies it by their contents."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from colplug.encoding import hub
from colplug.encoding.layout import MODEL_CARD, Kind, card_prompts, check_layout, kind_of
from colplug.encoding.model_records import ModelRecord, find_record, saved_records
from colplug.errors import ModelError, has_torch
from colplug.utils.cache_folders import cache_folder

DEFAULT_MODEL = "colbert-ir/colbertv2.0"
ALIASES = {
    "fast": "sentence-transformers/all-MiniLM-L6-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "visual": "Hcompany/NeoMME-260M-Retriever-ST-late",
}

_SETTINGS = ["*.json", "*.txt", "*.model", "*.metadata", "*.jinja"]
_CODE = "*.py"
_SAFETENSORS = "*.safetensors"
_PICKLES = "*pytorch_model*.bin"  # Used only where there are no safetensors.
_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Checkpoint:
    """One exact version of a model that was trained for retrieval. `locate` makes one."""

    name: str  # A hub name, or an absolute path.
    revision: str  # The hub's commit, or a hash of a folder's weights.
    folder: Path  # For a hub model, it may lack files until `fetch` is called.
    kind: Kind
    trust_remote_code: bool
    record: ModelRecord | None = field(default=None, compare=False)
    """Where there is one, it stands in for the files, and only `with_files` gives a `folder`."""

    def with_files(self) -> Checkpoint:
        """The same model, in a form that torch can load."""
        if self.record is None:
            return self
        return locate_files(self.name, self.revision, self.trust_remote_code)

    def fingerprint(self) -> str:
        """A cache key, which differs whenever the weights, the tokenizer or any setting does."""
        if self.record:
            return self.record.fingerprint
        if not is_folder(self.name):
            return self.revision
        return self.revision + _digest(_files(self.folder, [*_SETTINGS, _CODE, MODEL_CARD]))

    def model_digest(self) -> str:
        """A hash of the weights, which is the same on the hub and in any copy of the folder.

        Prompts from the model card count too, as a copy without its card gives other vectors.
        """
        if self.record:
            return self.record.model_digest
        if not any(self.folder.glob(_SAFETENSORS)) and not any(self.folder.glob(_PICKLES)):
            self.fetch()
        safetensors = _files(self.folder, [_SAFETENSORS])
        covered = {file.parent for file in safetensors}
        all_pickles = _files(self.folder, [_PICKLES])
        pickles = [file for file in all_pickles if file.parent not in covered]
        is_hashed = is_folder(self.name) and not (safetensors and all_pickles)
        digest = self.revision if is_hashed else _digest(safetensors + pickles)
        if prompts := card_prompts(self.folder):
            return hashlib.sha256((digest + json.dumps(prompts)).encode()).hexdigest()
        return digest

    def fetch(self) -> Path:
        """The folder, once it holds every file that loading needs."""
        if is_folder(self.name):
            return self.folder
        patterns = list(_SETTINGS)
        if self.trust_remote_code:
            patterns.append(_CODE)
        if self.kind == "embedding":
            patterns.append(MODEL_CARD)
        hub.download(self.name, self.revision, patterns)
        check_layout(self.name, self.folder, trust_remote_code=self.trust_remote_code)
        for pattern in (_SAFETENSORS, _PICKLES):
            is_new = not any(self.folder.glob(pattern))
            hub.download(self.name, self.revision, [pattern], show_progress=is_new)
            if any(self.folder.glob(pattern)):
                self._fetch_pickled_layers()
                return self.folder
        raise _incomplete(self.name)

    def _fetch_pickled_layers(self) -> None:
        """Some models have safetensors for their backbone, but not for the layers after it."""
        for layer in self.folder.glob("*_Dense"):
            if not any(layer.glob(_SAFETENSORS)):
                hub.download(self.name, self.revision, [f"{layer.name}/{_PICKLES}"])


def canonical_name(model: str | Path) -> str:
    """The name that a table records: a folder's absolute path, or a model's name on the hub."""
    if not isinstance(model, str | Path):
        raise TypeError(f"model must be a checkpoint's name or folder, not {model!r:.60}.")
    if not str(model).strip():  # As a path, it would be the working directory.
        raise ModelError("The model's name is empty. Leave it out to use the default model.")
    path = Path(model).expanduser()
    if isinstance(model, Path) or model.startswith((".", "~", "/")):
        return str(path.resolve())
    if model in ALIASES and not (path / "config.json").exists():
        return ALIASES[model]
    return str(path.resolve()) if path.is_dir() else model


def is_folder(name: str) -> bool:
    """Whether a canonical name is that of a folder."""
    return Path(name).is_absolute()


def locate(name: str, revision: str | None, trust_remote_code: bool) -> Checkpoint:
    """Pin a model to a revision, or refuse it. This downloads no weights.

    A model that `colplug prepare` put in the cache folder needs neither the hub nor its own folder.
    """
    is_at_hand = is_folder(name) and Path(name).is_dir()
    if not is_at_hand and (record := find_record(name, None if is_folder(name) else revision)):
        return Checkpoint(name, record.revision, Path(), record.kind, trust_remote_code, record)
    try:
        return locate_files(name, revision, trust_remote_code)
    except ModelError as error:
        prepared = [f"{record.name} (revision {record.revision})" for record in saved_records()]
        if is_at_hand or (has_torch() and not prepared):
            raise
        raise ModelError(
            f"{error} Nor has `colplug prepare` put it in the cache folder (COLPLUG_CACHE): "
            f"{cache_folder()} holds {', '.join(prepared) or 'no model'}."
        ) from error


def locate_files(name: str, revision: str | None, trust_remote_code: bool) -> Checkpoint:
    """`locate`, in the model's folder or on the hub."""
    if is_folder(name):
        folder = Path(name)
        if not folder.is_dir():
            raise ModelError(f"There is no model folder at {name}.")
        revision = _digest(_files(folder, [_SAFETENSORS, _PICKLES]))
    else:
        folder = hub.snapshot_folder(name, revision)
        revision = folder.name
        if kind_of(folder) is None or not any(folder.glob("tokenizer*")):
            hub.download(name, revision, _SETTINGS)
        if all(file.name == "config.json" for file in folder.iterdir()):
            raise _incomplete(name)
    kind = check_layout(name, folder, trust_remote_code=trust_remote_code)
    return Checkpoint(name, revision, folder, kind, trust_remote_code)


def _incomplete(name: str) -> ModelError:
    return ModelError(
        f"The model {name!r} could not be downloaded whole: its tokenizer or weights are "
        "missing. Check the network, and that HF_HUB_OFFLINE is not set."
    )


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    """The files under `folder` that match, leaving out hidden ones such as git's."""
    found = (path for pattern in patterns for path in folder.rglob(pattern))
    return [
        path
        for path in found
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        target = file.resolve()
        if target.parent.name == "blobs" and _SHA256.fullmatch(target.name):
            # The hub's cache names weights by their hash.
            digest.update(bytes.fromhex(target.name))
        else:
            with target.open("rb") as contents:
                digest.update(hashlib.file_digest(contents, "sha256").digest())
    return digest.hexdigest()
