"""The rewrites of primitives, applied for each target and then interpreted. `triton/test_kernels.py` lowers them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check

import pycompile
from pycompile.driver import pipelines
from pycompile.graph.printer import print_graph
from pycompile.inductor.cpp.target import cpp_target
from pycompile.inductor.rewrites import REWRITES, rewrite
from pycompile.inductor.triton.target import triton_target
from pycompile.prims import ops
from pycompile.runtime.cpu.isa import host

CPU = torch.device("cpu")


def rewritten_prims(monkeypatch, target, function, *inputs):
    """The primitives that the function comes to, once they have given eager's result."""
    found, decompose = [], pipelines.decompose

    def decompose_and_rewrite(*arguments):
        graph = decompose(*arguments)
        before = print_graph(graph)
        result = rewrite(graph, {CPU: target})
        assert print_graph(graph) == before
        found.extend(node.target for node in result.nodes)
        return result

    monkeypatch.setattr(pipelines, "decompose", decompose_and_rewrite)
    pycompile.reset()
    assert_same(pycompile.compile(function, backend="prims")(*inputs), function(*inputs))
    assert_compiled()
    return found


def layer(rows, depth, columns, dtype=torch.bfloat16):
    return [x.to(dtype) for x in (torch.randn(rows, depth), torch.randn(columns, depth) / 32, torch.randn(columns))]


def both_product_and_sum(x, weight, bias):
    product = x @ weight.t()
    return product, product + bias


@pytest.mark.parametrize(
    ("function", "inputs", "product"),
    [
        (F.linear, layer(40, 32, 64), ops.biased_matmul),
        (lambda x, w, b: b + x @ w.t(), layer(40, 32, 64, torch.float32), ops.biased_matmul),
        (lambda x, w, b: F.linear(x, w, b).relu(), layer(40, 32, 64), ops.matmul),
        (both_product_and_sum, layer(40, 32, 64, torch.float32), ops.matmul),
        (lambda x, w, b: x.view(5, 8, 32) @ w.t() + b, layer(40, 32, 64), ops.biased_matmul),
        (lambda x, w, b: (x @ w.t()).view(80, 32) + b[:32], layer(40, 32, 64), ops.matmul),
        (lambda x, w, b: (x @ w.t()).half().float() + b, layer(40, 32, 64, torch.float32), ops.matmul),
        (F.linear, layer(2, 3, 4), ops.matmul),
        (F.linear, layer(256, 257, 259), ops.biased_matmul),
    ],
)
def test_products(monkeypatch, function, inputs, product):
    products = {ops.matmul, ops.biased_matmul}
    assert products & set(rewritten_prims(monkeypatch, triton_target(host(), False), function, *inputs)) == {product}


@pytest.mark.parametrize(
    ("function", "inputs", "copies"),
    [
        (F.linear, layer(256, 257, 256), 2),
        (F.linear, layer(257, 264, 259), 0),
        (F.linear, layer(255, 257, 256), 0),
        (F.linear, layer(256, 257, 256, torch.float32), 0),
        (lambda x, w, b: x.t() @ w, layer(257, 256, 257), 0),
        (lambda x, w, b: w.t() @ x[:, :256], layer(256, 259, 256), 1),
        (lambda x, w: (x @ w, x.t() @ w[:256]), [layer(256, 523, 1)[0], layer(1, 256, 523)[1]], 1),
    ],
)
def test_operands_are_padded_where_they_are_contiguous(monkeypatch, function, inputs, copies):
    assert rewritten_prims(monkeypatch, triton_target(host(), False), function, *inputs).count(ops.pad) == copies


def spelled_out(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + cubic * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    ("activation", "is_fused"),
    [
        (lambda y: F.gelu(y, approximate="tanh"), True),
        (lambda y: spelled_out(y.view(2, 256, 24)), True),
        (lambda y: y * 0.5 * (1.0 + torch.tanh(0.79788456 * y * (1 + 0.044715 * y * y))), True),
        (F.gelu, False),
        (lambda y: spelled_out(y, cubic=0.045), False),
        (lambda y: spelled_out(y) * 2, False),
        (lambda y: (spelled_out(y), y), False),
        (lambda y: spelled_out(y.half().bfloat16()), False),
        (lambda y: spelled_out(y + y[0]), False),
        (lambda y: spelled_out(y.t().reshape(512, 24)), False),
    ],
)
def test_only_the_tanh_form_of_gelu_joins_a_product(monkeypatch, activation, is_fused):
    function = lambda *inputs: activation(F.linear(*inputs))  # noqa: E731
    found = rewritten_prims(monkeypatch, triton_target(host(), False), function, *layer(512, 16, 24))
    assert (ops.gelu_matmul in found) == is_fused


def test_a_target_gets_no_primitive_that_it_cannot_lower(monkeypatch):
    found = rewritten_prims(monkeypatch, cpp_target(host()), F.linear, *layer(256, 257, 259))
    assert ops.matmul in found and ops.pad not in found


@pytest.mark.parametrize(
    ("dtype", "accumulate", "is_widened"),
    [(torch.bfloat16, True, True), (torch.int8, True, True), (torch.int8, False, False), (torch.float32, True, False)],
)
def test_narrow_elements_are_accumulated_in_32_bits(monkeypatch, dtype, accumulate, is_widened):
    inputs = torch.arange(6).to(dtype), torch.tensor([4, 0, 2]), torch.ones(3, dtype=dtype)
    function = lambda x, index, values: x.index_put((index,), values, accumulate)  # noqa: E731
    found = rewritten_prims(monkeypatch, triton_target(host(), False), function, *inputs)
    assert (ops.convert in found[found.index(ops.put) :]) == is_widened


@pytest.mark.parametrize(
    ("function", "is_marked"),
    [
        (lambda x: F.layer_norm(x, (12,)), True),
        (lambda x: F.batch_norm(x, None, None, training=True), True),
        (lambda x: (x - x.mean(1, keepdim=True)).pow(2).mean(1), True),
        (lambda x: (x - x.mean(0)).square().sum(0), True),
        (lambda x: (x - x.mean(1)).square().sum(1), False),
        (lambda x: (x - x.sin().mean(0)).square().sum(0), False),
        (lambda x: (x - x.amax(0)).square().sum(0), False),
    ],
)
def test_only_deviations_from_their_own_mean_are_a_variance(monkeypatch, function, is_marked):
    found = rewritten_prims(monkeypatch, triton_target(host(), False), function, torch.randn(12, 12))
    assert (ops.squared_deviation in found) == is_marked


@pytest.mark.parametrize(
    ("function", "is_inlined"),
    [
        (lambda x: torch.cat([-x[:, 3:], x[:, :3]], -1) * x, True),
        (lambda x: torch.stack([x, x * 2, x.sin()], 1) + 1, True),
        (lambda x: torch.cat([x, -x]).sum(1), True),
        (lambda x: torch.cat([x[:, 2:], x[:, :2]], -1) * x, False),
        (lambda x: torch.cat([x, -x]), False),
    ],
)
def test_equal_pieces_are_chosen_from_where_they_need_no_memory(monkeypatch, function, is_inlined):
    found = rewritten_prims(monkeypatch, triton_target(host(), False), function, torch.randn(4, 6))
    assert (ops.cat not in found) == is_inlined


def test_the_first_rule_that_matches_wins_and_later_nodes_use_its_result(monkeypatch):
    def subtract_from_zero(rewriter, target, node):
        return 0 - rewriter.value(node.operand(0))

    monkeypatch.setitem(REWRITES, ops.neg, [lambda *_: None, subtract_from_zero, lambda *_: 1 / 0])
    found = rewritten_prims(monkeypatch, cpp_target(host()), lambda x: (-(-x).exp()).sin(), torch.randn(5))
    assert found.count(ops.sub) == 2 and ops.neg not in found


@pytest.mark.parametrize(
    ("summed", "products"),
    [
        (lambda w, outer: torch.einsum("i,ijk->jk", w, outer), 1),
        (lambda w, outer: w @ outer.mT.flatten(1), 1),
        (lambda w, outer: outer.flatten(1).T @ w[:, None], 1),
        (lambda w, outer: w @ outer.transpose(0, 1).flatten(1), 2),
        (lambda w, outer: w @ outer.view(-1, 6).T, 2),
        (lambda w, outer: torch.stack([w, -w]) @ outer.flatten(1), 2),
    ],
)
def test_a_weighted_sum_of_outer_products_is_one_product(monkeypatch, summed, products):
    def function(w, a, b):
        return summed(w, a @ b)

    inputs = torch.randn(6), torch.randn(6, 6, 1), torch.randn(6, 1, 4)
    assert rewritten_prims(monkeypatch, cpp_target(host()), function, *inputs).count(ops.matmul) == products


@pytest.mark.parametrize(
    ("reduced", "products"),
    [
        (lambda outer: outer.flatten(1).norm(dim=1), 0),
        (lambda outer: outer.mT.square().sum((1, 2), keepdim=True), 0),
        (lambda outer: outer.square().sum((0, 1)), 1),
        (lambda outer: outer.square().sum(2), 1),
    ],
)
def test_the_norms_of_outer_products_come_from_their_factors(monkeypatch, reduced, products):
    a, b = torch.randn(6, 5, 1), torch.randn(6, 1, 4)
    a[:2, 0], b[0, 0, 1], b[2, 0, 0] = torch.inf, 0, torch.nan
    a[3] *= 1e25
    b[3] *= 1e-25
    found = rewritten_prims(monkeypatch, cpp_target(host()), lambda a, b: reduced(a @ b), a, b)
    assert found.count(ops.matmul) == products


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_sum_of_a_product_and_a_scatter_into_zeros_scatters_into_the_product(monkeypatch, is_shared):
    def function(x, index, values):
        scattered, product = torch.zeros_like(x).index_add(0, index, values), x @ x[:4]
        return (product + scattered, scattered) if is_shared else product + scattered

    inputs = torch.randn(9, 4), torch.tensor([1, 1, 7]), torch.randn(3, 4)
    found = rewritten_prims(monkeypatch, cpp_target(host()), function, *inputs)
    assert (found.index(ops.add) > found.index(ops.put)) == is_shared


def test_a_running_total_does_not_absorb_the_terms_of_a_scatter():
    def function(totals, index):
        return totals + torch.zeros_like(totals).index_add(0, index, totals.new_ones(index.shape))

    check(function, torch.full([4], 2.0**24), torch.zeros(10_000, dtype=torch.int64))
