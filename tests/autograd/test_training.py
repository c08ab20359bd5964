import copy
import os

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, leaf, outcome
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile


def test_a_training_loop_follows_eager():
    def story(compile):
        net = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
        )
        model, optimizer, losses = compile(net), torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9), []
        for batch in (6, 6, 6, 4, 5):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(torch.randn(batch, 3, 8, 8)), torch.arange(batch) % 4))
            losses[-1].backward()
            optimizer.step()
        return losses, net.state_dict()

    check_story(story, graphs=2, breaks=0)


def test_sums_for_weight_gradients_fuse_with_their_producers():
    x, weight, bias = leaf(256, 96), leaf(96), leaf(96)
    # The forward; the backward with its partial sums; their totals.
    check(lambda x, weight, bias: F.gelu(F.layer_norm(x, (96,), weight, bias)), x, weight, bias, kernels=3)


def test_unused_outputs_give_no_gradient_and_leak_no_nan():
    def story(compile):
        compiled, results = compile(lambda x, a, b: ((x * a).sum(), (x.sqrt() * b).sum())), []
        for used in ([0], [1], [0, 1]):
            inputs = torch.tensor([0.0, 4.0], requires_grad=True), leaf(2), leaf(2)
            outputs = compiled(*inputs)
            results.append(torch.autograd.grad([outputs[index] for index in used], inputs, allow_unused=True))
        return results

    check_story(story, graphs=1, breaks=0)


def test_an_output_that_feeds_another_has_its_whole_gradient():
    def story(compile):
        seen = []

        def function(x):
            hidden = x.sin()
            watched = hidden * 3
            watched.register_hook(lambda grad: seen.append(grad) or grad * 2)
            return hidden, watched.square().sum()

        hidden, loss = compile(function)(x := leaf(4))
        hidden.retain_grad()
        loss.backward()
        return hidden.grad, x.grad, seen

    check_story(story, graphs=1, breaks=0)


def test_an_output_has_its_whole_gradient_across_a_later_write():
    def story(compile):
        def function(x):
            pending, hidden = x * 2, x.sin()
            return hidden, pending.mul_(hidden).sum()

        hidden, loss = compile(function)(x := leaf(4))
        return torch.autograd.grad(loss, (hidden, x))

    check_story(story, graphs=1, breaks=0)


class Reverse(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.round() * scale

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0] * ctx.scale * Reverse.strength, None


def test_a_custom_function_keeps_its_backward_and_is_guarded(monkeypatch):
    def story(compile):
        compiled, results = compile(lambda x: Reverse.apply(x * 2, 3).sum()), []
        for strength in (1.0, 0.5):
            monkeypatch.setattr(Reverse, "strength", strength)
            results.append(torch.autograd.grad(compiled(x := leaf(5)), x))
        return results

    check_story(story, graphs=2, breaks=0)


class Negate(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def test_a_custom_function_that_returns_a_view_keeps_its_backward():
    check(lambda x: (Negate.apply(x), Negate.apply(y := x * 2)[1:], y), leaf(4))


def test_a_write_through_data_does_not_disturb_an_earlier_backward():
    def story(compile):
        weight = leaf(3)
        loss = weight.square().sum()
        y = compile(lambda: weight.data.clamp_(-0.1, 0.1) + 1)()
        return y, torch.autograd.grad(loss, weight)

    check_story(story, graphs=1, breaks=0)


def test_a_call_whose_backward_cannot_be_traced_is_a_break():
    def story(compile):
        table = nn.Embedding(9, 3, sparse=True)
        compile(lambda ids: table(ids + 1).square().sum())(torch.tensor([1, 4, 4])).backward()
        return table.weight.grad.is_sparse, table.weight.grad.to_dense()

    check_story(story, graphs=2, breaks=1)


def test_double_backward():
    def story(compile):
        weight, x = leaf(4, 4), leaf(3, 4)
        y = compile(lambda x: Reverse.apply((x @ weight).tanh(), 2) + (x @ weight.detach()).sin())(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), (x, weight))

    check_story(story, graphs=1, breaks=0)


def test_misuse_raises_what_eager_raises_and_nothing_else_does():
    def story(compile):
        results = []
        for function in (lambda x: x.sin(), lambda x: x.exp(), lambda x: (x + 1).sin(), lambda x: (x * 2).tanh() * 3):
            for change in ("input", "output", None):
                source = leaf(3)
                y = compile(function)(x := source * 1)
                with torch.no_grad():
                    {"input": x, "output": y, None: torch.ones(1)}[change].mul_(2)
                for retain in (True, False, False):
                    result = outcome(lambda: torch.autograd.grad(y.sum(), source, retain_graph=retain))  # noqa: B023
                    results.append((result[0], result[1][:40]) if isinstance(result[0], str) else result)
        return results

    check_story(story, graphs=4, breaks=0)


@pytest.mark.parametrize("create_graph", [False, True])
def test_dropout_draws_one_mask_for_both_passes(create_graph):
    compiled = pycompile.compile(lambda x: F.dropout(x.square(), 0.25))
    x = (torch.rand(100, 400) + 1).requires_grad_()
    torch.manual_seed(1)
    y, other = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), y) and not torch.equal(y, other)
    kept = y != 0
    assert_same(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0].detach(), 2 * x.detach() * kept / 0.75)
    assert abs(kept.float().mean() - 0.75) < 0.01
    assert_compiled()


def test_random_numbers_are_uniform_and_uncorrelated():
    a, b = pycompile.compile(lambda: (torch.rand(1000, 1000), torch.rand(1000, 1000)))()
    expected = a.numel() / 1000
    assert 850 < ((a.histc(1000, 0, 1) - expected) ** 2 / expected).sum() < 1150 and 0 <= a.min() <= a.max() < 1
    for other in (b, a.roll(1, 0), a.roll(1, 1), a.roll(8, 1)):
        assert ((a - 0.5) * (other - 0.5)).mean().abs() < 4e-4
    assert_compiled()


def test_eager_random_gives_eagers_stream():
    def story(compile):
        y = compile(lambda x: F.dropout(x, 0.5) + torch.rand(7) * torch.randn_like(x), eager_random=True)(
            x := leaf(5, 7)
        )
        return y, torch.autograd.grad(y.sum(), x), torch.rand(1)

    check_story(story, graphs=1, fallbacks=3)


def saved_bytes(run, x, model):
    """Of the activations, counting each storage once."""
    storages, weights = {}, {p.untyped_storage().data_ptr() for p in (x, *model.parameters())}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = run(x)
    return sum(size for address, size in storages.items() if address not in weights), torch.autograd.grad(y.sum(), x)


def block():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Tanh(), nn.Linear(128, 32))


def test_memory_kept_for_the_backward():
    model, x = nn.Sequential(block(), block(), block()), leaf(64, 32)

    def checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    eager, expected = saved_bytes(model, x, model)
    runs = [pycompile.compile(model, memory_budget=budget) for budget in (1, 0.5, 0)] + [
        pycompile.compile(checkpointed)
    ]
    (full, half, least, marked), gradients = zip(*[saved_bytes(run, x, model) for run in runs], strict=False)
    assert eager >= full > half > least and least < full / 100 and half < 0.51 * full and marked < 2.5 * x.nbytes
    assert_same(list(gradients), [expected] * 4)
    assert_compiled(graphs=4)


def test_saved_tensors_are_freed_by_the_backward():
    kept = set()
    compiled, x = pycompile.compile(block()), torch.randn(8, 32)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.add(x.untyped_storage()._weak_ref()) or x.detach(), lambda x: x
    ):
        y = compiled(x)
    alive = [not torch.UntypedStorage._expired(reference) for reference in kept]
    y.sum().backward()
    assert all(alive) and sum(not torch.UntypedStorage._expired(reference) for reference in kept) <= len(
        [x, *compiled.parameters()]
    ) < len(kept)
    assert_compiled()


@pytest.mark.skipif(os.environ.get("PYCOMPILE_TARGET") == "triton", reason="only C++ kernels write in place")
def test_the_backward_overwrites_a_saved_tensor_only_when_it_is_done_with():
    x, compiled = leaf(600, 600), pycompile.compile(lambda x: (x + 1).exp().sum())
    expected = (x.detach() + 1).exp()
    loss = compiled(x)
    [address] = [saved.data_ptr() for saved in loss.grad_fn.saved_tensors]
    for retain in (True, True, False):
        (gradient,) = torch.autograd.grad(loss * 2, x, retain_graph=retain)
        assert_same(gradient, expected * 2)
        assert (gradient.data_ptr() == address) != retain
    assert_compiled()


def test_autocast_with_an_island():
    net = block()

    def function(x):
        with torch.autocast("cpu"):
            hidden = net[1](x)
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                exact = net[1](x)
        return hidden.square(), exact

    results = [
        (y := run(x := copy.copy(source)), torch.autograd.grad(y[0].float().sum(), x)[0].bfloat16())
        for source in [leaf(4, 32)]
        for run in (pycompile.compile(function), function)
    ]
    assert_same(*results)
    assert_compiled(fallbacks=None)
