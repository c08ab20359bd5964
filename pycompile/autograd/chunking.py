"""Computes a linear layer and the cross-entropy of its logits a few rows at a time, so that they are never held whole.

Each chunk's gradients are taken while its logits are at hand, and the backward only scales them. That costs no more
arithmetic than eager does. On a GPU it does not pay.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from pycompile.autograd.forward import ForwardTrace
from pycompile.graph import Graph, Node, TensorMeta, map_nodes
from pycompile.graph.gradients import gradients
from pycompile.graph.ir import Argument
from pycompile.graph.operators import Kind, Operator
from pycompile.symbolic.expr import hint
from pycompile.symbolic.scope import same_shape

Tensor = torch.Tensor
MIN_LOGITS = 1 << 22  # elements
MIN_CHUNK_ROWS = 256
MAX_CHUNKS = 16
# What may stand between the two, if it has no other tensor and leaves the classes where they are.
ELEMENTWISE = frozenset("float to type contiguous tanh mul div true_divide __mul__ __rmul__ __truediv__".split())
RESHAPING = frozenset("view reshape flatten".split())


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _slices_rows(node: Node) -> bool:
    index = node.args[1] if _name(node) == "__getitem__" else None
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, (slice, int, type(...))) for part in parts):
        return False
    reaches_classes = ... in parts or len(parts) == node.operand(0).tensor.ndim
    return not reaches_classes or parts[-1] in (..., slice(None))


def _chain(loss: Node, users: dict[Node, list[Node]], outputs: Sequence[Argument]) -> list[Node] | None:
    """The calls from the linear layer to the logits that `loss` takes."""
    chain: list[Node] = []
    node = loss.operand(0)
    while node.target and len(users[node]) == 1 and node not in outputs and node.modes == loss.modes:
        chain.append(node)
        if node.target is F.linear:
            return chain[::-1] if not node.kwargs and node.operand(1).tensor.ndim == 2 else None
        is_unary = node.operands == list(node.args[:1]) and isinstance(node.meta, TensorMeta) and node.meta.ndim > 1
        if not is_unary or not (_name(node) in ELEMENTWISE | RESHAPING or _slices_rows(node)):
            return None
        if not same_shape(node.tensor.shape[-1:], node.operand(0).tensor.shape[-1:]):
            return None
        node = node.operand(0)
    return None


@dataclasses.dataclass(eq=False, repr=False)
class ChunkedLoss(Operator):
    """Takes the target, the linear layer's arguments, and then the other arguments of each call in `chain`."""

    name = "chunked_loss"
    kind = Kind.FUNCTION

    chain: Sequence[Node]
    chunks: int
    reduction: str
    options: dict[str, Any]

    def __call__(self, target: Tensor, linear: Sequence[Any], rest: Sequence[tuple[Any, Any]]) -> Tensor:
        hidden = linear[0]
        steps = []
        for node, (args, kwargs) in zip(self.chain, rest, strict=True):
            if _name(node) in ELEMENTWISE:
                steps.append(lambda x, node=node, args=args, kwargs=kwargs: node.target(x, *args, **kwargs))
            elif _name(node) in RESHAPING:
                hidden = hidden.reshape(*args, hidden.shape[-1])
            else:
                hidden = hidden[args[0]]

        def loss(rows: slice, *operands: Tensor) -> Tensor:
            logits = F.linear(*operands)
            for step in steps:
                logits = step(logits)
            return F.cross_entropy(logits, target[rows], reduction="sum", **self.options)

        counted = (target != self.options["ignore_index"]).sum() if self.reduction == "mean" else None
        wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, *linear[1:])]
        return _InChunks.apply(loss, self.chunks, counted, wanted, hidden, *linear[1:])


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        loss: Callable[..., Tensor],
        chunks: int,
        counted: Tensor | None,
        wanted: list[bool],
        hidden: Tensor,
        *shared: Tensor | None,
    ) -> Tensor:
        totals: list[Any] = [None] * len(shared)
        losses = []
        of_rows = []
        for chunk in range(chunks):
            rows = slice(hidden.shape[0] * chunk // chunks, hidden.shape[0] * (chunk + 1) // chunks)
            operands: list[Any] = [x if x is None else x.detach() for x in (hidden[rows], *shared)]
            with torch.enable_grad():
                leaves = [x.requires_grad_() for x, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
                part = loss(rows, *operands)
            with torch._C._DisableAutocast():
                found = iter(torch.autograd.grad(part, leaves) if leaves else ())
            first, *others = [next(found) if is_wanted else None for is_wanted in wanted]
            losses.append(part.detach())
            of_rows.append(first)
            totals = [new if old is None else old + new for old, new in zip(totals, others, strict=True)]
        ctx.save_for_backward(counted, torch.cat(of_rows) if wanted[0] else None, *totals)  # type: ignore[arg-type]
        total = torch.stack(losses).sum()
        return total if counted is None else total / counted

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counted, *gradients = ctx.saved_tensors
        scale = grad if counted is None else grad / counted.clamp(min=1)
        return None, None, None, None, *[x if x is None else x * scale for x in gradients]


def _replacement(
    loss: Node, chain: Sequence[Node], forward: ForwardTrace, position: dict[Node, int]
) -> tuple[ChunkedLoss, tuple[Argument, ...]] | None:
    """The target and arguments of a call that does it all, if that is possible and pays."""
    call = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    call.apply_defaults()
    given = call.arguments
    logits = chain[-1].tensor
    chunks = min(hint(logits.shape[0]) // MIN_CHUNK_ROWS, MAX_CHUNKS)
    is_plain = (
        all(given[name] is None for name in ("weight", "size_average", "reduce")) and given["reduction"] != "none"
    )
    pays = logits.device.type == "cpu" and chunks > 1 and hint(logits.numel) >= MIN_LOGITS
    if not (
        is_plain and pays and logits.ndim == 2 and given["target"].meta.ndim == 1 and loss.tensor.dtype.itemsize > 2
    ):
        return None
    writes = [write for x in chain[0].operands for write in forward.writes.get(forward.values[x]._memory, ())]
    options = {name: given[name] for name in ("ignore_index", "label_smoothing")}
    is_written_between = any(position[chain[0]] < position[write] < position[loss] for write in writes)
    if is_written_between or {*map(type, options.values())} - {int, float}:
        return None
    rest: list[Any] = [
        (x.tensor.shape[:-1], {}) if _name(x) in RESHAPING else (x.args[1:], x.kwargs) for x in chain[1:]
    ]
    return ChunkedLoss(chain[1:], chunks, given["reduction"], options), (given["target"], chain[0].args, rest)


def with_chunked_losses(graph: Graph, forward: ForwardTrace) -> Graph | None:
    """None if there is nothing to chunk. `forward` is the trace of `graph`."""
    losses = [node for node in graph.nodes if node.target is F.cross_entropy and node.args]
    # A chunk's gradients are constants to autograd, and have no derivatives.
    if not losses or any(node.target is gradients and node.args[4] for node in graph.nodes):
        return None
    users = graph.users()
    position = {node: at for at, node in enumerate(graph.nodes)}
    chains = {loss: chain for loss in losses if (chain := _chain(loss, users, graph.outputs))}
    calls = {loss: call for loss, chain in chains.items() if (call := _replacement(loss, chain, forward, position))}
    if not calls:
        return None
    result = Graph()
    dropped = {node for loss in calls for node in chains[loss]}
    new = {node: result.add_input(node.meta) for node in graph.inputs}
    for node in (node for node in graph.nodes if node not in dropped):
        source = (
            dataclasses.replace(node, target=calls[node][0], args=calls[node][1], kwargs={}) if node in calls else node
        )
        new[node] = result.add_like(source, new.__getitem__)
    result.outputs = map_nodes(new.__getitem__, graph.outputs)
    return result
