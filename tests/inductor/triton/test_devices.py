"""What only CUDA tensors reach, tested with stand-ins for the few functions that need a GPU."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, gradients, leaf

import pycompile
from pycompile.errors import ToolchainError
from pycompile.graph import Graph, TensorMeta, map_leaves
from pycompile.graph.interpreter import Interpreter
from pycompile.inductor import compiler
from pycompile.inductor.triton import eligibility
from pycompile.options import Options
from pycompile.prims.decompose import decompose, run_prim
from pycompile.runtime.gpu import cuda
from pycompile.runtime.plan.steps import Allocate, CallTorch, LaunchTriton, Run
from pycompile.symbolic.expr import Symbol, evaluate
from pycompile.symbolic.scope import Scope
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import describe_value

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)


@pytest.fixture(autouse=True)
def scope():
    with Scope().entered():
        yield


def tensor(device, *shape, dtype=torch.float32):
    return TensorMeta((), dtype, device, ()).like(shape)


def mixed_graph():
    """(gpu * (cpu.sum() + 1)).relu(), where the sum is a tensor on the CPU."""
    graph = Graph()
    on_gpu, on_cpu = graph.add_input(tensor(GPU, 8, 100)), graph.add_input(tensor(CPU, 30))
    total = graph.add(aten.sum.default, (on_cpu,), None, tensor(CPU))
    product = graph.add(aten.mul.Tensor, (on_gpu, total), None, on_gpu.meta)
    graph.outputs = [graph.add(aten.relu.default, (product,), None, on_gpu.meta)]
    return decompose(graph)


def test_a_graph_on_two_devices_gets_kernels_for_each(monkeypatch):
    monkeypatch.delenv("PYCOMPILE_TARGET")
    monkeypatch.setattr(compiler, "load_plan", lambda plan, *_: plan)
    plan = compiler.compile_prims(mixed_graph(), Options()).run
    kinds = [Allocate, Run, CallTorch, Allocate, LaunchTriton]
    *_, allocation, launch = steps = [step for step in plan.steps if type(step) in kinds]
    assert list(map(type, steps)) == kinds
    assert launch.kernel.value.device == allocation.device == GPU and len(plan.kernels) == 1


def test_what_cannot_be_recorded_runs_without_and_says_why(monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    assert eligibility.recorded(print, mixed_graph(), [GPU], False, (), 1) is print
    assert "uses a tensor on the CPU" in capsys.readouterr().err


def test_another_device_or_an_old_gpu_is_refused(monkeypatch):
    graph = Graph()
    graph.outputs = [graph.add_input(tensor(torch.device("mps"), 3))]
    with pytest.raises(ToolchainError, match="device mps"):
        compiler.compile_prims(graph, Options())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "an old GPU")
    with pytest.raises(ToolchainError, match="an old GPU"):
        cuda.architecture(GPU)


@pytest.mark.parametrize("training", [False, True])
def test_cudnns_batch_norm_becomes_fused_code_and_updates_its_statistics(training):
    observed = []
    for function in (
        pycompile.compile(lambda *args: torch.cudnn_batch_norm(*args, training, 0.1, 1e-5)[0], fullgraph=True),
        lambda x, weight, bias, *running: F.batch_norm(x, *running, weight, bias, training),
    ):
        torch.manual_seed(0)
        inputs = leaf(4, 3, 5, 5), leaf(3), leaf(3), torch.randn(3), torch.rand(3) + 0.5
        observed.append((result := function(*inputs), gradients(result, inputs), inputs[3:]))
    assert_same(*observed)
    assert_compiled()


def by_primitives(op, *args):
    graph, tensors = Graph(), [x for x in args if isinstance(x, torch.Tensor)]
    nodes = [graph.add_input(describe_value(x)) if isinstance(x, torch.Tensor) else x for x in args]
    graph.outputs = list(graph.unpack(graph.add(op, nodes, None, infer(op, map_leaves(describe_value, args), {}))))
    prims = decompose(graph)
    assert op not in [node.target for node in prims.nodes]
    return Interpreter(prims, run_prim)(*tensors)


def test_the_fused_rms_norm():
    x, weight, grad = leaf(3, 5, 8), leaf(8), torch.randn(3, 5, 8)
    wanted = F.rms_norm(x, [8], weight)
    slopes = torch.autograd.grad(wanted, (x, weight), grad)
    with torch.no_grad():
        result, rstd = by_primitives(aten._fused_rms_norm.default, x, [8], weight, None)
        got = by_primitives(aten._fused_rms_norm_backward.default, grad, x, [8], rstd, weight, [True, True])
    assert_same([result, *got], [wanted.detach(), *slopes])


@pytest.mark.parametrize("name, options", [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))])
def test_attention_keeps_symbolic_sizes(name, options):
    """torch's meta kernels stand in for the GPU, and also say what other sizes must give."""
    op, symbols = getattr(aten, f"_scaled_dot_product_{name}_attention").default, {"b": 2, "q": 19, "k": 50}
    batch, queries, keys = (Symbol(name, low=2, hint=size) for name, size in symbols.items())
    metas = [
        tensor(torch.device("meta"), batch.expr, 4, n.expr, 64, dtype=torch.float16) for n in (queries, keys, keys)
    ]
    promised, other = infer(op, (*metas, *options), {}), {batch: 3, queries: 70, keys: 33}
    real = op(*[torch.empty(3, 4, n, 64, dtype=torch.float16, device="meta") for n in (70, 33, 33)], *options)
    for promise, result in zip(promised, real, strict=True):
        if isinstance(result, torch.Tensor):
            assert ([evaluate(size, other) for size in promise.shape], promise.dtype) == ([*result.shape], result.dtype)
        else:
            assert result == (promise and evaluate(promise, other))
