"""Loops and branches among torch calls. On stand-ins each is one call, and its backward another of the same kind.

A backward's body computes the forward's again from what it was given, and so is differentiable in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from pycompile.graph import TensorMeta, map_leaves, nodes_in
from pycompile.graph.assumptions import add_checks
from pycompile.graph.nested import Branch, Nested, Sizes, Tensors, While
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.tracing.bodies import Derivative, Probe, input_metas
from pycompile.tracing.standin import StandIn, meta_of
from pycompile.tracing.tracer import Tracer, node_of

Gradients = list[torch.Tensor | None]


def is_traced() -> bool:
    return isinstance(_get_current_dispatch_mode(), Tracer)


def record(op: Nested, args: Sequence[object], metas: Sequence[TensorMeta]) -> Tensors:
    """New stand-ins for the results of a call, which goes into the tracer's graph, if it has one."""
    with _pop_mode_temporarily() as tracer:
        assert isinstance(tracer, Tracer)
        tracer.had_effect = True
        results = tuple(map(StandIn, metas))
        if tracer.graph is not None:
            add_checks(tracer.graph)
            call = tracer.graph.add(op, map_leaves(node_of, args), None, tuple(metas))
            for result, node in zip(results, nodes_in(tracer.graph.unpack(call)), strict=True):
                result._node = node
    return results


def gradient_flags(tensors: Tensors) -> list[bool]:
    return [x.requires_grad and torch.is_grad_enabled() for x in tensors]


def dense_order(tensor: torch.Tensor) -> list[int]:
    meta = meta_of(tensor)
    return layouts.order_of(layouts.preserved(meta.shape, meta.strides))


class Context(Protocol):
    """The `ctx` that autograd hands to `Differentiated`."""

    differentiate: Callable[[Tensors, Gradients], Gradients]
    covers: Sequence[set[int]]
    saved_tensors: Tensors
    save_for_backward: Callable[..., None]
    mark_non_differentiable: Callable[..., None]
    set_materialize_grads: Callable[[bool], None]


class TracedCall(NamedTuple):
    """A call that autograd follows."""

    run: Callable[[], Tensors]
    flags: Sequence[bool]  # whether each result requires gradients
    saved: Callable[[Tensors], Tensors]  # given the results
    differentiate: Callable[[Tensors, Gradients], Gradients]  # given what was saved, and the results' gradients
    covers: Sequence[set[int]] = ()  # for each result of a loop: see `Probe.covered_by`


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: TracedCall, *operands: torch.Tensor) -> Tensors:
        results = call.run()
        ctx.differentiate, ctx.covers = call.differentiate, call.covers
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x, flag in zip(results, call.flags, strict=True) if not flag])
        ctx.save_for_backward(*call.saved(results))
        return results

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.differentiate(ctx.saved_tensors, list(grads))


class TracedWhile(While):
    """Nothing that it gives may require gradients, since its trips are not counted beforehand."""

    def __call__(self, goes_on: torch.Tensor, tensors: Tensors, sizes: Sizes) -> Tensors:
        if not is_traced():
            return super().__call__(goes_on, tensors, sizes)
        return record(self, (goes_on, tensors, sizes), input_metas(self, [*map(meta_of, tensors)])[: self.carried])


class TracedBranch(Branch):
    """As with `torch.cond` in eager, what only the other body uses gets a gradient of zeros."""

    def __call__(self, predicate: torch.Tensor, tensors: Tensors, sizes: Sizes) -> Tensors:
        if not is_traced():
            return self._with_all_gradients(super().__call__(predicate, tensors, sizes), tensors)
        metas = input_metas(self, [*map(meta_of, tensors)])
        probes = [Probe(body, metas, gradient_flags(tensors)) for body in self.bodies]
        results = [x._meta.like(x._meta.shape, order=o) for x, o in zip(probes[0].outputs, self.orders, strict=True)]

        def run() -> Tensors:
            return record(self, (predicate, tensors, sizes), results)

        def differentiate(saved: Tensors, grads: Gradients) -> Gradients:
            return self._backward(probes, saved[0], saved[1:], sizes, grads)

        flags = [any(gradient_flags(tensors)) and (x.dtype.is_floating_point or x.dtype.is_complex) for x in results]
        call = TracedCall(run, flags, lambda _: [predicate, *tensors], differentiate)
        return cast(Tensors, Differentiated.apply(call, *tensors)) if any(flags) else run()

    @staticmethod
    def _with_all_gradients(results: Tensors, operands: Tensors) -> Tensors:
        """The results, plus the empty sum of each operand that requires gradients."""
        for operand in (x for x, flag in zip(operands, gradient_flags(operands), strict=True) if flag):
            nothing = operand.reshape(-1)[:0].sum().real
            results = tuple(x - nothing.to(x) if x.is_floating_point() or x.is_complex() else x for x in results)
        return results

    def _backward(
        self, probes: Sequence[Probe], predicate: torch.Tensor, tensors: Tensors, sizes: Sizes, grads: Gradients
    ) -> Gradients:
        wanted = [at for at, x in enumerate(probes[0].inputs) if x.requires_grad]
        present = {at: grad for at, grad in enumerate(grads) if grad is not None}
        operands = [*tensors, *present.values()]
        bodies = []
        for body, probe in zip(self.bodies, probes, strict=True):
            derivative = Derivative()
            inputs = derivative.inputs([meta_of(x)._replace(offset=0) for x in operands])
            numbers = derivative.inputs([x.meta for x in body.inputs[len(tensors) :]])
            replay = derivative.replay(body, [*inputs[: len(tensors)], *numbers], wanted, {})
            given = zip(present, inputs[len(tensors) :], strict=True)
            seeds = [(replay.outputs[at], seed) for at, seed in given if probe.outputs[at].requires_grad]
            found = derivative.gradients(seeds, [replay.inputs[at] for at in wanted])
            derivative.graph.outputs = [
                x or derivative.add(torch.zeros_like, inputs[at]) for at, x in zip(wanted, found, strict=True)
            ]
            bodies.append(derivative.graph)
        op = TracedBranch(bodies=bodies, orders=[dense_order(tensors[at]) for at in wanted], is_needed=False)
        results = dict(zip(wanted, op(predicate, operands, sizes), strict=True))
        return [results.get(at) for at in range(len(tensors))]
