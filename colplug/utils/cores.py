"""How many cores colplug may keep busy."""

import functools
import math
import os
from pathlib import Path

SETTING = "COLPLUG_THREADS"
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """The least of this process's cores, its container's quota and `COLPLUG_THREADS`."""
    bounds = os.process_cpu_count() or 1, _quota(), chosen_threads()
    return min(bound for bound in bounds if bound is not None)


def chosen_threads() -> int | None:
    """The value of `COLPLUG_THREADS`, if it is set."""
    value = os.environ.get(SETTING, "").strip()
    if not value:
        return None
    if not value.isdecimal() or int(value) < 1:
        raise ValueError(f"{SETTING} must be a whole number from 1 up, not {value!r}.")
    return int(value)


@functools.cache
def _quota() -> int | None:
    return read_quota(_OWN_GROUPS, _GROUPS)


def read_quota(own_groups: Path, root: Path) -> int | None:
    """The tightest CPU quota of a Linux process's control groups and their parents, rounded up."""
    quotas = []
    for line in _text(own_groups).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # Version 2.
                quotas.append(_text(root / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                names = "cpu.cfs_quota_us", "cpu.cfs_period_us"
                quotas.append([_text(root / "cpu" / folder / name).strip() for name in names])
    # A group with no quota has "max", "-1" or no file.
    shares = [int(quota[0]) / int(quota[1]) for quota in quotas if quota and quota[0].isdecimal()]
    return math.ceil(min(shares)) if shares else None


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
