"""A compiled kernel is reused until anything that went into it changes."""

import itertools
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from colplug.simd import float_tiles, sources, vector
from colplug.simd.jit import kernel

FILES = {
    "numbers_used.py": "STEP = 2\n",
    "inner.py": "from colplug.simd.jit import inline\n@inline\ndef base():\n    return 100\n",
    "outer.py": (
        "import inner\nfrom colplug.simd.jit import helper\nfrom numbers_used import STEP\n"
        "@helper\ndef shift(x):\n    return x + STEP + inner.base()\n"
    ),
    "main.py": (
        "from colplug.simd.jit import kernel\nfrom outer import shift\n"
        "@kernel\ndef run(x):\n    return shift(x)\n"
        "print(run(1), sum(run.stats.cache_hits.values()))\n"
    ),
}


@pytest.fixture
def program(tmp_path):
    folder = tmp_path / "program"
    folder.mkdir()
    for name, code in FILES.items():
        (folder / name).write_text(f"# {tmp_path}\n{code}")
    return folder


def run(program, cache, **variables):
    """The program's result and its count of cache hits, and what it logged."""
    environment = os.environ | {"COLPLUG_CACHE": str(cache), "NUMBA_CACHE_DIR": ""} | variables
    command = [sys.executable, "-B", "main.py"]
    done = subprocess.run(
        command, cwd=program, env=environment, text=True, capture_output=True, check=True
    )
    return done.stdout.strip(), done.stderr


def test_a_kernel_follows_its_helpers_and_constants_in_any_file(program, tmp_path):
    cache = tmp_path / "cache"
    assert run(program, cache) == ("103 0", "")
    (program / "inner.py").write_text(FILES["inner.py"].replace("100", "200") + f"# {tmp_path}")
    assert run(program, cache) == ("203 0", "")
    (program / "numbers_used.py").write_text("STEP = 3\n")
    assert run(program, cache) == ("204 0", "")


def test_a_kernel_survives_a_move_but_not_damage_or_another_cpu(program, tmp_path):
    assert run(program, tmp_path / "cache") == ("103 0", "")
    program = program.rename(tmp_path / "reinstalled")
    cache = (tmp_path / "cache").rename(tmp_path / "moved")
    assert run(program, cache) == ("103 1", "")

    [file] = cache.glob("kernels/*/*")
    damaged = bytearray(file.read_bytes())
    damaged[len(damaged) // 4] ^= 1
    file.write_bytes(damaged)
    assert run(program, cache) == ("103 0", "")

    result, log = run(program, cache, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert result == "103 0"
    assert log.count("are for another CPU") == 1


def test_loading_a_kernel_imports_nothing_that_only_compiling_needs(program, tmp_path):
    (program / "main.py").write_text(
        f"# {tmp_path}\nimport sys, numpy as np\nfrom colplug.simd.jit import kernel\n"
        "@kernel\ndef run(x):\n    return np.argmax(x)\n"
        "print(run(np.arange(3)), 'numba.np.arraymath' in sys.modules)\n"
    )
    assert run(program, tmp_path / "cache") == ("2 True", "")
    assert run(program, tmp_path / "cache") == ("2 False", "")


def test_a_new_kernel_can_call_one_that_was_loaded(program, tmp_path):
    (program / "main.py").rename(program / "first.py")
    (program / "main.py").write_text("import first\n")
    assert run(program, tmp_path / "cache") == ("103 0", "")
    (program / "main.py").write_text(
        "from first import kernel, run\n"
        "@kernel\ndef twice(x):\n    return 2 * run(x)\nprint(twice(1))"
    )
    assert run(program, tmp_path / "cache") == ("103 1\n206", "")


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


@kernel
def pair_sum(pair, extra=1):
    return pair.left.sum() + pair.right.sum() + extra


def test_read_only_arrays_share_the_compilation_of_writable_ones():
    writable, read_only = np.arange(3), np.arange(4)
    read_only.flags.writeable = False
    for left, right in [*itertools.product([read_only, writable], repeat=2)] * 2:
        assert pair_sum(Pair(left, right)) == left.sum() + right.sum() + 1
    assert len(pair_sum.signatures) == 1


@pytest.mark.parametrize("module", [float_tiles, vector], ids=lambda module: module.__name__)
def test_a_kernel_follows_the_vector_instructions(monkeypatch, module):
    before = sources.source_digest(float_tiles.multiply_into.py_func)
    digest = sources._file_digest
    monkeypatch.setattr(
        sources, "_file_digest", lambda path: "edited" if path == module.__file__ else digest(path)
    )
    assert sources.source_digest(float_tiles.multiply_into.py_func) != before
