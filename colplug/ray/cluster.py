"""A Ray cluster on this machine that contacts no other."""

import contextlib
import functools
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

_HOME_VARIABLE = "USERPROFILE" if os.name == "nt" else "HOME"


@contextlib.contextmanager
def local_cluster(*, num_cpus: int | None = None, **options: Any) -> Iterator[None]:
    """Run Ray on this machine, contacting no other. `options` go to `ray.init`.

    Even with usage statistics off, a plain `ray.init()` asks three clouds' metadata addresses
    where it is running, and finds its own address by a route to a public one.
    """
    runtime_env = dict(options.pop("runtime_env", None) or {})
    real_home = {_HOME_VARIABLE: str(Path.home())}
    runtime_env["env_vars"] = {**real_home, **runtime_env.get("env_vars", {})}
    # With TPU unset, Ray asks the cloud metadata service.
    resources = {"TPU": 0, **options.pop("resources", {})}
    with tempfile.TemporaryDirectory() as home, _loopback_only():
        # Ray skips the metadata addresses only if this file is in the home folder. It is given a
        # folder of its own while it starts, and the workers get the real one back.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with _environment({_HOME_VARIABLE: home}):
            ray.init(
                "local",
                num_cpus=num_cpus,
                resources=resources,
                runtime_env=runtime_env,
                include_dashboard=False,
                **options,
            )
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _loopback_only() -> Iterator[None]:
    """Have Ray listen on a loopback address alone, and send no usage statistics."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
        "RAY_AUTH_TOKEN": _auth_token(),  # Otherwise it is kept in the home folder.
        "PYTHONUSERBASE": site.getuserbase(),
    }
    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the variable on importing Ray.
    try:
        with _environment(variables):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Set some environment variables for a while."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _auth_token() -> str:
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
