"""Whether a graph draws random numbers, and the generators that it draws them from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from pycompile.graph.ir import Graph, Node, TensorMeta, leaves


def devices_of(graph: Graph) -> set[torch.device]:
    """The devices of the tensors in a graph and in its subgraphs."""
    metas = leaves([node.meta for node in (*graph.inputs, *graph.nodes)])
    inner = map(devices_of, {subgraph for node in graph.nodes for subgraph in node.subgraphs.values()})
    return {meta.device for meta in metas if isinstance(meta, TensorMeta)}.union(*inner)


def gpus_of(graph: Graph) -> list[torch.device]:
    return sorted((device for device in devices_of(graph) if device.type == "cuda"), key=str)


def is_random(node: Node) -> bool:
    """Whether the node is an ATen call, loop or branch that draws numbers. Attention and RNNs draw only for dropout."""
    op = node.operator.overload
    if op is None or torch.Tag.nondeterministic_seeded not in op.tags:
        return node.operator.draws
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    rates = [given.get(name, 0) for name in ("dropout_p", "dropout") if name in names]
    return not rates or bool(rates[0] != 0)


def draw_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


class RandomState:
    """A snapshot of the CPU's generator and of these GPUs'. A GPU's is left out while a CUDA graph is recorded."""

    def __init__(self, gpus: Sequence[torch.device]) -> None:
        gpus = () if gpus and torch.cuda.is_current_stream_capturing() else gpus
        self.host = torch.get_rng_state()
        self.gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        for gpu, state in self.gpus.items():
            torch.cuda.set_rng_state(state, gpu)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Has a block draw from this state, and leaves the generators as they are now."""
        now = RandomState(list(self.gpus))
        self.restore()
        try:
            yield
        finally:
            now.restore()


@contextlib.contextmanager
def preserve_rng_state(graph: Graph) -> Iterator[None]:
    """Restores, on exit, the state of the generators that the graph may draw from."""
    before = RandomState(gpus_of(graph))
    try:
        yield
    finally:
        before.restore()
