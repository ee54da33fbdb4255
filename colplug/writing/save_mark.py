"""The mark on a table that `copy(overwrite="saved")` made. It says which rows saves put there.

The next save may delete those rows, and no others.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

import numpy as np

from colplug.snapshots.snapshot import Snapshot
from colplug.storage.backends.base import Backend
from colplug.utils.arrays import Mask

_FILE = "saved"


@dataclasses.dataclass(frozen=True)
class SaveMark:
    """In the file, `stamp` is the first line, and the rest follows as JSON if there is any."""

    stamp: int = 0
    """Saves wrote the rows up to this stamp."""
    others: Sequence[int] = ()
    """The stamps of the exceptions: rows that other writers added."""
    pending: Sequence[str] = ()
    """The digests of the ids that a save under way is writing, in case it is cut short."""

    @staticmethod
    def read(backend: Backend) -> SaveMark | None:
        """The table's mark, if it has one. One that is damaged covers no row."""
        with backend.translate_errors("read"):
            if _FILE not in backend.files():
                return None
            with backend.read_file(_FILE) as file:
                stamp, _, rest = file.read().partition(b"\n")
        try:
            return SaveMark(int(stamp), **json.loads(rest or "{}"))
        except ValueError, TypeError:
            return SaveMark()

    def write(self, backend: Backend) -> None:
        text = f"{self.stamp}\n"
        if self.others or self.pending:
            text += json.dumps({"others": self.others, "pending": self.pending})
        with backend.translate_errors("write to"), backend.write_file(_FILE) as file:
            file.write(text.encode())

    def unsaved(self, snapshot: Snapshot) -> Mask:
        """The live rows that no save wrote."""
        others = np.array(self.others, np.int64)
        newer = (snapshot.stamps > self.stamp) | np.isin(snapshot.stamps, others)
        unsaved: Mask = snapshot.live & newer
        if self.pending:
            pending = set(self.pending)
            slots = np.flatnonzero(unsaved)
            ids = snapshot.column("id").values(slots)
            unsaved[slots] = [_digest(passage_id) not in pending for passage_id in ids]
        return unsaved

    def before_save(self, snapshot: Snapshot, ids: Sequence[str]) -> SaveMark:
        """The mark for the time that these ids are being saved."""
        others = snapshot.stamps[self.unsaved(snapshot)].tolist()
        return SaveMark(snapshot.last_stamp, others, list(map(_digest, ids)))

    def after_save(self, snapshot: Snapshot, ids: Sequence[str]) -> SaveMark:
        """The mark once these ids have been saved."""
        unsaved = dataclasses.replace(self, pending=()).unsaved(snapshot)
        others = snapshot.stamps[unsaved & ~snapshot.having("id", ids)].tolist()
        return SaveMark(snapshot.last_stamp, others)


def _digest(passage_id: str) -> str:
    """Stands for an id, which must not stay on disk once its passage is erased."""
    return hashlib.blake2b(passage_id.encode(), digest_size=8).hexdigest()
