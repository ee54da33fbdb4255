"""Cursors, with which a model asks for the next part of an answer.

A cursor is two numbers, whose meaning is the tool's own. Nothing is kept between calls.
"""

import re
from typing import Annotated

from pydantic import AfterValidator

CURSOR_HELP = "The last answer's cursor, to get the next part. Leave it out at first."
GO_ON = "For more, repeat the call with this cursor."
LONGEST_CURSOR = "999999999:999999999"


def make_cursor(first: int, second: int) -> str:
    return f"{first}:{second}"


def split_cursor(cursor: str | None) -> tuple[int, int]:
    """The two numbers. With no cursor, both are 0."""
    first, second = (cursor or make_cursor(0, 0)).split(":")
    return int(first), int(second)


def _checked(cursor: str | None) -> str | None:
    if cursor is not None and not re.fullmatch(r"[0-9]{1,9}:[0-9]{1,9}", cursor):
        raise ValueError("copy it from the last answer, or leave it out")
    return cursor


Cursor = Annotated[str | None, AfterValidator(_checked)]
