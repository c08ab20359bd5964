"""Runs the examples in the docs with and without the compiler. They download small pretrained models."""

import re
import runpy
from pathlib import Path

import operator_table
import pytest
import torch
from helpers import assert_compiled, assert_same, run_python

import pycompile

FOLDER = Path(__file__).parents[1] / "docs" / "examples"
# The variable that holds each example's result, and the most graphs that it may take.
EXAMPLES = {"classify": ("scores", 1), "train": ("losses", 2), "generate": ("text", 3), "pipeline": ("answer", 3)}
EXAMPLES |= {"whole_step": ("loss", 1), "derivatives": ("loss", 1)}


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_example(name, monkeypatch):
    pytest.importorskip("timm")
    pytest.importorskip("transformers")
    monkeypatch.setattr("sys.argv", [name, "resnet18.a1_in1k"])
    (variable, graphs), results = EXAMPLES[name], []
    for disabled in "01":
        monkeypatch.setenv("PYCOMPILE_DISABLE", disabled)
        torch.manual_seed(0)
        result = runpy.run_path(str(FOLDER / f"{name}.py"))[variable]
        results.append(torch.tensor(result).half() if name == "train" else result)
    assert_same(*results)
    assert_compiled(graphs=None, fallbacks=None)
    assert pycompile.stats().graphs <= graphs


@pytest.mark.parametrize(
    "page", ["../README.md", "api.md", "precision.md", "serving.md", "troubleshooting.md", "extending.md"]
)
def test_the_code_on_a_page_runs(page, monkeypatch, tmp_path):
    """Its blocks are one program. Those that are only fragments are marked `py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pycompile.driver.backends._registered", {})
    monkeypatch.setattr("pycompile.runtime.cache.store.bundled", {})
    if page == "serving.md":
        pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)```", (FOLDER.parent / page).read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path("page.py")
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


def test_the_architecture_page_shows_real_output(tmp_path):
    page = (FOLDER.parent / "architecture.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "page.py").write_text("import sys\nsys.stderr = sys.stdout\n" + program, encoding="utf-8")
    log = run_python(tmp_path / "page.py", PYCOMPILE_LOG="all", PYCOMPILE_TARGET="cpp", ATEN_CPU_CAPABILITY="default")
    blocks = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert blocks and [part for block in blocks for part in block.split("...\n") if part not in log] == []


def test_the_map_of_the_files_names_every_folder():
    page = (FOLDER.parent / "architecture.md").read_text(encoding="utf-8")
    folders = [path.parent.name for path in Path(pycompile.__file__).parent.glob("*/**/__init__.py")]
    assert [name for name in folders if not re.search(rf"[`/]{name}`|the {name} ", page)] == []


def test_every_name_of_torch_compiler_has_its_counterpart_listed():
    page = (FOLDER.parent / "from-torch-compile.md").read_text(encoding="utf-8")
    assert [name for name in torch.compiler.__all__ if f"`{name}`" not in page] == []


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="the page is generated with torch 2.14")
def test_the_table_of_operators_is_current():
    assert operator_table.PAGE.read_text(encoding="utf-8") == operator_table.page()
