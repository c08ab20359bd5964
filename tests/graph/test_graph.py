import pytest
import torch

from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.checker import InvalidGraph, check_graph
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.printer import print_graph
from pycompile.symbolic.expr import Symbol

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
