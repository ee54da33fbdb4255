"""Shortens a command's start, which is mostly imports. A library could not take such liberties."""

import atexit
import gc
import sys

import pydantic

# Collecting garbage among the libraries' many lasting objects would take a quarter of a start.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_BRIEF_COMMANDS = (["search"], ["info"], ["--help"], ["--version"])


def tune_process() -> None:
    """Call this before the rest of colplug is imported."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if sys.argv[1:2] in _BRIEF_COMMANDS:
        gc.disable()
        # LanceDB and colplug define hundreds of models, and such a command uses few.
        pydantic.BaseModel.model_config["defer_build"] = True
        _keep_pandas_from_arrow()


def _keep_pandas_from_arrow() -> None:
    """Arrow looks for pandas once, and imports it if it is installed. No search needs that."""
    finder = _WithoutPandas()
    sys.meta_path.insert(0, finder)
    try:
        import pyarrow as pa

        pa.scalar(0)
    finally:
        sys.meta_path.remove(finder)


class _WithoutPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
