import pytest
import torch
from helpers import assert_compiled, assert_same, check, check_story, leaf

import pycompile

VIEWS = {
    "slice": lambda x: x[1:3, ::2],
    "select": lambda x: x[:, -1],
    "transpose": lambda x: x.t()[2:],
    "reshape": lambda x: x.view(2, 2, 6).permute(2, 0, 1)[1],
    "split": lambda x: x.detach().split([1, 5], 1)[1].unbind(0)[2],
    "squeeze": lambda x: x[None, :, None].squeeze(),
    "diagonal": lambda x: x.diagonal(1),
    "unfold": lambda x: x.unfold(1, 2, 3),
    "part of an overlapping view": lambda x: x.unfold(1, 3, 1)[:, 2],
    "as_strided": lambda x: x.as_strided((2, 2), (7, 2), 3),
}


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("name", VIEWS)
def test_writes_through_views(name, backend):
    def function(x, y):
        made, before = y * 2, x.sum()
        older = made[0]
        VIEWS[name](made).mul_(3).relu_()
        VIEWS[name](x).add_(VIEWS[name](made).detach())
        return before, older + 1, made, VIEWS[name](x)

    # `older` feeds a later call through `made`, which takes a cut. A view by raw strides cannot be taken across one.
    counts = dict(graphs=2, breaks=2) if name == "as_strided" else {}
    check(function, torch.randn(4, 6), leaf(4, 6), backend=backend, fallbacks=None, **counts)


def test_outputs_alias_as_in_eager():
    def story(compile):
        def function(x):
            made = x + 1
            return made, made[1], x.t(), x.clone(), x.detach(), made.clone(), x.contiguous()

        x = torch.randn(3, 3)
        results = compile(function)(x)
        for factor, result in enumerate(results, 2):
            result.mul_(factor)
        return x, results, results[-1] is x

    check_story(story, graphs=1, breaks=0)


def test_a_tensor_overwritten_with_a_rearrangement_of_itself():
    check(lambda x: x.copy_(x.t() + x.flip(0).roll(1, 1)).sum(), torch.randn(90, 90))


def test_a_detached_tensor_gains_a_history_of_its_own():
    check(lambda x, y: (x.detach().add_(y), x * 2), torch.randn(3), leaf(3), graphs=None, breaks=None)


def test_a_returned_view_follows_its_base_into_the_autograd_graph():
    def story(compile):
        base, weight = torch.ones(3), leaf(3)
        view = compile(lambda x: (x[1:], x + 1))(base)[0]
        base.mul_(weight)
        return torch.autograd.grad(view.sum(), weight)

    check_story(story, graphs=1, breaks=0)


def test_other_forms_of_mutation():
    def function(x, counts):
        y = torch.empty_like(x)
        torch.mul(x, 2, out=y)
        y[x > 0] = 5
        y[0] = x[1]
        y.unsqueeze_(0).transpose_(1, 2)
        counts += 1
        counts.masked_fill_(x[0] > 0, 0)
        return y.half().add_(x.t())

    check(function, torch.randn(3, 4), torch.arange(4))


def test_a_write_to_an_input_that_requires_gradients():
    def story(compile):
        source = leaf(5)
        x = source * 2
        y = compile(lambda x: x.mul_(x.detach().sin()).cos())(x)
        return x, y, torch.autograd.grad((x + y).sum(), source)

    check_story(story, graphs=1, breaks=0)


def test_the_gradient_of_a_written_input_includes_what_flows_through_its_view():
    def function(target, source):
        return target[1:].copy_(source.sum()).sum(0, keepdim=True) * 2

    check(function, torch.randn(5), leaf(5))


def test_a_gradient_that_a_write_cuts_off_is_zeros_and_not_absent():
    def function(x):
        total = x.sum(0)
        cleared = torch.maximum(total, total.detach()).zero_()
        return cleared, cleared * total.detach()

    check(function, leaf(3, 5))


@pytest.mark.parametrize("skipped", [0, 3])
def test_copies_by_raw_strides_see_the_whole_storage(skipped):
    def function(x):
        made = x.cos()
        part = torch.as_strided_copy(made[2:], (2, 2), (3, 1), 1) + torch.as_strided_copy(x, (2, 2), (1, 2), 0)
        return part, torch.as_strided_scatter(made, part * 2, (2, 2), (1, 4), 2).sin()

    x = torch.randn(9 + skipped)[skipped:]
    assert_same(pycompile.compile(function)(x), function(x))
    assert_compiled(graphs=1 + bool(skipped), breaks=int(bool(skipped)))
