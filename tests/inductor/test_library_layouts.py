"""Convolutions that are left to the library: it gets a layout other than eager's only where that has been swept.

`--fuzz N` makes the sweep longer, and `ONEDNN_MAX_CPU_ISA=AVX2` turns it on the kernels of older hosts.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from convolutions import convolutions
from forcing import forced
from helpers import assert_compiled, assert_same, compare, gradients
from hypothesis import given

import pycompile
from pycompile.prims import ops


def channels_last(x):
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


@given(convolutions(ranks=(2, 2, 3)))
def test_channels_last_is_safe_in_float32(case):
    x, weight = case.operands(torch.float32)
    wanted = ops.convolve(x.double(), weight.double(), *case.options)
    assert_same(ops.convolve(channels_last(x), channels_last(weight), *case.options), wanted.float(), strides=False)
    is_strided_pointwise = set(weight.shape[2:]) == {1} and set(case.stride) != {1}
    if not case.transposed and not (is_strided_pointwise and min(weight.shape[:2]) < 16):
        grad, options = torch.randn(wanted.shape) / 8, (weight.shape, *case.options[:3], case.groups)
        got = ops.correlate(channels_last(grad), channels_last(x), *options, True)
        assert_same(got, ops.correlate(grad.double(), x.double(), *options, False).float(), strides=False)


def library_calls(function, *inputs):
    """The convolutions that reach ATen, forward and backward, each with the strides of its image and weight."""
    gradients(function(*inputs), inputs)  # or the profile would show tracing too
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(function(*inputs), inputs)
    places = {"aten::convolution": slice(0, 2), "aten::convolution_backward": slice(1, 3)}
    with tempfile.NamedTemporaryFile() as trace:  # in torch 2.11, only this has the strides
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_bytes())["traceEvents"]
    return {(x["name"], str(x["args"]["Input Strides"][places[x["name"]]])) for x in events if x["name"] in places}


# The image, the weight, and the other arguments.
NARROW = {
    "short": ((2, 16, 3, 2), (2, 8, 3, 5), dict(stride=3, padding=2, groups=2)),
    "wide padding": ((1, 4, 9, 23), (4, 2, 2, 2), dict(stride=2, padding=(5, 1), dilation=(2, 1), groups=2)),
    "one column": ((3, 17, 13, 1), (19, 17, 5, 1), dict(stride=(4, 2), padding=(2, 1), dilation=(1, 2))),
}


# In 16 bits with channels last, eager itself may crash.
FORMATS = [(dtype, torch.contiguous_format) for dtype in (torch.bfloat16, torch.float16, torch.float64)]


@pytest.mark.parametrize("dtype, layout", [*FORMATS, (torch.float64, torch.channels_last)])
@pytest.mark.parametrize("name", NARROW)
def test_other_dtypes_get_the_calls_that_eager_makes(name, dtype, layout):
    *shapes, options = NARROW[name]
    if (name, dtype) == ("one column", torch.float16) and torch.cpu.get_capabilities().get("avx512_fp16"):
        pytest.skip("eager's own kernel for this processor crashes on it")

    def convolve(x, weight):
        return F.conv2d(x, weight, **options)

    inputs = [torch.randn(shape).to(dtype, memory_format=layout).requires_grad_() for shape in shapes]
    with forced("library"):
        compiled = pycompile.compile(convolve, mode="max-autotune")
        compare(convolve, compiled, *inputs)
    wanted = library_calls(convolve, *inputs)
    assert len(wanted) == 2 and library_calls(compiled, *inputs) == wanted
    assert_compiled()


def test_a_window_longer_than_the_image_is_kept_from_the_library_in_16_bits():
    """With AMX, the library's gradient of the weights is wrong there, so the reference is float32."""

    def convolve(x, weight):
        return F.conv1d(x, weight, stride=3, padding=2, groups=2).sum()

    compiled = pycompile.compile(convolve)
    inputs = [torch.randint(-3, 4, shape).bfloat16().requires_grad_() for shape in ((1, 16, 2), (2, 8, 5))]
    wide = [x.detach().float().requires_grad_() for x in inputs]
    got, want = torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(convolve(*wide), wide)
    assert all(torch.equal(ours.float(), exact) for ours, exact in zip(got, want, strict=True))
    assert not library_calls(compiled, *inputs)
    assert_compiled()


def test_a_strided_pointwise_gradient_avoids_channels_last_at_any_number_of_channels():
    def convolve(x, weight):
        return F.conv2d(x, weight, stride=2)

    compiled = pycompile.compile(convolve, dynamic=True)
    for channels in (24, 3):
        x, weight = torch.randn(5, channels, 32, 56), (torch.randn(40, channels, 1, 1) / 64).requires_grad_()
        calls = library_calls(compiled, x, weight)
        assert [call for call in calls if call[0].endswith("backward")] == [
            ("aten::convolution_backward", str([list(x.stride()), list(weight.stride())]))
        ]
        torch.testing.assert_close(
            *[gradients(run(x, weight), weight) for run in (compiled, convolve)], rtol=1e-4, atol=1e-2
        )
    assert_compiled()
