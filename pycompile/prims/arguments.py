"""Typed access to a primitive's node, for passes that match patterns. `Node.operand` gives a tensor argument."""

from __future__ import annotations

from typing import cast

from pycompile.graph import Node, leaves
from pycompile.prims.core import Prim
from pycompile.symbolic.expr import Size


def prim_of(node: Node) -> Prim:
    """The primitive that the node is known to call."""
    assert isinstance(node.target, Prim), f"expected a primitive, not {node.target}"
    return node.target


def integer_at(node: Node, position: int) -> int:
    """A positional argument that is known to be a plain integer, such as a dimension."""
    argument = node.args[position]
    assert isinstance(argument, int), f"expected an integer, not {argument}"
    return argument


def integers_at(node: Node, position: int) -> list[int]:
    """A positional argument that is known to list plain integers, such as a permutation."""
    return cast("list[int]", list(leaves(node.args[position])))


def sizes_at(node: Node, position: int) -> list[Size]:
    """A positional argument that is known to list sizes, such as a shape or strides."""
    return cast("list[Size]", list(leaves(node.args[position])))
