"""Downloads from the Hugging Face hub, with its telemetry off and its many errors made one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils.tqdm import disable_progress_bars

from colplug.errors import ModelError
from colplug.utils.locks import RLock

_OTHER_RUNTIMES = ["onnx/*", "openvino/*"]
_telemetry_lock = RLock()


def snapshot_folder(name: str, revision: str | None) -> Path:
    """The cache's folder for one commit of a model, which is named by that commit.

    A model that is already in the cache needs no network. Of any other, only the config is fetched.
    """
    with _downloading(name):
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    return Path(config).parent


def download(name: str, commit: str, patterns: list[str], *, show_progress: bool = False) -> None:
    """Add the matching files to the commit's folder. Offline, this may return without them."""
    progress = contextlib.nullcontext() if show_progress else disable_progress_bars()
    with _downloading(name), progress:
        huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
        )


@contextlib.contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn the hub client's telemetry off, and leave the application's own setting as it was."""
    with _telemetry_lock:
        previous = constants.HF_HUB_DISABLE_TELEMETRY
        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = previous


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        with without_telemetry():
            yield
    except Exception as error:
        raise ModelError(
            f"The model {name!r} is not a folder, and could not be downloaded from Hugging "
            f"Face. Check the name, the network and your access to it. Cause: {error}"
        ) from error
