"""Moves attention whose mask has been dropped to flash attention, where only that mask had kept it away."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import cast

import torch
from torch.nn.attention import SDPBackend

from pycompile.graph import Graph, Node, TensorMeta, map_nodes
from pycompile.graph.ir import Argument, Meta
from pycompile.inductor.attention.calls import AttentionCall
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at
from pycompile.prims.core import Value, building
from pycompile.symbolic.expr import hint
from pycompile.symbolic.scope import at_most, depends_on_data
from pycompile.tracing.schemas import aten
from pycompile.tracing.shapes import infer

EFFICIENT = aten._scaled_dot_product_efficient_attention.default
EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
FLASH = aten._scaled_dot_product_flash_attention.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default
PROJECTIONS = ("query", "key", "value")
SAVED = ("out", "logsumexp", "philox_seed", "philox_offset")  # the efficient forward's results, in its backward
RESULTS = (0, 1, 6, 7)  # where each is among those of flash attention
MAX_GRID_SIDE = 65535  # batches or heads, which flash attention lays along sides of its grid


def _would_be_flash(call: AttentionCall) -> bool:
    """As torch chooses under the frame's own switches. Dropout stays, since a replay in eager must draw the same."""
    if call.op is not EFFICIENT or call.argument("dropout_p") or call.node.provenance.is_switched:
        return False
    query, key, value = tensors = [call.operand(name).tensor for name in PROJECTIONS]
    is_fixed = all(isinstance(x.shape[3], int) for x in tensors)
    if not is_fixed or any(depends_on_data(x.numel) for x in tensors) or key.shape[:2] != query.shape[:2]:
        return False
    if call.is_causal and query.shape[2] != key.shape[2]:  # the two align the diagonal differently
        return False

    def example(meta: TensorMeta) -> torch.Tensor:
        trains = bool(call.argument("compute_log_sumexp"))
        return torch.empty(1, 1, 2, hint(meta.shape[3]), dtype=meta.dtype, device=meta.device, requires_grad=trains)

    with torch.enable_grad():
        choice = torch._fused_sdp_choice(example(query), example(key), example(value), is_causal=call.is_causal)
    return choice == SDPBackend.FLASH_ATTENTION.value and all(at_most(n, MAX_GRID_SIDE) for n in query.shape[:2])


def _retarget(node: Node, op: torch._ops.OpOverload, *args: Argument) -> None:
    node.target, node.args = op, args
    node.meta = infer(op, map_nodes(lambda x: x.meta, args), dict(node.kwargs))


def _is_for_backward(pick: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Whether only the backward reads a result. A program that calls the operator itself may also."""
    readers = [users[user] if user.target is ops.require_strides else [] for user in users[pick]]
    return all(some and all(x.target is EFFICIENT_BACKWARD for x in some) for some in readers)


def prefer_flash(graph: Graph, unmasked: Sequence[AttentionCall]) -> None:
    """`unmasked` are the calls that have lost their masks."""
    candidates = [call for call in unmasked if _would_be_flash(call)]
    users = graph.users() if candidates else {}
    backwards: set[Node] = set()
    for call in candidates:
        picks = users[call.node]
        notes = [pick for pick in picks if integer_at(pick, 1)]
        if all(_is_for_backward(pick, users) for pick in notes):
            backwards.update(x for pick in notes for pinned in users[pick] for x in users[pinned])
            _retarget(call.node, FLASH, *map(call.operand, PROJECTIONS), 0.0, call.is_causal)
            for pick in picks:
                position = RESULTS[integer_at(pick, 1)]
                pick.args, pick.meta = (call.node, position), cast(Sequence[Meta], call.node.meta)[position]
    if backwards:
        _move_backwards(graph, backwards)


def _move_backwards(graph: Graph, backwards: Container[Node]) -> None:
    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        for node in nodes:
            graph.provenance = node.provenance
            if node in backwards:
                call = AttentionCall(node)
                query, key, value = map(call.operand, PROJECTIONS)
                picks = [call.operand(name).operand(0) for name in SAVED]
                result, log_sums, *randomness = (ops.require_strides(Value(x), x.tensor.strides).node for x in picks)
                operands = node.args[0], query, key, value, result, log_sums
                lengths = None, None, query.tensor.shape[2], key.tensor.shape[2]
                _retarget(node, FLASH_BACKWARD, *operands, *lengths, 0.0, call.is_causal, *randomness)
            graph.nodes.append(node)
    graph.remove_dead_nodes()
