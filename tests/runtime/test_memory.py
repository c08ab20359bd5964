"""Memory goes back when a call no longer needs it, with no help from the garbage collector."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, leaf, measures_resident_memory
from torch import nn

import pycompile


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


@measures_resident_memory
@pytest.mark.parametrize("later", ["the same code", "code with no arena"])
def test_the_arena_is_kept_while_it_is_needed_and_then_shrinks(later):
    def attend(x):
        return (x @ x.t()).tanh() @ x

    compiled, small, large = pycompile.compile(attend, dynamic=True), torch.randn(100, 8), torch.randn(7000, 8)
    other = compiled if later == "the same code" else pycompile.compile(lambda x: x + 1)
    compiled(small), other(small)
    for _ in range(3):
        compiled(large)
        peak = resident_megabytes()
        for _ in range(50):
            other(small)
        assert resident_megabytes() > peak - 50
    for _ in range(100):
        other(small)
    assert resident_megabytes() < peak - 150
    assert_same(compiled(small), attend(small))
    assert_compiled(graphs=1 + (other is not compiled))


def with_a_break(x):
    y = x.sin()
    for _ in range(2):
        pycompile.graph_break()
        y = y * x
    return y


def with_a_write_and_a_view(x):
    x.detach()[0].mul_(1)
    return x[1:].t(), x * 2


def with_a_handled_failure(x):
    try:
        return x[torch.full((1,), 99)] + 1
    except IndexError:
        return x * 2


LINEAR = nn.Linear(64, 64)
PROGRAMS = {
    "a call with named tensors": lambda x: torch.searchsorted(x[0].detach(), x.detach(), sorter=x[0].argsort()) * x,
    "a call with a list": lambda x: torch.block_diag(x.cfloat(), x.cfloat()).abs(),
    "a size from data": lambda x: x[x > 0].sum(),
    "a module with dropout": lambda x: F.dropout(LINEAR(x)),
    "an output that feeds another": lambda x: (y := x.sin(), y.cos()),
    "control flow": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "a break": with_a_break,
    "a write and a view": with_a_write_and_a_view,
    "a handled failure": with_a_handled_failure,
}


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_call_leaves_no_garbage_cycles(name, has_gradients):
    def call():
        results = compiled(leaf(64, 64))
        result = results[-1] if isinstance(results, tuple) else results
        if has_gradients:
            result.sum().backward()

    compiled = pycompile.compile(PROGRAMS[name], freezing=True)
    with torch.set_grad_enabled(has_gradients):
        call(), call()
        gc.collect()
        gc.freeze()  # which also makes the next collection quick
        try:
            gc.set_debug(gc.DEBUG_SAVEALL)
            call()
            gc.collect()
            garbage = [type(item) for item in gc.garbage]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.unfreeze()
    assert not garbage
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
