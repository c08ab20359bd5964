import pytest
import torch
import torch.nn.functional as F
from gpu.stories import FLOORS, assert_value, check, expecting_replays, with_strides
from helpers import assert_compiled

import pycompile

attend = F.scaled_dot_product_attention
# Each takes queries, keys and values, and which keys are not padding.
KINDS = {
    "causal": lambda q, k, v, keep: attend(q, k, v, is_causal=True),
    "grouped queries": lambda q, k, v, keep: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    "boolean padding": lambda q, k, v, keep: attend(q, k, v, keep[:, None, None]),
    "additive padding": lambda q, k, v, keep: attend(q, k, v, torch.where(keep, 0.0, -1e4).to(q)[:, None, None]),
}
LENGTHS = [64, 77, 30, 515]  # CUDA's kernels want each row of a mask aligned, which most lengths do not give


def padding(length, device):
    return (torch.arange(length) < torch.tensor([[length], [length - 9]])).to(device)


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_attention_at_changing_lengths(kind, dtype, trains, device):
    def story(run):
        function, results = run.compile(KINDS[kind]), []
        for length in LENGTHS:
            inputs = [run.randn(2, 4, length, 64).requires_grad_(trains) for _ in range(3)]
            output = function(*inputs, padding(length, device))
            results.append((with_strides(output), run.gradients([output], inputs) if trains else None))
        return results

    check(story, device, dtype, graphs=None)
    assert pycompile.stats().graphs < len(LENGTHS)


def test_a_learned_bias(device):
    def story(run):
        q, bias = run.leaf(2, 4, 77, 64), run.leaf(4, 77, 77)
        with run.autocast():
            output = run.compile(lambda q, bias: attend(q, q, q, bias * 0.5))(q, bias)
        return output, run.gradients([output], [q, bias])

    check(story, device, autocast=torch.float16)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("dtype", "is_padded"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
def test_the_backward_drops_what_its_forward_dropped(dtype, is_padded, mode, device):
    """Attention is linear in the values, so `output . gradient` is `values . their gradient` under one mask."""
    function = pycompile.compile(lambda q, v, mask: attend(q, q.flip(2), v, mask, dropout_p=0.5), mode=mode)
    q, v = (torch.randn(2, 4, 64, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(2))
    mask = padding(64, device)[:, None, None] if is_padded else None
    with expecting_replays(4 if mode == "reduce-overhead" else 0, device):
        for _ in range(3):
            first, second = function(q, v, mask), function(q, v, mask)  # both wait for their backward
            assert_value(not torch.equal(first, second), "two calls drew one mask")
            for output in (first, second):
                [gradient] = torch.autograd.grad(output, v, output.detach())
                ratio = (gradient.double() * v).sum() / output.double().square().sum()
                assert_value((ratio - 1).abs() < 5 * FLOORS[dtype], f"the ratio is {ratio}")
        assert_compiled(fallbacks=None)


def test_a_learned_bias_at_changing_lengths(device):
    def story(run):
        function, results = run.compile(lambda q, bias: attend(q, q, q, bias * 0.5), dynamic=True), []
        for length in (77, 32, 515):
            inputs = run.leaf(2, 4, length, 64), run.leaf(4, length, length)
            results.append(run.gradients([function(*inputs)], inputs))
        return results

    check(story, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("cuda_only")
def test_tracing_dropout_leaves_the_generator_as_eager_does(dtype, device):
    def story(run):
        q = run.leaf(2, 4, 64, 64)
        run.compile(lambda q: attend(q, q, q, dropout_p=0.5))(q).sum().backward()
        states.append(torch.cuda.get_rng_state())

    states = []
    check(story, device, dtype, fallbacks=None)
    eager, _, compiled = states
    assert torch.equal(compiled, eager)
