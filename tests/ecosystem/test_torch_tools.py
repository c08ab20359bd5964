import pytest
import torch
from helpers import assert_compiled, check, leaf
from torch import nn

import pycompile


def network(x, weight):
    hidden = (x @ weight).relu()
    return (hidden - 1).sqrt().sum()


def test_the_profiler_sees_regions_kernels_and_lines():
    compiled = check(network, leaf(64, 64), leaf(64, 64))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(leaf(64, 64), leaf(64, 64)).backward()
    names = [event.key for event in profile.key_averages() if __file__ in event.key]
    assert {name.split()[1] for name in names} >= {"graph", "backward", "kernel"}
    assert_compiled()


def test_anomaly_detection_names_the_operator_and_the_line():
    with (
        pytest.warns(UserWarning) as warnings,
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match="SqrtBackward0"),
    ):
        pycompile.compile(network)(leaf(4, 4), leaf(4, 4)).backward()
    assert any("(hidden - 1).sqrt()" in str(warning.message) for warning in warnings)
    assert_compiled()


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_one_graph(kind, grad):
    layer = kind(6, 8, num_layers=2, batch_first=True, bidirectional=True)
    with torch.set_grad_enabled(grad):
        check(layer, leaf(3, 5, 6), fullgraph=True, fallbacks=None)


def test_a_new_tensor_can_be_given_a_history():
    check(lambda x, order: torch.empty_like(x).index_copy_(0, order, x * 2), leaf(3, 4), torch.tensor([2, 0, 1]))


def test_python_may_use_tensors_made_of_its_own_numbers():
    def chunked(x):
        count = torch.div(x.size(0), 2, rounding_mode="trunc")
        return x.view(count, -1) * (2 if count > 1 else 3) + count.item()

    check(chunked, leaf(6, 2))

    def overwritten(x):
        flag = torch.tensor([1.0])
        flag[:].mul_(x[0])
        return x * 2 if flag else x * 3

    check(overwritten, torch.zeros(2), graphs=2, breaks=1)


def test_a_local_function_class_is_built_only_if_it_is_used():
    def program(x, uses):
        class Halved(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 1

            @staticmethod
            def backward(ctx, grad):
                return grad / 2

        return (Halved.apply(x) if uses else x).sin()

    check(program, leaf(3), False)
    check(program, leaf(3), True, breaks=1)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fast_paths_of_transformer_layers_fuse(norm_first):
    layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    check(lambda x: (layer(x), layer.self_attn(x, x, x, need_weights=False)), torch.randn(2, 9, 32))
