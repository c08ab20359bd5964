import operator
import pickle

import pytest
import torch
from helpers import assert_compiled, compare, leaf

import pycompile
from pycompile.diagnostics import log
from pycompile.graph import Graph, Node, TensorMeta, leaves_of, nodes_in
from pycompile.graph.assumptions import check_size
from pycompile.graph.checker import InvalidGraph, check_graph
from pycompile.graph.custom_operators import Recorded
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import map_tensors
from pycompile.graph.operators import Kind, operator_of
from pycompile.graph.printer import print_graph
from pycompile.graph.strided_draw import StridedDraw
from pycompile.runtime.cache import pickling
from pycompile.symbolic.expr import Symbol
from pycompile.tracing.schemas import ForTraining, OnCopies, aten

META = TensorMeta((3,), torch.float32, torch.device("cpu"), (1,))


def scaled():
    graph = Graph()
    size, x = graph.add_input(Symbol("s0", low=2).expr), graph.add_input(META)
    graph.add(torch.ops.aten.neg.default, (x,), None, META)
    graph.outputs = [graph.add(torch.ops.aten.mul.Tensor, (x, size.meta * 2), None, META)]
    return graph


def test_a_graph_runs_and_prints():
    graph = check_graph(scaled().remove_dead_nodes())
    assert Interpreter(graph)(4, torch.ones(3))[0].tolist() == [8, 8, 8]
    assert "v0 = aten.mul.Tensor(x1, 2 * s0)  # float32[3]" in print_graph(graph)


def test_the_checker_finds_undefined_values_and_sizes():
    graph = scaled()
    graph.outputs = [Node(None, (), {}, META)]
    with pytest.raises(InvalidGraph, match="not defined"):
        check_graph(graph)
    graph = scaled()
    del graph.inputs[0]
    with pytest.raises(InvalidGraph, match="no input binds"):
        check_graph(graph)


@torch.library.custom_op("graph_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x += 1


BUMP = torch.ops.graph_tests.bump.default
OPERATORS = [
    (torch.relu, "torch.relu", Kind.FUNCTION, False, None),
    (torch.Tensor.sin, "Tensor.sin", Kind.FUNCTION, False, None),
    (operator.getitem, "operator.getitem", Kind.GETITEM, False, None),
    (aten.add, "aten.add", Kind.ATEN, False, None),
    (aten.neg.default, "aten.neg.default", Kind.ATEN, False, aten.neg.default),
    (aten.rand.default, "aten.rand.default", Kind.ATEN, True, aten.rand.default),
    (OnCopies(aten.neg_.default), "aten.neg_.default", Kind.ATEN, False, aten.neg_.default),
    (StridedDraw(aten.normal_.default), "aten.normal_.default", Kind.ATEN, True, aten.normal_.default),
    (Recorded(OnCopies(BUMP)), "graph_tests.bump.default", Kind.CUSTOM, True, BUMP),
    (check_size, "check_size", Kind.CHECK, True, None),
]


@pytest.mark.parametrize("target, name, kind, has_effect, overload", OPERATORS, ids=[row[1] for row in OPERATORS])
def test_every_target_is_described_by_one_type(target, name, kind, has_effect, overload):
    described = operator_of(target)
    assert (described.name, described.kind, described.has_effect) == (name, kind, has_effect)
    assert described.overload is overload
    assert kind is Kind.CUSTOM or pickle.loads(pickling.dumps(target)) == target


def test_two_wrappers_of_one_operator_differ():
    assert len({OnCopies(aten.neg_.default), OnCopies(aten.neg_.default), ForTraining(aten.neg_.default)}) == 2


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def with_subgraphs(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (Doubled.apply(x),))


def test_subgraphs_are_printed():
    events = []
    with log.listening(events.append):
        pycompile.compile(with_subgraphs, backend="eager")(leaf(3))
    assert_compiled()
    (text,) = [event.text for event in events if event.stage == "capture"]
    functions = {part.partition("(")[0].split("_", 2)[-1]: part for part in text.split("\n\n")}
    calls = {
        "forward": "Tensor.exp(",
        "backward": "mul",
        "differentiable_backward": "mul",
        "if_true": "torch.sin(",
        "if_false": "torch.cos(",
        "def graph": "= Doubled.apply(",
    }
    assert list(functions) == list(calls) and all(calls[role] in functions[role] for role in calls)


def test_an_outside_backend_can_run_our_operators():
    def program(x):
        return Doubled.apply(x)[x > 0].sum()

    compare(program, pycompile.compile(program, backend=lambda module, inputs: module), leaf(9))
    assert_compiled()


def test_leaves_are_found_by_their_class_and_results_keep_their_nesting():
    meta = TensorMeta((2,), torch.float32, torch.device("cpu"), (1,))
    graph = Graph()
    a, b = graph.add_input(meta), graph.add_input(meta)
    arguments = ([b, None], slice(1, a), {"other": b, "alpha": 2})
    assert nodes_in(arguments) == [b, a, b] and leaves_of(int, arguments) == [1, 2]
    wide = meta._replace(dtype=torch.float64)
    assert map_tensors(lambda _: wide, ([meta, None], 3, meta)) == ([wide, None], 3, wide)
