"""Spares a process the import of what a library brings along and colplug never calls."""

import importlib.util
import sys
from typing import Any


def defer_package(name: str) -> None:
    """Run a package's `__init__` only once one of its names is used.

    Its submodules can be imported meanwhile. `importlib`'s lazy loader would run it for those too.
    """
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        return
    package = importlib.util.module_from_spec(spec)

    def load_and_get(attribute: str) -> Any:
        vars(package).pop("__getattr__", None)
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = load_and_get
    sys.modules.setdefault(name, package)
