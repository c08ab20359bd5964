import pytest
import torch
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome

import pycompile
from pycompile.runtime import updates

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


@pytest.mark.parametrize("detach", [lambda x: x.detach(), lambda x: x.data, lambda x: x.exp().detach()])
def test_a_detached_tensor_is_the_base_of_its_returned_views(detach):
    def function(x):
        alias = detach(x)
        return alias, alias[0], x + 1

    def story(compile):
        weight = leaf()
        alias, first, _ = compile(function)(torch.ones(3))
        first.mul_(weight)
        return first._base is alias, torch.autograd.grad(alias.sum(), weight)

    check_story(story, graphs=1)


def test_a_write_to_a_slice_whose_step_passes_the_end_of_its_row():
    def function(x):
        y = x * 2
        y[:, 1::3].mul_(3)
        return y

    compiled = check(function, torch.randn(5, 2), dynamic=True)
    compare(function, compiled, torch.randn(300, 200))
    assert_compiled(graphs=None)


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
        torch.addmm(y, x[:, :3], x, alpha=2, out=y)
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
    assert_compiled(graphs=1 + bool(skipped), breaks=int(bool(skipped)), fallbacks=1)


def write_both(first, second, weight):
    first[:2] += weight[:2]
    second[:2] += weight[:2]
    return weight.sin()


def write_then_save(first, second, weight):
    first.add_(1)
    return second * weight


def save_then_write(first, second, weight):
    product = second * weight
    first.add_(1)
    return product


def write_then_read(first, second, weight):
    first.mul_(weight)
    return second.exp()


@pytest.mark.parametrize("function", [write_both, write_then_save, save_then_write, write_then_read])
def test_disjoint_views_share_a_version_counter_and_a_history(function):
    def story(compile):
        compiled, found = compile(lambda *args: function(*args) * 2), []
        for shares in (False, True):  # so that a guard must tell them apart
            buffer, weight = torch.ones(2, 4), leaf(4)
            result = compiled(buffer[0], buffer[1] if shares else torch.ones(4), weight)
            error = outcome((result.sum() + buffer.sum()).backward)
            found.append((buffer, result, error and error[0], not error and weight.grad))
        return found

    check_story(story, breaks=2 if function is write_both else 1)  # one at each write to a view with a sibling


def test_disjoint_views_are_written_in_the_graph_where_there_are_no_gradients():
    def story(compile):
        buffer = torch.ones(2, 4)
        return compile(write_both)(buffer[0], buffer[1], torch.randn(4)), buffer

    check_story(story, graphs=1, breaks=0)


REFUSED = {
    "one of several views": lambda: torch.zeros(2, 4).unbind()[0],
    "a view made without gradients": torch.no_grad()(lambda: torch.zeros(2, 4)[0]),
    "an expanded tensor": lambda: torch.zeros(1).expand(4),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_write_that_is_refused_leaves_the_others_as_eager_does(name):
    def function(before, target, after, weight):
        before += weight
        try:
            target += weight
        except RuntimeError:
            return weight * 2
        after += 1
        return weight * 3

    def story(compile):
        compiled, found = compile(function), []
        for target in (torch.zeros(4), REFUSED[name]()):
            before, after = torch.zeros(4), torch.zeros(4)
            found.append((compiled(before, target, after, leaf(4)), before, after))
        return found

    check_story(story, breaks=1 if name == "an expanded tensor" else 2)


def test_a_write_back_that_fails_halfway_is_not_made_again(monkeypatch):
    def fails_after_one(writes):
        copy(writes[:1])
        raise MemoryError

    copy = updates._copy
    monkeypatch.setattr(updates, "_copy", fails_after_one)
    first, second = torch.zeros(4), torch.zeros(4)
    with pytest.raises(MemoryError):
        pycompile.compile(lambda a, b: (a.add_(1), b.add_(1)), backend="aot_eager")(first, second)
    assert first.tolist() == [1] * 4
    assert_compiled()


UNSAFE_VIEWS = {
    "chunk": lambda x: x.unsafe_chunk(2, 1)[1],
    "split": lambda x: torch.unsafe_split(x, 4, dim=-1)[1],
    "split_with_sizes": lambda x: x.unsafe_split_with_sizes([1, len(x) - 1])[1],
    "view": lambda x: torch.ops.aten._unsafe_view(x, [-1]),
}


@pytest.mark.parametrize("name", UNSAFE_VIEWS)
def test_a_write_goes_through_a_view_that_its_schema_hides(name):
    view = UNSAFE_VIEWS[name]

    def function(x):
        made = x.cos()
        return view(x).add_(1).sum() + view(made).mul_(2).sum(), made

    check(function, torch.randn(3, 6))
    check(lambda x: view(x * 2).sigmoid_(), leaf(3, 6))


def test_a_failure_after_a_write_and_a_cut_is_eagers():
    def function(x, steps, index):
        steps.add_(1)
        y = x.exp()
        z = y.sin()
        steps.add_(1)
        return y, z.scatter(0, index, 1.0)

    def story(compile):
        steps = torch.zeros(2)
        compiled = compile(function)
        return [outcome(compiled, leaf(3), steps, torch.tensor([index])) for index in (1, 3)], steps

    check_story(story, graphs=1)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_of_a_parameter_are_written_without_gradients(mode, backend):
    def update(weight, given):
        weight[0] += 1
        weight.t()[1].zero_()
        weight.chunk(2)[1].neg_()
        given.add_(weight[0])
        return weight[3].mul_(2)

    def story(compile):
        compiled, weight, flat = compile(update), leaf(8, 4), leaf(12)
        with mode():
            given = flat[4:8]  # from the second call on, a view whose base has been written
            rows = [compiled(weight, given).detach() for _ in range(2)]
            return weight, flat, rows, compile(lambda x: x * 2)(given)

    check_story(story, graphs=2, backend=backend)


def test_a_view_of_a_parameter_is_clamped_before_the_parameter_is_used():
    def function(weight, x):
        with torch.no_grad():
            weight[:3].clamp_(-0.5, 0.5)
        return (x @ weight).square()

    check(function, leaf(8, 4), leaf(2, 8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_new_tensor_with_gaps_keeps_them(dynamic):
    def function(x):
        spread = x.new_empty_strided(x.shape, (2 * x.shape[1] + 1, 2)).copy_(x.sin())
        return spread, spread[1]

    check(function, leaf(3, 4), fallbacks=None, dynamic=dynamic)
