"""Calls of the library's attention, whose arguments go by name since each operator has its own order."""

from __future__ import annotations

from typing import cast

from torch._ops import OpOverload

from pycompile.graph import Graph, Node, leaves
from pycompile.graph.ir import Argument
from pycompile.records import NamedTuple
from pycompile.tracing.schemas import argument_names, aten, named_arguments, with_defaults


def _passes(*names: str) -> frozenset[object]:
    return frozenset(
        getattr(aten, f"_scaled_dot_product_{name}{suffix}").default for name in names for suffix in ("", "_backward")
    )


TAKE_GROUPED_HEADS = _passes("flash_attention", "cudnn_attention")
OPERATORS = TAKE_GROUPED_HEADS | _passes("efficient_attention", "flash_attention_for_cpu")


class AttentionCall(NamedTuple):
    """A forward or a backward."""

    node: Node

    @property
    def op(self) -> OpOverload:
        return cast(OpOverload, self.node.target)

    @property
    def is_backward(self) -> bool:
        return argument_names(self.op)[0] != "query"

    @property
    def is_causal(self) -> bool:
        return bool(self.argument("is_causal"))

    @property
    def mask_name(self) -> str:
        return "attn_mask" if "attn_mask" in argument_names(self.op) else "attn_bias"

    @property
    def mask(self) -> Node | None:
        mask = self.argument(self.mask_name)
        return mask if isinstance(mask, Node) else None

    @property
    def differentiates_mask(self) -> bool:
        *_, is_wanted = leaves(self.argument("grad_input_mask"))
        return bool(is_wanted)

    def argument(self, name: str) -> Argument:
        """None if the operator has none of that name, or the call leaves it out."""
        return named_arguments(self.op, self.node.args, self.node.kwargs).get(name)

    def operand(self, name: str) -> Node:
        return self.node.operand(argument_names(self.op).index(name))

    def assign(self, name: str, value: Argument) -> None:
        args = list(with_defaults(self.op, self.node.args))
        if (position := argument_names(self.op).index(name)) < len(args):
            args[position] = value
            self.node.args = tuple(args)
        else:
            self.node.kwargs = self.node.kwargs | {name: value}


def calls_in(graph: Graph) -> list[AttentionCall]:
    return [AttentionCall(node) for node in graph.nodes if node.target in OPERATORS]
