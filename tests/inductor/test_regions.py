"""Repeated layers are compiled once, and all else that the compiler does still works across their edges."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile
from pycompile.diagnostics import log
from pycompile.inductor import compiler, planning
from pycompile.inductor.cpp.templates.structs import WORKSPACE_FLOATS

pytestmark = pytest.mark.skipif(os.environ.get("PYCOMPILE_TARGET") == "triton", reason="Triton's graphs stay flat")

DEPTH, WIDTH = 4, 32


class Block(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.rate = rate
        self.norm = nn.LayerNorm(WIDTH)
        self.attend, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, cache=None):
        q, k, v = self.attend(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            cache[0], cache[1] = k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + F.dropout(self.down(F.gelu(self.up(x))), self.rate)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        halves = [[nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True)] for _ in range(2)]
        self.body = nn.Sequential(*halves[0], *halves[1])

    def forward(self, x):
        return self.body(x).add(x).relu_()


def blocks(kind=Block, *args):
    return nn.Sequential(*[kind(*args) for _ in range(DEPTH)])


@pytest.fixture
def launches(monkeypatch):
    """Gives the labels of all that a call launches, and its number of parallel regions, with regions and without."""

    def planned(function, *inputs, **options):
        plans = []
        make_plan = planning.make_plan
        with monkeypatch.context() as patch:
            patch.setattr(planning, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
            check(function, *inputs, **options)
        runs = [step for plan in plans for step in plan.steps if type(step).__name__ == "Run"]
        return sum(len(run.launches) for run in runs), len(runs)

    def both(function, *inputs, **options):
        with_regions = planned(function, *inputs, **options)
        monkeypatch.setattr("pycompile.autograd.regions.find_layers", lambda *_: [])
        return with_regions, planned(function, *inputs, **options)

    return both


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("kind, shape", [(Block, (2, 24, WIDTH)), (Residual, (2, 16, 12, 12))])
@torch.no_grad()
def test_layers_launch_no_more_than_a_flat_graph(kind, shape, freezing, regions, launches):
    first = nn.Conv2d(16, 16, 1) if kind is Residual else nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(first, blocks(kind), copy.deepcopy(first)).eval()
    ours, flat = launches(model, torch.randn(shape), freezing=freezing)
    assert ours == flat
    assert (regions.calls, regions.bodies) == (DEPTH, 1)


def test_a_backward_is_compiled_once_too(regions, launches):
    (ours, _), (flat, _) = launches(blocks(), leaf(2, 24, WIDTH))
    assert ours <= flat + DEPTH
    assert (regions.calls, regions.bodies) == (2 * DEPTH, 2)


def test_symbolic_sizes(regions):
    def story(compile):
        model = compile(blocks(), dynamic=True)
        inputs = [leaf(2, 5, WIDTH), leaf(7, 150, WIDTH)]
        return [(y := model(x), torch.autograd.grad(y.square().mean(), [x, *model.parameters()])) for x in inputs]

    check_story(story, graphs=1)
    assert regions.calls == 2 * DEPTH


@torch.no_grad()
def test_caches_of_their_own_lengths_are_appended_to_in_place(regions):
    model = blocks()

    def step(x, caches):
        for block, cache in zip(model, caches, strict=True):
            x = block(x, cache)
        return x

    compiled = pycompile.compile(step, dynamic=True)
    for lengths in ([600] * DEPTH, [3000, 717, 900, 640]):
        theirs = [[torch.randn(1, 2, length, WIDTH // 2) for _ in "kv"] for length in lengths]
        ours = copy.deepcopy(theirs)
        places = []
        for _ in range(3):
            x = torch.randn(1, 1, WIDTH)
            assert_same((compiled(x, ours), ours), (step(x, theirs), theirs), strides=False)
            places.append([tensor.data_ptr() for cache in ours for tensor in cache])
        assert places[1] == places[2]
    assert regions.calls == DEPTH * regions.bodies == DEPTH * pycompile.stats().graphs <= 2 * DEPTH


@torch.no_grad()
def test_static_caches_are_written_in_place_and_restored_after_a_failure(regions):
    def step(x, weights, caches, lengths):
        for weight, cache, length in zip(weights, caches, lengths, strict=True):
            positions = torch.arange(len(x)) + length
            length.add_(len(x))
            cache.index_copy_(0, positions, F.linear(x, weight).tanh())
            x = x + (x @ cache.T).softmax(-1) @ cache
        return x

    def state():
        return [torch.zeros(40, WIDTH) for _ in weights], [torch.tensor(layer) for layer in range(DEPTH)]

    weights = [torch.randn(WIDTH, WIDTH) / 8 for _ in range(DEPTH)]
    compiled, ours, theirs = pycompile.compile(step, dynamic=True), state(), state()
    with log.listening(lambda event: event.stage == "plan" and plans.append(event.text)):
        plans = []
        for rows in (2, 17, 18):
            x = torch.randn(rows, WIDTH)
            assert_same((compiled(x, weights, *ours), ours), (step(x, weights, *theirs), theirs))
    for function, (caches, lengths) in ((compiled, ours), (step, theirs)):
        with pytest.raises(IndexError):  # in the third layer
            function(x[:2].clone(), weights, caches, lengths)
    assert_same(ours, theirs)
    assert "".join(plans).count("CopyInto") <= DEPTH  # of the lengths alone
    assert (regions.calls, regions.bodies) == (DEPTH, 1)


@torch.no_grad()
def test_the_last_layer_computes_only_the_rows_that_are_read(regions, monkeypatch):
    model = blocks()
    graphs = []
    lower = compiler.lower
    monkeypatch.setattr(compiler, "lower", lambda graph, settings: lower(graphs.append(graph) or graph, settings))
    check(lambda x: model(x)[:, -1] * 2, torch.randn(2, 24, WIDTH))
    rows = [node.tensor.shape[0] for node in graphs[0].nodes if node.operator.name == "matmul"]
    assert (regions.calls, rows) == (DEPTH - 1, [48, 2, 2])


@torch.no_grad()
def test_quantized_layers(regions):
    model = blocks().eval()
    pycompile.quantize(model, "int8")
    texts = []
    with log.listening(lambda event: texts.append(event.name)):
        pycompile.compile(model)(x := torch.randn(2, 24, WIDTH))
    torch.testing.assert_close(pycompile.compile(model)(x), model(x), atol=0.05, rtol=0.05)
    assert sum("quantized_gemm" in text for text in texts) == 3
    assert regions.calls == DEPTH


def test_each_layer_draws_a_mask_of_its_own(regions):
    def masks(x, weights):
        seen = []
        for weight in weights:
            kept = F.dropout(torch.ones_like(x), 0.5)
            seen.append(kept.gt(0))
            x = (F.linear(x, weight).tanh() * kept + x).sin()
        return x, seen

    weights = [leaf(WIDTH, WIDTH) for _ in range(DEPTH)]
    result, seen = pycompile.compile(masks)(x := leaf(16, WIDTH), weights)
    assert len({tuple(mask.flatten().tolist()) for mask in seen}) == DEPTH
    want = x
    for weight, mask in zip(weights, seen, strict=True):
        want = (F.linear(want, weight).tanh() * mask * 2 + want).sin()
    got, want = (torch.autograd.grad(y.sum(), x)[0] for y in (result, want))
    torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-2)
    assert regions.calls == 2 * DEPTH


def test_checkpointed_layers_keep_only_their_inputs(regions):
    model = blocks()

    def run(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    compiled = check(run, x := leaf(2, 24, WIDTH))
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.data_ptr(), x), lambda x: x):
        compiled(x)
    activations = [x for x in kept.values() if not isinstance(x, nn.Parameter)]
    assert sum(x.numel() for x in activations) <= DEPTH * x.numel() * 3
    assert regions.calls == 2 * DEPTH


def test_second_derivatives(regions):
    def story(compile):
        layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Softplus()) for _ in range(6)]
        [slope] = torch.autograd.grad(compile(nn.Sequential(*layers))(x := leaf(5, 8)).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    check_story(story)
    assert regions.calls


def test_a_weight_that_changes_before_the_backward_is_refused(regions):
    model = blocks()
    result = pycompile.compile(model)(leaf(2, 24, WIDTH))
    with torch.no_grad():
        model[2].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    assert regions.calls == DEPTH


@torch.no_grad()
def test_a_bad_index_in_any_layer_raises(regions):
    def run(x, weights, indices, rows=-1):
        for weight, index in zip(weights, indices, strict=True):
            x = (F.linear(x, weight).tanh() + weight[index][0] * 2 - x).sin().abs()
        return x[rows] * 2

    weights = [torch.randn(WIDTH, WIDTH) / 8 for _ in range(DEPTH)]
    indices = [torch.arange(3) for _ in weights]
    compiled = check(run, x := torch.randn(6, WIDTH), weights, indices)
    indices[-1][2] = WIDTH
    with pytest.raises(IndexError):
        compiled(x, weights, indices)
    compiled = check(lambda *inputs: run(*inputs, rows=slice(None)), x, weights, [torch.arange(3) for _ in weights])
    with pytest.raises(IndexError):
        compiled(x, weights, indices)
    assert regions.calls == DEPTH


@pytest.mark.parametrize("ending", [lambda x, weights: weights[0] + 1, lambda x, weights: x[:0] + 1])
def test_a_bad_index_raises_in_layers_whose_results_are_not_read(ending, regions):
    def run(x, weights, indices):
        for weight, index in zip(weights, indices, strict=True):
            x = (F.linear(x, weight).tanh() + weight[index].sum(0) * 2 - x).sin().abs()
        return ending(x, weights)

    weights = [torch.randn(WIDTH, WIDTH) / 8 for _ in range(DEPTH)]
    indices = [torch.arange(3) for _ in weights]
    compiled = check(run, x := torch.randn(6, WIDTH), weights, indices)
    indices[-1][2] = WIDTH
    with pytest.raises(IndexError):
        compiled(x, weights, indices)
    assert regions.calls == DEPTH


def test_layers_that_share_their_weights_stay_flat(regions):
    check(nn.Sequential(*[Block()] * DEPTH), leaf(2, 24, WIDTH))
    assert_compiled()
    assert regions.calls == 0


@torch.no_grad()
def test_each_thread_has_a_workspace_where_only_replicas_need_one():
    model, x, events = nn.Sequential(*[Block() for _ in range(DEPTH)]), torch.randn(2, 40, WIDTH), []
    with log.listening(events.append, ["plan"]):
        result = pycompile.compile(model)(x)
    assert f"sizes=[{WORKSPACE_FLOATS}]" not in events[-1].text and f"mul({4 * WORKSPACE_FLOATS}, " in events[-1].text
    assert_same(result, model(x))
    assert_compiled()


def test_a_graph_is_cut_between_layers_whose_results_it_gives(regions):
    def story(compile):
        model, seen = blocks(), []
        states = compile(lambda x: [x := block(x) for block in model])(leaf(2, 24, WIDTH))
        states[1].register_hook(seen.append)
        return torch.autograd.grad(states[-1].square().mean(), [*model.parameters()]), seen

    check_story(story)
    assert regions.calls == 2 * DEPTH
