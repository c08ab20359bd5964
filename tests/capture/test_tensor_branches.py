"""The branches on a tensor that stay in the graph: those whose one side only raises, and those on a counter."""

import pytest
import torch
from helpers import assert_compiled, check, check_story, leaf, outcome
from torch import distributions

import pycompile

# pytest would rewrite the assertion.
SCOPE = {}
exec("def asserting(x):\n    assert (x > 0).all() and x.sum() < 100\n    return x.log()", SCOPE)
asserting = SCOPE["asserting"]


def refusing(x):
    with torch.no_grad():
        if x.isnan().any() or not x.min() > 0 or x.max() > 50:
            message = f"out of range: {x.tolist()}"
            raise ValueError(message)
    return x.log()


def returning_early(x):
    torch._assert(x.max() < 50, "too large")
    if x.min().relu():
        return x.log()
    raise KeyError("not positive")


@pytest.mark.parametrize("function", [asserting, refusing, returning_early])
def test_a_check_that_fails_raises_the_programs_exception_after_its_effects(function):
    def story(compile):
        count, log = torch.zeros(()), []

        def counted(x):
            log.append(count.add_(1) * 1)
            return function(x)

        counted = compile(counted, fullgraph=True, dynamic=True)
        inputs = torch.ones(3), torch.tensor([1.0, -1.0]), torch.full([400], 60.0), torch.full([90], 0.5)
        return [outcome(counted, x) for x in inputs], count, log

    check_story(story, graphs=1)


def caught(x):
    try:
        if x.sum() > 0:
            raise ValueError
    except ValueError:
        return x + 1
    return x - 1


def looping(x):
    while x.sum() < 10:
        x = x * 2
        if x.ndim > 1:
            raise ValueError
    return x


class Doublings:
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return self

    def __next__(self):
        if self.x.sum() > 10:
            raise StopIteration
        self.x = self.x * 2
        return self.x


def iterating(x):
    return sum(Doublings(x + 1))


def test_a_raise_that_is_the_only_way_out_of_a_loop_is_a_break():
    def endless(x):
        while True:
            x.mul_(2)
            if x.sum() > 20:
                raise OverflowError

    def story(compile):
        x = torch.ones(3)
        return outcome(compile(endless), x), x

    check_story(story, breaks=None, backend="aot_eager")


@pytest.mark.parametrize("function", [caught, looping, iterating])
def test_other_branches_are_breaks(function):
    check(function, torch.ones(3), graphs=None, breaks=None, backend="aot_eager")
    assert pycompile.stats().graph_breaks


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_is_a_break_where_a_write_before_it_could_not_be_undone(backend):
    def story(compile):
        def function(count, x):
            count.add_(1)
            y = x.exp()
            z = y * 2
            if z.max() > 100:
                raise ValueError("too large")
            return y, z

        count, function = torch.zeros(()), compile(function)
        return [outcome(function, count, leaf(3) + shift) for shift in (0, 10)], count

    check_story(story, breaks=None, backend=backend)
    assert pycompile.stats().graph_breaks


DISTRIBUTIONS = {
    "Normal": lambda x: (distributions.Normal(x, x), x * 2),
    "Categorical": lambda x: (distributions.Categorical(probs=x), (x[:, 0] * 2).long()),
    "Bernoulli": lambda x: (distributions.Bernoulli(x), x.detach().round()),
    "Beta": lambda x: (distributions.Beta(x, 2.0), x / 2),
    "Independent": lambda x: (distributions.Independent(distributions.Laplace(0.0, x), 1), x),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions_keep_their_checks(name):
    def objective(x):
        distribution, value = DISTRIBUTIONS[name](x)
        return distribution.log_prob(value), distribution.entropy()

    x = torch.rand(4, 3, requires_grad=True)
    compiled = check(objective, x, fullgraph=True, backend="prims", fallbacks=None)
    with torch.no_grad():
        x[1, 1] = -0.01
    assert outcome(compiled, x)[0] == outcome(objective, x)[0] == "ValueError"
    assert_compiled(fallbacks=None)


def test_a_branch_on_a_counter_is_guarded_until_the_counter_is_written():
    def story(compile):
        def function(count, x):
            x = x + 1 if count < 2 else x * 2
            count += 1
            return x + 10 if count == 3 else x

        count, function = torch.tensor(0), compile(function)
        return [function(count, torch.full([2], 3.0)) for _ in range(6)]

    check_story(story, graphs=3, breaks=2, backend="aot_eager")
