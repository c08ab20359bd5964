"""torch's own modules ask `is_compiling()` to skip checks and fast paths. Here they do what they do in eager."""

import pytest
import torch
from helpers import check_story, outcome
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensor", "ignore:enable_nested_tensor")


def padding(lengths, width):
    return torch.arange(width) >= torch.tensor(lengths)[:, None]


def encoder(norm=None):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm).eval()


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)], ids=["plain", "normed"])
@torch.no_grad()
def test_an_encoder_zeroes_its_padding(norm):
    def story(compile):
        model = compile(encoder(norm))
        batches = [([5, 2], 5), ([1, 3, 0], 4), ([70, 33, 9, 2], 70)]
        return [model(torch.randn(len(ends), n, 8), src_key_padding_mask=padding(ends, n)) for ends, n in batches]

    check_story(story, graphs=2, breaks=0)


@torch.no_grad()
def test_an_encoder_keeps_padding_that_does_not_come_last():
    def story(compile):
        model, mask = compile(encoder()), padding([5, 2], 5)
        return [model(torch.randn(2, 5, 8), src_key_padding_mask=mask) for mask in (mask, mask.flip(1), mask)]

    check_story(story, breaks=None, fallbacks=None)


def test_a_hook_that_is_always_called_sees_a_failure():
    class Picky(nn.Module):
        def forward(self, x):
            if (x * 2).sum() < 0:
                raise ValueError("negative")
            return x + 1

    def story(compile):
        layer, seen = Picky(), []
        layer.register_forward_hook(lambda module, args, result: seen.append(result is None), always_call=True)
        function = compile(lambda x: layer(x * 3))
        return outcome(function, torch.ones(2)), outcome(function, -torch.ones(2)), seen

    check_story(story, breaks=None, backend="eager")


def test_layers_with_hooks_of_their_own_share_code():
    def story(compile):
        layers = [nn.Sequential(nn.ReLU()) for _ in range(4)]
        for layer in layers:
            layer[0].register_forward_pre_hook(lambda module, args: args[0] - 1)
            layer[0].register_forward_hook(lambda module, args, result: result * 2)
        layers[3][0].register_forward_hook(lambda module, args, kwargs, result: result + 1, with_kwargs=True)
        return [compile(layer)(torch.randn(5)) for layer in layers]

    check_story(story, graphs=2, backend="eager")
