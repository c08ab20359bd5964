"""A user's own Triton kernels, run by Triton's interpreter."""

import os
import sys

import pytest
import torch
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome, run_python
from torch.utils.checkpoint import checkpoint

import pycompile
from pycompile.errors import CompileError
from pycompile.graph.triton_launch import Launch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
import triton_programs as programs  # noqa: E402
from triton_programs import add, blocks, scale, triple_rows  # noqa: E402

BACKENDS = ["eager", "aot_eager", "prims", "inductor", lambda module, examples: module]


@pytest.fixture
def launches(monkeypatch):
    """Each launch from a graph, with the kernel's arguments."""
    seen, launch = [], Launch.__call__

    def noting(self, handle, grids, *arguments):
        seen.append((self, arguments))
        launch(self, handle, grids, *arguments)

    monkeypatch.setattr(Launch, "__call__", noting)
    return seen


def tripled(source, target):
    rows, width = source.shape
    triple_rows[(rows,)](source, target, source.stride(0), target.stride(0), width, triton.next_power_of_2(width))


def into_a_slice(x):
    wide = x.repeat(1, 3).cos()
    tripled(x, wide[:, 2 : 2 + x.shape[1]])
    return wide


def from_one_half_to_the_other(x):
    both = torch.cat([x, x.exp()], 1)
    tripled(*both.chunk(2, 1))
    return both * 2


def old_value_still_needed(x):
    y = x @ x.T
    before = y.sin()
    tripled(y, y)
    return before + y, y


def two_outputs_from_equal_zeros(x):
    a, b = torch.zeros_like(x), torch.zeros_like(x)
    tripled(x[:2], a[:2])
    tripled(x[2:], b[2:])
    tripled(a[:1], a[3:4])
    return a, b


def into_a_clone_of_an_input(x):
    y = x.clone()
    tripled(y, y)
    return y


def into_an_input(x):
    before = x + 1
    tripled(x, x)
    return before, x.clone(), x[1]


def into_an_input_twice(x):
    tripled(x[:1], x[1:2])
    tripled(x[1:2], x[2:3])
    return x.sum(0)


def from_an_expanded_row(x):
    out = torch.empty_like(x)
    tripled((x[0] * 2).expand_as(x), out)
    return out


def beyond_the_view_that_it_is_given(x):
    out = torch.empty_like(x)
    scale[blocks(x.numel())](x.tanh()[0], out[0], 2, x.numel(), BLOCK=16, DTYPE=tl.float64)
    return out


def accumulating(x):
    result = torch.zeros(())
    programs.tuned_total[blocks(x.numel())](x, result, x.numel())
    return result


def under_a_heuristic(x):
    out = torch.empty_like(x)
    programs.guessed_add[blocks(x.numel())](x, b=x * x, out=out, count=x.numel())
    return out


PROGRAMS = [
    into_a_slice,
    from_one_half_to_the_other,
    old_value_still_needed,
    two_outputs_from_equal_zeros,
    into_a_clone_of_an_input,
    into_an_input,
    into_an_input_twice,
    from_an_expanded_row,
    beyond_the_view_that_it_is_given,
    accumulating,
    under_a_heuristic,
    programs.traced,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_kernel_joins_the_graph_with_its_writes(program):
    check(program, torch.randn(4, 5), fullgraph=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_graph_serves_other_sizes(program):
    compiled = pycompile.compile(program, dynamic=True, fullgraph=True)
    for shape in ((9, 11), (30, 37)):
        compare(program, compiled, torch.randn(shape))
    assert_compiled()


@pytest.mark.parametrize("backend", BACKENDS[:3] + BACKENDS[4:])
@pytest.mark.parametrize("program", [into_a_slice, into_an_input, from_an_expanded_row])
def test_other_backends(program, backend):
    check(program, torch.randn(4, 5), backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_in_a_custom_function_with_an_autotuner(backend):
    check(lambda a, b: programs.Product.apply(a.sin(), b).cos(), leaf(70), leaf(70), backend=backend, fullgraph=True)


def test_in_a_checkpoint_the_kernel_runs_again(launches):
    def function(a, b):
        return checkpoint(lambda a, b: programs.Product.apply(a, b).sin(), a, b, use_reentrant=False)

    check(function, leaf(64), leaf(64), fullgraph=True, stored=False)
    assert len(launches) == 4


def test_autograd_does_not_see_a_write():
    def function(x):
        y = x.exp()
        tripled(y, y)
        return y * x

    check(function, leaf(4, 5), fullgraph=True)
    x = torch.randn(4, 5)
    pycompile.compile(into_an_input)(x)
    assert x._version == 0


def test_a_training_step_whose_kernel_writes_to_a_weight_and_a_buffer():
    def function(x, weight, state):
        tripled(state, state)
        tripled(weight[:1], weight[1:2])
        return (x * weight * state).sin()

    check(function, leaf(4, 5), leaf(4, 5), torch.randn(4, 5), fullgraph=True)


def test_in_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: programs.added(x, x), lambda x: x.cos(), (x,))

    compiled = pycompile.compile(function, fullgraph=True)
    x = torch.rand(20)
    assert_same([compiled(x), compiled(-x)], [programs.added(x, x), x.cos()])
    assert_compiled()


def test_a_new_process_traces_nothing(tmp_path):
    script = """
        import torch, pycompile, triton_programs as programs
        x = torch.ones(70, requires_grad=True)
        pycompile.compile(lambda x: programs.Product.apply(x * 3, x))(x).sum().backward()
        print(x.grad.unique().tolist(), pycompile.stats().graphs, pycompile.stats().traces)
    """
    path = os.pathsep.join(sys.path)
    runs = [run_python("-c", script, PYCOMPILE_CACHE_DIR=tmp_path, PYTHONPATH=path).strip() for _ in range(2)]
    assert runs == ["[6.0] 1 1", "[6.0] 1 0"]


def test_a_float_that_changes_is_an_input():
    def function(x, factor):
        out = torch.empty_like(x)
        scale[blocks(len(x))](x, out, factor, len(x), BLOCK=16)
        return out

    check_story(lambda compile: [compile(function)(torch.ones(20), f) for f in (0.5, 0.25, -3.0, 7.5)], graphs=2)


def test_nothing_is_copied_or_cleared_for_a_kernel(launches):
    def function(x):
        out = torch.empty_like(x)
        tripled(x, out)
        tripled(out, out)
        return out

    x = torch.randn(4, 5)
    result = pycompile.compile(function)(x)
    assert_same(result, x * 9)
    assert_compiled(kernels=0)
    addresses = [[tensor.data_ptr() for tensor in arguments[:2]] for _, arguments in launches]
    assert addresses == [[x.data_ptr(), result.data_ptr()], [result.data_ptr()] * 2]


def test_a_failure_after_a_write_to_an_input_does_not_repeat_it():
    def function(x, index):
        tripled(x, x)
        return x[index]

    def story(compile):
        x, compiled = torch.ones(4, 5), compile(function)
        return [(outcome(compiled, x, torch.tensor([index])), x.clone()) for index in (1, 9)]

    check_story(story, graphs=1)


def test_kernels_of_one_source_share_a_graph_and_each_runs():
    def make():
        @triton.jit
        def kernel(x):
            tl.store(x, tl.load(x) * 2)

        return kernel

    def function(kernel, x):
        kernel[(1,)](x)

    compiled, x = pycompile.compile(function), torch.ones(1)
    kernels = make(), make()
    ran = []
    for kernel in kernels:
        run = kernel.rewrite
        kernel.rewrite = lambda kernel=kernel, run=run: (ran.append(kernel), run())[1]
        compiled(kernel, x)
    assert ran == list(kernels) and x == 4
    assert_compiled()


@triton.jit
def _to_first(a, b):
    tl.store(a, tl.load(b) + 1)


@triton.jit
def _to_second(a, b):
    tl.store(b, tl.load(a) + 1)


HELPER = _to_first


@triton.jit
def _through_helper(a, b):
    HELPER(a, b)


def test_the_functions_that_a_kernel_calls_are_guarded(monkeypatch):
    def function(x):
        a, b = x * 2, x * 3
        _through_helper[(1,)](a, b)
        return a + 10 * b, x * 2, x * 3

    compiled = pycompile.compile(function, fullgraph=True)
    for helper in (_to_first, _to_second):
        monkeypatch.setitem(globals(), "HELPER", helper)
        compare(function, compiled, torch.ones(1))
    assert_compiled(graphs=2)


@triton.jit
def _by_keyword(a, b, c):
    _to_first(b=a, a=c)


@triton.jit
def _by_either(a, b, c):
    tl.store(tl.where(tl.load(a) > 0, b, c), 5.0)


@triton.jit
def _in_a_later_iteration(a, b, c):
    pointer = b
    for _ in range(2):
        tl.store(pointer, tl.load(a))
        pointer = c


@triton.jit
def _by_block_pointer(a, b, c):
    block = tl.make_block_ptr(b, (1,), (1,), (0,), (1,), (0,))
    tl.store(tl.advance(block, (0,)), tl.load(a + tl.arange(0, 1)).to(block.dtype.element_ty))


@triton.jit
def _with_a_name_used_twice(a, b, c):
    a = tl.exp(tl.load(a))
    tl.atomic_max(c + tl.load(b).to(tl.int32) * 0, tl.maximum(a, 0.0))


@pytest.mark.parametrize(
    "kernel, written",
    [
        (_by_keyword, (2,)),
        (_by_either, (1, 2)),
        (_in_a_later_iteration, (1, 2)),
        (_by_block_pointer, (1,)),
        (_with_a_name_used_twice, (2,)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_which_pointers_are_written(kernel, written, launches):
    def function(a, b, c):
        kernel[(1,)](a, b, c)

    check(function, torch.rand(1), torch.rand(1), torch.rand(1), fullgraph=True)
    assert {launch.written for launch, _ in launches} == {written}


@triton.jit
def _by_address(table, like):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 7.0)


@triton.jit
def _by_address_of_a_like_type(table, like):
    tl.store(tl.load(table).to(like.dtype), 7.0)


@pytest.mark.parametrize("kernel", [_by_address, _by_address_of_a_like_type], ids=lambda kernel: kernel.__name__)
def test_a_kernel_that_makes_pointers_is_a_break(kernel):
    x = torch.ones(1)
    table = torch.tensor([x.data_ptr()])

    def function(x):
        before = x + 1
        kernel[(1,)](table, before)
        return before + x

    with pytest.raises(CompileError, match="may make a pointer from a number"):
        pycompile.compile(function, fullgraph=True)(x)
    pycompile.reset()
    assert pycompile.compile(function)(x) == 9
    assert_compiled(graphs=2, breaks=1)


def test_a_hook_is_a_break():
    kernel = programs.tuned(programs.total, pre_hook=lambda arguments, reset_only=False: arguments["target"].zero_())

    def function(x):
        result = x.new_zeros(())
        kernel[blocks(len(x))](x, result, len(x))
        return result + 1

    check(function, torch.randn(40), graphs=2, breaks=None, stored=False)


def test_what_a_launch_returns_is_real():
    def function(x):
        out = torch.empty_like(x)
        return add[(1,)](x, x * 2, out, len(x)), out + 1

    check(function, torch.randn(9), graphs=2, breaks=None)
