import pytest
import torch
import torch.nn.functional as F
from gpu.models import encoder_layer, named_gradients
from gpu.stories import assert_value, check, expecting_replays
from helpers import assert_compiled

import pycompile


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_replayed_calls_keep_their_results(mode, device):
    @torch.no_grad()
    def story(run):
        model = run.place(encoder_layer())
        compiled, results = run.compile(model), []
        for _ in range(6):
            results.append(compiled(run.randn(4, 33, 64)))
            model.linear1.weight.data.mul_(-1.1)  # which no version counter sees
        return results

    check(story, device, replays=5, mode=mode)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_replayed_training_steps(autocast, device):
    def story(run):
        model = run.place(encoder_layer())
        compiled, optimizer, results = run.compile(model), torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(6):
            optimizer.zero_grad()
            with run.autocast():
                output = compiled(run.randn(4, 32, 64))
            F.mse_loss(output, run.randn(4, 32, 64)).backward()
            optimizer.step()
            results.append((output, named_gradients(model)))
        return results

    check(story, device, autocast=autocast, replays=8, mode="reduce-overhead")


def test_forwards_that_wait_for_their_backwards(device):
    def story(run):
        model = run.compile(run.place(encoder_layer()))
        inputs = [run.leaf(4, 33, 64) for _ in range(4)]
        outputs = [model(x) for x in inputs]
        return outputs, [run.gradients([y], [x]) for x, y in zip(inputs, outputs, strict=True)]

    check(story, device, replays=3, mode="reduce-overhead")


def test_a_replayed_forward_with_dropout_and_an_unrecorded_backward(device):
    attention = torch.nn.MultiheadAttention(64, 4, 0.1, batch_first=True, device=device)
    function = pycompile.compile(lambda x: attention(x, x, x, need_weights=False)[0], mode="reduce-overhead")
    a, b = torch.randn(2, 2, 32, 64, device=device)
    with expecting_replays(1, device):
        (function(a) * function(b)).sum().backward()
    assert_value(attention.in_proj_weight.grad.isfinite().all())
    assert_compiled(fallbacks=None)


def test_each_size_has_its_own_recording(device):
    def story(run):
        function, weight = run.compile(lambda x, w: F.gelu(x @ w).softmax(-1)), run.randn(64, 64)
        return [function(run.randn(rows, 64), weight) for _ in range(3) for rows in (5, 48, 3000)]

    check(story, device, replays=6, mode="reduce-overhead", dynamic=True)


def test_replayed_dropout_draws_anew_and_obeys_the_seed(device):
    function, ones = pycompile.compile(lambda x: F.dropout(x, 0.5), mode="reduce-overhead"), torch.ones(4096).to(device)

    def masks():
        torch.manual_seed(1)
        return torch.stack([function(ones) for _ in range(5)])

    with expecting_replays(9, device):
        first, second = masks(), masks()
    agreements = (first[1:] == first[:-1]).float().mean(1)
    assert_value(((agreements - 0.5).abs() < 0.05).all() & ((first.mean() - 1).abs() < 0.05))
    assert_value(torch.equal(first, second))
    assert_compiled(fallbacks=None)


def test_an_operator_that_waits_runs_unrecorded_and_leaves_the_generator_working(device):
    def story(run):
        function = run.compile(lambda x: torch.linalg.inv(x + 10 * torch.eye(8, device=x.device)) * 2)
        return [function(run.randn(4, 8, 8)) for _ in range(3)]

    check(story, device, mode="reduce-overhead")
    assert_value(torch.randn(1000, device=device).std() > 0.5)


@pytest.mark.usefixtures("cuda_only")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inside_the_users_own_graph(mode, device):
    def story(run):
        function, x = run.compile(lambda x: (x.sin() + 1).softmax(-1)), run.randn(8, 100)
        function(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = function(x)
        x.copy_(run.randn(8, 100))
        graph.replay()
        return output.clone()

    check(story, device, replays=1, mode=mode)
