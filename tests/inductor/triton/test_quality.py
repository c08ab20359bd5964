"""How many kernels there are, how many bytes they move, and what their machine code looks like."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, compare, gradients, leaf
from torch import nn

import pycompile
from pycompile.inductor.passes.memory import byte_count
from pycompile.inductor.planning import work
from pycompile.runtime.gpu.launchers import InterpretingLauncher


def block(width):
    return nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)


def rotated(x):
    first, second = x.chunk(2, -1)
    return x * 0.6 + torch.cat([-second, first], -1) * 0.8


# For some sizes: the function and its inputs.
PROGRAMS = {
    "softmax": lambda rows, width: (lambda x: (x * 0.125).softmax(-1), leaf(rows, width)),
    "layer norm": lambda rows, width: (nn.LayerNorm(width), leaf(rows, width)),
    "dropout": lambda rows, width: (lambda x: F.dropout(x.sin(), 0.5), leaf(rows, width)),
    "rotary embedding": lambda rows, width: (rotated, leaf(rows, width)),
    "batch norm": lambda rows, width: (nn.BatchNorm1d(width), leaf(rows, width)),
    "max pooling": lambda rows, width: (lambda x: F.max_pool2d(x * 2 + 1, 3, 2, 1), leaf(4, rows // 4, width)),
    "transformer block": lambda rows, width: (block(width), leaf(4, rows // 4, width)),
}
# Forward and backward: the most launches, and the most bytes in units of the input's.
BOUNDS = {
    "softmax": ((1, 2.01), (1, 3.01)),
    "layer norm": ((1, 2.01), (4, 5.2)),
    "dropout": ((1, 2.01), (1, 3.01)),
    "rotary embedding": ((1, 2.01), (1, 2.01)),
    "batch norm": ((4, 3.1), (3, 5.1)),
    "max pooling": ((1, 1.51), (1, 2.51)),
    "transformer block": ((8, 41), (20, 64)),
}


@pytest.fixture
def launches(monkeypatch):
    """The bytes of each launch that is planned. The kernels do not run, so realistic sizes take no time."""
    sizes, plan_grid = [], work.plan_grid

    def count(buffers, launch):
        sizes.append(sum(map(byte_count, launch.buffers)))
        plan_grid(buffers, launch)

    def start():
        monkeypatch.setattr(work, "plan_grid", count)
        monkeypatch.setattr(InterpretingLauncher, "launch", lambda *_: None)
        pycompile.reset()
        return sizes

    return start


@pytest.mark.parametrize("name", PROGRAMS)
def test_launches_and_traffic(name, launches):
    if name != "dropout":  # whose values test_kernels.py checks
        check(*PROGRAMS[name](24, 32))
    (function, x), sizes = PROGRAMS[name](2048, 256), launches()
    result = pycompile.compile(function)(x)
    forward = len(sizes)
    gradients(result, [x, list(function.parameters()) if isinstance(function, nn.Module) else []])
    for part, (most_launches, most_bytes) in zip((sizes[:forward], sizes[forward:]), BOUNDS[name], strict=True):
        assert 0 < len(part) <= most_launches and sum(part) / x.nbytes <= most_bytes
    assert_compiled()


def test_a_cross_entropy_keeps_the_logits_and_stores_no_softmax(launches):
    def loss(x, weight):
        return F.cross_entropy(x @ weight, torch.arange(len(x)))

    check(loss, leaf(40, 16), leaf(16, 4096))
    sizes = launches()
    pycompile.compile(loss)(leaf(256, 16), leaf(16, 8192))
    assert 0 < max(sizes) < 1.1 * 256 * 8192 * 4


def test_a_cross_entropy_s_backward_is_one_kernel(launches):
    def loss(x):
        return F.cross_entropy(x, torch.arange(len(x)))

    check(loss, leaf(40, 100))
    sizes = launches()
    result = pycompile.compile(loss)(leaf(256, 16384))
    forward = len(sizes)
    result.backward()
    assert len(sizes) == forward + 1


def quantized_linear(precision, width, outputs):
    return pycompile.quantize(nn.Linear(width, outputs), precision)


def widened(dtype, product):
    def make(width, outputs):
        weight, scales = (torch.randn(outputs, width) * 9).to(dtype), torch.rand(outputs, 1) / 50
        return lambda x: product(x, weight.float() * scales)

    return make


# For some sizes, a function of the few rows; and the bytes that it has for each weight.
NARROW_WEIGHTS = {
    "int8": (functools.partial(quantized_linear, "int8"), 1),
    "int4": (functools.partial(quantized_linear, "int4"), 4.5 / 8),
    "bfloat16": (widened(torch.bfloat16, F.linear), 2),
    "on the left": (widened(torch.int8, lambda x, weight: weight @ x.T), 1),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", NARROW_WEIGHTS)
@torch.no_grad()
def test_few_rows_read_narrow_weights_where_they_lie(name, rows, launches):
    make, size = NARROW_WEIGHTS[name]
    function = make(416, 40)
    compiled = check(function, torch.randn(rows, 416), dynamic=True)
    compare(function, compiled, torch.randn(50, 416))
    sizes = launches()
    pycompile.compile(make(1024, 2048), freezing=True)(torch.randn(rows, 1024))
    assert size <= max(sizes) / 2**21 <= sum(sizes) / 2**21 < size + 0.05
    assert_compiled()


def cubins(listed_kernels, tmp_path, *architectures):
    (tmp_path / "kernels").write_text("\n".join(listed_kernels) + "\n")
    command = [sys.executable, Path(__file__).parents[2] / "cubins.py", tmp_path / "kernels", *architectures]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


@torch.no_grad()
def test_products_with_int4_weights_spill_nothing(launches, listed_kernels, tmp_path):
    launches()
    for rows in (1, 8):
        pycompile.compile(quantized_linear("int4", 2048, 512), dynamic=False)(torch.randn(rows, 2048))
    assert {cubin["spilled"] for cubin in cubins(listed_kernels, tmp_path, "90")} == {0}


def test_common_kernels_load_16_bytes_at_a_time_and_spill_nothing(launches, listed_kernels, tmp_path):
    launches()
    for dtype in (torch.float32, torch.bfloat16):
        for width in (1024, 32768):
            x, weight = (leaf(*shape, dtype=dtype) for shape in ((2**22 // width, width), (width,)))
            for function in (
                lambda x, w: F.gelu(x + w) + x,
                lambda x, w: (x + w).softmax(-1),
                lambda x, w: F.layer_norm(x, w.shape, w, w),
            ):
                gradients(pycompile.compile(function, dynamic=False)(x, weight), [x])
    with torch.no_grad():
        pycompile.compile(lambda xs: [rotated(x) for x in xs])([torch.randn(rows, 128) for rows in (999, 1024, 4096)])
        pycompile.compile(lambda x: x.relu() * 2, dynamic=True)(torch.randn(4096, 512))
    for kernel in cubins(listed_kernels, tmp_path, "80", "90"):
        assert kernel["spilled"] == 0
        assert kernel["loads vectors"], kernel
    assert pycompile.stats().eager_frames == 0


@pytest.mark.parametrize("pitch", [9008, 9001])
def test_a_row_of_odd_length_loads_whole_vectors(pitch, listed_kernels, tmp_path):
    check(lambda x: x[:, :9001].softmax(1), torch.randn(3, pitch))
    [kernel] = cubins(listed_kernels, tmp_path, "90")
    assert kernel["loads vectors"]


def test_a_kernel_that_is_started_early_waits_before_it_touches_memory(listed_kernels, tmp_path):
    check(lambda x, y: x + y.sum(), torch.randn(64), torch.randn(()))
    older, *newer = [kernel["first access"] for kernel in cubins(listed_kernels, tmp_path, "89", "90", "120")]
    assert older == "ld.global" and newer == ["griddepcontrol.wait"] * 2


def test_an_index_is_checked_on_the_device(listed_kernels, tmp_path):
    check(lambda table, index: table[index] * 2, torch.randn(9, 16), torch.tensor([1, 8, -2]))
    assert any(kernel["asserts"] for kernel in cubins(listed_kernels, tmp_path, "80"))


def test_an_address_whose_terms_pass_32_bits_and_cancel(listed_kernels, tmp_path):
    def function(x):
        return x.transpose(0, 1).reshape(64, 512, 64).transpose(0, 1).reshape(-1) + 1

    check(function, torch.randn(64, 512, 64))
    assert cubins(listed_kernels, tmp_path, "90")  # the interpreter takes any literal, and the compiler does not
