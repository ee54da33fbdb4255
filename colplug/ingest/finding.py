"""Lists the files under some paths, and says why the others are left out."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from colplug.ingest import clutter
from colplug.ingest.formats import format_of

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

UNKNOWN = "its format is not one that colplug reads"
_NEEDS_PAGES = 'it is an image, which needs the model "visual" and the option pages'
_FOLDER_LINK = "it is a link to a folder"


@dataclass
class Found:
    """What one look at the disk found."""

    files: list[Path] = field(default_factory=list)  # Each is here under one name.
    named: set[Path] = field(default_factory=set)  # Those of them that were asked for by name.
    repeats: dict[Path, Path] = field(default_factory=dict)  # Links, each with its name in files.
    folders: list[Path] = field(default_factory=list)  # As they were asked for.
    skipped: dict[Path, str] = field(default_factory=dict)  # Files and folders, with the reason.
    problems: dict[Path, str] = field(default_factory=dict)


def as_paths(paths: Paths) -> list[Path]:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if "" in given:  # It would mean the current folder, and most often comes from an unset name.
        raise ValueError('A path is empty. For the current folder, pass ".".')
    return [Path(path).expanduser() for path in given]


def find(paths: Paths, *, images: bool = False) -> Found:
    """The files to read. Image files are among them only with `images`."""
    found = Found()
    for given in as_paths(paths):
        path = Path(os.path.realpath(given))
        if os.path.isdir(path):  # noqa: PTH112  # Unlike Path's, it never raises.
            found.folders.append(path)
            _walk(path, found)
        elif not os.access(path, os.F_OK):
            found.problems[given] = f"{given}: there is no such file or folder."
        elif format_of(given.name):
            found.files.append(given.parent.resolve() / given.name)
            found.named.add(found.files[-1])
        else:
            found.problems[given] = f"{given}: {UNKNOWN}. Convert it to PDF, HTML or text."

    if not images:
        _leave_out_images(found)

    # A link goes by its own path, so that removing it is seen, unless its file is here anyway.
    names: dict[str, Path] = {}
    links = set(filter(os.path.islink, found.files))
    for path in sorted(found.files, key=links.__contains__):
        name = names.setdefault(os.path.realpath(path) if path in links else str(path), path)
        if name != path:
            found.repeats[path] = name
        found.skipped.pop(path, None)
    found.files = list(names.values())
    return found


def _leave_out_images(found: Found) -> None:
    pictures = {path for path in found.files if format_of(path.name) == "image"}
    for path in filter(pictures.__contains__, found.files):
        if path in found.named:
            found.problems[path] = f"{path}: {_NEEDS_PAGES}."
        else:
            found.skipped[path] = _NEEDS_PAGES
    found.files = [path for path in found.files if path not in pictures]


def _walk(top: Path, found: Found) -> None:
    def failed(error: OSError) -> None:
        found.problems[Path(error.filename)] = f"{error.filename}: {error.strerror}."

    listings: dict[Path, set[str]] = {}
    builds: set[Path] = set()  # Folders named like build output, and all below them.
    for name, below, files in os.walk(top, onerror=failed):
        folder = Path(name)
        listings[folder] = {*below, *files}
        if folder != top:
            if clutter.is_tool_folder(folder, listings[folder], listings[folder.parent]):
                found.skipped[folder] = clutter.BUILD
                below.clear()
                continue
            if clutter.is_named_like_a_build(folder) or folder.parent in builds:
                builds.add(folder)
        below[:] = sorted(name for name in below if not _is_hidden(name) and not _is_table(name))
        for link in filter(os.path.islink, map(folder.joinpath, below)):
            found.skipped[link] = _FOLDER_LINK

        for file in sorted(name for name in files if not _is_hidden(name)):
            kind = format_of(file)
            in_build = folder in builds
            if reason := clutter.reason_in_name(file, kind, in_build=in_build) if kind else UNKNOWN:
                found.skipped[folder / file] = reason
            else:
                found.files.append(folder / file)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$"))  # Office keeps "~$name" beside a file that is open.


def _is_table(name: str) -> bool:
    return name.endswith(".lance")
