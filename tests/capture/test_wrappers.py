"""Subclasses with a `__torch_dispatch__` that flatten."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, leaf, run_python
from subclasses import Pair, Scaled, parts
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile


def pair(*shape):
    return Pair(torch.randn(shape), torch.randn(shape))


def integers(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8)


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_forward_and_backward_with_plain_weights_whose_gradients_are_wrappers(backend):
    def story(compile):
        model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2))
        compiled = compile(model, fullgraph=True)
        seen = []
        for rows in (3, 150):
            x = pair(rows, 4).requires_grad_()
            result = compiled(x)
            seen.append(parts((result, torch.autograd.grad(result, [x, *model.parameters()], pair(rows, 2)))))
        return seen

    check_story(story, graphs=2, backend=backend)


def test_sizes_are_symbolic_and_wrappers_nest():
    def story(compile):
        compiled = compile(lambda x: (x.sin().T @ x).softmax(0).sum(1) + x.shape[0], fullgraph=True)
        return [parts(compiled(Pair(pair(rows, 3), pair(rows, 3)))) for rows in (2, 5, 400)]

    check_story(story, graphs=2)


def test_metadata_is_guarded_and_a_gradient_may_be_plain():
    def story(compile):
        weight = Scaled(integers(5, 4), {"step": 0.5}).requires_grad_()
        compiled = compile(lambda x: F.linear(x, weight).tanh() + weight.sum(), fullgraph=True)
        seen = []
        for step in (0.5, 0.25, 0.25):
            weight.options["step"] = step
            weight.integers = integers(5, 4)
            x = leaf(3, 4)
            result = compiled(x)
            seen.append(parts((result, torch.autograd.grad(result.square().sum(), [x, weight]))))
        return seen

    check_story(story, graphs=2)


def test_writes_views_and_identity():
    def function(x, y):
        same = x.mul_(2)
        x[0] = y[1]
        return same, (x + y).t(), x.first + 1, (x * y).second

    def story(compile):
        x = pair(3, 3)
        results = compile(function, fullgraph=True)(x, pair(3, 3))
        results[1].add_(1)
        return results[0] is x, x._version > 1, parts((x, results))

    check_story(story)


def test_a_wrapper_is_made_inside():
    def function(x):
        made = Scaled((x * 10).to(torch.int8), {"step": 0.1})
        result = Pair(x, -x).exp()
        result.label = "kept"
        return made, made + 1, result

    def story(compile):
        results = compile(function, fullgraph=True)(torch.randn(4))
        return parts(results), results[0].options, results[2].label

    check_story(story)


def test_an_absent_gradient_stays_absent_and_the_backward_is_differentiable():
    def story(compile):
        x, y = pair(3).requires_grad_(), pair(3).requires_grad_()
        compiled = compile(lambda x, y: (x.sin() * x, y.cos()), fullgraph=True)
        first = torch.autograd.grad(compiled(x, y)[0].sum(), [x, y], allow_unused=True)
        (slope,) = torch.autograd.grad(compiled(x, y)[0].sum(), x, create_graph=True)
        return parts((first, torch.autograd.grad(slope.square().sum(), x)))

    check_story(story)


def test_breaks_and_checkpoints():
    def function(x):
        y = checkpoint(lambda x: x.sin().exp(), x * 2, use_reentrant=False)
        pycompile.graph_break()
        return (y * x).sum(0)

    def story(compile):
        x = pair(3, 2).requires_grad_()
        result = compile(function)(x)
        return parts((result, torch.autograd.grad(result.sum(), x)))

    check_story(story, graphs=2, breaks=1)


def test_a_differentiable_view_of_an_input_is_taken_in_eager():
    def story(compile):
        x = pair(3, 2).requires_grad_()
        view, other = compile(lambda x, y: (x.t(), y.sin()))(x, torch.randn(3))
        shares = view.first.data_ptr() == x.first.data_ptr()
        return shares, parts((other, torch.autograd.grad(view, x, pair(2, 3))))

    check_story(story, breaks=1)


WARM = """
import torch, pycompile, shifted
x = shifted.Scaled(torch.arange(3), {"step": 1.0})
print(pycompile.compile(lambda x: x + 1, fullgraph=True)(x).tolist(), pycompile.stats().traces)
"""


def test_a_stored_variant_lasts_as_long_as_the_source_of_the_subclass(tmp_path):
    source = open(Pair.__init__.__code__.co_filename).read()  # noqa: SIM115
    outputs = []
    for text in (source, source, source.replace('* x.options["step"]', '* x.options["step"] * 2')):
        (tmp_path / "shifted.py").write_text(text)
        outputs.append(run_python("-B", "-c", WARM, cwd=tmp_path, PYCOMPILE_CACHE_DIR=tmp_path / "cache").strip())
    assert outputs == ["[1.0, 2.0, 3.0] 1", "[1.0, 2.0, 3.0] 0", "[1.0, 3.0, 5.0] 1"]


def test_a_gradient_of_an_unforeseen_class_is_taken_in_eager():
    def story(compile):
        x, y = pair(3).requires_grad_(), leaf(3)
        result = compile(lambda x, y: x.sum() * 0 + x + (x - y) * 2, fullgraph=True)(x, y)
        return parts(torch.autograd.grad(result, [x, y], torch.randn(3)))

    check_story(story, eager_frames=1, backend="aot_eager")


@pytest.mark.parametrize("first", [0, 1], ids=["wrapper", "plain"])
def test_a_result_that_feeds_another_gets_its_whole_gradient(first):
    def function(x, y):
        halves = x.sin(), y.cos()
        return halves[first], (halves[0] * halves[1]).exp()

    def story(compile):
        x, y = pair(3).requires_grad_(), leaf(3)
        early, late = compile(function)(x, y)
        return parts(torch.autograd.grad(late.sum(), [x, y, early]))

    check_story(story, breaks=None, eager_frames=1, backend="aot_eager")  # a plain result's gradient is a Pair


def gradient_or_refusal(result, x, **options):
    try:
        return parts(torch.autograd.grad(result, x, pair(*result.shape), **options))
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return "refused"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_write_between_the_passes_is_refused_if_the_backward_needs_the_input(requires_grad):
    def story(compile):
        compiled = compile(lambda x, factor, addend: (x * factor.t() + addend).sin(), fullgraph=True)
        seen = []
        for written in range(3):
            x, *others = pair(3, 3).requires_grad_(), *[pair(3, 3).requires_grad_(requires_grad) for _ in range(3)]
            result = compiled(x, *others[:2])
            with torch.no_grad():
                others[written][0].mul_(2)
            seen.append(gradient_or_refusal(result, x))
        assert [each == "refused" for each in seen] == [True, False, False]
        return seen

    check_story(story, graphs=1)


def test_a_backward_that_runs_the_forward_again_notices_a_write():
    x, addend = pair(3).requires_grad_(), pair(3)
    result = pycompile.compile(lambda x: (x + addend).sin(), fullgraph=True)(x)
    addend.mul_(2)
    assert gradient_or_refusal(result, x, create_graph=True) == "refused"


def written_through_a_view(x, y):
    result = x * y
    y.detach()[0].mul_(2)
    return result, y + 1


def computed_and_returned(x, y):
    factor = y.sigmoid()
    return x * factor, factor


def made_and_returned(x, y):
    factor = Pair(y.first + 1, y.second + 1)
    return x * factor, factor


@pytest.mark.parametrize("function", [written_through_a_view, computed_and_returned, made_and_returned])
def test_a_write_to_what_the_backward_needs_is_refused_inside_and_to_a_result(function):
    def story(compile):
        x = pair(3, 3).requires_grad_()
        result, other = compile(function)(x, pair(3, 3))
        other.mul_(2)
        assert gradient_or_refusal(result, x) == "refused"

    check_story(story, breaks=None)


@pytest.mark.parametrize("view", [lambda y: y[0], lambda y: y.t(), lambda y: y.detach()])
def test_a_write_through_a_result_that_views_an_input_is_noticed(view):
    def story(compile):
        x, y = pair(3, 3).requires_grad_(), pair(3, 3)
        result = compile(lambda x, y: x * y)(x, y)
        compile(view)(y).mul_(2)
        assert gradient_or_refusal(result, x) == "refused"
        return parts(y)

    check_story(story, breaks=None)


def test_an_input_may_be_written_before_the_backward_comes_to_need_it():
    def story(compile):
        x = pair(3).requires_grad_()
        return gradient_or_refusal(compile(lambda x, y: x * y.mul_(2), fullgraph=True)(x, pair(3)), x)

    check_story(story, graphs=1)


def test_a_wrapper_that_is_left_to_eager_does_not_take_a_dense_one_with_it():
    compiled = pycompile.compile(lambda x: x.sin(), backend="eager")
    assert compiled(Pair(*torch.empty(2, 3, device="meta"))).is_meta
    x = pair(3)
    assert_same(parts(compiled(x)), parts(x.sin()))
    assert_compiled(graphs=1, breaks=1)


def test_adam_steps_on_wrappers_in_one_graph():
    def story(compile):
        weight = nn.Parameter(pair(3))
        optimizer = torch.optim.Adam([weight], 0.1)
        step = compile(lambda: optimizer.step(), fullgraph=True)
        for _ in range(3):
            weight.grad = pair(3)
            step()
        return parts(weight.detach())

    check_story(story, graphs=1)


def test_a_write_through_data_leaves_the_version():
    def update(weight, step):
        weight.data.sub_(step.data * 2)
        return weight.data + 1

    def story(compile):
        weight = pair(3).requires_grad_()
        earlier = weight * weight
        result = compile(update, fullgraph=True)(weight, pair(3))
        return parts((result, weight)), weight._version, gradient_or_refusal(earlier, weight)

    check_story(story, graphs=1)
