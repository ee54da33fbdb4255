"""A Ray cluster on this machine that contacts no other."""

import contextlib
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services

_HOME_VARIABLE = "USERPROFILE" if os.name == "nt" else "HOME"
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
}


@contextlib.contextmanager
def local_cluster(*, num_cpus: int | None = None, **options: Any) -> Iterator[None]:
    """Run Ray on this machine, contacting no other. `options` go to `ray.init`.

    Even with usage statistics off, a plain `ray.init()` asks three clouds' metadata addresses
    where it is running, and finds its own address by a route to a public one.
    """
    # With TPU unset, Ray asks the cloud metadata service.
    resources = {"TPU": 0, **options.pop("resources", {})}
    # This process read its variables on importing Ray, so it is told through the constant.
    loopback_only = mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)
    with tempfile.TemporaryDirectory() as home, loopback_only:
        with _private_children(home):
            ray.init(
                "local", num_cpus=num_cpus, resources=resources, include_dashboard=False, **options
            )
        try:
            yield
        finally:
            ray.shutdown()


def _private_children(home: str) -> contextlib.AbstractContextManager[object]:
    """Give the processes that Ray starts some variables. `ray.init` has no argument for that."""
    start = services.start_ray_process

    def start_privately(command: list[str], process_type: str, **named: Any) -> Any:
        variables = (named.pop("env_updates", None) or {}) | _LOOPBACK_ONLY
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:  # It runs even with no web page.
            variables |= _move_home(home)
        return start(command, process_type, env_updates=variables, **named)

    return mock.patch.object(services, "start_ray_process", start_privately)


def _move_home(home: str) -> dict[str, str]:
    """The variables for a home folder with the one file that keeps Ray from metadata addresses."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    variables = {_HOME_VARIABLE: home, "PYTHONUSERBASE": site.getuserbase()}
    token = Path.home() / ".ray" / "auth_token"
    if token.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    return variables
