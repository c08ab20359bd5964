"""Comparisons with eager that also fail when nothing was compiled."""

import copy
import os
import subprocess
import sys
import textwrap
import uuid

import pytest
import torch
from torch.utils._pytree import tree_leaves

import pycompile
from pycompile.runtime.cache import store

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TRITON_FALLBACKS = ("aten.cumsum.default", "aten.cumprod.default")  # only C++ has kernels for scans
measures_resident_memory = pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer keeps freed memory")


def significant_strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def assert_same(got, want, strides=True):
    if isinstance(want, torch.Tensor):
        tolerance = TOLERANCES.get(want.dtype, 1e-4 if want.is_complex() else 0)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert got.requires_grad == want.requires_grad
        assert not strides or significant_strides(got) == significant_strides(want)
        return
    assert type(got) is type(want), (got, want)
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), strides)
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), (got, want)
        for pair in zip(got, want, strict=False):
            assert_same(*pair, strides)
    else:
        assert got == want or (got != got and want != want), (got, want)


def assert_compiled(graphs=1, breaks=0, kernels=None, fallbacks=0, eager_frames=0):
    """None allows any number above zero for graphs and kernels, and any number at all otherwise."""
    stats = pycompile.stats()
    assert stats.eager_frames == eager_frames, stats
    assert stats.graphs == graphs if graphs is not None else stats.graphs > 0, stats
    assert breaks is None or stats.graph_breaks == breaks, stats
    if kernels and os.environ.get("PYCOMPILE_TARGET") == "triton":  # the counts are those of C++ kernels
        assert stats.kernels > 0, stats
    else:
        assert kernels is None or stats.kernels == kernels, stats
    assert fallbacks is None or sum(unexcused_fallbacks().values()) == fallbacks, stats


def unexcused_fallbacks():
    """Tests expect the fallbacks of the C++ target, also when they run under Triton."""
    excused = TRITON_FALLBACKS if os.environ.get("PYCOMPILE_TARGET") == "triton" or torch.cuda.is_initialized() else ()
    return {name: count for name, count in pycompile.stats().fallbacks.items() if name not in excused}


def fresh_copy(value):
    """Unlike `deepcopy`, it keeps gaps and offsets, and takes tensors that have a history."""
    if not isinstance(value, torch.Tensor):
        return type(value)(map(fresh_copy, value)) if type(value) in (list, tuple) else copy.deepcopy(value)
    return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)


def gradients(outputs, inputs):
    roots = [x for x in tree_leaves(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not roots or not leaves:
        return None
    seeds = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in roots]
    return torch.autograd.grad(roots, leaves, seeds, allow_unused=True)


def compare(function, compiled, *inputs):
    """Results, their strides, the inputs afterwards, and gradients."""
    observed = []
    for run in (compiled, function):
        arguments = fresh_copy(inputs)
        result = run(*arguments)
        parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        observed.append((result, arguments, gradients(result, [arguments, parameters])))
    (*got, got_gradients), (*want, wanted_gradients) = observed
    assert_same(got, want)
    assert_same(got_gradients, wanted_gradients, strides=False)


def forget_stored_variants():
    """Kernels stay in the cache. The `clean_slate` fixture undoes it."""
    store.source_digest = uuid.uuid4().hex.__str__


def check(function, *inputs, graphs=1, breaks=0, kernels=None, fallbacks=0, stored=True, **options):
    """Twice: traced, and then as it comes back from the cache."""
    forget_stored_variants()
    is_warm = (
        stored
        and options.keys().isdisjoint({"backend", "verify"})
        and not {"PYCOMPILE_TARGET", "PYCOMPILE_LOG"} & {*os.environ}
    )
    for _ in range(1 + is_warm):
        pycompile.reset()
        compiled = pycompile.compile(function, **options)
        compare(function, compiled, *inputs)
        assert_compiled(graphs, breaks, kernels, fallbacks)
    assert not is_warm or pycompile.stats().traces == 0
    return compiled


def check_story(story, graphs=None, breaks=0, fallbacks=0, eager_frames=0, **options):
    """Runs `story(compile)` with and without the compiler. All that it returns must agree."""
    torch.manual_seed(0)
    want = story(lambda function, **_: function)
    torch.manual_seed(0)
    assert_same(story(lambda function, **more: pycompile.compile(function, **options, **more)), want, strides=False)
    assert_compiled(graphs, breaks, None, fallbacks, eager_frames)


def run_python(*arguments, status=0, cwd=None, **environment):
    """What a new process prints."""
    command = [sys.executable, *[textwrap.dedent(str(argument)) for argument in arguments]]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)


def exit_if_broken(device):
    """Ends this process, for its parent to replace, if CUDA or its generator no longer works."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        os._exit(1)


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
