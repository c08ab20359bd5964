"""Scalars that are passed by value. The CPU stands in for the GPU that they go to; tests/gpu has whole programs."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from helpers import assert_same

from pycompile.graph import Graph, TensorMeta
from pycompile.graph.host_numbers import read_numbers
from pycompile.graph.interpreter import Interpreter
from pycompile.inductor.compiler import compile_prims
from pycompile.inductor.passes.host_scalars import MAX_DEPTH, pass_by_value
from pycompile.options import Options
from pycompile.prims import ops
from pycompile.prims.core import DTYPES, Value, building
from pycompile.prims.decompose import run_prim
from pycompile.symbolic.scope import Scope

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def scope():
    with Scope().entered():
        yield


def graph_of(function, *tensors):
    with building(Graph()) as graph:
        inputs = [Value(graph.add_input(TensorMeta(tuple(x.shape), x.dtype, CPU, x.stride()))) for x in tensors]
        graph.outputs = [ops.unalias(value).node for value in function(*inputs)]
    return graph


def spread(scalar):
    return ops.expand(ops.from_host(scalar, CPU), (5,))


def extremes(dtype):
    if dtype == torch.bool:
        return [False, True]
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return [info.min, info.max, info.max - 1, 0, 1, info.max // 3, min(2**31, info.max)]
    info = torch.finfo(dtype)
    least = info.tiny if dtype == torch.bfloat16 else info.tiny / 4  # Triton's interpreter cannot store its subnormals
    return [info.min, info.max, least, 1 + info.eps, 0.0, -0.0, math.inf, -math.inf]


@pytest.mark.parametrize("target", ["cpp", "triton"])
@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_every_bit_arrives(dtype, target, monkeypatch):
    if target == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("PYCOMPILE_TARGET", target)
    run = compile_prims(graph_of(lambda x: [spread(x)], torch.zeros((), dtype=dtype)), Options()).run
    for value in extremes(dtype):
        scalar = torch.tensor(value, dtype=dtype)
        [got] = run(scalar)
        assert torch.equal(got.contiguous().view(torch.uint8), scalar.repeat(5).view(torch.uint8)), value
    assert not dtype.is_floating_point or run(torch.tensor(math.nan, dtype=dtype))[0].isnan().all()


def corrections(*steps):
    counts = [(step + 1).to(torch.float64) for step in steps]
    return [spread(x) for count in counts for x in (1 - ops.pow(0.9, count), ops.sqrt(1 - ops.pow(0.99, count)))]


def test_equal_arithmetic_is_done_and_read_once():
    steps = [torch.tensor(float(n)) for n in range(30)]
    graph = graph_of(corrections, *steps)
    targets = [node.target for node in pass_by_value(graph).nodes]
    assert (targets.count(read_numbers), targets.count(ops.pow), targets.count(ops.cat)) == (1, 2, 1)
    got = torch.stack(compile_prims(graph, Options()).run(*steps))[:, 0].tolist()
    assert got == pytest.approx([x for n in range(1, 31) for x in (1 - 0.9**n, math.sqrt(1 - 0.99**n))], rel=1e-14)


def test_a_scalar_is_read_once_it_is_known():
    def function(vector, scalar):
        first = spread(scalar * 2) + vector
        total = ops.sum(first, (0,))
        for _ in range(MAX_DEPTH * 3):
            scalar = scalar + 1
        return [spread(total + 1), spread(scalar), spread(ops.select(vector, 0, 3))]

    inputs = torch.arange(5.0), torch.tensor(3.0)
    graph = graph_of(function, *inputs)
    assert [node.target for node in pass_by_value(graph).nodes].count(read_numbers) == 2
    assert [x[0] for x in compile_prims(graph, Options()).run(*inputs)] == [41, 3 + MAX_DEPTH * 3, 3]


STEPS = [ops.add, ops.mul, ops.maximum, lambda a, b: a - 1, lambda a, b: ops.sum(spread(a) + spread(b), (0,))]
picks = st.integers(0, 9)


@hypothesis.given(st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), max_size=6), st.lists(picks, min_size=1))
def test_random_formulas_keep_their_values(steps, wanted):
    def function(vector, *inputs):
        results = []
        for first in range(len(inputs)):  # the same formulas, of other leaves
            values = [inputs[first], ops.select(vector, 0, first // 2)]
            for step, a, b in steps:
                values.append(step(values[a % len(values)], values[b % len(values)]))
            results += [spread(values[pick % len(values)]) for pick in wanted]
        return results

    vector = torch.tensor([2.0, -1.0, 0.5], dtype=torch.float64)
    inputs = vector, *(vector + 1).unbind()
    graph = graph_of(function, *inputs)
    by_value = pass_by_value(graph)
    assert ops.from_host not in [node.target for node in by_value.nodes]
    assert_same(*[Interpreter(x, run_prim)(*inputs) for x in (by_value, graph)])
