"""What each rank of the test of tensor parallelism runs. It prints the name of each scenario that has passed."""

import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import pycompile
from pycompile.diagnostics import log
from pycompile.errors import CompileWarning

COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def whole(x):
    return (x.full_tensor(), str(x.placements)) if isinstance(x, DTensor) else (x, "plain")


def train(model, loss_of, steps):
    """The losses, and then the weights and gradients with their placements."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model, torch.randint(64, (2, 8), generator=generator)))
        losses[-1].backward()
        optimizer.step()
    tensors, placements = zip(*[whole(x) for p in model.parameters() for x in (p, p.grad)], strict=True)
    return (losses, tensors), placements


def compare(build, loss_of, steps=5):
    want, wanted_placements = train(build(lambda model, **options: model), loss_of, steps)
    model = build(pycompile.compile)
    got, placements = train(model, loss_of, steps)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)
    assert placements == wanted_placements
    return model


def llama(mesh):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    for layer in model.model.layers:
        plan = {name: ColwiseParallel() for name in COLUMNS} | {name: RowwiseParallel() for name in ROWS}
        parallelize_module(layer, mesh, plan)
    return model


def language_loss(model, ids):
    return model(ids, labels=ids).loss


def llama_in_one_graph():
    mesh = init_device_mesh("cpu", (2,))
    compare(lambda compile: compile(llama(mesh), fullgraph=True), language_loss)
    assert pycompile.stats().graphs == 1


def llama_with_fsdp():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))

    def build(compile):
        model = llama(mesh["tensor"])
        for at, layer in enumerate(model.model.layers):
            layer.forward = compile(layer.forward, fullgraph=True)
            model.model.layers[at] = fully_shard(layer, mesh=mesh["data"])
        return fully_shard(model, mesh=mesh["data"])

    compare(build, language_loss, steps=2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 16)
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)
        self.head = nn.Linear(16, 64)

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(x + self.down(F.gelu(self.up(self.norm(x)))))


def sequence_parallel():
    mesh = init_device_mesh("cpu", (2,))

    def build(compile):
        torch.manual_seed(0)
        plan = {
            "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        return compile(parallelize_module(Block(), mesh, plan), fullgraph=True)

    def loss_of(model, ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    model = compare(build, loss_of, steps=2)
    ids = torch.arange(16).view(2, 8)
    cold = loss_of(model, ids)
    dist.barrier()
    pycompile.reset()
    torch.testing.assert_close(loss_of(model, ids), cold)
    assert pycompile.stats().traces == 0  # though both ranks have stored variants in one cache


def dtensors_in_and_out():
    mesh = init_device_mesh("cpu", (2,))

    def function(x, weight):
        y = (x @ weight).redistribute(placements=[Shard(0)])
        return y.sin(), x.sum(1)

    compiled = pycompile.compile(function, fullgraph=True)
    for rows, placement in [(4, Shard(1)), (4, Replicate()), (37, Shard(1))]:
        seen = []
        for run in (function, compiled):
            torch.manual_seed(0)
            x = distribute_tensor(torch.randn(rows, 6), mesh, [placement]).requires_grad_()
            weight = distribute_tensor(torch.randn(6, 3), mesh, [Shard(0)]).requires_grad_()
            results = run(x, weight)
            sum(result.full_tensor().square().sum() for result in results).backward()
            seen.append(([whole(y)[0] for y in (*results, x.grad, weight.grad)], [whole(y)[1] for y in results]))
        torch.testing.assert_close(seen[1][0], seen[0][0])
        assert seen[1][1] == seen[0][1]


def collectives_start_early_and_end_late():
    mesh = init_device_mesh("cpu", (2,))

    def function(x, y):
        first = y.sort().values
        gathered = DTensor.from_local(x, mesh, [Shard(0)]).full_tensor()
        second = y.inverse()
        return gathered * 2 + second, first

    x, y = torch.randn(2, 4), torch.randn(4, 4)
    plans = []
    with log.listening(lambda event: plans.append(event.text) if event.stage == "plan" else None):
        torch.testing.assert_close(pycompile.compile(function, fullgraph=True)(x, y), function(x, y))
    places = [plans[0].find(name) for name in ("all_gather", "sort", "linalg_inv", "wait_tensor")]
    assert -1 not in places and places == sorted(places), plans[0]


SCENARIOS = (
    dtensors_in_and_out,
    collectives_start_early_and_end_late,
    sequence_parallel,
    llama_in_one_graph,
    llama_with_fsdp,
)

if __name__ == "__main__":
    warnings.simplefilter("error", CompileWarning)
    dist.init_process_group("gloo")
    for scenario in SCENARIOS:
        if scenario.__name__ in sys.argv[1:] or not sys.argv[1:]:
            pycompile.reset()
            scenario()
            assert pycompile.stats().graphs and pycompile.stats().kernels and not pycompile.stats().eager_frames
            print(f"passed {scenario.__name__} on rank {dist.get_rank()}.", flush=True)
    dist.destroy_process_group()
