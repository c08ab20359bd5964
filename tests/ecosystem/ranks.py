"""What each rank of `test_distributed.py` runs. It prints the name of each scenario that has passed."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pycompile
from pycompile.errors import CompileWarning


def network():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(6)])


def train(model, steps=3):
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]


def parallel(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.5)


def data_parallel(wrap):
    """The profile must show a part of the backward that starts after the first all-reduce."""
    model = wrap(network())
    torch.testing.assert_close(train(model), train(parallel(network())), rtol=1e-3, atol=1e-5)
    events = []
    model(torch.randn(8, 256)).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.randn(8, 256)).sum().backward()
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        events += [word for word in ("pycompile backward", "c10d::allreduce_") if event.name.startswith(word)]
    assert "pycompile backward" in events[events.index("c10d::allreduce_") :], events


def ddp_outside():
    data_parallel(lambda model: parallel(pycompile.compile(model)))


def ddp_inside():
    data_parallel(lambda model: pycompile.compile(parallel(model)))
    ddp_in_a_whole_step()


def ddp_in_a_whole_step():
    """The backward must be left to eager, whose hooks average the gradients."""

    def gradients(compile):
        model = parallel(network()[:1])
        step = compile(lambda x: model(x).square().mean().backward())
        torch.manual_seed(1 + dist.get_rank())
        for _ in range(3):
            step(torch.randn(8, 256))
        return [p.grad for p in model.parameters()]

    torch.testing.assert_close(gradients(pycompile.compile), gradients(lambda step: step), rtol=1e-3, atol=1e-5)


def sharded(compile, compiles_first):
    mesh, model = init_device_mesh("cpu", (2,)), network()
    for position, block in enumerate(model):
        model[position] = (
            fully_shard(compile(block), mesh=mesh) if compiles_first else compile(fully_shard(block, mesh=mesh))
        )
    return fully_shard(model, mesh=mesh)


def fsdp_around_blocks():
    want = train(sharded(lambda block: block, True))
    torch.testing.assert_close(train(sharded(pycompile.compile, True)), want, rtol=1e-3, atol=1e-5)


def fsdp_inside_blocks():
    want = train(sharded(lambda block: block, False))
    torch.testing.assert_close(train(sharded(pycompile.compile, False)), want, rtol=1e-3, atol=1e-5)


def collectives_keep_their_order():
    def exchange(x, extra):
        first, second = x.sum().reshape(1), x.amax().reshape(1) * extra
        dist.all_reduce(first)
        unused, late = collectives.all_reduce(second * 3, "sum", dist.group.WORLD), second + first
        late = collectives.all_reduce(late, "max", dist.group.WORLD)
        collectives.wait_tensor(unused)
        return first + 1, late * 2

    compiled = pycompile.compile(exchange, dynamic=False)
    for step in range(4):  # the ranks recompile at different steps
        x = torch.arange(2.0 + (step + dist.get_rank()) // 2)
        torch.testing.assert_close(compiled(x, 2), exchange(x, 2))


if __name__ == "__main__":
    warnings.simplefilter("error", CompileWarning)
    dist.init_process_group("gloo")
    for scenario in (ddp_outside, ddp_inside, fsdp_around_blocks, fsdp_inside_blocks, collectives_keep_their_order):
        pycompile.reset()
        scenario()
        assert pycompile.stats().graphs and pycompile.stats().kernels and not pycompile.stats().eager_frames
        print(f"passed {scenario.__name__} on rank {dist.get_rank()}.", flush=True)
    dist.destroy_process_group()
