"""Random products of integers times scales, in any types, groups, layouts and spellings, against float64."""

import random

import torch
from helpers import assert_compiled

import pycompile

SIZES = [1, 2, 3, 4, 5, 7, 16, 19, 67, 130]


def operand(choose, name, rows, k):
    """An expression for a [rows, k] matrix of the dtype `t`, and its tensors by name."""
    kind = choose(["float", "int8", "int8", "nibbles"])
    if kind == "float":
        return f"{name}.to(t)", {name: torch.randn(rows, k)}
    spare = choose([0, 0, 1, 6])
    if kind == "nibbles":
        stored = torch.randint(0, 256, (rows, k // 2 + spare), dtype=torch.uint8)[:, spare:]
        text = f"torch.stack(({name} & 15, {name} >> 4), -1).flatten(-2)"
        text = choose([f"({text}.to(t) - 8)", f"({text}.to(torch.int8) - 8)", f"{text}.int()"])
    else:
        stored, text = torch.randint(-128, 128, (rows, k + spare), dtype=torch.int8)[:, spare:], name
    tensors = {name: choose([stored, stored, stored.T.contiguous().T])}

    group = choose([size for size in (k, k, 16, 32, 64, 96, 128) if k % size == 0])
    shape = choose([rows, rows, 1]), k // group
    scales = torch.randn(shape).to(choose([torch.float32, torch.bfloat16, torch.float16]))
    tensors[f"{name}_scales"] = choose([scales, scales.T.contiguous().T])
    text = f"{text}.to(t).unflatten(1, (-1, {group}))"
    if choose([False, False, True]):
        tensors[f"{name}_points"] = torch.randint(-9, 9, shape).to(choose([torch.int8, torch.float32, torch.int32]))
        text = f"({text} - {name}_points[..., None].to(t))"
    spellings = [
        f"({text} * {name}_scales.to(t)[..., None]).flatten(1)",
        f"({name}_scales.to(t).repeat_interleave({group}, 1) * {text}.flatten(1))",
        f"({text}.permute(2, 0, 1) * {name}_scales.to(t)).permute(1, 2, 0).reshape(-1, {k})",
    ]
    return choose(spellings), tensors


def test_program(program_seed):
    choose = random.Random(program_seed).choice
    m, n, k = choose(SIZES), choose([*SIZES, 200, 650]), choose([64, 192, 250, 384, 1152, 2050])
    (a, tensors), (b, others) = operand(choose, "a", m, k), operand(choose, "b", n, k)
    tensors |= others
    product = choose([f"{a} @ {b}.T", f"({b} @ {a}.T).T", f"({a}.expand(2, -1, -1) @ {b}.expand(2, -1, -1).mT)[1]"])
    source = f"lambda t, {', '.join(tensors)}: ({product}){choose(['', '.abs()', '.T.contiguous()', '.sum(0)'])}"
    function = eval(source, {"torch": torch})
    got = pycompile.compile(function, fullgraph=True, dynamic=choose([False, False, True]))(torch.float32, **tensors)
    want = function(torch.float64, **tensors)
    terms = eval(f"{a}.abs() @ {b}.abs().T", {"torch": torch, "t": torch.float64, **tensors})
    assert got.shape == want.shape and (got - want).abs().max() <= 2e-6 * terms.sum(0).max(), source
    assert_compiled()


def test_convolution(program_seed):
    choose = random.Random(program_seed).choice
    rank, channels, outputs = choose([1, 2, 2]), choose([3, 16, 33, 130]), choose([1, 7, 40, 130])
    is_transposed = choose([False, False, True])
    size, taps = ([choose(sizes) for _ in range(rank)] for sizes in ([5, 8, 19], [1, 2, 3]))
    options = {"stride": choose([1, 2]), "padding": choose([0, 1]), "dilation": choose([1, 1, 2])}
    margins, mode = [choose([0, 0, 1, 3]) for _ in range(2 * rank)], choose(["constant", "reflect", "replicate"])
    convolve = getattr(torch, f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d")

    def function(x, x_scales, weight, weight_scales):
        image, filters = torch.nn.functional.pad(x * x_scales, margins, mode), weight * weight_scales
        return convolve(image, filters.transpose(0, 1) if is_transposed else filters, **options)

    def integers(*shape):
        x = torch.randint(-128, 128, shape, dtype=torch.int8)
        return choose([x, x.movedim(1, -1).contiguous().movedim(-1, 1)])

    batch, ones = choose([1, 3]), [1] * rank
    image = integers(batch, channels, *size), torch.randn(choose([batch, 1]), 1, *choose([size, size, ones]))
    inputs = *image, integers(outputs, channels, *taps), torch.randn(choose([outputs, 1]), 1, *ones)
    got = pycompile.compile(function, fullgraph=True)(*inputs)
    want, terms = function(*[x.double() for x in inputs]), function(*[x.double().abs() for x in inputs])
    assert got.shape == want.shape and (got - want).abs().max() <= 2e-6 * terms.max()
    assert_compiled()
