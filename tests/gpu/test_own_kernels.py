"""A user's own Triton kernels, really compiled and started. tests/ecosystem has more of them, in the interpreter."""

import pytest
import torch
from gpu.stories import assert_value, check, expecting_replays
from helpers import assert_compiled

import pycompile
from pycompile.graph.triton_launch import Launch

pytestmark = pytest.mark.usefixtures("cuda_only")
triton = pytest.importorskip("triton")
programs = pytest.importorskip("triton_programs")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_an_autotuned_kernel_in_a_custom_function_at_changing_sizes(mode, device):
    def story(run):
        function, results = run.compile(lambda a, b: programs.Product.apply(a.sin(), b).cos(), fullgraph=True), []
        for size in (70, 128, 128, 128, 128, 64_000):
            inputs = run.leaf(size), run.leaf(size)
            results.append((output := function(*inputs), run.gradients([output], inputs)))
        return results

    check(story, device, graphs=2, replays=2 * (mode == "reduce-overhead"), mode=mode)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_tokens_are_written_to_a_cache(mode, device):
    def story(run):
        function, cache = run.compile(programs.decode, fullgraph=True), run.randn(64, 32)
        return [function(cache, torch.tensor([at], device=device), run.randn(32)) for at in range(5)], cache

    check(story, device, replays=3 * (mode == "reduce-overhead"), mode=mode)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_cache_is_not_copied(mode, device):
    function = pycompile.compile(programs.decode, fullgraph=True, mode=mode)
    cache = torch.zeros(1 << 16, 1024, device=device)
    arguments = cache, torch.tensor([3], device=device), torch.ones(1024, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with expecting_replays(2 * (mode == "reduce-overhead"), device):
        for _ in range(4):
            function(*arguments)
    assert torch.cuda.max_memory_allocated() - before < cache.nbytes / 2
    assert_compiled()


def test_a_repeated_launch_is_the_one_that_triton_would_make(device, monkeypatch):
    scale, seen = programs.tuned(programs.scale), []

    def function(x, factor):
        out = torch.empty_like(x)
        scale[programs.blocks(len(x))](x, count=len(x), target=out, factor=factor)
        return out, programs.traced(x.view(2, -1))

    def noting(self, grid, stream, *parameters):
        numbers = [x.data_ptr() % 16 if torch.is_tensor(x) else x for x in parameters]
        seen.append((self.hash, (*grid, 1, 1)[:3], numbers))

    base = torch.ones(4097, device=device)
    calls = [(base[start:][:size], factor) for start in (0, 1) for size in (4096, 70) for factor in (0.5, 0.25)]
    compiled = pycompile.compile(function, dynamic=True, fullgraph=True)
    for arguments in calls * 2:  # which tunes, compiles, and fills what is remembered
        compiled(*arguments)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "launch_metadata", noting)
    wanted = [function(*arguments) for arguments in calls]
    eagers, seen[:] = seen[:], []
    monkeypatch.setattr(Launch, "_run", pytest.fail)
    got = [compiled(*arguments) for arguments in calls]
    assert seen == eagers and len(seen) == 2 * len(calls)
    assert_value(all(torch.equal(a, b) for pair in zip(got, wanted, strict=True) for a, b in zip(*pair, strict=True)))
    assert_compiled(graphs=2)


def test_a_kernel_fills_a_tensor_of_a_dtype_that_generated_code_lacks(device):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8")

    def function(x):
        out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        programs.scale[programs.blocks(len(x))](x, out, 0.5, len(x), BLOCK=64)
        return out

    check(
        lambda run: run.compile(function, fullgraph=True)(torch.ones(100, device=device)).float(), device, fallbacks=0
    )


def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(a)
    torch.library.wrap_triton(programs.add)[programs.blocks(a.numel())](a, b, out, a.numel(), BLOCK=16)
    return out


@pytest.mark.parametrize("is_operator", [False, True])
def test_a_kernel_that_is_wrapped_for_torch(is_operator, device):
    function = torch.library.triton_op("tests::add", add, mutates_args=()) if is_operator else add
    check(lambda run: run.compile(lambda a: function(a.sin(), a) + 1, fullgraph=True)(run.randn(100)), device)
