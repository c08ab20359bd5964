"""Compiled code raises what eager raises."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, outcome

import pycompile

GOOD, BAD = torch.tensor([1, 2, 1]), torch.tensor([9, 0, 1])
CHECKED = {
    "quotient": lambda x, n: 7 // n,
    "remainder in place": lambda x, n: (n + 1).remainder_(n),
    "index": lambda x, n: x[n],
    "embedding": lambda x, n: F.embedding(n, x),
    "gather": lambda x, n: x.gather(1, n[:, None]),
    "index_add": lambda x, n: x.index_add(0, n, x),
    "one_hot": lambda x, n: F.one_hot(n, num_classes=4),
    "cross entropy": lambda x, n: F.cross_entropy(x, n, reduction="none"),
    "probabilities": lambda x, n: F.binary_cross_entropy(n / 2, n * 0.0, reduction="none"),
    "a call of ATen": lambda x, n: F.embedding_bag(n[:, None], x),
}
USES = {
    "unused": lambda x, y: x * 2,
    "last row": lambda x, y: y[-1] * x.sum(),
    "first row overwritten": lambda x, y: y.select_scatter(y[1], 0, 0)[:1] * x.sum(),
    "shape": lambda x, y: torch.zeros_like(y) + x.sum(),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("name", "use"), [*[(name, "unused") for name in CHECKED], *[("index", use) for use in USES]])
def test_values_are_checked_however_little_of_the_result_is_used(name, use, grad):
    checked, used, x = CHECKED[name], USES[use], torch.randn(3, 4, requires_grad=grad)

    def program(x, n):
        return used(x, checked(x, n))

    compiled = check(program, x, GOOD, fallbacks=int(name == "a call of ATen"))
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        program(x, BAD)
    assert outcome(compiled, x, BAD) == (eagers.type.__name__, str(eagers.value))


SAME_AT_ANY_INDEX = {
    "a new dimension": lambda x, n: x[None][n],
    "expanded": lambda x, n: x.expand(4, 3, 4)[n],
    "constant": lambda x, n: torch.ones(4)[n] * x[0, 0],
    "one element": lambda x, n: x[:1, :1].flatten().gather(0, n),
    "twice": lambda x, n: x[None][n] + x[None].sin()[n].sum(0),
    "one of two indices": lambda x, n: x[None][n, n * 0 + 1],
    "written": lambda x, n: x[:1].index_add(0, n, x),
    "written through a view": lambda x, n: x[0].clone()[None].index_put_((n,), x[1]),
    "written to the input": lambda x, n: x[0][None].index_fill_(0, n, 2).clone(),
}


@pytest.mark.parametrize("name", SAME_AT_ANY_INDEX)
def test_an_index_is_checked_though_no_value_depends_on_it(name):
    program, x = SAME_AT_ANY_INDEX[name], torch.randn(3, 4)
    compiled = check(program, x, GOOD * 0)
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        program(x, BAD)
    assert outcome(compiled, x, BAD) == (eagers.type.__name__, str(eagers.value))


@pytest.mark.parametrize("bad", [-1, 4])
def test_one_hot_refuses_a_class_that_it_has_no_place_for(bad):
    def function(x, classes):
        return F.one_hot(classes, x.shape[1]) * x

    compiled, x = check(function, torch.randn(3, 4), GOOD, dynamic=True), torch.randn(500, 4)
    classes = torch.arange(500) % 4
    assert_same(compiled(x, classes), function(x, classes))
    classes[-1] = bad
    assert outcome(compiled, x, classes) == outcome(function, x, classes)


def test_a_changing_size_of_a_view_may_not_become_minus_one():
    def function(x, y):
        return x.view(len(y) - 4, -1).sum() + y.nbytes

    x = torch.randn(144)
    compiled = check(function, x, torch.ones(7), dynamic=True)
    assert_same(compiled(x, torch.ones(76)), function(x, torch.ones(76)))
    assert outcome(compiled, x, torch.ones(3)) == outcome(function, x, torch.ones(3))


def test_a_changing_exponent_of_one_half_takes_a_root():
    compiled, x = pycompile.compile(lambda x, exponent: 1 / x**exponent), torch.tensor([-torch.inf, -0.0, 4.0])
    for exponent in (1.5, 2.5, 0.5, 3.5, -0.5):
        assert_same(compiled(x, exponent), 1 / x**exponent)
    assert_compiled(graphs=4)


def test_a_check_that_the_result_makes_anyway_costs_no_kernel():
    check(lambda x, n: F.embedding(n, x).relu() + (7 // n)[:, None], torch.randn(3, 4), GOOD, kernels=1)
    check(lambda x: x[torch.arange(3)][-1] * 2, torch.randn(3, 4), kernels=1)


TAKING_NUMBERS = {
    "clamp": lambda x, number: x.clamp(max=number),
    "masked_fill": lambda x, number: x.masked_fill(x > 2, number),
    "fill": lambda x, number: (x + 1).fill_(number),
    "full": lambda x, number: x + torch.full((6,), number, dtype=x.dtype),
    "pad": lambda x, number: F.pad(x + 1, (1, 1), value=number),
    "alpha": lambda x, number: x.add(x, alpha=number),
    "scatter": lambda x, number: x.scatter(0, torch.tensor([0, 2]), number),
}


@pytest.mark.parametrize(("dtype", "beyond"), [(torch.int8, 128), (torch.int8, -300), (torch.float16, 70_000)])
@pytest.mark.parametrize("name", TAKING_NUMBERS)
def test_a_changing_integer_is_checked_like_a_constant(name, dtype, beyond):
    function, x = TAKING_NUMBERS[name], torch.arange(6).to(dtype)
    compiled = pycompile.compile(function)
    for number in (2, 3, 127, 5):
        assert_same(compiled(x, number), function(x, number))
    assert_compiled(graphs=4 if name == "pad" else 2)  # `F.pad` takes a plain float
    assert_same(outcome(compiled, x, beyond), outcome(function, x, beyond))


@pytest.mark.parametrize("name", ["masked_fill", "fill", "full"])
def test_a_changing_float_is_checked_like_a_constant(name):
    function, x = TAKING_NUMBERS[name], torch.arange(6, dtype=torch.int8)
    compiled = pycompile.compile(function)
    for number in (2.5, 3.5, -20.5):
        assert_same(compiled(x, number), function(x, number))
    assert_compiled(graphs=2)
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, 300.5)


@pytest.mark.parametrize("make", [int, float])
def test_a_number_from_a_tensor_is_checked_like_a_constant(make):
    x = torch.ones(6, dtype=torch.float16)
    compiled = check(lambda x, n: x.masked_fill(x > 0, n.item()), x, torch.tensor(make(3)))
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, torch.tensor(make(70_000)))


def test_a_changing_number_that_eager_wraps_needs_no_guard():
    compiled, x = pycompile.compile(lambda x, n: x * n + n), torch.arange(6, dtype=torch.int8)
    for number in (2, 3, 300, 2**20):
        assert_same(compiled(x, number), x * number + number)
    assert_compiled(graphs=2)


def test_a_changing_number_keeps_the_range_of_its_operator():
    compiled, x = pycompile.compile(F.softshrink), torch.randn(6)
    for band in (0.25, 0.75):
        assert_same(compiled(x, band), F.softshrink(x, band))
    assert_compiled(graphs=2)
    with pytest.raises(RuntimeError, match="lambda"):
        compiled(x, -0.5)


REFUSED = {
    "pad value": lambda x: F.pad(x.half(), (1, 1), value=-1e9),
    "fill tensor": lambda x: x.half().masked_fill(x > 0, x.sum() * 1e9),
    "no pixels": lambda x: F.interpolate(x, scale_factor=0.1, mode="linear"),
    "no pixels, nearest": lambda x: F.interpolate(x, size=0),
    "reflection": lambda x: F.pad(x, (4, 4), "reflect"),
    "pooled integers": lambda x: F.max_pool1d(x.long(), 2),
    "mixed dtypes": lambda x: torch.complex(x, x.double()),
    "too many dimensions": lambda x: x.view(*[1] * 64, -1).amax(-1),
    "out is the input": lambda x: torch.gather(x, 2, torch.zeros_like(x).long(), out=x),
}


@pytest.mark.parametrize("is_used", [True, False])
@pytest.mark.parametrize("name", REFUSED)
def test_bad_arguments_raise(name, is_used):
    def program(x):
        result = REFUSED[name](x + 1)
        return result if is_used else x

    x = torch.ones(2, 3, 4)
    with pytest.raises(RuntimeError) as eagers:
        program(x)
    assert outcome(pycompile.compile(program), x) == (eagers.type.__name__, str(eagers.value))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
