import pytest
import torch
from helpers import check, run_python

from pycompile import versions
from pycompile.__main__ import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["pycompile", *arguments])
        return main(), capsys.readouterr().out

    return run


def test_check():
    assert "agree with eager" in run_python("-m", "pycompile", "check")


def test_check_gives_remedies(command, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", "/proc/none")
    monkeypatch.setattr(versions, "TORCHES", ("1.0",))
    status, output = command("check")
    assert status == 1 and "FAILED   C++ compiler" in output and "name a working one in CXX" in output
    assert "tested with torch 1.0, not with" in output and "Set PYCOMPILE_CACHE_DIR" in output


def test_cache_shows_and_clears_only_its_own(command, monkeypatch, tmp_path):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    (tmp_path / "mine").write_text("kept")
    check(lambda x: x.sin(), torch.ones(3), kernels=1)
    assert "variants   1" in command("cache")[1]
    assert "variants   0" in command("cache", "clear")[1]
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(
    "flags, least, most",
    [
        ([], 0, 1e-6),
        (["--train"], 0, 1e-6),
        (["--autocast", "--dynamic"], 1e-4, 2e-2),
        (["--quantize", "int8", "--freezing"], 1e-4, 2e-2),
    ],
)
def test_bench(command, monkeypatch, tmp_path, flags, least, most):
    source = (
        "import torch\nfrom torch.nn import *\ndef make(): return Sequential(Linear(4, 4), Dropout()), torch.ones(2, 4)"
    )
    (tmp_path / "users_model.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    status, output = command("bench", "users_model:make", *flags)
    assert status == 0 and "1 graph, 0 breaks" in output and "agree with eager" in output
    assert least <= float(output.partition("\nerror")[2].split()[0]) < most
    for target, words in (("users_model:absent", "cannot be found"), ("users_model:torch", "must be a function")):
        with pytest.raises(SystemExit, match=words):
            command("bench", target)
