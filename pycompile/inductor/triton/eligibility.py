"""Whether a graph can be recorded as a CUDA graph."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch

from pycompile.graph import Graph, Node, TensorMeta, leaves
from pycompile.graph.convention import GraphFunction
from pycompile.graph.ir import is_custom_operator
from pycompile.graph.nested import Branch, While, all_nodes
from pycompile.graph.operators import Kind
from pycompile.recipes import storable
from pycompile.runtime.gpu.cuda_graphs import Replayed, ReplayedBackward, explain_refusal
from pycompile.symbolic.real import SymbolicFloat

# The ATen calls that read a status or a value on the host, by their names. One that is missing fails to be recorded.
WAITING = re.compile(
    r"_?linalg_(check_errors|eig|eigh|eigvals|svd|pinv|lstsq|matrix_exp|ldl_solve)|cholesky(_inverse|_solve)?"
    r"|histc|_ctc_loss.*|_cudnn_ctc_loss"
)


def _waits(node: Node) -> bool:
    op = node.operator.overload
    return bool(WAITING.fullmatch(op.overloadpacket.__name__)) if op else isinstance(node.target, (Branch, While))


def _obstacles(graph: Graph, gpus: Sequence[torch.device]) -> Iterator[str]:
    if len(gpus) > 1:
        yield "it uses several GPUs"
    for node in all_nodes(graph):
        what = f"{node.operator!r} at {node.origin}"
        devices = {meta.device.type for meta in leaves(node.meta) if isinstance(meta, TensorMeta)}
        operands = {x.meta.device.type for x in node.operands if isinstance(x.meta, TensorMeta)}
        if isinstance(node.target, torch._ops.OpOverload) and node.reveals_size:
            yield f"{what} has to wait for the GPU to learn a size"
        if _waits(node):
            yield f"{what} waits for the GPU"
        if is_custom_operator(node.target):
            yield f"{what} is a custom operator, which must run on every call"
        if any(isinstance(leaf, SymbolicFloat) for leaf in leaves((node.args, node.kwargs))):
            yield f"{what} takes a float that changes from call to call"
        # Attention's random seed is on the CPU, except during a recording. It is only ever handed on.
        is_handed_on = node.kind in (Kind.LAYOUT, Kind.GETITEM)
        if not is_handed_on and (devices == {"cpu"} or operands == {"cpu"}):
            yield f"{what} uses a tensor on the CPU"


@storable
def _replayed(
    run: GraphFunction,
    device: torch.device,
    name: str,
    written: Sequence[int],
    host_outputs: Sequence[int],
    steps: int,
) -> Replayed:
    return Replayed(run, device, name, written, host_outputs, steps)


@storable
def _replayed_backward(run: GraphFunction, device: torch.device, name: str) -> ReplayedBackward:
    return ReplayedBackward(run, device, name)


def _is_on_host(output: object, gpu: torch.device) -> bool:
    return isinstance(output, Node) and isinstance(output.meta, TensorMeta) and output.meta.device != gpu


def recorded(
    run: GraphFunction, graph: Graph, gpus: Sequence[torch.device], consuming: bool, written: Sequence[int], steps: int
) -> GraphFunction:
    """The graph's function, replayed from CUDA graphs unless something in the graph rules that out."""
    name = str(next((node.origin for node in graph.nodes if node.origin), "a graph"))
    if consuming:
        name = f"the backward of {name}"
    for obstacle in _obstacles(graph, gpus):
        explain_refusal(name, obstacle)
        return run
    if consuming:
        return _replayed_backward(run, gpus[0], name)
    host_outputs = [position for position, x in enumerate(graph.outputs) if _is_on_host(x, gpus[0])]
    return _replayed(run, gpus[0], name, written, host_outputs, steps)
