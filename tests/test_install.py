"""What scripts/install asks of pip. The index of PyTorch's CPU builds is a folder here."""

import runpy
import sys
import venv
import zipfile
from pathlib import Path

import pytest

INSTALL = runpy.run_path(str(Path(__file__).parents[1] / "scripts/install"))


def test_extras_are_followed_and_checked():
    assert {"torch", "langchain-core", "pillow"} <= INSTALL["requirements"](["all"]).keys()
    assert "langchain-core" not in INSTALL["requirements"]([])
    with pytest.raises(SystemExit, match="no extra 'lanchain'"):
        INSTALL["requirements"](["lanchain"])


@pytest.mark.skipif(
    sys.platform != "linux" or INSTALL["has_gpu"](), reason="It takes PyPI's build."
)
def test_the_cpu_build_is_taken_where_an_index_has_it(tmp_path, monkeypatch, capsys):
    venv.create(tmp_path / "venv", with_pip=True, symlinks=True)
    python = tmp_path / "venv/bin/python"
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCH_INDEX", (tmp_path / "index").as_uri())
    INSTALL["try_cpu_torch"](python, ["torch>=2"])
    assert "the usual one is used" in capsys.readouterr().err

    name = "torch-9.0+cpu"
    wheel = tmp_path / f"index/torch/{name}-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">torch</a>')
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr(
            f"{name}.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 9.0+cpu"
        )
        files.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        files.writestr(f"{name}.dist-info/RECORD", "")
    INSTALL["try_cpu_torch"](python, ["torch>=2"])
    assert not capsys.readouterr().err
    assert list(tmp_path.glob(f"venv/lib/*/site-packages/{name}.dist-info"))
