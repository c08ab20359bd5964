"""A checkpoint as a node of the captured graph, which backends may run as it is."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, gradients, leaf, outcome, run_python
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import pycompile
from pycompile.graph.modes import DispatchMode


def as_module(module, examples):
    return module


as_it_is = pytest.mark.parametrize("backend", ["eager", as_module])
every_way = pytest.mark.parametrize("backend", ["eager", as_module, "aot_eager"])


def checkpointed(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def block():
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 8))


class Watcher(DispatchMode):
    """Counts the sines that are computed."""

    sines = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.sines += func is torch.ops.aten.sin.default
        return func(*args, **(kwargs or {}))


def saved_shapes(function, *args):
    """The result, and the shapes of what is kept for its backward."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x.detach(), lambda x: x):
        result = function(*args)
    return result, [shape for shape in shapes if shape.numel()]


@as_it_is
@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_arguments_are_kept_and_the_same_numbers_are_drawn_again(backend, reentrant):
    def story(compile):
        layers = nn.ModuleList([block(), block()])

        @compile
        def model(x):
            for layer in layers:
                x = checkpoint(layer, x, use_reentrant=reentrant) + torch.rand_like(x)
            return x

        seen = []
        for rows in (4, 300):
            y, shapes = saved_shapes(model, x := leaf(rows, 8))
            assert shapes == [(rows, 8)] * 2
            between = torch.rand(3)
            y.square().sum().backward()
            seen.append((y, x.grad, between, torch.rand(3)))
        return seen, [parameter.grad for parameter in layers.parameters()]

    check_story(story, graphs=1, backend=backend, dynamic=True)


@as_it_is
def test_intermediates_are_freed_after_the_forward_and_after_the_backward(backend):
    made = []

    @torch.library.custom_op(f"checkpoint_nodes::watched_{backend == 'eager'}", mutates_args=())
    def watched(x: torch.Tensor) -> torch.Tensor:
        result = x * 2
        made.append(result.untyped_storage()._weak_ref())
        return result

    watched.register_fake(torch.empty_like)
    watched.register_autograd(lambda ctx, grad: grad * 2)
    x = leaf(5)
    y = pycompile.compile(lambda x: checkpointed(lambda x: watched(x).sin(), x), backend=backend)(x)
    assert [torch.UntypedStorage._expired(storage) for storage in made] == [True]
    y.sum().backward(retain_graph=True)
    assert [torch.UntypedStorage._expired(storage) for storage in made] == [True, True]
    assert_same(x.grad, 2 * (2 * x.detach()).cos())
    assert_compiled()


def nested(x, weight):
    def inner(y):
        return F.dropout((y @ weight).sin()).exp()

    def outer(y):
        y = checkpointed(inner, y.sin())
        return checkpointed(inner, y * torch.rand_like(y)).cos(), y

    first, second = checkpointed(outer, x.cos())
    return first * second


@every_way
def test_nested_checkpoints(backend):
    def story(compile):
        compiled, weight, seen = compile(nested), leaf(6, 6), []
        for rows in (3, 200):
            y = compiled(x := leaf(rows, 6), weight)
            first = torch.autograd.grad(y.sum(), (x, weight), retain_graph=True)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            seen.append((y, first, gradients(slope, [x, weight])))
        return seen

    check_story(story, graphs=1, backend=backend, dynamic=True)


@as_it_is
def test_nested_checkpoints_keep_and_repeat_what_eager_does(backend):
    def story(compile):
        y, shapes = saved_shapes(compile(nested), leaf(3, 6), leaf(6, 6))
        with torch.profiler.profile() as profile:
            y.sum().backward()
        return shapes, sum(event.name == "aten::exp" for event in profile.events())

    check_story(story, graphs=1, backend=backend)


@every_way
def test_sizes_that_depend_on_data_pass_in_and_out(backend):
    def program(x):
        before = (x > 0).sum().item()

        def part(y):
            return y[y > 0].sin() + y.new_ones(before).sum(), (y < 1).sum().item()

        picked, count = checkpointed(part, x * 2)
        return picked.cos(), x.new_ones(count)

    def story(compile):
        compiled = compile(program)
        return [(result := compiled(x), gradients(result, x)) for x in (leaf(9), leaf(400))]

    check_story(story, graphs=1, backend=backend, dynamic=True)


@every_way
def test_modes_inside_and_around_it(backend):
    def program(x, weight):
        def part(y):
            with torch.no_grad():
                scale = y.abs().max()
            with torch.autocast("cpu", enabled=False):
                exact = y @ weight
            return (y @ weight).sin() * scale + exact.cos()

        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = checkpointed(part, x)
        return y @ weight

    def story(compile):
        y = compile(program)(x := leaf(4, 4), weight := leaf(4, 4))
        found = gradients(y, [x, weight])
        return y, [grad.bfloat16() for grad in found], torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    check_story(story, graphs=1, backend=backend)


@every_way
def test_control_flow_inside_and_around_it(backend):
    def branch(x):
        return checkpointed(lambda y: y.sin().sin(), x)

    def story(compile):
        compiled = compile(lambda x: checkpointed(lambda y: choose(y.sum() > 0, branch, torch.cos, (y,)).exp(), x))
        x = leaf(5)
        return [(y := compiled(x * sign), gradients(y, x)) for sign in (1, -1)]

    def choose(predicate, if_true, if_false, operands):
        if pycompile.is_compiling():
            return torch.cond(predicate, if_true, if_false, operands)
        return (if_true if predicate else if_false)(*operands)

    check_story(story, graphs=1, backend=backend)


@every_way
def test_a_graph_break_inside_leaves_the_checkpoint_to_eager(backend):
    def part(x):
        y = F.dropout(x.sin())
        pycompile.graph_break()
        return y.exp()

    def story(compile):
        y, shapes = saved_shapes(compile(lambda x: checkpointed(part, x + 1) + 1), x := leaf(7))
        return y, shapes, gradients(y, x)

    check_story(story, breaks=None, backend=backend)
    assert pycompile.stats().graph_breaks


@as_it_is
def test_a_backward_inside_compiled_code(backend):
    def story(compile):
        layer = block()

        @compile
        def step(x):
            checkpointed(layer, x).square().sum().backward()
            return x.grad * 2

        return step(leaf(4, 8))

    check_story(story, graphs=1, breaks=0, backend=backend)


@as_it_is
def test_a_write_to_an_argument_is_noticed_and_one_to_another_tensor_is_not(backend):
    def story(compile):
        compiled = compile(lambda x, shift: checkpointed(lambda y: y.sin() + shift, x))
        x, shift = leaf(4) * 1, torch.ones(4)
        y = compiled(x, shift)
        shift.add_(1)
        grad = torch.autograd.grad(y.sum(), x, retain_graph=True)
        x.add_(1)
        kind, message = outcome(y.sum().backward)
        return grad, kind, "modified by an inplace operation" in message

    check_story(story, graphs=1, backend=backend)


def test_a_second_pass_that_saves_other_tensors_raises():
    x, weight = leaf(3, 4), leaf(4, 5)
    y = pycompile.compile(lambda x: checkpointed(lambda y: y @ weight, x), backend="eager")(x)
    weight.requires_grad_(False)
    with pytest.raises(CheckpointError):
        y.sum().backward()
    assert_compiled()


def test_an_outside_backend_sees_the_body_and_may_trace_through_it():
    def backend(module, examples):
        (body,) = module.children()
        assert [node.target for node in body.graph.nodes if node.op == "call_method"] == ["sin", "cos"]
        with Watcher() as watcher:
            module(*examples)[0].sum().backward()
        assert watcher.sines == 2  # the forward's, and the derivative of the cosine
        return torch.fx.symbolic_trace(module)

    pycompile.compile(lambda x: checkpointed(lambda y: y.sin().cos(), x), backend=backend, fullgraph=True)(leaf(3))
    assert_compiled()


def test_it_runs_without_torchs_compiler():
    program = """
        import sys, torch, pycompile
        from torch.utils.checkpoint import checkpoint
        compiled = pycompile.compile(lambda x: checkpoint(torch.sin, x, use_reentrant=False), backend="eager")
        compiled(torch.ones(2, requires_grad=True)).sum().backward()
        print(pycompile.stats().graphs, "torch._dynamo" in sys.modules)
    """
    assert run_python("-c", program).split() == ["1", "False"]
