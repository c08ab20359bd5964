import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome

import pycompile


def test_a_transformer_layer_trains_at_any_size_in_one_graph():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    compiled = pycompile.compile(layer, dynamic=True)
    for batch, length in ((3, 7), (2, 2), (16, 16), (5, 131), (32, 2)):
        compare(layer, compiled, leaf(batch, length, 16))
    assert_compiled()


def test_python_arithmetic_on_sizes_is_exact_and_does_not_recompile():
    def story(compile):
        def function(x):
            n = x.shape[0]
            numbers = (3 - n) // 4, round(n / 2), round(n, -1), math.ceil(n / 3), int(n**0.5), f"{n:>4}"
            return x / math.sqrt(n) + numbers[3], numbers

        compiled = compile(function, dynamic=True)
        return [compiled(torch.randn(n)) for n in (13, 16, 25, 35, 70)]

    check_story(story, graphs=1, breaks=0)


def test_a_float_that_changes_becomes_an_input():
    def story(compile):
        compiled, results = compile(lambda x, rate: (x.clamp(-rate, 1 + rate) * (rate / 2)).add(x, alpha=rate)), []
        for step in range(30):
            y = compiled(x := leaf(9), 0.9**step / 2)
            results.append((y, torch.autograd.grad(y.sum(), x)))
        return results

    check_story(story, graphs=2, breaks=0)


def test_a_running_total_in_python_does_not_recompile():
    def story(compile):
        def function(x, state):
            state["total"] += x.sum().item() * 0.5
            state["steps"] += 1
            return x * 2

        compiled, state = compile(function), {"total": 0.0, "steps": 0}
        return [compiled(torch.full((2,), float(step)), state) for step in range(40)], state

    check_story(story)
    assert pycompile.stats().graphs <= 4


ON_DATA = {
    "mask": lambda x, labels: (x[x > 0] * 2).softmax(0),
    "rows": lambda x, labels: x[labels > 1].sin().mean(0),
    "nonzero": lambda x, labels: (x > 0).nonzero().sum(0) + torch.where(labels > 1)[0].sum(),
    "unique": lambda x, labels: (labels.unique() * 2, *labels.unique(return_inverse=True, return_counts=True)),
    "item": lambda x, labels: (
        x[: labels.max().item()] * 2,
        x * int(labels.sum()),
        x / (x.detach().abs().max().item() + 1),
    ),
    "assignment": lambda x, labels: x.index_put((labels > 1,), x[labels > 1] * 3),
}


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "eager"])
@pytest.mark.parametrize("name", ON_DATA)
def test_sizes_that_depend_on_data_stay_in_the_graph(name, backend):
    compiled = pycompile.compile(ON_DATA[name], fullgraph=True, backend=backend)
    for top in (4, 9, 6):
        compare(ON_DATA[name], compiled, leaf(20, 6), torch.randint(0, top, (20,)))
    assert_compiled(fallbacks=None)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_size_that_defeats_an_assumption_still_gives_eagers_result(fullgraph):
    def function(x):
        chosen = x[x > 0]
        return (chosen * 2).squeeze(), chosen.amax()

    compiled = pycompile.compile(function, fullgraph=fullgraph)
    for x in torch.tensor([[1.0, 2, 3], [1, -1, -1], [-1, -1, -1], [4, -1, 5]]):
        assert_same(outcome(compiled, x), outcome(function, x))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


def test_a_branch_on_such_a_size_is_a_fork():
    def story(compile):
        compiled = compile(lambda x: x + 1 if len(x.nonzero()) > 1 else x - 1)
        return [compiled(torch.tensor(values)) for values in ([0.0, 1.0], [1.0, 1.0])]

    check_story(story, graphs=1, fallbacks=2)


def test_sizes_zero_and_one_and_mismatches():
    def story(compile):
        compiled = compile(lambda x, y: F.pad(x - y, (1, 0)).squeeze().sum(0), dynamic=True)
        return [
            outcome(compiled, torch.ones(a, 2), torch.ones(b, 2)) for a, b in ((3, 3), (4, 1), (0, 1), (3, 4), (5, 5))
        ]

    check_story(story, breaks=1)


def test_resampling_and_padding_stay_symbolic():
    def story(compile):
        @compile
        def function(x):
            small = F.interpolate(F.pad(x, (1, 2), value=3), scale_factor=2)[..., ::3, ::3]
            return F.interpolate(small, x.shape[2:], mode="bilinear", align_corners=True)

        inputs = [leaf(2, 3, height, height + 3) for height in (5, 8, 13)]
        return [(y := function(x), torch.autograd.grad(y.pow(2).sum(), x)) for x in inputs]

    check_story(story, graphs=1, breaks=0, dynamic=True)


@pytest.mark.parametrize(
    "shapes",
    [("bnk", "km"), ("bnk", "k"), ("k", "bkm"), ("nk", "bkm"), ("bnk", "bkm"), ("b1nk", "nkm"), ("nk", "km")],
    ids="@".join,
)
def test_matmul_of_any_rank_stays_symbolic(shapes):
    compiled = pycompile.compile(lambda a, b: a @ b, dynamic=True)
    for sizes in ((2, 3, 4, 5), (7, 6, 9, 3)):
        known = dict(zip("bnkm1", (*sizes, 1), strict=True))
        compare(torch.matmul, compiled, *[leaf(*map(known.get, shape)) for shape in shapes])
    assert_compiled()


def test_an_operator_that_refuses_symbolic_sizes_has_them_specialized():
    def function(x, y):
        return F.interpolate(x, scale_factor=1.5, mode="bilinear", antialias=True), y * 2

    compiled = check(function, torch.randn(2, 3, 8, 9), torch.randn(5), dynamic=True, fallbacks=1)
    compare(function, compiled, torch.randn(2, 3, 8, 9), torch.randn(7))
    assert_compiled(fallbacks=1)


@pytest.mark.parametrize("view", [lambda x, n: x[:n], lambda x, n: (x * 2)[n:], lambda x, n: x.narrow(0, n, 1)])
def test_a_result_that_is_a_view_placed_by_data(view):
    def function(x, lengths):
        return view(x.add_(1), lengths.sum().item())

    compiled = pycompile.compile(function)
    for length in (2, 3):
        compare(function, compiled, torch.randn(9), torch.tensor([length, 1]))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


def put_back(x):
    result = x * 1
    result[x > 0] = x[x > 0] * 3
    return result


@pytest.mark.parametrize("function", [lambda x: x[x > 0].cumsum(0), put_back])
def test_a_backward_does_not_fail_on_a_size_that_its_forward_has_accepted(function):
    compiled = pycompile.compile(function)
    for values in ([1.0, 2, 3], [-1.0, 2, -3], [-1.0, -2, -3]):
        compare(function, compiled, torch.tensor(values, requires_grad=True))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
