"""`csrc/runtime` builds without Python and torch, and runs the compiler's plans from plain C++."""

import subprocess
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same

import pycompile
from pycompile.runtime.cpu import loader, toolchain
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.plan.encoding import encode
from pycompile.runtime.plan.steps import ReserveArena

CSRC = Path(__file__).parents[3] / "csrc"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("standalone") / "standalone"
    sources = [Path(__file__).with_name("standalone.cpp"), *(CSRC / "runtime").glob("*.cpp")]
    flags = ["-std=c++20", "-Wall", "-Werror", "-pthread", f"-I{CSRC}"]
    subprocess.run([*toolchain.find_compiler(), *flags, *sources, "-o", path, "-ldl"], check=True)
    return path


@pytest.fixture
def run_last_call(program, loaded, tmp_path):
    """Repeats the last call of the only plan in a process of its own, and gives what that prints."""

    def run(threads):
        [(plan, prelude, calls)] = loaded
        executable = encode(plan)
        (tmp_path / "image").write_bytes(executable.image)
        kernels = {f"kernel{number}": body for number, body in enumerate(executable.kernels)}
        (tmp_path / "kernels.so").write_bytes(toolchain.build_libraries([loader.library_source(kernels, prelude)])[0])
        words = [word for name in kernels for word in ("function", "./kernels.so", name)]
        words += [word for name in executable.templates for word in ("function", host().templates, name)]
        for number, argument in enumerate(calls[-1]):
            if isinstance(argument, int):
                words += ["size", argument]
            else:
                (tmp_path / f"argument{number}").write_bytes(argument.numpy().tobytes())
                words += ["tensor", f"argument{number}"]
        command = list(map(str, [program, threads, *words]))
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, timeout=60).stdout

    return run


def written(path, like):
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=like.dtype).view(like.shape)


def normalised(table, index):
    rows = table[index]
    return ((rows - rows.mean(0)) / rows.std(0)).softmax(1)


def layers(table, index):
    return (table[index] @ table.t() / 8).tanh() @ table


@pytest.mark.parametrize("function", [normalised, layers])
def test_a_plan_runs_at_any_size_on_any_number_of_threads(function, run_last_call, loaded, tmp_path):
    if function is layers and host().vector_bytes < 32:
        pytest.skip("products are left to torch here")
    compiled, table = pycompile.compile(function, dynamic=True), torch.randn(96, 64)
    for rows, threads in ((900, 3), (7, 1), (2500, 2)):
        index = torch.randint(96, (rows,))
        compiled(table, index)
        printed = run_last_call(threads)
        want = function(table, index)
        assert_same(written(tmp_path / "result0", want), want)
        assert threads == 1 or f"a region on {threads} threads" in printed
    assert_compiled()
    assert ReserveArena in map(type, loaded[0].plan.steps)
    assert bool(loaded[0].plan.templates) == (function is layers)


def test_a_bad_index_is_an_error(run_last_call):
    with pytest.raises(IndexError):
        pycompile.compile(normalised)(torch.randn(5, 8), torch.tensor([1, 5]))
    assert "an index is out of range" in run_last_call(threads=1)


def test_a_call_into_torch_is_an_error(run_last_call):
    pycompile.compile(lambda x: (x + 1).sort().values)(torch.randn(9))
    assert "calls into torch" in run_last_call(threads=1)
