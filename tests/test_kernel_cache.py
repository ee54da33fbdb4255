"""A compiled kernel is reused until anything that went into it changes."""

import subprocess
import sys

import pytest

from colplug.simd import sources, tiles, vector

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


def test_a_kernel_follows_its_helpers_and_constants_in_any_file(tmp_path):
    def result_and_cache_hits():
        command = [sys.executable, "-B", "main.py"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    for name, code in FILES.items():
        (tmp_path / name).write_text(f"# {tmp_path}\n{code}")
    assert result_and_cache_hits() == ["103", "0"]
    assert result_and_cache_hits() == ["103", "1"]
    (tmp_path / "inner.py").write_text(FILES["inner.py"].replace("100", "200") + f"# {tmp_path}")
    assert result_and_cache_hits() == ["203", "0"]
    (tmp_path / "numbers_used.py").write_text("STEP = 3\n")
    assert result_and_cache_hits() == ["204", "0"]


@pytest.mark.parametrize("module", [tiles, vector], ids=lambda module: module.__name__)
def test_a_kernel_follows_the_vector_instructions(monkeypatch, module):
    before = sources.source_digest(tiles.multiply_into.py_func)
    digest = sources._file_digest
    monkeypatch.setattr(
        sources, "_file_digest", lambda path: "edited" if path == module.__file__ else digest(path)
    )
    assert sources.source_digest(tiles.multiply_into.py_func) != before
