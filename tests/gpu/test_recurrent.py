import functools

import pytest
import torch
from gpu.models import named_gradients
from gpu.stories import assert_value, check, with_strides
from helpers import assert_compiled
from torch import nn
from torch.utils._pytree import tree_leaves

import pycompile

pytestmark = pytest.mark.usefixtures("cuda_only")

KINDS = {
    "LSTM": functools.partial(nn.LSTM, num_layers=2, bidirectional=True),
    "GRU": functools.partial(nn.GRU, num_layers=2, batch_first=True),
    "RNN": functools.partial(nn.RNN, bias=False),
    "RNN with ReLU": functools.partial(nn.RNN, nonlinearity="relu", batch_first=True, bidirectional=True),
}


def steps_of(kind, count):
    def story(run):
        layer, results = run.place(kind(24, 32)), []
        compiled = run.compile(layer, fullgraph=True)
        for _ in range(count):
            x = run.leaf(5, 3, 24)
            with run.autocast():
                outputs = tree_leaves(compiled(x))
            results.append((with_strides(*outputs), run.gradients(outputs, [x, *layer.parameters()])))
        return results

    return story


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_training(kind, autocast, device):
    check(steps_of(KINDS[kind], 1), device, autocast=autocast)


def test_replayed_training(device):
    check(steps_of(KINDS["LSTM"], 4), device, replays=6, mode="reduce-overhead")


def test_evaluation_at_changing_sizes_from_a_given_state(device):
    @torch.no_grad()
    def story(run):
        compiled = run.compile(run.place(nn.LSTM(24, 32, 2, dropout=0.5)).eval(), fullgraph=True)
        sizes = [(5, 3), (7, 4), (300, 17)]
        return [
            compiled(run.randn(n, batch, 24), (run.randn(2, batch, 32), run.randn(2, batch, 32))) for n, batch in sizes
        ]

    check(story, device, graphs=2)


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_a_retained_graph_with_weights_that_lie_apart_and_an_unused_output(device):
    def story(run):
        layer = run.place(nn.GRU(24, 32))
        layer.weight_hh_l0.data = layer.weight_hh_l0.data.clone()
        loss = run.compile(layer, fullgraph=True)(run.randn(5, 3, 24))[1].square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return named_gradients(layer)

    check(story, device)


def test_dropout_between_layers_obeys_the_seed_and_is_the_same_in_a_replay(device):
    layer, x = nn.LSTM(24, 32, 3, dropout=0.5, bidirectional=True, device=device), torch.randn(5, 3, 24, device=device)
    compiled = pycompile.compile(layer, fullgraph=True)

    def step(seed, replays):
        torch.manual_seed(seed)
        output, (hidden, cell) = compiled(x)
        assert output.shape == (5, 3, 64) and hidden.shape == cell.shape == (6, 3, 32)
        with torch.autograd.set_detect_anomaly(replays, check_nan=False):
            return hidden, torch.autograd.grad(output.sum(), layer.weight_ih_l0)[0]

    (hidden, gradient), (_, replayed), (other, _) = step(0, False), step(0, True), step(1, False)
    assert_value(torch.allclose(gradient, replayed, atol=1e-4))
    assert_value(torch.equal(hidden[:2], other[:2]) and not torch.equal(hidden[2:], other[2:]))
    assert_compiled()
