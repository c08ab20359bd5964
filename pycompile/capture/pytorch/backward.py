"""`backward()` and `autograd.grad`. torch's Python for them is interpreted, down to the call of the engine.

The graph gets one call that computes the gradients. Hooks are then interpreted and `.grad` is accumulated with ordinary
torch calls, in the order in which the engine has finished the gradients.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch.autograd.graph import Node as GradFn

from pycompile.capture.guards import accumulators
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.pytorch.leaves import input_field, is_like, plain_tensor, require_one_history
from pycompile.capture.registry import handler
from pycompile.capture.stdlib.operators import items_of, mapping_items
from pycompile.errors import Unsupported, UnsupportedUse
from pycompile.graph.gradients import copy_with_strides, gradients
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.scope import equal, same_shape
from pycompile.tracing.saved_tensors import following, history_of
from pycompile.tracing.standin import StandIn

MAX_UNROLLED_CALLS = 3000  # past which a loop around a backward is compiled one iteration at a time
MAX_REPLACED = 16  # gradients that hooks change on the way. The backward is traced once more for each.
OUTSIDE = "its gradients flow through a tensor that was computed before this graph began"
OUTSIDE_REMEDY = "Compute that tensor in the compiled function, with no graph break in between, or detach it."


@handler(torch.autograd._make_grads)
def make_seeds(t: Trace, outputs: object, given: object, is_grads_batched: object) -> tuple[object, ...]:
    """torch's own would import sympy to compare the shapes."""
    if t.call(bool, is_grads_batched):
        raise UnsupportedUse("is_grads_batched is set", "Use torch.func.vmap over torch.func.vjp.")
    seeds = []
    for output, value in zip(items_of(t, outputs), items_of(t, given), strict=False):
        root = plain_tensor(t, output)
        if t.realize(value) is not None:
            seed = plain_tensor(t, value)
            fits = same_shape(seed._meta.shape, root._meta.shape) and seed.is_complex() == root.is_complex()
        elif fits := root.is_floating_point() and equal(root._meta.numel, 1):
            seed = t.call(torch.ones_like, root)
        if not fits:
            raise Unsupported("an output lacks a gradient of its own shape").as_eager_error()
        seeds.append(seed)
    return tuple(seeds)


@handler(torch.autograd.graph._engine_run_backward)
def run_engine(
    t: Trace,
    outputs: object,
    seeds: object,
    retain_graph: object,
    create_graph: object,
    inputs: object,
    allow_unreachable: object,
    accumulate_grad: bool,
) -> tuple[StandIn | None, ...] | None:
    _check_place(t)
    roots, named = ([plain_tensor(t, x) for x in items_of(t, tensors)] for tensors in (outputs, inputs))
    if not all(x.requires_grad for x in (*roots, *named)):
        raise Unsupported("it is given a tensor that does not require gradients").as_eager_error()
    nodes = history_of(roots)
    targets = _unique(named or _leaves(t, roots, nodes))
    if named:
        _guard_outside_histories(t, targets)
        nodes = _leading_to(targets, nodes)
    if accumulate_grad:
        _guard_accumulators(t, targets)
    retains, creates = t.as_constant((retain_graph, create_graph))
    backward = _Backward(t, roots, items_of(t, seeds), retains, creates, accumulate_grad)
    try:
        found = backward.run(targets, _watched(t, nodes))
    except Unsupported as error:
        if named and error.eager_raises:  # a freed history leads to no target once it has left the graph
            t.stack.break_step = min(t.grads.backward_sites.values())
        raise
    if accumulate_grad:
        return None
    if len(found.keys() & map(id, targets)) < len(targets) and not t.call(bool, allow_unreachable):
        raise Unsupported("one of its inputs has not been used").as_eager_error()
    return tuple(found.get(id(x)) for x in named)


def _unique(tensors: Iterable[StandIn]) -> list[StandIn]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _check_place(t: Trace) -> None:
    require_one_history(t)
    watchers = torch.is_anomaly_enabled, accumulators.has_saved_tensors_hooks
    if any(t.realize(t.heap.guard_call(is_on)) for is_on in watchers):
        raise UnsupportedUse("anomaly detection or hooks on saved tensors are on", "This lasts only while they are.")
    site = tuple((frame.function.__code__, frame.index) for frame in t.stack.frames)
    is_repeated = site in t.grads.backward_sites
    first_step = t.grads.backward_sites.setdefault(site, t.stack.break_step)
    if is_repeated and len(t.recorder.graph.nodes) > MAX_UNROLLED_CALLS:
        t.stack.break_step = first_step
        raise UnsupportedUse(
            f"it is in a loop of more than {MAX_UNROLLED_CALLS} torch calls", "Compile the loop's body instead."
        )
    t.grads.note_change()


def _leaves(t: Trace, roots: Sequence[StandIn], nodes: Sequence[GradFn]) -> list[StandIn]:
    """Those that `backward()` accumulates into."""
    leaves = [*[x for x in roots if x.is_leaf], *[node.variable for node in nodes if hasattr(node, "variable")]]
    if any(x._node is None for x in leaves):  # it is behind the history of an input
        raise UnsupportedUse(OUTSIDE, OUTSIDE_REMEDY)
    if not all(x.requires_grad for x in leaves):
        _guard_accumulators(t, leaves)  # a frozen one need not be a leaf in a later call
    if not (wanted := [x for x in leaves if x.requires_grad]):
        raise Unsupported("all its leaves have been frozen since the forward")
    return wanted


def _guard_outside_histories(t: Trace, targets: Sequence[StandIn]) -> None:
    """Guards that no gradient reaches a target by leaving the graph through another input."""
    inputs = [x for x in targets if t.inputs.source_of(x)]
    tensors = _unique([*inputs, *t.inputs.tensors()])
    if inputs and t.realize(t.heap.guard_call(accumulators.leads_to_targets, len(inputs), *tensors)):
        raise UnsupportedUse(OUTSIDE, OUTSIDE_REMEDY)
    if any(input_field(t, x, "retains_grad") for x in inputs):
        raise Unsupported("it ends at a tensor from outside that retains its gradient")


def _guard_accumulators(t: Trace, targets: Sequence[StandIn]) -> None:
    inputs = [x for x in targets if t.inputs.source_of(x)]
    if not all(x.is_leaf for x in targets) or not all(input_field(t, x, "is_leaf") for x in inputs):
        raise UnsupportedUse("it accumulates into a tensor that is no leaf", "Use torch.autograd.grad.")
    if inputs and not t.realize(t.heap.guard_call(accumulators.accumulate_plainly, *inputs)):
        raise UnsupportedUse(
            "a parameter's gradient is accumulated in a way of its own, as under DDP or FSDP",
            "Compile the forward and the optimizer's step apart.",
        )


def _leading_to(targets: Sequence[StandIn], nodes: Sequence[GradFn]) -> list[GradFn]:
    """The nodes that the engine visits for these targets."""
    leaves = set(map(id, targets))
    found = {x.grad_fn for x in targets}
    for node in nodes:
        if id(getattr(node, "variable", None)) in leaves or not found.isdisjoint(following(node)):
            found.add(node)
    return [node for node in nodes if node in found]


def _watched(t: Trace, nodes: Sequence[GradFn]) -> list[StandIn]:
    """The results of these nodes that the traced code has given a hook, or has told to retain their gradient."""
    methods = torch.Tensor.register_hook, torch.Tensor.retain_grad
    visited = set(nodes)
    return _unique(args[0] for call, args in t.heap.effects if call in methods and args[0].grad_fn in visited)


def _hooks_in(t: Trace, tensor: StandIn, field: str) -> list[object]:
    """Those that an input has had from before the frame."""
    hooks = input_field(t, tensor, field) if t.inputs.source_of(tensor) else None
    return [] if hooks is None else [hook for _, hook in mapping_items(t, hooks)]


@dataclasses.dataclass(eq=False, repr=False)
class _Backward:
    """One run of the engine, as the program sees it."""

    t: Trace
    roots: Sequence[StandIn]
    seeds: Sequence[object]
    retain_graph: bool
    create_graph: bool
    accumulates: bool
    replaced: list[tuple[StandIn, StandIn]] = dataclasses.field(default_factory=list)

    def run(self, targets: Sequence[StandIn], watched: Sequence[StandIn]) -> dict[int, StandIn]:
        """The gradients that are not absent, by the id of their tensor.

        Where a hook changes a gradient on the way, those that come later are computed again from the new one. CSE and
        dead code elimination leave one backward of it all.
        """
        pending = _unique([*targets, *watched])
        hooks = {id(x): self._hooks(x) for x in pending}
        is_ordered = bool(watched) or any(hooks.values()) or any(map(self._later_hooks, targets))
        may_repeat = any(hooks[id(x)] for x in watched)
        if may_repeat and self.t.recorder.has_custom_operators:
            raise Unsupported("a hook is called on the way through custom operators")
        found = {}
        while pending:
            finished = self._record(pending, self.retain_graph or may_repeat, is_ordered)
            pending = []
            for position, (tensor, gradient) in enumerate(finished):
                if gradient is None and hooks[id(tensor)]:
                    raise Unsupported("a hook is called without a gradient")
                if gradient is None:
                    continue
                found[id(tensor)] = final = self._deliver(tensor, gradient, hooks[id(tensor)])
                if final is not gradient and not tensor.is_leaf:
                    self.replaced.append((tensor, final))
                    pending = [later for later, _ in finished[position + 1 :]]
                    break
            if len(self.replaced) > MAX_REPLACED:
                raise Unsupported(f"hooks change more than {MAX_REPLACED} gradients on the way")
        if may_repeat and not self.retain_graph:
            self._record(targets, retain_graph=False, is_ordered=False)
        return found

    def _record(
        self, targets: Sequence[StandIn], retain_graph: bool, is_ordered: bool
    ) -> list[tuple[StandIn, StandIn | None]]:
        order: dict[int, int] = {}
        arguments = self.roots, self.seeds, targets, retain_graph, self.create_graph, self.replaced
        with contextlib.ExitStack() as stack:
            for x in targets if is_ordered else ():
                stack.enter_context(x.register_hook(lambda _, x=x: order.__setitem__(id(x), len(order))))
            found = self.t.recorder.call(gradients, arguments, {}, must=True)
        return sorted(zip(targets, found, strict=True), key=lambda pair: order.get(id(pair[0]), len(order)))

    def _hooks(self, tensor: StandIn) -> list[object]:
        older = _hooks_in(self.t, tensor, "_backward_hooks")
        if older and not tensor.is_leaf:
            raise Unsupported("it ends at a tensor from outside that has a hook")
        effects = self.t.heap.effects if tensor._memory in self.t.recorder.watched else ()
        return older + [args[1] for call, args in effects if call is torch.Tensor.register_hook and args[0] is tensor]

    def _later_hooks(self, leaf: StandIn) -> list[object]:
        return _hooks_in(self.t, leaf, "_post_accumulate_grad_hooks") if self.accumulates else []

    def _deliver(self, tensor: StandIn, gradient: StandIn, hooks: Sequence[object]) -> StandIn:
        """Does what the engine does with a finished gradient, and gives it as the hooks have left it."""
        with torch.set_grad_enabled(self.create_graph):
            for hook in hooks:
                writes = gradient._memory.writes
                result = self.t.realize(self.t.call(hook, gradient))
                if gradient._memory.writes != writes:
                    raise UnsupportedUse("a hook writes to its gradient", "Have the hook return a new tensor.")
                gradient = gradient if result is None else plain_tensor(self.t, result)
                if not is_like(gradient, tensor):
                    raise Unsupported("a hook returns a gradient that does not fit").as_eager_error()
            if tensor.is_leaf and self.accumulates:
                self._accumulate(tensor, gradient)
                if any(self.t.realize(self.t.call(hook, tensor)) is not None for hook in self._later_hooks(tensor)):
                    raise Unsupported("a hook returns something after the accumulation").as_eager_error()
            elif not tensor.is_leaf and self.t.grads.is_retained(tensor):
                self._accumulate(tensor, gradient)
        return gradient

    def _accumulate(self, tensor: StandIn, gradient: StandIn) -> None:
        """A leaf's first gradient gets the leaf's strides. Later ones are added in place, unless with a history."""
        t = self.t
        old = t.realize(t.grads.read(tensor))
        if old is None:
            shape, strides = tensor._meta.shape, tensor._meta.strides
            strides = strides if tensor.is_leaf and layouts.is_dense(shape, strides) else layouts.dense(shape)
            t.grads.write(tensor, t.recorder.call(copy_with_strides, (gradient, [*map(to_torch, strides)]), {}))
        elif tensor.is_leaf and not self.create_graph:
            t.recorder.call(torch.Tensor.add_, (plain_tensor(t, old), gradient), {})
        else:
            t.grads.write(tensor, t.recorder.call(torch.Tensor.add, (plain_tensor(t, old), gradient), {}))
