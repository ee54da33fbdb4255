"""Downloads from the Hugging Face hub, with its telemetry off and its many errors made one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub  # It imports each of its parts on first use.
from huggingface_hub import constants

from colplug.errors import ModelError
from colplug.utils.locks import RLock

LONGEST_TIMEOUT = 2_000_000
"""In seconds. People set a larger number to mean for ever, which overflows in the HTTP client."""

_OTHER_RUNTIMES = ["onnx/*", "openvino/*"]
_settings_lock = RLock()


def snapshot_folder(name: str, revision: str | None) -> Path:
    """The cache's folder for one commit of a model, which is named by that commit.

    A model that is already in the cache needs no network. Of any other, only the config is fetched.
    """
    with _downloading(name):
        # A table names a commit. Looking for it here spares the import of the HTTP client.
        repository = Path(constants.HF_HUB_CACHE, f"models/{name}".replace("/", "--"))
        if revision and (repository / "snapshots" / revision / "config.json").exists():
            return repository / "snapshots" / revision
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    return Path(config).parent


def download(name: str, commit: str, patterns: list[str], *, show_progress: bool = False) -> None:
    """Add the matching files to the commit's folder. Offline, this may return without them."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    progress = contextlib.nullcontext() if show_progress else disable_progress_bars()
    with _downloading(name), progress:
        huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
        )


@contextlib.contextmanager
def client_settings() -> Iterator[None]:
    """Turn the hub client's telemetry off and bound its timeout, for one block.

    The application's own settings are put back afterwards.
    """
    with _settings_lock:
        previous = constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT
        constants.HF_HUB_DISABLE_TELEMETRY = True
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT = previous


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        with client_settings():
            yield
    except Exception as error:
        raise ModelError(
            f"The model {name!r} is not a folder, and could not be downloaded from Hugging "
            f"Face. Check the name, the network and your access to it. Cause: {error}"
        ) from error
