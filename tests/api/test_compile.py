import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same, check, leaf

import pycompile
from pycompile.errors import CompileError, CompileWarning

TORCH_COMPILER = "_dynamo _inductor _functorch _decomp _refs _prims export jit".split()


def test_import_is_light():
    script = "import sys, pycompile; assert 'torch' not in sys.modules and 'pycompile.api' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_training_step_loads_neither_sympy_nor_torchs_compiler():
    script = """
import sys, torch, pycompile
layer = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3), torch.nn.TransformerEncoderLayer(8, 2, 16))
pycompile.compile(layer, fullgraph=True)(torch.randn(3, 4, 10)).sum().backward()
assert pycompile.stats().kernels and not {"sympy", "torch._dynamo", "torch._inductor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_source_names_none_of_torchs_compiler():
    pattern = re.compile(rf"(import|from) torch(\.| import )({'|'.join(TORCH_COMPILER)})\b|make_fx|FakeTensor|ShapeEnv")
    sources = list(Path(inspect.getfile(pycompile)).parent.rglob("*.py"))
    assert sources and not [path for path in sources if pattern.search(path.read_text())]


def test_the_demo_runs():
    output = subprocess.run(
        [sys.executable, "-m", "pycompile", "demo"], capture_output=True, text=True, check=True
    ).stdout
    assert all(word in output for word in ("first call", "1 graph, 0 breaks", "speed-up", "agree with eager"))


def test_decorators_methods_and_builtins():
    @pycompile.compile
    def plain(x, scale=2):
        """Doubles."""
        return x * scale

    class Thing:
        offset = 3

        @pycompile.compile(fullgraph=True)
        def decorated(self, x):
            return x + self.offset

        def method(self, x):
            return x - self.offset

    x = torch.randn(4)
    results = plain(x), Thing().decorated(x), pycompile.compile(Thing().method)(x=x), pycompile.compile(torch.sin)(x)
    assert_same(results, (x * 2, x + 3, x - 3, x.sin()))
    assert plain.__doc__ == "Doubles." and str(inspect.signature(plain)) == "(x, scale=2)"
    assert_compiled(graphs=4)
    with pytest.raises(TypeError, match="missing 1 required"):
        plain()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "prims"])
def test_debugging_backends(backend):
    check(lambda x, w: (x @ w).relu_().t()[1:].softmax(0), leaf(3, 4), leaf(4, 5), backend=backend, kernels=0)


def test_a_callable_backend_gets_an_fx_graph():
    seen = []

    def backend(module, examples):
        seen.append([(node.op, node.meta.get("example_value")) for node in module.graph.nodes])
        module(*examples)
        return module.forward

    check(lambda x: torch.cos(x).add_(1)[: x.shape[0] // 2], leaf(6, 2), backend=backend, dynamic=True, kernels=0)
    assert len(seen) == 1 and any(op == "call_method" and value.ndim == 2 for op, value in seen[0])


def test_aot_backend_gets_functional_aten_graphs():
    targets = []

    def compiler(module, examples):
        targets.append({node.target for node in module.graph.nodes if node.op == "call_function"})
        module(*examples)
        return module.forward

    check(lambda x: (x * 2).relu_().sum(), leaf(5), backend=pycompile.aot_backend(compiler), kernels=0)
    assert torch.ops.aten.relu.default in targets[0] and torch.ops.aten.threshold_backward.default in targets[1]


@pytest.mark.parametrize(
    ("arguments", "listed"),
    [
        ({"mode": "fast"}, "'reduce-overhead'"),
        ({"backend": "tvm"}, "'inductor'"),
        ({"options": {"turbo": True}}, "'recompile_limit'"),
        ({"turbo": True}, "'eager_random'"),
        ({"memory_budget": 3}, "from 0 to 1"),
        ({"dynamic": "yes"}, "None, True or False"),
        ({"options": ["freezing"]}, "must be a dict"),
    ],
)
def test_bad_arguments_raise_at_once(arguments, listed):
    with pytest.raises((ValueError, TypeError), match=listed):
        pycompile.compile(**arguments)


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="a function, a method or a module"):
        pycompile.compile("max-autotune")


def test_disabling(monkeypatch):
    assert pycompile.compile(torch.sin, disable=True) is torch.sin
    monkeypatch.setenv("PYCOMPILE_DISABLE", "1")
    assert pycompile.compile(torch.sin) is torch.sin


def test_reset_drops_compiled_code():
    compiled = check(lambda x: x + 1, torch.ones(2))
    pycompile.reset()
    assert pycompile.stats().graphs == 0
    compiled(torch.ones(2))
    assert_compiled(kernels=1)


def test_the_log_prints_each_stage(monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "all")
    check(lambda x: x.exp() + 1, torch.ones(2))
    printed = capsys.readouterr().err
    for part in ("Tensor.exp(", "x fits", "aten.exp.default(", "prims.exp(", "exp(v0)", "Allocate", "x.exp() + 1"):
        assert part in printed
    monkeypatch.setenv("PYCOMPILE_LOG", "kernel")
    with pytest.raises(ValueError, match="valid stages are capture"):
        pycompile.compile(torch.sin)


def test_a_failing_backend_gives_one_warning_and_eagers_result():
    def broken(module, examples):
        raise KeyError("oops")

    compiled = pycompile.compile(lambda x: x + 1, backend=broken)
    with pytest.warns(CompileWarning, match="oops") as warnings:
        assert_same([compiled(torch.ones(2)) for _ in range(2)], [torch.full((2,), 2.0)] * 2)
    assert len(warnings) == 1 and pycompile.stats().eager_frames == 1
    with pytest.raises(CompileError, match="oops"):
        pycompile.compile(lambda x: x + 1, backend=broken, fullgraph=True)(torch.ones(2))


def test_compiled_code_that_fails_where_eager_does_not_is_reported():
    compiled = pycompile.compile(lambda x: x + 1, backend=lambda module, examples: lambda x: 1 / 0)
    with pytest.warns(CompileWarning, match="ZeroDivisionError"):
        assert_same(compiled(torch.ones(2)), torch.full((2,), 2.0))
    assert pycompile.stats().eager_frames == 1


def test_markers():
    calls = []

    @pycompile.disable
    def opaque(x):
        calls.append(pycompile.is_compiling())
        return x + 1

    @pycompile.assume_constant_result
    def constant():
        calls.append("constant")
        return 3

    @pycompile.allow_in_graph
    def unread(x):
        return x * int.from_bytes(memoryview(b"\2"))

    def function(x):
        x = opaque(x * constant()) + pycompile.is_compiling() + torch.compiler.is_compiling()
        pycompile.graph_break()
        return unread(x)

    compiled = pycompile.compile(function)
    assert [compiled(torch.ones(1)).item() for _ in range(2)] == [12, 12]
    assert calls[-2:] == [False, False]
    assert_compiled(graphs=3, breaks=2)


def test_stances():
    compiled = pycompile.compile(lambda x: x + pycompile.is_compiling())
    zeros = torch.zeros(2)
    with pycompile.set_stance("force_eager"):
        assert compiled(zeros).sum() == 0
    assert compiled(zeros).sum() == 2
    assert (
        pycompile.set_stance("eager_on_recompile")(lambda: compiled(zeros.double()).sum() + compiled(zeros).sum())()
        == 2
    )
    with pycompile.set_stance("fail_on_recompile"), pytest.raises(CompileError, match="dtype is"):
        compiled(zeros.int())
    assert_compiled()
    with pytest.raises(ValueError, match="force_eager"):
        pycompile.set_stance("relaxed")


def test_a_function_is_compiled_both_bare_and_through_wrappers():
    def function(x):
        return x.sin().sum()

    x = torch.randn(3)
    for form in (function, torch.no_grad()(function), torch.func.jacfwd(function), torch.func.hessian(function)):
        assert_same(pycompile.compile(form, backend="aot_eager")(x), form(x), strides=False)
    assert_compiled(graphs=4)


def test_shared_memory_is_asked_of_the_real_tensor():
    def function(x):
        return x.is_shared(), x.share_memory_().is_shared(), x + 1

    assert_same(pycompile.compile(function, backend="aot_eager")(torch.ones(3)), function(torch.ones(3)))
    assert_compiled(graphs=1, breaks=3)
