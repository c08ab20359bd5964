"""What a quantized layer computes, in eager and compiled."""

import copy
import operator

import hypothesis
import pytest
import torch
from helpers import assert_compiled, check, leaf, significant_strides
from hypothesis import strategies as st
from torch import nn

import pycompile

ERRORS = {"int8": 0.015, "int4": 0.11}  # relative, for normal or uniform weights
precisions = pytest.mark.parametrize("precision", ERRORS)


def quantized(model, precision="int8", **options):
    return pycompile.quantize(copy.deepcopy(model), precision, **options)


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


@precisions
@pytest.mark.parametrize("width", [1, 7, 32, 48, 96, 256, 576])
def test_linear_is_near_the_float_layer(precision, width):
    layer, x = nn.Linear(width, 24), torch.randn(3, 5, width)
    result = quantized(layer, precision)
    assert isinstance(result, nn.Linear)
    assert result.weight_integers.dtype == (torch.uint8 if precision == "int4" and width % 32 == 0 else torch.int8)
    assert error(result(x), layer(x)) < ERRORS[precision]
    assert result(x[0, 0]).shape == (24,)
    assert result(x[:0]).shape == (0, 5, 24)


def test_int4_is_stored_as_documented():
    layer = nn.Linear(32, 1)
    layer.weight.data = (torch.arange(32.0) % 16 - 8)[None] / 4
    pycompile.quantize(layer, "int4")
    assert layer.weight_integers.tolist() == [[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2]
    assert layer.weight_scales.tolist() == [[0.25]]


def test_the_search_beats_scaling_by_the_largest_element():
    layer = nn.Linear(1024, 64)
    weight = nn.init.normal_(layer.weight).detach().clone()
    pycompile.quantize(layer, "int4")
    groups = weight.view(*layer.weight_scales.shape, -1)
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales
    assert error(layer.weight, weight) < 0.98 * error(plain, groups)


@precisions
@pytest.mark.parametrize("magnitude", [1e-30, 1e-8, 1e8, 1e30])
def test_weights_of_any_magnitude(precision, magnitude):
    layer = nn.Linear(64, 16)
    layer.weight.data *= magnitude
    layer.weight.data[3] = 0
    weight = quantized(layer, precision).weight
    assert error(weight, layer.weight) < ERRORS[precision]
    assert not weight[3].any()


@precisions
def test_zeros_nan_and_infinities_stay_in_their_rows(precision):
    layer, x = quantized(nn.Linear(256, 32), precision), torch.randn(6, 256)
    x[0], x[1, 5], x[2, 200], x[3, 9] = 0, torch.nan, torch.inf, -torch.inf
    with torch.no_grad():
        for result in (layer(x), pycompile.compile(layer)(x)):
            assert torch.equal(result[0], layer.bias)
            assert result[1:4].isnan().all()
            assert result[4:].isfinite().all()
    assert_compiled()


@precisions
def test_compiled_with_gradients_at_two_sizes(precision):
    layer = quantized(nn.Linear(256, 48), precision)
    compiled = check(layer, leaf(3, 256), dynamic=True)
    x = leaf(70, 256)
    assert error(compiled(x), layer(x)) < 1e-3  # an input on the edge between two integers may go either way
    assert_compiled()


@precisions
def test_gradients_pass_straight_through_and_keep_no_floats(precision):
    layer, x, saved = quantized(nn.Linear(64, 16), precision), leaf(5, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = layer(x)
    result.backward(grad := torch.randn(5, 16))
    torch.testing.assert_close(x.grad, grad @ layer.weight)
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))
    assert sum(x.nbytes for x in saved) == layer.weight_integers.nbytes + layer.weight_scales.nbytes
    torch.testing.assert_close(torch.func.jacrev(layer)(x[0]), layer.weight.clone())


CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(16, 8, 3, dilation=2, padding="same"), (2, 16, 9)),
    "2d": (lambda: nn.Conv2d(32, 8, 3, stride=2, padding=1), (2, 32, 7, 6)),
    "1x1": (lambda: nn.Conv2d(16, 8, 1, bias=False), (2, 16, 5, 5)),
    "unbatched, reflected": (lambda: nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect"), (16, 5, 5)),
    "3d": (lambda: nn.Conv3d(16, 4, (1, 2, 3)), (1, 16, 3, 4, 5)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(16, 8, 4, 2, 1), (2, 16, 5)),
    "transposed 2d": (lambda: nn.ConvTranspose2d(24, 8, 3, 2, 1, output_padding=1), (2, 24, 4, 5)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    make, shape = CONVOLUTIONS[name]
    layer, x = make(), leaf(*shape)
    result = quantized(layer)
    got, want = result(x), layer(x)
    assert 0 < error(got, want) < ERRORS["int8"]
    assert significant_strides(got) == significant_strides(want)
    assert error(result.weight, layer.weight) < ERRORS["int8"]
    assert error(*[torch.autograd.grad(y, x, want)[0] for y in (got, want)]) < ERRORS["int8"]
    with torch.no_grad():
        check(result, x.detach())


@hypothesis.given(
    precision=st.sampled_from(list(ERRORS)),
    width=st.builds(operator.mul, st.integers(1, 5), st.sampled_from([3, 16, 32, 128])),
    outputs=st.integers(8, 70),
    batch=st.lists(st.integers(1, 4), max_size=3),
    is_transposed=st.booleans(),
)
def test_a_linear_layer_is_near_its_own_weight_at_any_shape(precision, width, outputs, batch, is_transposed):
    layer = quantized(nn.Linear(width, outputs, bias=False), precision)
    x = torch.randn(width, *batch).movedim(0, -1) if is_transposed else torch.randn(*batch, width)
    got, want = layer(x), x @ layer.weight.T
    most = (x.abs().amax(-1, keepdim=True) / 254 * 1.001) * layer.weight.abs().sum(1)  # half a step in each input
    assert got.is_contiguous() and ((got - want).abs() <= most).all()


def test_a_transposed_convolution_takes_an_output_size():
    layer = quantized(nn.ConvTranspose2d(16, 4, 3, 2, 1))
    assert layer(torch.randn(1, 16, 4, 4), output_size=[8, 7]).shape == (1, 4, 8, 7)


def test_embedding():
    layer, ids = nn.Embedding(50, 32, padding_idx=0), torch.tensor([[0, 49, 7]])
    result = quantized(layer, "int4")
    assert error(result(ids), layer(ids)) < ERRORS["int8"]
    check(result, ids)
    for run in (result, pycompile.compile(result)):
        with pytest.raises(IndexError):
            run(-ids)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_conversions_change_the_result_and_not_the_scales(dtype):
    model = quantized(nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 32)), "int4")
    converted, ids = copy.deepcopy(model).to(dtype), torch.arange(9)
    assert converted(ids).dtype == converted[1].weight.dtype == next(converted.parameters()).dtype == dtype
    for before, after in zip(model, converted, strict=True):
        torch.testing.assert_close(after.weight_scales, before.weight_scales, rtol=0, atol=0)
    assert error(converted(ids), model(ids)) < 0.02
    assert converted.to("meta")(ids.to("meta")).is_meta


@pytest.mark.parametrize("layer, shape", [(nn.Linear(64, 8), (4, 64)), (nn.Conv2d(16, 8, 3), (1, 16, 5, 5))])
def test_autocast_rounds_only_the_result(layer, shape):
    layer, x = quantized(layer), torch.randn(shape)
    want = layer(x).bfloat16()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert torch.equal(layer(x), want)
        check(layer, x)


def test_integer_inputs_are_refused():
    with pytest.raises(RuntimeError, match="floating-point inputs"):
        quantized(nn.Linear(4, 4))(torch.ones(4, dtype=torch.int64))
