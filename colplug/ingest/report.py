"""What `Collection.add_files` returns."""

import collections
import logging
from dataclasses import dataclass, field
from pathlib import Path

logger = logging.getLogger(__name__)

_NAMES_LOGGED = 20  # For each reason to skip a file.


@dataclass
class FileReport:
    """What became of each file.

    Attributes:
        indexed: Files whose passages were written.
        unchanged: Files that the table already held as they are.
        removed: Files that are gone or have moved, and whose passages were deleted.
        unreadable: A message for each path that could not be read. Its old passages stay.
        skipped: The reason why each of these files and folders is not a document.
        incomplete: What was left out of an indexed file, such as its scanned pages.
    """

    indexed: list[Path] = field(default_factory=list)
    unchanged: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)
    skipped: dict[Path, str] = field(default_factory=dict)
    incomplete: dict[Path, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return (
            f"{len(self.indexed):,} indexed, {len(self.unchanged):,} unchanged, "
            f"{len(self.removed):,} removed, {len(self.unreadable):,} unreadable, "
            f"{len(self.skipped):,} skipped"
        )

    def __repr__(self) -> str:
        return f"FileReport({self})"

    def log(self, earlier: FileReport | None = None) -> None:
        """Name what was left out, unless an earlier report has said the same."""
        earlier = earlier or FileReport()
        by_reason = collections.defaultdict(list)
        for path, reason in self.skipped.items():
            if earlier.skipped.get(path) != reason:
                by_reason[reason].append(path)
        for reason, paths in by_reason.items():
            for path in paths[:_NAMES_LOGGED]:
                logger.warning("Skipped %s: %s.", path, reason)
            if more := len(paths[_NAMES_LOGGED:]):
                message = "Skipped %d more for that reason. The report (--json) names them all."
                logger.warning(message, more)
        for path, omitted in self.incomplete.items():
            logger.warning("Read only part of %s: %s", path, omitted)
        for path, message in self.unreadable.items():
            if earlier.unreadable.get(path) != message:
                logger.error("Could not read %s", message)
