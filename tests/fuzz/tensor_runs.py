"""Runs one call of a tensor program, forward and backward, and judges compiled code by eager and by float64."""

import contextlib
from typing import NamedTuple

import torch
from accuracy import assert_accurate
from fuzz.tensor_inputs import build_arguments
from fuzz.tensor_programs import float64_by_default
from helpers import significant_strides
from torch.utils.checkpoint import checkpoint

from pycompile.graph.modes import DispatchMode

BACKWARDS = ("together", "together", "in turn", "in turn", "twice", "create_graph")
# These subtract inside, so their errors go by the size of their input, and may have one sign throughout.
CANCELLING = (torch.ops.aten.gelu, torch.ops.aten.gelu_backward, torch.ops.aten.native_layer_norm)


class Usage(NamedTuple):
    """What the caller does with a program."""

    backward: str | None
    checkpoint: str | None  # around it: "reentrant" or "non-reentrant"


class Run:
    """One call. Making it runs the forward."""

    def __init__(self, function, program, call, usage, is_wide=False):
        self.usage, self.arguments, self.gradients = usage, build_arguments(program.inputs, call, is_wide), []
        self.has_reentrant_checkpoint = "use_reentrant=True" in program.source()
        self.dtypes = float64_by_default if is_wide else contextlib.nullcontext
        arguments = *self.arguments.tensors, *self.arguments.others.values()
        with self.dtypes():
            if usage.checkpoint:
                results = checkpoint(function, *arguments, use_reentrant=usage.checkpoint == "reentrant")
            else:
                results = function(*arguments)
        self.tensors = [*results, *self.arguments.tensors]
        self.roots = [x for x in self.tensors if x.requires_grad]

    def independent_roots(self):
        """The positions of those that share no node with a later one, so that their backward may free the graph."""
        nodes = [nodes_behind(root) for root in self.roots]
        return {n for n in range(len(nodes)) if all(nodes[n].isdisjoint(later) for later in nodes[n + 1 :])}

    def backward(self, independent_roots):
        roots, leaves = self.roots, self.arguments.leaves
        if not roots or not self.usage.backward:
            return self
        with self.dtypes():
            if self.usage.backward == "in turn":
                for position, root in enumerate(roots):
                    self._backpropagate([root], retain_graph=position not in independent_roots)
            elif self.usage.backward == "twice":
                self._backpropagate(roots, retain_graph=True)
                self._backpropagate(roots[::2])
            elif self.usage.backward == "create_graph":
                slopes = torch.autograd.grad(roots, leaves, tangents(roots), create_graph=True, allow_unused=True)
                self.gradients += slopes
                self._backpropagate([*roots[:1], *[x for x in slopes if x is not None and x.requires_grad]])
            else:
                self._backpropagate(roots)
        return self

    def _backpropagate(self, roots, retain_graph=False):
        torch.autograd.backward(roots, tangents(roots), retain_graph=retain_graph)
        for leaf in self.arguments.leaves:
            self.gradients.append(leaf.grad)
            leaf.grad = None

    def observed(self):
        return [*self.tensors, *self.gradients]


def tangents(roots):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 5, x.shape, generator=generator).to(x) / 2 for x in roots]


def nodes_behind(tensor):
    found, pending = set(), [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


class Jitter(DispatchMode):
    """In a run in float64, disturbs each result that `dtype` would have to round, by about as much."""

    def __init__(self, dtype):
        super().__init__()
        self.eps = torch.finfo(dtype).eps
        self.exact_in = torch.float32 if dtype == torch.float64 else dtype  # every result fits float64

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_fresh = not any(returned.alias_info for returned in func._schema.returns) and "empty" not in str(func)
        for x in result if isinstance(result, tuple) else [result]:
            if getattr(x, "is_meta", False):  # arithmetic on a zero tensor asks for its shape so
                continue
            if is_fresh and torch.is_tensor(x) and x.is_floating_point() and not torch.equal(x.to(self.exact_in), x):
                x.add_(torch.randn_like(x) * x.abs().max() * self.eps)
                if func.overloadpacket in CANCELLING:
                    x.add_((torch.randn(()) + torch.randn_like(x)) * args[0].abs().max() * self.eps)
        return result


def sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [addresses.index(address) for address in addresses]


def assert_same_structure(got, eager):
    for position, (a, b) in enumerate(zip(got.tensors, eager.tensors, strict=True)):
        ours, theirs = ((x.dtype, x.shape, significant_strides(x), x.requires_grad) for x in (a, b))
        assert ours == theirs, f"value {position} has {ours} in place of {theirs}"
    assert sharing(got.tensors) == sharing(eager.tensors), "other values share memory"


def assert_same_numbers(got, eager, exact, are_exact, jittered):
    """The first values are compared bit for bit where `are_exact` says so.

    Eager can be right by luck where terms cancel. So before a value is rejected, `jittered()` gives runs that show how
    far rounding can move it.
    """
    observed = zip(got.observed(), eager.observed(), exact.observed(), strict=True)
    for position, (a, b, c) in enumerate(observed):
        name = f"value {position}" if position < len(got.tensors) else f"gradient {position - len(got.tensors)}"
        if position < len(are_exact) and are_exact[position]:
            assert torch.equal(a, b), f"{name} is\n{a}\nin place of\n{b}"
            continue
        if a is None and b is not None and got.has_reentrant_checkpoint and not b.any():  # a documented difference
            continue
        assert (a is None) == (b is None), f"{name} is {a} in place of {b}"
        try:
            assert_accurate(a, b, c)
        except AssertionError as error:
            error.add_note(f"This is {name}.")
            # A second-order gradient adds terms of the replay to the compiled first-order one, which rounds otherwise.
            first_order = position - len(got.arguments.leaves)
            is_second_order = got.usage.backward == "create_graph" and first_order >= len(got.tensors)
            positions = [position, first_order] if is_second_order else [position]
            assert_accurate(a, b, c, noise=max(rounding_noise(at, exact, jittered()) for at in positions))


def rounding_noise(position, exact, jittered):
    value = exact.observed()[position]
    if value is None:
        return 0.0
    return max(float((run.observed()[position] - value).detach().abs().max()) for run in jittered)
