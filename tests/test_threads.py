"""How many threads colplug uses, and several of them in one kernel."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from colplug.simd import team
from colplug.simd.jit import kernel
from colplug.simd.team import claim_task, claimed, run_team
from colplug.utils.cores import cores, read_quota
from colplug.utils.parallel import spread

STEPS = 200
TASKS = 37


@kernel
def add_up(sums, member):
    """Each step reads all that the one before it wrote, and adds to a row of its own."""
    for step in range(1, len(sums)):
        while claim_task(member, sums.shape[1]):
            task = claimed(member)
            sums[step, task] += (sums[step - 1].sum() + task) % 1_009


def expected_sums():
    sums = np.zeros((STEPS, TASKS), np.int64)
    for step in range(1, STEPS):
        sums[step] = (sums[step - 1].sum() + np.arange(TASKS)) % 1_009
    return sums


@pytest.fixture
def many_cores(monkeypatch):
    """More members than the machine has cores, so that they lose their cores in mid-task."""
    monkeypatch.setattr(team, "cores", lambda: 8)
    monkeypatch.setattr(team, "_TIME_ALONE", 0)
    monkeypatch.setattr(team, "_callers", team._Callers())


@pytest.mark.parametrize("callers", [1, 3])
def test_each_task_is_done_once_and_in_its_step(many_cores, callers):
    members = set()

    def call(seed):
        sums = np.zeros((STEPS, TASKS), np.int64)
        delays = np.random.default_rng(seed).choice([0, 1e-4, 1e-3], 4)

        def take_part(member):
            members.add(member.number)
            time.sleep(delays[member.number])
            add_up(sums, member)

        run_team(take_part, TASKS, most_members=4)
        return sums.copy()

    with ThreadPoolExecutor(callers) as pool:
        for sums in pool.map(call, range(30)):
            np.testing.assert_array_equal(sums, expected_sums())
    assert len(members) > 1


def test_a_caller_does_not_wait_for_a_helper_that_never_comes(many_cores):
    sums = np.zeros((STEPS, TASKS), np.int64)
    returned = threading.Event()

    def take_part(member):
        if member.number:
            returned.wait(60)
        add_up(sums, member)

    run_team(take_part, TASKS, most_members=4)
    np.testing.assert_array_equal(sums, expected_sums())
    returned.set()


def test_one_setting_bounds_the_threads(monkeypatch):
    monkeypatch.setenv("COLPLUG_THREADS", "1")
    here = threading.get_ident()
    assert cores() == 1
    assert set(spread(lambda _: threading.get_ident(), range(9), threads=4)) == {here}
    sizes = []
    run_team(lambda member: sizes.append(member.team_size), 1, most_members=4)
    assert sizes == [1]


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_a_bad_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("COLPLUG_THREADS", value)
    with pytest.raises(ValueError, match=f"COLPLUG_THREADS.*{value}"):
        cores()


V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b\n", {"a/cpu.max": "20000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 1),
        ("2:cpu,cpuacct:/docker/1\n0::/\n", {"cpu/cpu.cfs_quota_us": "300000\n"} | V1_PERIOD, 3),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n"} | V1_PERIOD, None),
        (None, {}, None),
    ],
)
def test_a_containers_quota_is_found(tmp_path, groups, files, expected):
    for name, text in (files | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_quota(tmp_path / "own", tmp_path) == expected
