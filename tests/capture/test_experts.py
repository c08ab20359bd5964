"""Mixtures of experts, in the ways that people write them, and other blocks that a tensor may skip."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, check_story, compare, leaf
from torch import nn

import pycompile

EXPERTS = 3


def skipping_empty(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        token, slot = torch.where(chosen == number)
        if token.numel() == 0:
            continue
        out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
    return out * torch.bincount(chosen.flatten(), minlength=EXPERTS).float().dot(torch.ones(EXPERTS)) / len(x)


def by_masks(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        mask = (chosen == number).any(-1)
        if mask.any():
            out[mask] += expert(x[mask]) * weights[mask, 0].unsqueeze(-1)
    return out


def over_those_hit(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    masks = F.one_hot(chosen, EXPERTS + 1).permute(2, 1, 0)
    for number in (masks.sum((-1, -2)) > 0).nonzero():
        number = number[0]
        if number == EXPERTS:
            continue
        slot, token = torch.where(masks[number])
        out.index_add_(0, token, experts[number](x[None, token].reshape(-1, 8)) * weights[token, slot, None])
    return out


def sorted_and_split(experts, x, weights, chosen):
    order = chosen.flatten().argsort(stable=True)
    counts = F.one_hot(chosen.flatten(), EXPERTS).sum(0).tolist()
    parts = [expert(rows) for expert, rows in zip(experts, x[order // 2].split(counts), strict=True)]
    return torch.zeros_like(x).index_add(0, order // 2, torch.cat(parts) * weights.flatten()[order, None])


class Mixture(nn.Module):
    def __init__(self, dispatch):
        super().__init__()
        self.dispatch = dispatch
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 24), nn.SiLU(), nn.Linear(24, 8)) for _ in range(EXPERTS)
        )

    def forward(self, x, weights, chosen):
        return self.dispatch(self.experts, x, weights, chosen)


def routings(tokens):
    """Evenly, then with one token for an expert, and with none."""
    chosen = torch.rand(tokens, EXPERTS).argsort()[:, :2].contiguous()
    lopsided = torch.tensor([[0, 2]] * tokens)
    return chosen, torch.cat([torch.tensor([[1, 0]]), lopsided[1:]]), lopsided


@pytest.fixture
def stays_compiled(monkeypatch):
    """A failed check would run the call in eager, with the right result."""
    monkeypatch.setattr(
        "pycompile.capture.dispatch.deopt.Deopt.__call__", lambda _, __, error, *rest: pytest.fail(repr(error))
    )


@pytest.mark.parametrize("dispatch", [skipping_empty, by_masks, over_those_hit, sorted_and_split])
def test_one_graph_serves_every_routing_and_an_idle_expert_gets_no_gradient(dispatch, stays_compiled):
    model = Mixture(dispatch)
    compiled = pycompile.compile(model, fullgraph=True, dynamic=dispatch is skipping_empty)
    for tokens in (20, 300) if dispatch is skipping_empty else (20,):
        for chosen in routings(tokens):
            compare(model, compiled, leaf(tokens, 8), leaf(tokens, 2), chosen)
    assert_compiled(fallbacks=None)


def test_it_starts_warm():
    check(Mixture(skipping_empty), leaf(9, 8), leaf(9, 2), routings(9)[-1], fallbacks=None)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_the_experts_of_transformers(implementation, stays_compiled):
    transformers = pytest.importorskip("transformers")
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    if implementation == "grouped_mm" and not hasattr(transformers.integrations.moe, "_grouped_mm_fallback_bwd"):
        pytest.skip("in this release of transformers, the operator's backward reads its offsets into Python")
    config = transformers.MixtralConfig(hidden_size=16, intermediate_size=8, num_local_experts=4)
    config._experts_implementation = implementation
    block = MixtralSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    compiled = pycompile.compile(block, fullgraph=True, backend="prims")
    for _ in range(4):
        compare(block, compiled, leaf(1, 2, 16))
    assert_compiled(fallbacks=None)


def counting(x, out, rows, log):
    if len(rows):
        out[rows] = 1
        log.append(1)
    return len(log)


def advancing(x, out, rows, log):
    numbers = iter([1, 2])
    if len(rows):
        out[rows] = next(numbers)
    return next(numbers)


def assigning(x, out, rows, log):
    scale = 1
    if len(rows):
        out[rows] = scale = 2
    return scale


def writing_more(x, out, rows, log):
    if len(rows):
        out[rows] = 1
        out += 1


def unrelated(x, out, rows, log):
    if x.sum() > 0:
        out[rows] = 1


def differentiable(x, out, rows, log):
    if len(rows):
        out[rows] = (x * 2)[rows]


def transposing(x, out, rows, log):
    m = torch.arange(4).view(2, 2)
    if len(rows):
        out[rows] = 1
        m.t_()
    return m * 1


BLOCKS = [counting, advancing, assigning, writing_more, unrelated, differentiable, transposing]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_that_leaves_other_traces_is_skipped_as_in_eager(block):
    def story(compile):
        def function(x):
            out = torch.zeros_like(x)
            return block(x, out, torch.where(x > 0)[0], []), out

        compiled = compile(function, backend="aot_eager")
        return [compiled(torch.tensor(x, requires_grad=True)) for x in ([1.0, 2, 3], [-1.0, -1, -1], [1.0, -5, 1])]

    check_story(story, breaks=None, fallbacks=None)


def averaging(x, w, chosen):
    out = torch.zeros_like(x)
    for number in range(EXPERTS):
        mask = chosen == number
        if mask.any():
            out[mask] = x[mask] * (w[number] / mask.sum())
    return out


def against_the_others(x, w, chosen):
    out = torch.zeros_like(x)
    for number in range(EXPERTS):
        mask = chosen == number
        if mask.any():
            out[mask] = (x[~mask] / mask.sum())[chosen[mask] * 0]
    return out


def in_pairs(x, w, chosen):
    out = torch.zeros_like(x)
    for pair in (w[0] < 100).nonzero().view(-1, 2):
        [rows] = torch.where(chosen == pair[0])
        out.index_add_(0, rows, x[rows])
    return out


@pytest.mark.parametrize("function", [averaging, against_the_others, in_pairs])
def test_an_expert_that_eager_skips_adds_nothing(function):
    compiled = pycompile.compile(function, backend="aot_eager")
    for chosen in ([0, 1, 2, 2], [0, 0, 2, 2]):
        compare(function, compiled, leaf(4, 4), leaf(EXPERTS, 4), torch.tensor(chosen))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
