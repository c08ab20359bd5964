import ctypes
import os

import pytest
import torch
import torch.nn.functional as F
from gpu.models import encoder_layer
from gpu.stories import IS_MOCK, assert_value, check, expecting_replays
from helpers import assert_compiled
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile

pytestmark = pytest.mark.usefixtures("cuda_only")


def test_factories_on_a_device_without_an_index_at_changing_sizes(device):
    def story(run):
        function = run.compile(lambda x: x + torch.arange(len(x), device="cuda") * torch.ones(len(x), device="cuda"))
        return [function(run.randn(size)) for size in (5, 6, 7, 16, 50_000)]

    check(story, device, graphs=2, fallbacks=0)


def test_random_numbers_on_a_device_without_an_index_are_replayed(device):
    function = pycompile.compile(lambda x: x + torch.rand(len(x), device="cuda"), mode="reduce-overhead")
    with expecting_replays(3, device):
        draws = [function(torch.zeros(4096, device=device)) for _ in range(4)]
    assert_value((draws[-1].mean() - 0.5).abs() < 0.05 and not torch.equal(draws[-1], draws[-2]))
    assert_compiled(fallbacks=None)


def test_copies_between_the_host_and_the_device(device):
    def story(run):
        return run.compile(lambda x, y: ((x + 1).cuda() * y).sum(0).cpu() / 2)(run.randn(9, 33).cpu(), run.randn(33))

    check(story, device)


def attention(q):
    return F.scaled_dot_product_attention(q, q, q)


def under(make_context):
    def function(q):
        with make_context():
            return attention(q)

    return function


INSIDE = {
    "autocast": under(lambda: torch.autocast("cuda", torch.bfloat16)),
    "sdpa_kernel": under(lambda: sdpa_kernel(SDPBackend.MATH)),
    "device": under(lambda: torch.cuda.device(0)),
    "current_device": lambda q: q + torch.cuda.current_device(),
    "get_device_capability": lambda q: q + torch.cuda.get_device_capability()[0],
    "is_current_stream_capturing": lambda q: q + torch.cuda.is_current_stream_capturing(),
    "flash_sdp_enabled": lambda q: q + torch.backends.cuda.flash_sdp_enabled(),
}


@pytest.mark.parametrize("name", INSIDE)
def test_cudas_contexts_and_queries_inside_compiled_code(name, device):
    check(lambda run: run.compile(INSIDE[name], fullgraph=True)(run.randn(2, 4, 64, 64)), device)


def test_the_choice_of_attention_kernels_is_guarded(device):
    def story(run):
        function, q = run.compile(attention), run.randn(2, 4, 64, 64)
        first = function(q)
        with sdpa_kernel(SDPBackend.MATH):
            return first, function(q)

    check(story, device, torch.float16, graphs=2)


def test_a_warm_start_draws_what_a_cold_one_did(device):
    q, results, offsets = torch.randn(2, 4, 64, 64, device=device, dtype=torch.float16), [], []
    for _ in range(2):
        pycompile.reset()
        torch.manual_seed(1)
        results.append(pycompile.compile(lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5))(q))
        offsets.append(torch.cuda.default_generators[0].get_offset())
        assert_compiled(fallbacks=None)
    assert pycompile.stats().traces == 0 and offsets[0] == offsets[1]
    assert_value(torch.equal(*results))


def operations_on_the_default_stream():
    """Only the mock counts them. On a GPU, a kernel on the wrong stream reads its input too early."""
    return ctypes.CDLL(os.environ["MOCK_CUDA"]).mock_operations(None) if IS_MOCK else 0


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_two_streams_at_once(mode, device):
    def story(run):
        model = run.compile(run.place(encoder_layer()).requires_grad_(False))
        streams, inputs, results = [torch.cuda.Stream() for _ in range(2)], [run.randn(4, 33, 64) for _ in range(8)], []
        model(inputs[0])
        torch.cuda.synchronize()
        before = operations_on_the_default_stream()
        for turn, x in enumerate(inputs):
            with torch.cuda.stream(streams[turn % 2]):
                torch.cuda._sleep(20_000_000)  # cycles
                results.append(model(x * 2))
        assert operations_on_the_default_stream() == before
        torch.cuda.synchronize()
        return results

    check(story, device, replays=6 * (mode == "reduce-overhead"), mode=mode)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_device_that_is_not_the_current_one(mode):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def story(run):
        model, results = run.compile(run.place(encoder_layer())), []
        for _ in range(3):
            output = model(x := run.leaf(4, 33, 64))
            results.append((output, run.gradients([output], [x]), torch.cuda.current_device()))
        return results

    check(story, torch.device("cuda", 1), replays=4 * (mode == "reduce-overhead"), mode=mode)
