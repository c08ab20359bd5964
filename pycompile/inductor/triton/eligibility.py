"""Whether a graph can be recorded as a CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from pycompile.graph import Graph, TensorMeta, leaves
from pycompile.graph.ir import is_custom_operator
from pycompile.graph.operators import Kind
from pycompile.recipes import storable
from pycompile.runtime.gpu.cuda_graphs import PlanFunction, Replayed, explain_refusal
from pycompile.symbolic.real import SymbolicFloat


def _obstacles(graph: Graph, gpus: Sequence[torch.device]) -> Iterator[str]:
    if len(gpus) > 1:
        yield "it uses several GPUs"
    for node in graph.nodes:
        what = f"{node.operator!r} at {node.origin}"
        devices = {meta.device.type for meta in leaves(node.meta) if isinstance(meta, TensorMeta)}
        operands = {x.meta.device.type for x in node.operands if isinstance(x.meta, TensorMeta)}
        if isinstance(node.target, torch._ops.OpOverload) and node.reveals_size:
            yield f"{what} has to wait for the GPU to learn a size"
        if is_custom_operator(node.target):
            yield f"{what} is a custom operator, which must run on every call"
        if any(isinstance(leaf, SymbolicFloat) for leaf in leaves((node.args, node.kwargs))):
            yield f"{what} takes a float that changes from call to call"
        # Attention's random seed is on the CPU, except during a recording. It is only ever handed on.
        is_handed_on = node.kind in (Kind.LAYOUT, Kind.GETITEM)
        if not is_handed_on and (devices == {"cpu"} or operands == {"cpu"}):
            yield f"{what} uses a tensor on the CPU"


@storable
def _replayed(run: PlanFunction, device: torch.device, name: str, consuming: bool, written: Sequence[int]) -> Replayed:
    return Replayed(run, device, name, consuming, written)


def recorded(
    run: PlanFunction, graph: Graph, gpus: Sequence[torch.device], consuming: bool, written: Sequence[int] = ()
) -> PlanFunction:
    """The graph's function, replayed from CUDA graphs unless something in the graph rules that out."""
    name = str(next((node.origin for node in graph.nodes if node.origin), "a graph"))
    for obstacle in _obstacles(graph, gpus):
        explain_refusal(name, obstacle)
        return run
    return _replayed(run, gpus[0], name, consuming, written)
