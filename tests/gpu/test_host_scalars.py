"""Tensors on the CPU that meet tensors on a GPU."""

import pytest
import torch
from gpu.stories import check

pytestmark = pytest.mark.usefixtures("cuda_only")


def assigned(x, value):
    y = x * 2
    y[:, 0] = value
    y[1, 1:].fill_(value)
    y[x > 1] = value
    return y


CONSTANTS = {
    "computed": lambda x: x / torch.sqrt(torch.tensor(64.0)) + torch.tensor(8.0).to(x.dtype).neg(),
    "assigned": lambda x: assigned(x, 1.0),
    "at indices": lambda x: x.index_put((torch.tensor([0, 2]),), torch.tensor(1.5, dtype=x.dtype)),
    "moved": lambda x: x[:3, :3] * torch.tensor([1.0, 2.0, 3.0]).sqrt().to(x.device),
}
SCALARS = {
    "arithmetic": lambda x, s: (s * x).maximum(s - 2) + s.exp(),
    "assigned": assigned,
    "moved": lambda x, s: torch.stack([x.sum(), s.to(x.device), s[None].cuda()[0]]),
    "only its shape": lambda x, s: x + torch.zeros_like(s, device=x.device) + s.new_ones(9, device=x.device),
    "masked": lambda x, s: torch.where(s > 1, x.masked_fill(x > 0, s), s),
    "an index": lambda x, s: x[s.long().view(1)] + x.index_fill(0, x.new_zeros(1, dtype=torch.long), s),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_is_folded_and_so_can_be_replayed(name, device):
    def story(run):
        function = run.compile(CONSTANTS[name])
        results = [function(run.randn(rows, 9)) for rows in (5, 6)]
        x = run.randn(300, 9)
        results += [function(x) for _ in range(3)]
        with run.without_waits():
            return results, function(x)

    check(story, device, graphs=2, fallbacks=0, replays=2, mode="reduce-overhead")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_that_changes_costs_no_wait_and_is_never_stale(name, mode, device, monkeypatch):
    def story(run):
        function, x, scalar = run.compile(SCALARS[name]), run.randn(5, 9), torch.tensor(0.5)
        results = [function(x, scalar)]
        with run.without_waits():
            return results + [function(x, scalar.add_(1)) for _ in range(3)]

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", pytest.fail, raising=False)
    check(story, device, fallbacks=0, mode=mode)


def test_a_backward_gets_the_scalar_of_its_own_forward(device):
    def story(run):
        function, x = run.compile(lambda x, s: (x * (s + 1).sqrt()).sin()), run.leaf(5, 9)
        outputs = [function(x, torch.tensor(value)) for value in (1.0, 2.0)]
        return [run.gradients([output], [x]) for output in outputs]

    check(story, device, fallbacks=0)


def test_other_mixtures_of_devices_are_eagers_errors(device):
    def story(run):
        x, index = run.randn(5, 9), torch.tensor([0, 2])
        for function in (lambda: x.index_put((index,), x.new_ones(9, device="cpu")), lambda: x.cpu()[index.cuda()]):
            with pytest.raises(RuntimeError, match="device"):
                run.compile(function)()

    check(story, device, graphs=2)


def test_a_value_that_the_dtype_cannot_hold_is_eagers_error(device):
    def story(run):
        function, x = run.compile(lambda x, s: x.clone().fill_(s)), torch.zeros(3, dtype=torch.int8, device=device)
        with pytest.raises(RuntimeError, match="overflow"):
            function(x, torch.tensor(300))
        return function(x, torch.tensor(100))

    check(story, device)
