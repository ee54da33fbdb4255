"""Tells from a model's small files what kind it is, and refuses one that cannot serve."""

import json
from pathlib import Path
from typing import Any, Literal

from colplug.errors import ModelError

Kind = Literal["late-interaction", "embedding", "visual"]

MODEL_CARD = "README.md"
_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_CARD_PROMPTS = {"query": "query: ", "document": "passage: "}
_LIBRARY_MODULES = ("sentence_transformers.", "pylate.")
# transformers has more such classes. In sentence-transformers, NeoMME's loses a query's marker and
# masks with no error, and ColModernVBERT's cannot read an image.
_SOUND_RETRIEVAL_CLASSES = {"ColPaliForRetrieval", "ColQwen2ForRetrieval"}
_EXAMPLES = (
    'model="fast", colbert-ir/colbertv2.0, answerdotai/answerai-colbert-small-v1 or '
    "lightonai/GTE-ModernColBERT-v1"
)


def kind_of(folder: Path) -> Kind | None:
    """How the model in `folder` was trained for retrieval, or `None` if nothing says so."""
    if _retrieval_class(folder):
        return "visual"
    if not (folder / "modules.json").exists():
        architectures = _read_object(folder / "config.json").get("architectures") or []
        return "late-interaction" if "HF_ColBERT" in architectures else None
    modules = _module_types(folder)
    declared = _read_object(folder / "config_sentence_transformers.json").get("model_type")
    from_pylate = any(module.startswith("pylate.") for module in modules)
    if declared in {"ColBERT", "MultiVectorEncoder"} or from_pylate:
        modalities = _read_object(folder / _TRANSFORMER_SETTINGS).get("modality_config") or {}
        return "visual" if "image" in modalities else "late-interaction"
    is_pooled = any(module.endswith(".Pooling") for module in modules)
    return "embedding" if is_pooled and declared in {None, "SentenceTransformer"} else None


def check_layout(name: str, folder: Path, *, trust_remote_code: bool) -> Kind:
    """The model's kind. sentence-transformers would load one that is refused here, but wrongly.

    It gives a plain language model a random head, and swaps untrusted code for a stock model.
    """
    kind = kind_of(folder)
    if kind is None:
        raise ModelError(
            f"{name} is not a late-interaction (ColBERT) checkpoint or a sentence-transformers "
            f"embedding model, so it was not trained for retrieval. Use one such as {_EXAMPLES}."
        )
    if (found := _retrieval_class(folder)) and found not in _SOUND_RETRIEVAL_CLASSES:
        raise ModelError(
            f"{name} is saved as a {found}, which sentence-transformers does not run correctly. "
            'Use the same model in the layout of sentence-transformers, such as model="visual".'
        )
    if not trust_remote_code and _has_own_code(folder):
        raise ModelError(
            f"{name} runs code of its own. If you trust it, pass "
            f"model=Encoder({name!r}, trust_remote_code=True) each time that you open the "
            "collection, or --trust-remote-code on the command line."
        )
    return kind


def card_prompts(folder: Path) -> dict[str, str]:
    """The prompts, by task, of an embedding model that gives them only in its model card.

    The E5 models and their descendants do that: they are older than the setting for prompts.
    """
    card = folder / MODEL_CARD
    configured = _read_object(folder / "config_sentence_transformers.json").get("prompts") or {}
    if kind_of(folder) != "embedding" or any(configured.values()) or not card.exists():
        return {}
    contents = card.read_bytes()
    is_quoted = all(f'"{prompt}"'.encode() in contents for prompt in _CARD_PROMPTS.values())
    return _CARD_PROMPTS if is_quoted else {}


def _retrieval_class(folder: Path) -> str | None:
    """The class of a visual checkpoint whose head is part of its transformers model."""
    task = _read_object(folder / _TRANSFORMER_SETTINGS).get("transformer_task")
    if (folder / "modules.json").exists() and task != "retrieval":
        return None
    architectures = _read_object(folder / "config.json").get("architectures") or []
    return next((name for name in map(str, architectures) if name.endswith("ForRetrieval")), None)


def _has_own_code(folder: Path) -> bool:
    if not all(module.startswith(_LIBRARY_MODULES) for module in _module_types(folder)):
        return True
    configs = [*folder.glob("*config.json"), *folder.glob("[0-9]_*/*config.json")]
    return any(_read_object(config).get("auto_map") for config in configs)


def _module_types(folder: Path) -> list[str]:
    file = folder / "modules.json"
    try:
        return [str(module["type"]) for module in _read_json(file)]
    except KeyError, TypeError:
        raise ModelError(f"{file} is not a list of modules, each with a type.") from None


def _read_object(file: Path) -> dict[str, Any]:
    contents = _read_json(file)
    if not isinstance(contents, dict):
        raise ModelError(f"{file} is not a JSON object.")
    return contents


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise ModelError(f"{file} is not valid JSON: {error}") from None
