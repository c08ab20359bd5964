"""Kernels as users write them, and programs that start them."""

import torch
import triton
import triton.language as tl

SCALE = tl.constexpr(3)


@triton.jit
def add(a, b, out, count, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(a + at, inside) + tl.load(b + at, inside), inside)


@triton.jit
def scale(source, target, factor, count, BLOCK: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count).to(DTYPE) * factor
    tl.store(target + at, values.to(target.dtype.element_ty), at < count)


@triton.jit
def row_of(pointer, step):
    return pointer + tl.program_id(0) * step


@triton.jit
def put(pointer, values, mask):
    tl.store(pointer, values, mask)


@triton.jit
def triple_rows(source, target, source_step, target_step, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    put(row_of(target, target_step) + at, tl.load(row_of(source, source_step) + at, at < width) * SCALE, at < width)


@triton.jit
def trace(matrix, out, strides, count):
    result = 0.0
    for at in range(count):
        result += tl.load(matrix + at * (strides[0] + strides[1])).to(tl.float32)
    tl.store(out, result)


@triton.jit
def write_row(cache, position, row, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    tl.store(cache + tl.load(position) * WIDTH + at, tl.load(row + at))


@triton.jit
def total(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(target, tl.sum(tl.load(source + at, at < count, 0.0)))


@triton.jit
def multiply(a, b, out, count, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_EVEN:
        tl.store(out + at, tl.load(a + at) * tl.load(b + at))
    else:
        tl.store(out + at, tl.load(a + at, at < count) * tl.load(b + at, at < count), at < count)


def blocks(count):
    return lambda meta: (triton.cdiv(count, meta["BLOCK"]),)


def prefers_the_last():
    """A benchmark for `triton.autotune` that needs no GPU."""
    times = iter(range(10**6, 0, -1))
    return lambda run, quantiles: (run(), [next(times)] * 3)[1]


def tuned(kernel, sizes=(16, 64), **options):
    configs = [triton.Config({"BLOCK": size}, num_warps=warps) for size in sizes for warps in (1, 2)]
    return triton.autotune(configs, ["count"], do_bench=prefers_the_last(), **options)(kernel)


tuned_multiply = tuned(triton.heuristics({"IS_EVEN": lambda args: args["count"] % args["BLOCK"] == 0})(multiply))
guessed_add = triton.heuristics({"BLOCK": lambda args: min(triton.next_power_of_2(args["count"]), 64)})(add)
tuned_total = tuned(total, reset_to_zero=["target"])


def added(a, b):
    out = torch.empty_like(a)
    add[blocks(a.numel())](a.sin(), b, out, a.numel())
    return out + 1


def multiplied(a, b):
    out = torch.empty_like(a)
    tuned_multiply[blocks(a.numel())](a, b, out, a.numel())
    return out


def traced(x):
    out = x.new_empty(())
    trace[(1,)](x, out, x.stride(), min(x.shape))
    return out


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return multiplied(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return multiplied(grad.contiguous(), b), multiplied(grad.contiguous(), a)


def decode(cache, position, row):
    write_row[(1,)](cache, position, row * 2, WIDTH=cache.shape[1])
    return cache @ row
