"""Recognises the tanh form of GELU, however a program spells it, by expanding it as a polynomial."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

import torch

from pycompile.graph import Node
from pycompile.inductor.ir.usage import Usage
from pycompile.prims import ops
from pycompile.prims.decompositions.activations import GELU_CUBIC, GELU_SLOPE

Polynomial = dict[tuple[int, int], float]  # the coefficient for each power of x, and of the tanh

TANH_ARGUMENT: Polynomial = {(1, 0): GELU_SLOPE, (3, 0): GELU_SLOPE * GELU_CUBIC}
GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
MAX_NODES = 60
MAX_TERMS = 2


class _Mismatch(Exception):
    pass


def _is_close(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[powers], b[powers], rel_tol=1e-6) for powers in a)


class _Expansion:
    """The polynomials of some nodes, in the sum with a bias that they are all computed from."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtypes = dtype, torch.float32
        self.x: Node | None = None
        self.found: dict[Node, Polynomial] = {}
        self.visits = 0

    def of(self, node: Node) -> Polynomial:
        if node not in self.found:
            self.visits += 1
            if self.visits > MAX_NODES or node.tensor.dtype not in self.dtypes:
                raise _Mismatch
            self.found[node] = self._expanded(node)
        return self.found[node]

    def _expanded(self, node: Node) -> Polynomial:
        if node.target is ops.full and isinstance(value := node.args[1], (int, float)):
            return {(0, 0): value}
        if node.target in (ops.convert, ops.reshape):
            return self.of(node.operand(0))
        if node.target is ops.tanh and _is_close(self.of(node.operand(0)), TANH_ARGUMENT):
            return {(0, 1): 1}
        if node.target is ops.add and self.x is None and any(x.target is ops.expand for x in node.operands):
            self.x = node
            return {(1, 0): 1}
        if node.target not in (ops.add, ops.mul):
            raise _Mismatch
        left, right = (self.of(operand).items() for operand in node.operands)
        products = (((i + k, j + m), a * b) for ((i, j), a), ((k, m), b) in itertools.product(left, right))
        result: Polynomial = defaultdict(float)
        for powers, coefficient in products if node.target is ops.mul else (*left, *right):
            result[powers] += coefficient
        if len(result) > MAX_TERMS:
            raise _Mismatch
        return result


def argument_of_gelu(usage: Usage, node: Node) -> Node | None:
    """The sum with a bias whose GELU the node is, apart from roundings, if nothing else uses it or what is between."""
    expansion = _Expansion(node.tensor.dtype)
    try:
        is_gelu = _is_close(expansion.of(node), GELU)
    except _Mismatch:
        return None
    between = [x for x, terms in expansion.found.items() if x is not node and terms.keys() != {(0, 0)}]
    is_private = all(x not in usage.outputs and expansion.found.keys() >= {*usage.users[x]} for x in between)
    return expansion.x if is_gelu and is_private else None
