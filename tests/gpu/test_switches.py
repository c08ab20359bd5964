"""The current GPU and the kernels of attention, chosen around compiled code and inside it."""

import pytest
import torch
import torch.nn.functional as F
from gpu.stories import check
from helpers import assert_compiled
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile

pytestmark = pytest.mark.usefixtures("cuda_only")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def on_the_current_gpu(x):
    return torch.arange(3, device="cuda"), torch.zeros(3).cuda(), x.to("cuda") + 1, torch.tensor(2.0, device="cuda")


@needs_two
def test_the_current_gpu_is_guarded(device):
    def story(run):
        function, x, results = run.compile(on_the_current_gpu), run.randn(3), []
        for index in (0, 1, 0):
            with torch.cuda.device(index):
                results.append(function(x))
        return results

    check(story, device, graphs=2)


@needs_two
@pytest.mark.parametrize("backend", ["inductor", "eager"])
@pytest.mark.parametrize("manager", [torch.cuda.device, torch.accelerator.device_index])
def test_another_gpu_is_chosen_for_a_block(manager, backend, device):
    def function(x):
        with manager(1):
            inside = on_the_current_gpu(x), torch.cuda.current_device(), torch.accelerator.current_device_index()
        return inside, on_the_current_gpu(x), torch.cuda.current_device()

    def story(run):
        return run.compile(function, fullgraph=True)(run.randn(3)), torch.cuda.current_device()

    check(story, device, backend=backend)


@needs_two
def test_a_change_of_the_gpu_outlasts_the_graph_and_holds_across_a_break(device):
    def function(x):
        with torch.cuda.device("cuda:1"):
            before = x + 1
            seen = pycompile.disable(torch.cuda.current_device)()
            after = torch.ones(3, device="cuda")
        torch.cuda.set_device(1)
        return before, seen, after

    def story(run):
        with torch.cuda.device(0):
            return run.compile(function)(run.randn(3)), torch.cuda.current_device()

    check(story, device, graphs=2, breaks=None)


QUESTIONS = {
    "name": lambda x: torch.cuda.get_device_name(x.device),
    "processors": lambda x: torch.cuda.get_device_properties("cuda").multi_processor_count,
    "bfloat16": lambda x: torch.cuda.is_bf16_supported(including_emulation=False),
    "initialized": lambda x: torch.cuda.is_initialized(),
    "tf32": lambda x: (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32),
    "cudnn": lambda x: (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
    "flash": lambda x: torch.backends.cuda.is_flash_attention_available(),
    "accelerator": lambda x: (torch.accelerator.current_accelerator(), torch.accelerator.is_available()),
    "cudnn's version": lambda x: torch.backends.cudnn.version(),
    "device_of": lambda x: torch.cuda.device_of(x).idx,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_is_answered_without_a_break_also_after_a_warm_start(name, device):
    x, question = torch.ones(3, device=device), QUESTIONS[name]
    for _ in range(2):
        pycompile.reset()
        assert pycompile.compile(lambda x: (x + 1, question(x)), fullgraph=True)(x)[1] == question(x)
        assert_compiled()
    assert pycompile.stats().traces == 0


def test_whether_a_stream_is_capturing_is_guarded(device):
    function = pycompile.compile(
        lambda x: (x + 1, 1 if torch.cuda.is_current_stream_capturing() else 0), fullgraph=True
    )
    x = torch.ones(3, device=device)
    assert not function(x)[1]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert function(x)[1]
    assert_compiled(graphs=2)


def test_deprecated_contexts_warn_and_are_captured(device):
    def function(q):
        with torch.cuda.amp.autocast(), torch.backends.cuda.sdp_kernel(enable_flash=False):
            return F.scaled_dot_product_attention(q, q, q).to(torch.get_autocast_gpu_dtype())

    q = torch.randn(2, 4, 64, 64, device=device)
    with pytest.warns(FutureWarning, match="deprecated") as caught:
        assert pycompile.compile(function, fullgraph=True)(q).dtype == torch.float16
    assert {warning.filename for warning in caught if warning.category is FutureWarning} == {__file__}
    assert_compiled()


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad @ b.T, a.T @ grad


class WideSquare(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_custom_functions_with_their_own_autocast(device):
    def story(run):
        a, b = run.leaf(16, 32), run.leaf(32, 8)
        with run.autocast():
            output = run.compile(lambda a, b: WideSquare.apply(Product.apply(a, b)), fullgraph=True)(a, b)
        return output, run.gradients([output], [a, b])

    check(story, device, autocast=torch.bfloat16)


def test_the_priority_of_attentions_kernels_is_guarded(device):
    def story(run):
        function, q, results = (
            run.compile(lambda q: F.scaled_dot_product_attention(q, q, q)),
            run.randn(2, 4, 64, 64),
            [],
        )
        kernels = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        for order in (kernels, kernels[::-1], kernels):
            with sdpa_kernel(order, set_priority=True):
                results.append(function(q))
        return results

    check(story, device, torch.float16, graphs=2)


def test_a_block_on_another_stream_is_a_break_and_runs_there(device):
    side = torch.cuda.Stream()

    def function(x):
        y = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = y * 2
            is_on_side = torch.cuda.current_stream() == side
        torch.cuda.current_stream().wait_stream(side)
        return z + 1, is_on_side

    check(lambda run: run.compile(function)(run.randn(9)), device, graphs=3, breaks=None)
