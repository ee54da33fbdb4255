"""Prints each dependency of pyproject.toml pinned to its lower bound, for `pip install -r`.

pip then refuses bounds that contradict each other, and picks the newest indirect ones that fit.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    bounded = re.match(r"([\w.-]+)(\[[^]]*\])?>=([\w.]+)[^;]*(;.*)?", requirement)
    if bounded is None:
        sys.exit(f"{requirement!r} in pyproject.toml must start with a lower bound.")
    name, extras, version, marker = bounded.groups(default="")
    sys.stdout.write(f"{name}{extras}=={version}{marker}\n")
