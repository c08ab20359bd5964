"""Says why no variant fits a call, and what to do about that."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import torch

from pycompile.capture.guards.checks import CHECKS, Guard, GuardKind, GuardList, SizeConditions, TensorPattern
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.guards.queries import stored_items
from pycompile.capture.guards.sources import Source, SourceKind
from pycompile.graph.modes import WithoutOverrides

AS_ATTRIBUTE = re.compile(r"\.__dict__\['_(?:modules|parameters|buffers)'\]\['(\w+)'\]|\.__dict__\['(\w+)'\]")
EACH = "Each {} gets code of its own, so keep to a few, and warm up with each."
ALWAYS_SPECIALIZED = "0 and 1 always get code of their own, so warm up with them too."
NOT_DYNAMIC = "dynamic=False compiles for each {}. Leave it out."


def describe_miss(guard_lists: Sequence[GuardList], roots: Sequence[object], dynamism: Dynamism) -> str:
    """The guard that fails in the variant that comes nearest to fitting, and a remedy."""
    failures = [(x.first_failure(roots), x) for x in reversed(guard_lists) if len(x.roots) == len(roots)]
    if not failures:  # a function shares its cache with all that wrap it
        return "it no longer holds that the function is called through the same decorators"
    position = max(position for position, _ in failures)
    guards = max((x for at, x in failures if at == position), key=lambda x: _next_failure(x, position, roots))
    step = guards.steps[position]
    if position < 0:
        return "tracing has changed what its guards check"
    if isinstance(step, Source):
        text = f"{step.name} can be read. {EACH.format('structure of the arguments')}"
    else:
        values = [source.value_for(roots) for source in step.inputs]
        text = WithoutOverrides(ADVICE.get(step.kind, _on_aliasing))(step, values, dynamism)
    return "it no longer holds that " + AS_ATTRIBUTE.sub(lambda match: f".{match[1] or match[2]}", text)


def _next_failure(guards: GuardList, position: int, roots: Sequence[object]) -> float:
    """How far the guards get without the one that fails. One on a tensor's metadata protects no later step."""
    if guards.steps[position].kind is not GuardKind.TENSOR:
        return position
    rest = guards._replace(steps=[*guards.steps[:position], *guards.steps[position + 1 :]])
    return failure if (failure := rest.first_failure(roots)) >= 0 else math.inf


def _on_tensor(guard: Guard, values: Sequence[object], dynamism: Dynamism) -> str:
    name, tensor = guard.inputs[0].name, values[0]
    assert isinstance(tensor, torch.Tensor)
    pattern: TensorPattern = guard.operand
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        return f"{name} is a plain, dense tensor. Convert it before the call."
    fields = {"dtype": pattern.dtype, "device": pattern.device, "ndim": len(pattern.sizes)}
    for field, wanted in (*fields.items(), ("requires_grad", pattern.requires_grad)):
        if (actual := getattr(tensor, field)) != wanted:
            return f"{name}.{field} is {wanted}: it is {actual}. {EACH.format(field)}"
    for dim, (wanted, actual) in enumerate(zip(pattern.sizes, tensor.shape, strict=True)):
        if wanted not in (-1, actual):
            remedy = _on_number(wanted, actual, dynamism, "size", "mark_dynamic or dynamic=True saves a graph.")
            remedy = EACH.format("shape of a parameter") if isinstance(tensor, torch.nn.Parameter) else remedy
            return f"{name}.size({dim}) is {wanted}: it is {actual}. {remedy}"
    return f"{name} has the strides that it had: they are {tensor.stride()}. Call contiguous() on it first."


def _on_number(before: object, now: object, dynamism: Dynamism, what: str, otherwise: str) -> str:
    if dynamism.setting is False:
        return NOT_DYNAMIC.format(what)
    return ALWAYS_SPECIALIZED if before in (0, 1) or now in (0, 1) else f"It is symbolic from now on; {otherwise}"


def _on_sizes(guard: Guard, values: Sequence[object], dynamism: Dynamism) -> str:
    sizes: SizeConditions = guard.operand
    failing = next(
        (x for x in sizes.conditions if not CHECKS[GuardKind.SIZES](*values, sizes._replace(conditions=(x,)))), None
    )
    entries = dict(zip(map(str, sizes.symbols), zip(guard.inputs, values, strict=True), strict=True))
    used = [entries[name] for name in dict.fromkeys(re.findall(r"\bs\d+\b", str(failing)))]
    condition = re.sub(r"\bs\d+\b", lambda match: entries[match[0]][0].name, str(failing))
    remedy = "The code branches on it, or needs its value. Pad to a few sizes, or pass a number as a tensor."
    remedy = ALWAYS_SPECIALIZED if any(value in (0, 1) for _, value in used) else remedy
    return f"{condition}, with {' and '.join(str(value) for _, value in used)}. {remedy}"


def _on_constant(guard: Guard, values: Sequence[object], dynamism: Dynamism) -> str:
    source, before, now = guard.inputs[0], guard.operand, values[0]
    if source.kind is SourceKind.CALL and not source.inputs:
        return f"{guard}. {EACH.format('setting of torch')}"
    if source.operand is stored_items:
        return f"{source.inputs[0].name} has the keys {before}. {EACH.format('list of keys or keywords')}"
    if type(before) not in (int, float) or type(now) is not type(before):
        return f"{guard}. {EACH.format('value')}"
    if dynamism.has_varied(source) and dynamism.setting is not False and not {before, now} & {0, 1}:
        return f"{guard}: it is {now}. Python needs its value. Pass it as a tensor, and compute in tensors."
    return f"{guard}: it is {now}. {_on_number(before, now, dynamism, 'number', 'passing a tensor saves a graph.')}"


def _on_aliasing(guard: Guard, values: Sequence[object], dynamism: Dynamism) -> str:
    return f"{guard}. {EACH.format('way of sharing objects')}"


Advice = Callable[[Guard, Sequence[object], Dynamism], str]
ADVICE: dict[GuardKind, Advice] = {
    GuardKind.TENSOR: _on_tensor,
    GuardKind.SIZES: _on_sizes,
    GuardKind.EQUALS: _on_constant,
    GuardKind.HAS_TYPE: lambda guard, values, _: f"{guard}: it is a {type(values[0]).__name__}. {EACH.format('type')}",
    GuardKind.IS: lambda guard, *_: f"{guard}. If a new object is made for each call, make it once instead.",
    GuardKind.LENGTH: lambda guard, *_: f"{guard}. Loops are unrolled, so stack its items in a tensor, or pad it.",
    GuardKind.PRESENT: lambda guard, *_: f"{guard}. Give it a value before the first call, as in __init__.",
}
