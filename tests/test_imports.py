"""What is imported late must still be there when it is asked for."""

import subprocess
import sys

import colplug
from colplug.utils.imports import defer_package


def test_every_export_and_submodule_is_reached_from_the_package():
    program = "import colplug; print(colplug.errors.ModelError.__name__, hasattr(colplug, 'other'))"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [
        b"ModelError",
        b"False",
    ]
    assert [getattr(colplug, name).__name__ for name in colplug.__all__] == colplug.__all__


def test_a_deferred_package_runs_when_one_of_its_names_is_used(tmp_path, monkeypatch, capsys):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/__init__.py").write_text("print('ran')\nfrom slow.part import NUMBER")
    (tmp_path / "slow/part.py").write_text("NUMBER = 7")
    monkeypatch.syspath_prepend(tmp_path)
    defer_package("slow")
    import slow.part

    assert (slow.part.NUMBER, capsys.readouterr().out) == (7, "")
    assert (slow.NUMBER, hasattr(slow, "other"), capsys.readouterr().out) == (7, False, "ran\n")
