import pytest
import torch
import torch.nn.functional as F
from gpu.stories import IS_MOCK, assert_value, check, with_strides
from helpers import assert_compiled, run_python

import pycompile

FUNCTIONS = {
    "pointwise": lambda x, w: (F.gelu(x + w) * 0.5 + x.tanh(), (x.t() + 1).contiguous(), (x > w) | (x < -1)),
    "softmax and norms": lambda x, w: ((x + w).softmax(-1), F.layer_norm(x, w.shape, w, w)),
    # torch's gradient of `var` makes a symbolic length a constant.
    "reductions": lambda x, w: (x.mean(0), x.square().mean(), x.amax(1), x.detach().var(1), (x > 2).any(1)),
    "movement": lambda x, w: (torch.cat([x, x * w]), F.pad(x, (2, 1)), x[(w.detach()[:9] > 0).long()]),
}
SHAPES = [(70, 129), (16, 20_000)]  # rows that stay in registers, and rows that are looped over


@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)], ids=str
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels(name, dtype, dynamic, device):
    def story(run):
        function, results = run.compile(FUNCTIONS[name]), []
        for rows, columns in SHAPES:
            inputs = run.leaf(rows, columns), run.leaf(columns)
            outputs = function(*inputs)
            results.append((with_strides(*outputs), run.gradients(outputs, inputs)))
        return results

    check(story, device, dtype, graphs=1 if dynamic else len(SHAPES), fallbacks=0, dynamic=dynamic)


@pytest.mark.parametrize("function", [F.hardsigmoid, F.hardswish])
def test_a_sixth_is_as_precise_as_eagers(function, device):
    x = torch.linspace(-4, 4, 50, dtype=torch.float64, device=device, requires_grad=True)
    results = [run(x) for run in (pycompile.compile(lambda x: function(x)), function)]
    ours, eager = (torch.cat([y, *torch.autograd.grad(y.sum(), x)]) for y in results)
    assert_value(torch.allclose(ours, eager, rtol=1e-12, atol=1e-12))
    assert_compiled()


def test_a_backward_may_learn_a_size_from_data(device):
    def story(run):
        inputs = run.leaf(5, 6), run.leaf()
        filled = run.compile(lambda x, value, index: x.index_fill(1, index, value))
        result = filled(*inputs, torch.tensor([0, 2, 2], device=device))
        return result, run.gradients([result], inputs)

    check(story, device, torch.float32, graphs=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rms_norm_over_a_symbolic_shape(dtype, device):
    def norms(x, w):
        return F.rms_norm(x, w.shape, w), torch.rms_norm(x, normalized_shape=[x.size(1)])

    def story(run):
        function, results = run.compile(norms), []
        for rows in (70, 3000):
            inputs = run.leaf(rows, 129), run.leaf(129)
            outputs = function(*inputs)
            results.append((outputs, run.gradients(outputs, inputs)))
        return results

    check(story, device, dtype, fallbacks=0, dynamic=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4099, 768), torch.bfloat16), ((9000, 4096), torch.float32), ((300, 50_257), torch.bfloat16)],
    ids=["bands", "wide bands", "rotated rows"],
)
def test_large_rows_and_columns(shape, dtype, device):
    def function(x, w):
        return F.layer_norm(x + w, w.shape, w, w), x.log_softmax(1), x.var(0)

    def story(run):
        inputs = run.leaf(*shape), run.leaf(shape[1])
        outputs = run.compile(function)(*inputs)
        return outputs, run.gradients(outputs, inputs)

    check(story, device, dtype, fallbacks=0)


def test_unaligned_inputs(device):
    def story(run):
        function, x = run.compile(lambda x: (x * 2).sin().cumsum(0)), run.randn(1025)
        return function(x[:-1]), function(x[1:])

    check(story, device)


SCALARS = {
    "an input": lambda x, scalar: x * scalar,
    "computed": lambda x, scalar: x / torch.sqrt(torch.tensor(64.0)) + torch.ones(3).sum(),
    "assigned": lambda x, scalar: (y := x * 2, y.__setitem__((slice(None), 0), 1.0))[0],
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_on_the_cpu_costs_no_wait(name, device):
    def story(run):
        function, x = run.compile(SCALARS[name]), run.randn(8, 32)
        first = function(x, torch.tensor(2.0))
        with run.without_waits():
            return first, function(x, torch.tensor(3.0))

    check(story, device)


def test_a_float16_product_is_scaled_before_it_is_rounded(device):
    def story(run):
        x = run.randn(2, 16, 64) + 40  # the unscaled product is beyond float16's range
        return run.compile(lambda x, bias: torch.baddbmm(bias, x, x.mT, alpha=0.125))(x, run.randn(2, 16, 16))

    check(story, device, torch.float16)


def test_empty_intermediates(device):
    def story(run):
        x = run.leaf(5, 4)
        outputs = run.compile(lambda x: (torch.cdist(x[:0] * 2, x), F.pad(x * 2, (-2, -2)), x.sin()))(x)
        return outputs, run.gradients(outputs, [x])

    check(story, device)


def test_norms_of_channels_last_images_have_eagers_strides(device):
    def story(run):
        x, weight = run.randn(4, 8, 5, 5).to(memory_format=torch.channels_last), run.randn(8)
        function = run.compile(lambda x: (F.group_norm(x, 2, weight), F.batch_norm(x, weight, weight.exp())))
        outputs = function(x)
        return with_strides(*outputs)

    check(story, device)


@pytest.mark.usefixtures("cuda_only")
def test_deterministic_mode_is_obeyed_once_it_is_set(device, request):
    function = pycompile.compile(lambda x, index: x.new_zeros(4, 64).index_add(0, index, x.exp()))
    x, index = torch.randn(50_000, 64, device=device), torch.randint(4, (50_000,), device=device)
    function(x, index)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    first = function(x, index)
    assert_value(all(torch.equal(function(x, index), first) for _ in range(5)))
    assert_compiled(graphs=2, fallbacks=None)


def test_an_assertion_that_holds(device):
    def function(x):
        torch._assert_async(x.isfinite().all())
        return x + 1

    check(lambda run: run.compile(function)(run.randn(100)), device)


@pytest.mark.skipif(IS_MOCK, reason="the kernel itself raises it")
def test_a_bad_index_is_an_error(device):
    script = f"""
        import torch, pycompile
        pick = pycompile.compile(lambda x, index: x[index] + 1, fullgraph=True)
        x = torch.ones(3, device="{device}")
        print(pick(x, torch.tensor([0, 2]).to(x.device)).sum().item(), pycompile.stats().graphs, flush=True)
        print(pick(x, torch.tensor([0, 3]).to(x.device)).sum().item())
    """
    first, _, rest = run_python("-c", script, status=1).partition("\n")
    assert first == "4.0 1" and "out of" in rest, rest


@pytest.mark.usefixtures("cuda_only")
def test_a_users_triton_kernel_joins_the_graph(device):
    import triton
    import triton.language as tl

    @triton.jit
    def add_into(target, source, size, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(target + at, tl.load(target + at, at < size) + tl.load(source + at, at < size), at < size)

    def function(x):
        y = x.sin()
        add_into[(triton.cdiv(len(x), 128),)](y, x, len(x), block=128)
        return y * 2

    check(lambda run: run.compile(function)(run.randn(1000)), device)
