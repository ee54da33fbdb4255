"""Several threads in one kernel, for work whose steps are too brief to hand out from Python.

Every member of a team runs the same kernel, which is a series of steps of this form:

    while claim_task(member, tasks):
        task = claimed(member)
        ...

Each task goes to one member, and no step begins until the one before it is finished. Nobody waits
for a member, only for a task that is under way. So a helper may come late, leave early or never
come, and the result is the same.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from colplug.simd.atomics import fetch_and_add, fetch_and_raise, pause, read_counter
from colplug.simd.jit import helper, inline
from colplug.simd.vector import at
from colplug.utils.arrays import Ints, aligned_zeros
from colplug.utils.cores import cores
from colplug.utils.parallel import submit

_MAX_MEMBERS = 4
_PATIENCE = 1 << 15  # Pauses, about a millisecond. A task that takes longer has lost its core.
_NAP = 1e-4  # Seconds that the caller sleeps, to give such a task a core.
_TIME_ALONE = 0.25  # Seconds without helpers after that, as other processes want the cores.

# The fields of `Member.progress`.
_EARLIER_TASKS = 0  # In all the steps before this one.
_OFFERED = 1  # How many of this step's tasks the member has tried to claim.
_TAKEN = 2  # How many of them it got.
_CLAIMED = 3  # The last of those.
_HAS_LEFT = 4
_FIELDS = 8  # They fill a cache line, so that no other member's share it.


class Member(NamedTuple):
    """One thread's part in a team. Member 0 is the caller, and the others are helpers."""

    number: int
    team_size: int
    progress: Ints  # (_FIELDS,), its own
    claims: Ints  # (most tasks,), the team's: the last step in which each task was claimed
    finished: Ints  # (_FIELDS,), the team's: first, how many tasks are finished in all steps
    free_cores: Ints  # (1,), the process's: how many cores each caller may use just now


class _Callers:
    """The threads that are in `run_team`, who share the cores evenly."""

    def __init__(self) -> None:
        self.running: set[object] = set()
        self.free_cores = np.ones(1, np.int64)
        self.alone_until = 0.0

    def count(self) -> None:
        self.free_cores[0] = cores() // max(1, len(self.running))


_callers = _Callers()


def run_team(work: Callable[[Member], None], most_tasks: int, most_members: int) -> None:
    """Call `work` here, and on as many other threads as there are cores to spare.

    None of its steps may have more than `most_tasks`.
    """
    call = object()
    _callers.running.add(call)
    try:
        _callers.count()
        spare = int(_callers.free_cores[0]) if time.monotonic() > _callers.alone_until else 1
        _lead(work, most_tasks, max(1, min(spare, most_members, _MAX_MEMBERS)))
    finally:
        _callers.running.discard(call)
        _callers.count()


def _lead(work: Callable[[Member], None], most_tasks: int, size: int) -> None:
    claims = aligned_zeros((most_tasks,), np.int64)
    finished = aligned_zeros((_FIELDS,), np.int64)

    def take_part(number: int) -> bool:
        """Whether the member stayed to the end."""
        progress = aligned_zeros((_FIELDS,), np.int64)
        work(Member(number, size, progress, claims, finished, _callers.free_cores))
        return not progress[_HAS_LEFT]

    helpers = [submit(take_part, number) for number in range(1, size)]
    try:
        while not take_part(0):
            _callers.alone_until = time.monotonic() + _TIME_ALONE
            time.sleep(_NAP)
    finally:
        for each in helpers:
            each.cancel()


@helper
def claim_task(member: Member, tasks: int) -> bool:
    """Claim one of this step's `tasks` that nobody has begun. If there is none, end the step."""
    progress = member.progress
    if progress[_HAS_LEFT]:
        return False
    step = progress[_EARLIER_TASKS] + 1
    is_wanted = member.number == 0 or member.number < read_counter(at(member.free_cores, 0))
    # Members start far apart and go round, so that each mostly reads consecutive memory.
    start = member.number * tasks // member.team_size
    while is_wanted and progress[_OFFERED] < tasks:
        task = (start + progress[_OFFERED]) % tasks
        progress[_OFFERED] += 1
        claim = at(member.claims, task)
        if read_counter(claim) < step and fetch_and_raise(claim, step) < step:
            progress[_TAKEN] += 1
            progress[_CLAIMED] = task
            return True

    fetch_and_add(at(member.finished, 0), progress[_TAKEN])
    progress[_EARLIER_TASKS] += tasks
    progress[_OFFERED] = progress[_TAKEN] = 0
    progress[_HAS_LEFT] = not (is_wanted and _wait_for(member, progress[_EARLIER_TASKS]))
    return False


@inline
def claimed(member: Member) -> int:
    """The number of the task that `claim_task` has just claimed."""
    task: int = member.progress[_CLAIMED]
    return task


@inline
def _wait_for(member: Member, tasks: int) -> bool:
    """Whether the team finishes so many tasks in good time."""
    for _ in range(_PATIENCE):
        if read_counter(at(member.finished, 0)) >= tasks:
            return True
        pause()
    return False
