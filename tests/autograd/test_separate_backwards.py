"""Outputs can be backpropagated one after the other exactly where eager allows it."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check_story, leaf, outcome
from torch import nn

import pycompile


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def backward(output, **options):
    error = outcome(lambda: output.sum().backward(**options))
    return error and (error[0], error[1][:40])


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_gan_updates_its_critic_between_two_backwards(backend):
    def story(compile):
        generator, critic, frozen = network(), network(), network()
        optimizer = torch.optim.SGD(critic.parameters(), 0.1)

        @compile
        def losses(z):
            fake = generator(z).tanh()
            return F.softplus(critic(fake.detach())).mean(), F.softplus(-frozen(fake)).mean()

        for rows in (4, 6, 300):
            for_critic, for_generator = losses(torch.randn(rows, 8))
            for_critic.backward()
            optimizer.step()
            for_generator.backward()
        return [p.grad for net in (generator, critic, frozen) for p in net.parameters()]

    check_story(story, graphs=2, breaks=0, backend=backend)


def test_a_backward_inside_compiled_code_spares_what_was_detached():
    def story(compile):
        generator, critic = network(), network()

        def step(z):
            fake = generator(z).tanh()
            critic(fake.detach()).square().mean().backward()
            critic(fake).mean().backward()

        compile(step)(torch.randn(4, 8))
        return [p.grad for net in (generator, critic) for p in net.parameters()]

    check_story(story, graphs=1, breaks=0)


def joined_later(x, y):
    left, right = x.sin(), y.exp()
    return left.cos(), (left * right).sum(), right.tanh()


def joined_after_a_cut(x, y):
    first = y.exp()
    other = x.sin()
    return first, other.cos(), first * other


PROGRAMS = {
    "nothing shared": lambda x, y: (x.sin(), y.exp(), (x.detach() * y).tanh()),
    "a trunk that saves nothing": lambda x, y: ((h := torch.cat([x, -y]) + 1).sin(), h.cos(), h.sum()),
    "a trunk that saves": lambda x, y: ((h := x.exp()).sin(), h.sum(), y * 2),
    "nothing saved": lambda x, y: (x + y, x.sum(), (y + 1).t()),
    "each other's results": lambda x, y: ((a := x.exp()) * (b := y.exp()).detach(), b * a.detach(), a.detach() + y),
    "joined later": joined_later,
    "joined after a cut": joined_after_a_cut,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_second_backward_raises_only_where_eager_does(name):
    def story(compile):
        compiled, results = compile(PROGRAMS[name]), []
        for (first, second), create_graph in itertools.product(itertools.product(range(3), repeat=2), (False, True)):
            x, y = leaf(2, 3), leaf(2, 3)
            outputs = compiled(x, y)
            outputs[first].sum().backward()
            found = outcome(
                lambda: torch.autograd.grad(outputs[second].sum(), (x, y), create_graph=create_graph, allow_unused=True)  # noqa: B023
            )
            results.append((x.grad, y.grad, found[1][:40] if isinstance(found[0], str) else found))
        return results

    check_story(story, graphs=1, breaks=0)


def test_the_history_of_another_outputs_input_is_left_alone():
    def story(compile):
        x, y, seen = leaf(3), leaf(3), []
        y.register_hook(seen.append)
        first, second = compile(lambda a, b: (a.sin(), b.cos()))(x.exp(), y.exp())
        return backward(first), len(seen), backward(second), x.grad, y.grad

    check_story(story, graphs=1, breaks=0)


def test_nodes_that_save_each_others_results_are_freed_without_the_collector():
    def function(x, y):
        a, b = x.exp(), y.exp()
        return a, b, (x * b.detach()).sin(), (y * a.detach()).sin()

    compiled = pycompile.compile(function)
    compiled(leaf(3), leaf(3))
    gc.disable()
    try:
        nodes = [weakref.ref(output.grad_fn) for output in compiled(leaf(3), leaf(3))]
        assert [node() for node in nodes] == [None] * 4
    finally:
        gc.enable()
    assert_compiled()


def test_heads_on_one_trunk_are_one_node():
    trunk, heads = network(), [network(), network()]
    first, second = pycompile.compile(lambda x: [head(h) for h in [trunk(x)] for head in heads])(leaf(4, 8))
    assert first.grad_fn is second.grad_fn
    assert_compiled()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("changed", ["first head", "second head", "trunk"])
def test_one_head_is_stepped_before_the_backward_of_another(changed, create_graph):
    def story(compile):
        parts = nn.ModuleDict({name: network() for name in ("trunk", "first head", "second head")})

        def heads(x):
            hidden = parts["trunk"](x).tanh()
            return parts["first head"](hidden), parts["second head"](hidden)

        first, second = compile(heads)(leaf(4, 8))
        backward(first, retain_graph=True)
        with torch.no_grad():
            torch._foreach_mul_(list(parts[changed].parameters()), 0.5)
        weights = [*parts["trunk"].parameters(), *parts["second head"].parameters()]
        found = outcome(lambda: torch.autograd.grad(second.square().sum(), weights, create_graph=create_graph))
        assert (found[0] == "RuntimeError") == (changed != "first head")
        return found if changed == "first head" else None

    check_story(story, graphs=1)
