"""Stamps: the numbers that identify rows, and put them in the order of writing.

Caches and saved indexes go by stamp, so none may ever stand for two rows. A stamp is made from the
version that writes it, as versions rise even when the newest rows are deleted. Its low bits start
at a random number, as two copies of a folder go on to use the same versions.
"""

import secrets

import numpy as np

from colplug.utils.arrays import Ints

_FIRST = 1 << 62  # Above those of tables whose stamps are nanoseconds since 1970.
_STAMPS_A_VERSION = 1 << 30


def new_stamps(version: int, count: int, after: int) -> Ints:
    """Ascending stamps for the rows that `version` writes, all greater than `after`."""
    first = _FIRST + version * _STAMPS_A_VERSION + secrets.randbelow(_STAMPS_A_VERSION - count)
    return max(first, after + 1) + np.arange(count, dtype=np.int64)
