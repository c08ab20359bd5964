"""`torch.func` and forward-mode autograd. torch's Python for them is interpreted, down to the calls handled here."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from pycompile.capture.guards.sources import SourceKind
from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.transforms import FUNCTORCH, wrapper_of
from pycompile.capture.pytorch import torch_state  # noqa: F401  (one of its handlers is replaced here)
from pycompile.capture.registry import TailCall, handler, named_handler
from pycompile.capture.stdlib.operators import items_of, mapping_items
from pycompile.errors import Unsupported
from pycompile.graph.gradients import run_engine
from pycompile.tracing.saved_tensors import has_hooks
from pycompile.tracing.standin import StandIn

C: Any = torch._C
TRANSFORMS = "torch._functorch.eager_transforms"
FOR_EXPORT = "torch._functorch.predispatch"  # wraps some of the functions in C, and imports torch.export to do so


def _handle(name: str, function: Callable[..., object]) -> None:
    """Registers a handler for one of functorch's functions in C. It is given that function first."""
    native = getattr(FUNCTORCH, name)
    named_handler(FOR_EXPORT, name)(handler(native)(functools.partial(function, native)))


def _note_entry(t: Trace) -> None:
    if not t.recorder.transforms.are_active:
        t.recorder.transforms.entered_at = t.stack.break_step


def _push_or_pop_layer(native: Callable[..., int], t: Trace, *args: object) -> int:
    _note_entry(t)
    with t.recorder.transforms.applied():
        return native(*map(t.realize, args))


def _push_derivative(native: Callable[..., int], t: Trace) -> int:
    if t.inputs.in_inference_mode:  # which tracing has left
        raise Unsupported("a derivative is taken inside inference mode", "Use torch.no_grad.")
    return _push_or_pop_layer(native, t)


def _wrap_or_unwrap(native: Callable[..., object], t: Trace, *args: object) -> object:
    return t.recorder.call(native, args, {}, must=True)


for _name in ("_vmap_increment", "_vmap_decrement", "_grad_decrement", "_jvp_decrement"):
    _handle(f"{_name}_nesting", _push_or_pop_layer)
for _name in ("_grad_increment_nesting", "_jvp_increment_nesting"):
    _handle(_name, _push_derivative)
for _name in ("_add_batch_dim", "_remove_batch_dim", "_wrap_for_grad", "_unwrap_for_grad"):
    _handle(_name, _wrap_or_unwrap)
for _name in ("is_batchedtensor", "is_gradtrackingtensor", "is_functorch_wrapped_tensor"):
    _handle(_name, lambda native, t, tensor: native(wrapper_of(_tensor(t, tensor))))
# It loads torch's decompositions. `tracing/transform_rules.py` has ours.
named_handler(FOR_EXPORT, "lazy_load_decompositions")(lambda t: None)
handler(C._are_functorch_transforms_active)(lambda t: bool(t.recorder.transforms.layers))


def _tensor(t: Trace, value: object) -> StandIn:
    if type(tensor := t.realize(value)) is not StandIn:
        raise Unsupported(f"a torch.func transform is given a {t.type_of(value).__name__}")
    return tensor


# Reverse mode


handler(FUNCTORCH.get_inplace_requires_grad_allowed)(lambda t: False)
handler(C._autograd._saved_tensors_hooks_get_disabled_error_message)(lambda t: None)
handler(FUNCTORCH.set_inplace_requires_grad_allowed, C._autograd._saved_tensors_hooks_enable)(lambda t, *args: None)


@handler(C._autograd._saved_tensors_hooks_disable)
def forbid_hooks(t: Trace, *args: object) -> None:
    was_tracing = C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        if t.realize(t.heap.guard_call(has_hooks)):
            raise Unsupported("torch.func takes a gradient under hooks on saved tensors")
    finally:
        C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def _watch(tensor: torch.Tensor) -> torch.Tensor:
    FUNCTORCH.set_inplace_requires_grad_allowed(True)
    try:
        return tensor.requires_grad_()
    finally:
        FUNCTORCH.set_inplace_requires_grad_allowed(False)


named_handler(TRANSFORMS, "_set_tensor_requires_grad")(functools.partial(_wrap_or_unwrap, _watch))


def _gradients(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor] | None,
    retain_graph: bool,
    create_graph: bool,
) -> tuple[torch.Tensor, ...]:
    """Zeros stand for absent gradients. The engine is called directly, as `torch.autograd.grad` imports sympy."""
    pairs = [
        (output, torch.ones_like(output) if seeds is None else seeds[position])
        for position, output in enumerate(outputs)
        if output.requires_grad
    ]
    if any(x.shape != seed.shape or x.is_complex() != seed.is_complex() for x, seed in pairs):
        raise RuntimeError("a cotangent does not fit its output")
    if seeds is None and any(x.is_complex() for x, _ in pairs):
        raise RuntimeError("a complex output has no gradient")
    found: Sequence[torch.Tensor | None] = [None] * len(inputs)
    if pairs:
        roots, cotangents = zip(*pairs, strict=True)
        found = run_engine(roots, cotangents, inputs, retain_graph, create_graph)
    return tuple(
        torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)
    )


@named_handler(TRANSFORMS, "_autograd_grad")
def take_gradients(
    t: Trace,
    outputs: object,
    inputs: object,
    grad_outputs: object = None,
    retain_graph: object = False,
    create_graph: object = True,
) -> object:
    """Runs a transform's backward. Only a wrapper's history may be followed: that of a stand-in is the graph's."""
    roots, leaves = ([_tensor(t, x) for x in items_of(t, tensors)] for tensors in (outputs, inputs))
    if any(x._wrapper is None for x in leaves) or any(x._wrapper is None and x.requires_grad for x in roots):
        raise Unsupported("a gradient of torch.func goes through tensors from outside its transform")
    return t.recorder.call(_gradients, (roots, leaves, grad_outputs, retain_graph, create_graph), {}, must=True)


# Forward mode


@handler(C._set_fwd_grad_enabled)
def keep_forward_mode(t: Trace, enabled: object) -> None:
    if t.as_constant(enabled) != t.realize(t.heap.guard_call(C._is_fwd_grad_enabled)):
        raise Unsupported("forward-mode autograd is switched on or off")


@handler(forward_ad.enter_dual_level)
def enter_dual_level(t: Trace) -> int:
    if t.recorder.transforms.dual_level is not None or t.inputs.in_inference_mode:
        raise Unsupported("a dual level is entered inside another, or inside inference mode")
    t.realize(t.heap.guard_call(C._is_fwd_grad_enabled))
    _note_entry(t)
    t.recorder.transforms.dual_level = level = t.call_native(C._enter_dual_level)
    return level


def _dual_level(t: Trace, level: object) -> int:
    current = t.recorder.transforms.dual_level
    if current is None or t.as_constant(level) not in (None, current):
        raise Unsupported("forward-mode autograd is used outside its dual level")
    return current


@handler(forward_ad.exit_dual_level)
def exit_dual_level(t: Trace, *, level: object = None) -> None:
    _dual_level(t, level)
    t.recorder.transforms.leave_dual_level()


@handler(forward_ad.make_dual)
def make_dual(t: Trace, tensor: object, tangent: object, *, level: object = None) -> object:
    pair = _tensor(t, tensor), _tensor(t, tangent)
    if not all(x.is_floating_point() or x.is_complex() for x in pair):
        raise Unsupported("a dual tensor is made of integers")
    return t.recorder.call(C._VariableFunctions._make_dual, pair, {"level": _dual_level(t, level)})


@handler(forward_ad.unpack_dual)
def unpack_dual(t: Trace, tensor: object, *, level: object = None) -> TailCall:
    parts = tensor, None
    if t.recorder.transforms.dual_level is not None or t.as_constant(level) is not None:
        parts = t.recorder.call(C._VariableFunctions._unpack_dual, [tensor], {"level": _dual_level(t, level)})
    return TailCall(t.heap.track_external(forward_ad.UnpackedDualTensor), tuple(parts))


# functional_call


@named_handler("torch.nn.utils.stateless", "_untie_named_tensors_map")
def with_tied_names(t: Trace, module: object, tensors: object) -> dict[str, object]:
    """Gives a tensor's other names its new value too. torch goes by sets, whose order varies by process."""
    names: dict[object, list[str]] = {}
    for method in ("named_parameters", "named_buffers"):
        for item in items_of(t, t.call(list, t.call(t.call(getattr, module, method), remove_duplicate=False))):
            name, tensor = items_of(t, item)
            names.setdefault(t.heap.key(tensor), []).append(t.as_constant(name))
    result = dict(mapping_items(t, tensors))
    for tied in (tied for tied in names.values() if len(tied) > 1):
        values = [result[name] for name in tied if name in result]
        if any(t.realize(value) is not t.realize(values[0]) for value in values[1:]):
            raise Unsupported("functional_call is given different values for tied weights")
        result.update(zip(tied, itertools.cycle(values)))
    return result


def call_with_tensors(interpret: Callable[..., object], t: Trace, /, *args: object, **kwargs: object) -> object:
    """Interprets `functional_call`, and keeps only the last of its writes to each entry of a dict.

    It swaps tensors into the module and out again, and those that a transform has wrapped exist only while tracing.
    """
    start = len(t.heap.effects)
    result = interpret(t, args=args, kwargs=kwargs)
    effects = t.heap.effects[start:]
    del t.heap.effects[start:]
    is_entry = [effect.function is dict.__setitem__ and type(effect.args[1]) is str for effect in effects]
    changed = {id(x.args[0]) for x, plain in zip(effects, is_entry, strict=True) if x.args and not plain}
    earlier = {id(effect.args[0]) for effect in t.heap.effects if effect.args}
    kept: dict[object, Effect] = {}
    for position, (effect, plain) in enumerate(zip(effects, is_entry, strict=True)):
        kept[(id(effect.args[0]), effect.args[1]) if plain and id(effect.args[0]) not in changed else position] = effect
    for key, effect in kept.items():
        is_first = isinstance(key, tuple) and key[0] not in earlier
        if not (is_first and _restores(t, *effect.args)):
            t.heap.effects.append(effect)
    return result


def _restores(t: Trace, mapping: object, key: object, value: object) -> bool:
    """Whether the value is the one that the entry had before the trace."""
    old = t.heap.fetch(SourceKind.ENTRY, mapping, operand=key)
    return old is value or getattr(old, "traced", old) is value
