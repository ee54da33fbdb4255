"""Runs the steps of the example's Dockerfile with no container engine, and checks its server.

A new folder stands in for the image's root, and this Python for the base image. As root, the server
runs as `nobody` in a network namespace with no interface. Any other user runs it as themselves,
with the files made read-only and the network left as it is. Linux only.
"""

import argparse
import contextlib
import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx

CLONE = Path(__file__).parents[1]
DOCKERFILE = CLONE / "examples/server/Dockerfile"
BUILD_ENVIRONMENT = "build"  # The Dockerfile's default install, with torch.
_ABSOLUTE_PATH = re.compile(r"(?<![\w./])/(?=\w)")
_PATIENCE = 300  # Seconds for a server to start.


class Image(NamedTuple):
    """What the Dockerfile's last stage runs."""

    root: Path
    variables: dict[str, str]
    user: str
    command: list[str]

    @property
    def programs(self) -> Path:
        return Path(self.command[0]).parent

    def start(self, command: list[str], variables: dict[str, str], **options) -> subprocess.Popen:
        """Start a process as the container would, with no home and none of our variables."""
        if os.geteuid() == 0:
            user = pwd.getpwnam(self.user)
            ids = f"--setuid={user.pw_uid}", f"--setgid={user.pw_gid}"
            command = ["unshare", "--net", *ids, *command]
        places = {"PATH": os.defpath, "HOME": "/nonexistent", "TMPDIR": str(self.root / "tmp")}
        environment = places | self.variables | variables
        return subprocess.Popen(command, env=environment, cwd=self.root, text=True, **options)

    def seal(self) -> None:
        """Make the image and its data read-only."""
        subprocess.run(["chmod", "-R", "a-w", self.root / "app", self.root / "data"], check=True)


def build(root: Path, *, reuse_install: bool) -> Image:
    """Follow the Dockerfile. With `reuse_install`, this environment serves as its default one."""
    (root / "tmp").mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    variables, user, command = {}, "root", []
    for line in DOCKERFILE.read_text().splitlines():
        step, _, rest = _ABSOLUTE_PATH.sub(f"{root}/", line).partition(" ")
        match step:
            case "" | "#" | "FROM":
                pass
            case "RUN" if reuse_install and f"--into {root / BUILD_ENVIRONMENT}" in rest:
                (root / BUILD_ENVIRONMENT).symlink_to(sys.prefix)
            case "RUN":
                _run(rest, root)
            case "COPY":
                _copy(*shlex.split(rest))
            case "ENV":
                variables.update(pair.split("=", 1) for pair in shlex.split(rest))
            case "USER":
                user = rest
            case "CMD":
                command = json.loads(rest)
            case _:
                raise ValueError(f"This script cannot follow the line: {line}")
    shutil.rmtree(root / "src")
    return Image(root, variables, user, command)


def _run(script: str, root: Path) -> None:
    python = Path(sys.base_prefix, "bin", "python3").resolve()
    script = f'python() {{ {shlex.quote(str(python))} "$@"; }}; {script}'
    subprocess.run(["bash", "-ec", script], cwd=root, check=True)


def _copy(*arguments: str) -> None:
    *from_stage, source, target = arguments
    if from_stage:  # The stages share one root.
        if source != target:
            shutil.move(source, target)
    elif (CLONE / source).is_dir():
        ignored = [Path(line).name for line in (CLONE / ".dockerignore").read_text().split()]
        shutil.copytree(CLONE / source, target, ignore=shutil.ignore_patterns(*ignored))
    else:
        shutil.copy(CLONE / source, target)


class Server(NamedTuple):
    """The image's command, once all its workers are ready."""

    client: httpx.Client
    log: Path

    def search(self, query: str) -> list[dict]:
        return self.client.get("/search", params={"q": query}).raise_for_status().json()

    def workers(self) -> list[int]:
        return list(map(int, re.findall(r"Started server process \[(\d+)", self.log.read_text())))


@contextlib.contextmanager
def serving(image: Image, workers: int) -> Iterator[Server]:
    """It listens on a Unix socket in place of its port, as it has no network."""
    address, log = image.root / "tmp/socket", image.root / "tmp/log"
    variables = {"WEB_CONCURRENCY": str(workers), "UVICORN_UDS": str(address)}
    with log.open("w") as file:
        process = image.start(image.command, variables, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + _PATIENCE
        while True:
            output = log.read_text()
            if output.count("startup complete") >= workers and "running on" in output:
                break
            if process.poll() is not None or "Traceback" in output or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{output}")
            time.sleep(0.01)
        # Each request gets a connection of its own, so that the workers share them.
        with httpx.Client(
            transport=httpx.HTTPTransport(uds=str(address)),
            base_url="http://server",
            headers={"Connection": "close"},
            timeout=_PATIENCE,
        ) as client:
            yield Server(client, log)
    finally:
        process.terminate()
        process.wait()
        address.unlink(missing_ok=True)


def check(image: Image) -> None:
    """The slim install indexes the sample, and its server answers without compiling anything."""
    colplug = str(image.programs / "colplug")
    variables = image.variables | {"HOME": str(image.root / "home")}
    pages = sorted(CLONE.glob("examples/sample/*.md"))
    subprocess.run([colplug, "index", variables["KB"], *pages], env=variables, check=True)
    image.seal()
    with serving(image, int(image.variables["WEB_CONCURRENCY"])) as server:
        for _ in range(10):
            best = server.search("refund for a damaged bike")[0]
            assert best["source"].endswith("returns.md"), best
        unusual = [line for line in server.log.read_text().splitlines() if line[:5] != "INFO:"]
        assert not unusual, unusual

    program = "import colplug; colplug.Encoder(precision='float32').dimension"
    process = image.start(
        [str(image.programs / "python"), "-c", program], {}, stderr=subprocess.PIPE
    )
    _, error = process.communicate()
    assert "needs torch" in error, error
    print(
        f"The Dockerfile's server answers{', offline and as nobody' if os.geteuid() == 0 else ''}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A new folder, which every user can reach.")
    parser.add_argument("--reuse-install", action="store_true", help="Do not install torch again.")
    options = parser.parse_args()
    check(build(options.root.resolve(), reuse_install=options.reuse_install))
