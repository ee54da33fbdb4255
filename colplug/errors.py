"""What colplug raises, besides `ValueError` and `TypeError` for bad arguments."""

import importlib.util


class ColplugError(Exception):
    """The base of every error below."""


class ModelError(ColplugError, ValueError):
    """A model cannot be found, or was not trained for retrieval."""


class CollectionNotFoundError(ColplugError, FileNotFoundError):
    """There is no table at the given place, and the caller does not create one."""


class IncompatibleTableError(ColplugError, ValueError):
    """The table is someone else's, is from a newer colplug, or contradicts an argument."""


class StorageError(ColplugError, OSError):
    """Reading or writing failed. The table is as it was after its last commit."""


class FilterError(ColplugError, ValueError):
    """A filter is malformed."""


class ScopeError(ColplugError, PermissionError):
    """A write through a scoped view would reach outside the scope."""


def has_torch() -> bool:
    """Whether the libraries that load a checkpoint are installed. A slim install lacks them."""
    return all(map(importlib.util.find_spec, ("torch", "transformers", "sentence_transformers")))


def require_torch(purpose: str, remedy: str = "") -> None:
    """Raise an `ImportError` in a slim install. `purpose` is the subject of its sentence."""
    if not has_torch():
        raise ImportError(
            f"{purpose} needs torch, transformers and sentence-transformers, which this install "
            f"lacks. To add them, run `pip install .` in a clone of colplug. {remedy}".strip()
        )


def require_extra(module: str, extra: str) -> None:
    """Raise an `ImportError` that gives the install command, unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"This part of colplug needs {module}. In a clone of colplug, install it with: "
            f'pip install ".[{extra}]"'
        )
