"""Random stacks of layers that run the same lines. Most are equal, and some differ in one small way.

Layers that are equal share their code, so one that is wrongly taken as equal computes another's function.
"""

import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, fresh_copy, gradients
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import pycompile
from pycompile.autograd import training
from pycompile.autograd.repeats import find_layers
from pycompile.driver.pipelines import PIPELINES

WIDTH = 8
# What a layer's lines go by. The first choice is the usual one.
SETTINGS = {
    "gain": [2, 2.0, 3, 0.5, True],
    "zero": [0.0, -0.0],
    "dim": [-1, -2, 0],
    "index": [(0, 1), [0, 1]],
    "function": [torch.sin, torch.cos, torch.Tensor.sin],
    "order": [1, -1],
    "part": [slice(0, 4), slice(4, 8), slice(0, 8, 2)],
    "mode": ["none", "tanh"],
    "grad": [True, False],
    "rate": [0.25, 0.5, 0.0],
    "dtype": [torch.float64, torch.float32, torch.int32],
    "source": [0, 1, 2],
}
LINES = [
    "h = h * s['gain']",
    "h = h + (h > 0).mul(s['gain']).clamp(max=2)",
    "h = h + torch.copysign(b, torch.full_like(b, s['zero']))",
    "h = h.softmax(s['dim']) + h",
    "h = h - h.mean(s['dim'], keepdim=True)",
    "h = h + w[s['index']].sum()",
    "h = s['function'](h)",
    "h = torch.sub(*[h, x][::s['order']])",
    "h = h + torch.cat([h[..., s['part']], x[..., :4]], -1)",
    "h = F.gelu(h, approximate=s['mode'])",
    "with torch.set_grad_enabled(s['grad'] and torch.is_grad_enabled()): y = h.cos()\n    h = h + y",
    "h = F.dropout(h, s['rate'])",
    "h = h + (shared * 4).to(s['dtype']).float()",
    "h = h * [h, x, shared][s['source']].tanh()",
    "h = F.layer_norm(h, (WIDTH,), b)",
    "h = F.linear(h, w.t(), b)",
    "h = (h + x).relu_()",
    "h = h.transpose(0, 1).contiguous().transpose(0, 1)",
    "h = h + h.cumsum(s['dim']).sort(-1).values * 0.1",
    "h = h + b[positions]",
    "h = checkpoint(torch.tanh, h * b, use_reentrant=False)",
    "seen.append(h.detach() + 1)",
    "seen.append(h.detach().clone())",
    "state[k] = torch.cat([state[k], h.detach()], 1)\n    h = h + (h @ state[k].mT).softmax(-1) @ state[k]",
]
# With one of these, a layer may be compiled in place.
OBSTACLES = [
    "seen.append(h)",
    "seen.append(x[0])",
    "counts[k].add_(h.detach().mean())",
    "counts[k][0] = h.detach().mean()\n    h = h + counts[k].sum()",
    "counts[k][1:].mul_(0.5)\n    h = h + counts[0].sum()",
    "h = h + b.as_strided((WIDTH,), (1,))",
]
SLICE = "h[:, -1]"  # which may move ahead through all the layers
ENDINGS = ["h", SLICE, "h.sum()", "h.mT", "h.mul_(2)"]
SOURCE = """
def layer(k, x, w, b, s, shared, positions, state, counts, seen):
    h = F.linear(x, w) * 0.5
    {lines}
    return (x + h.tanh()) * 0.75

def stack(h, weights, shared, positions, state, counts):
    seen = []
    for k, (w, b) in enumerate(weights):
        h = {call}k, h, w, b, settings[k], shared, positions, state, counts, seen{keywords})
    return {ending}, seen
"""


def stack_of(lines, settings, ending, is_checkpointed=False):
    call, keywords = ("checkpoint(layer, ", ", use_reentrant=False") if is_checkpointed else ("layer(", "")
    source = SOURCE.format(lines="\n    ".join(lines), call=call, keywords=keywords, ending=ending)
    print(source, settings)
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "settings": settings, "WIDTH": WIDTH}
    exec(source, scope)
    return scope["stack"]


def random_stack(rng, depth):
    """The function, and whether its layers are sure to be regions."""
    lines = rng.sample(LINES, 4) + rng.sample(OBSTACLES, rng.random() < 0.4)
    rng.shuffle(lines)
    used = [name for name in SETTINGS if f"'{name}'" in "".join(lines)]
    settings = [{name: SETTINGS[name][0] for name in used} for _ in range(depth)]
    for name in rng.sample(used, min(len(used), rng.choice([0, 1, 1, 2]))):
        rng.choice(settings)[name] = rng.choice(SETTINGS[name][1:])
    is_pure = not any(word in line for line in lines for word in ("seen", "state", "counts", "dropout"))
    ending = rng.choice(ENDINGS)
    is_regular = len(set(map(repr, settings))) == 1 and not {*lines} & {*OBSTACLES} and ending != SLICE
    return stack_of(lines, settings, ending, is_pure and rng.random() < 0.4), is_regular


def random_weights(rng, depth, trains):
    """One layer's may be laid out otherwise, or be frozen."""
    weights = [[torch.randn(WIDTH, WIDTH) * 0.4, torch.randn(WIDTH)] for _ in range(depth)]
    if rng.random() < 0.3:
        odd = rng.choice(weights)
        odd[0] = odd[0].t()
    frozen = rng.choice([None, None, *weights])
    return [[x.requires_grad_(trains and pair is not frozen) for x in pair] for pair in weights]


def observed(stack, trains, *arguments):
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        results = stack(*arguments)
    return tree_leaves([results, arguments, gradients(results, arguments)])


def assert_agree(compiled, stack, trains, arguments):
    got, want = (observed(function, trains, *fresh_copy(arguments)) for function in (compiled, stack))
    for ours, theirs in zip(got, want, strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:  # a deep stack amplifies rounding, and another function is off by far more
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * max(theirs.abs().max().item(), 1))
            assert ours.requires_grad == theirs.requires_grad


def test_layer_stack(slow_seed, regions):
    rng = random.Random(slow_seed)
    torch.manual_seed(slow_seed)
    depth, trains, dynamic = rng.randint(4, 6), rng.random() < 0.5, rng.random() < 0.3
    stack, is_regular = random_stack(rng, depth)
    weights = random_weights(rng, depth, trains)
    compiled = pycompile.compile(stack, dynamic=dynamic, eager_random=True)
    needs_grad = trains and rng.random() < 0.5
    for batch, length in [(2, 5), (3, 41)][: 1 + dynamic]:
        x = torch.randn(batch, length, WIDTH, requires_grad=needs_grad)
        state = [torch.randn(batch, 3 + k * (length > 5), WIDTH) for k in range(depth)]
        counts = [torch.randn(4) for _ in range(depth)]
        arguments = x, weights, torch.randn(length, WIDTH), torch.randperm(WIDTH), state, counts
        assert_agree(compiled, stack, trains, arguments)
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
    assert not is_regular or regions.calls >= depth - 1 or os.environ.get("PYCOMPILE_TARGET") == "triton"


@pytest.mark.parametrize("name, odd", [(name, odd) for name, choices in SETTINGS.items() for odd in choices[1:]])
def test_a_layer_that_differs_in_one_way_shares_nothing(name, odd, monkeypatch):
    settings = [{name: SETTINGS[name][0]} for _ in range(5)]
    settings[2][name] = odd
    lines = [line for line in LINES if f"'{name}'" in line][:1]
    stack = stack_of([*lines, *["h = h.sin() + 1"] * 2], settings, "h")
    graphs, run_as_captured = [], PIPELINES["eager"]
    monkeypatch.setitem(PIPELINES, "eager", lambda graph, *rest: graphs.append(graph) or run_as_captured(graph, *rest))
    weights = random_weights(random.Random(0), 5, trains=False)
    pycompile.compile(stack, backend="eager")(torch.randn(2, 5, WIDTH), weights, torch.randn(5, WIDTH), *[None] * 3)
    [graph] = graphs
    own = [node.operand(1) for node in graph.nodes if node.target is F.linear]
    layers = find_layers(graph, ())
    assert [k for k, weight in enumerate(own) if any(weight in layer.operands for layer in layers)] == [0, 1, 3, 4]


def test_layer_stack_that_is_cut_in_each_layer(slow_seed):
    """An output that feeds later calls ends a segment, and equal segments share their code."""
    rng = random.Random(slow_seed)
    torch.manual_seed(slow_seed)
    lines = [*rng.sample([line for line in LINES if "'" in line], 2), "seen.append(h)"]
    used = [name for name in SETTINGS if f"'{name}'" in "".join(lines)]
    settings = [{name: SETTINGS[name][0] for name in used} for _ in range(6)]
    name = rng.choice(used)
    settings[rng.randrange(6)][name] = rng.choice(SETTINGS[name])
    stack = stack_of(lines, settings, "h")
    arguments = torch.randn(2, 5, WIDTH), random_weights(rng, 6, True), torch.randn(5, WIDTH), *[None] * 3
    with mock.patch.object(training, "partition", wraps=training.partition) as partition:
        assert_agree(pycompile.compile(stack, eager_random=True), stack, True, arguments)
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
    is_regular = (
        len(set(map(repr, settings))) == 1 and len({(w.stride(), w.requires_grad) for w, _ in arguments[1]}) == 1
    )
    assert not is_regular or partition.call_count <= 4 or os.environ.get("PYCOMPILE_TARGET") == "triton"
