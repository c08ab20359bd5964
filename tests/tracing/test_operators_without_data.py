"""Operators that stand-ins and dry runs on zeros cannot tell the truth about."""

import pytest
import torch
from helpers import assert_compiled, assert_same, check_story
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pycompile
from pycompile.tracing import standin


@pytest.fixture(params=["this build", "a CPU build"])
def each_build(request, monkeypatch):
    if request.param == "a CPU build":
        monkeypatch.setattr(standin, "_set_access_error", None)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_packed_sequences_of_changing_lengths(kind, each_build):
    layer = kind(4, 8, batch_first=True)

    def read(x, lengths):
        return pad_packed_sequence(layer(pack_padded_sequence(x * 2, lengths, batch_first=True))[0])[0].tanh()

    def story(compile):
        compiled, batches = compile(read), ([5, 3, 2], [7, 4, 2], [9, 9, 1])
        return [compiled(torch.randn(3, lengths[0], 4), torch.tensor(lengths)) for lengths in batches]

    check_story(story, breaks=None, fallbacks=None)


def test_an_operator_that_reads_sizes_from_a_tensor_is_a_break_that_says_so(each_build):
    def split(x, places):
        return [piece + 1 for piece in torch.tensor_split(x * 2, places.abs())]

    compiled = pycompile.compile(split, dynamic=True)
    for places in (torch.tensor([2, 5]), torch.tensor([1, 3, 4])):
        assert_same(compiled(torch.arange(9.0), places), split(torch.arange(9.0), places))
    assert_compiled(graphs=None, breaks=1 if standin._set_access_error else 2)  # a CPU build fixes the length first
    with pytest.raises(Exception, match="reads sizes from a tensor's values"):
        pycompile.compile(split, dynamic=True, fullgraph=True)(torch.arange(9.0), places)


def test_an_operator_that_returns_its_argument_keeps_the_alias():
    def story(compile):
        weight = torch.arange(6.0)
        return compile(lambda w: w.dequantize().add_(1) * 2)(weight), weight

    check_story(story, breaks=1)
