"""Wrapper subclasses in a graph of torch calls: tensors with a `__torch_dispatch__` that flatten into inner tensors.

The graph's inputs and outputs are plain. `Wrap` and `Unwrap` nodes convert, and the calls between them run the
subclass's own code. A gradient may have another structure than its tensor, so it crosses the graph's boundary on
*carriers*: one plain tensor for each of the gradient's inner tensors, whose values nothing reads.

A write to a wrapper moves its own version counter, and not those of its inner tensors. So an input that a backward may
need comes with a *witness*: an empty plain tensor that shares that counter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pycompile.graph.ir import Graph, nodes_in
from pycompile.graph.operators import Kind, Operator, Target
from pycompile.records import NamedTuple

Sizes: TypeAlias = Sequence[int | torch.SymInt]
Geometry: TypeAlias = Sequence[Sequence[Sizes]]  # the shape and strides of each wrapper, outermost first


class Structure(NamedTuple):
    """How a wrapper is put together from its inner tensors. That of a plain tensor is None."""

    cls: Any
    inner: Mapping[str, Structure | None]
    objects: Mapping[str, object]  # what `__tensor_flatten__` names besides tensors
    context: object


class Flat(NamedTuple):
    """A tensor taken apart."""

    structure: Structure | None
    geometry: Geometry
    tensors: Sequence[Tensor]


def is_wrapper(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(type(value), "__tensor_flatten__")


def flatten(tensor: Any) -> Flat:
    if not is_wrapper(tensor):
        return Flat(None, [], [tensor])
    names, context = tensor.__tensor_flatten__()
    members = {name: getattr(tensor, name) for name in names}
    parts = {name: flatten(member) for name, member in members.items() if isinstance(member, Tensor)}
    objects = {name: member for name, member in members.items() if name not in parts}
    return joined(type(tensor), (tuple(tensor.shape), tensor.stride()), parts, objects, context)


def joined(
    cls: type, sizes: Sequence[Sizes], parts: Mapping[str, Flat], objects: Mapping[str, object], context: object
) -> Flat:
    """The flat form of a wrapper, given those of its inner tensors."""
    return Flat(
        Structure(cls, {name: part.structure for name, part in parts.items()}, objects, context),
        [sizes, *[each for part in parts.values() for each in part.geometry]],
        [each for part in parts.values() for each in part.tensors],
    )


def unflatten(structure: Structure | None, geometry: Geometry, tensors: Sequence[Tensor]) -> Tensor:
    return _build(structure, iter(geometry), iter(tensors))


def _build(structure: Structure | None, geometry: Iterator[Sequence[Any]], tensors: Iterator[Tensor]) -> Tensor:
    if structure is None:
        return next(tensors)
    shape, strides = next(geometry)
    members = {name: _build(part, geometry, tensors) for name, part in structure.inner.items()}
    members |= structure.objects  # type: ignore[arg-type]
    return structure.cls.__tensor_unflatten__(members, structure.context, torch.Size(shape), tuple(strides))


def _coerced(gradient: Any, wanted: Structure | None) -> Tensor | None:
    """A gradient in the structure that the backward was traced for, if its class can convert it."""
    if flatten(gradient).structure == wanted:
        return gradient
    if not (coerce := getattr(gradient, "__coerce_same_metadata_as_tangent__", None)):
        return None
    context, cls = (wanted.context, wanted.cls) if wanted else (None, Tensor)
    return coerce(context) if cls is type(gradient) else coerce(context, cls)


class _Parcel(Tensor):
    """Takes a gradient of an unforeseen structure along a carrier's edge. A backward that meets one runs in eager."""

    gradient: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor | Blank, gradient: Tensor) -> _Parcel:
        self: _Parcel = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        self.gradient = gradient
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: object = None) -> _Parcel:  # type: ignore[override]
        if op is torch.ops.aten.add.Tensor and all(type(x) is cls for x in args):
            return cls(args[0], args[0].gradient + args[1].gradient)
        if op.is_view:
            return cls(args[0], args[0].gradient)
        raise RuntimeError("in compiled code, the gradients of one tensor are of classes that do not add up")


def wrap(flat: Flat, gradient: Structure | None, carriers: Sequence[Tensor]) -> Tensor:
    """Puts a tensor together. Its gradient, which must have that structure, flows to the carriers."""
    if carriers and torch.is_grad_enabled():
        return _Wrapped.apply(flat, gradient, *carriers)
    return unflatten(*flat)


def unwrap(tensor: Tensor, gradient: Structure | None) -> Sequence[Tensor]:
    """The inner tensors. Their gradients are put together in that structure, and flow to the tensor."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Unwrapped.apply(tensor, gradient, None, None)
    return [x.detach() if x.requires_grad else x for x in flatten(tensor).tensors]


class _Wrapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Flat, gradient: Structure | None, *carriers: Tensor) -> Tensor:
        ctx.gradient = gradient
        ctx.blanks = [Blank(x.shape, x.dtype, x.device) for x in carriers]
        ctx.is_input = carriers[0] is not flat.tensors[0]  # carriers of their own tell nothing of a gradient's strides
        ctx.set_materialize_grads(False)
        return unflatten(flat.structure, flat.geometry, [x.detach() for x in flat.tensors])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (2 + len(ctx.blanks))
        coerced = _coerced(gradient.contiguous() if ctx.is_input else gradient, ctx.gradient)
        if coerced is None:
            return None, None, *[_Parcel(blank, gradient) for blank in ctx.blanks]
        return None, None, *unwrap(coerced, ctx.gradient)


class _Unwrapped(torch.autograd.Function):
    """Gives copies of a tensor's inner tensors or, if there are `blanks`, carriers of those shapes and dtypes."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, gradient: Structure | None, geometry: Geometry | None, blanks: Sequence[Blank] | None
    ) -> tuple[Tensor, ...]:
        ctx.gradient = gradient
        ctx.geometry = geometry
        ctx.set_materialize_grads(False)
        if blanks is not None:
            return tuple([blank.made() for blank in blanks])
        _, ctx.geometry, inner = flatten(tensor)
        return tuple([x.clone() for x in inner])

    @staticmethod
    def backward(ctx: Any, *parts: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [x for x in parts if x is not None]
        if len(present) < len(parts):
            return None, None, None, None
        if isinstance(present[0], _Parcel):
            return present[0].gradient, None, None, None
        carriers = present if any(x.requires_grad for x in present) else []
        return wrap(Flat(ctx.gradient, ctx.geometry, present), ctx.gradient, carriers), None, None, None


class Blank(NamedTuple):
    """Describes a carrier, which takes no memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def made(self) -> Tensor:
        return torch.empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype, device=self.device)


@dataclasses.dataclass(eq=False, repr=False)
class Carriers:
    """Gives the carriers for an input of a graph, whose gradient is contiguous and has this structure."""

    gradient: Structure | None
    geometry: Geometry
    blanks: Sequence[Blank]

    __name__ = "carriers"

    def __call__(self, tensor: Tensor) -> tuple[Tensor, ...]:
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            return _Unwrapped.apply(tensor, self.gradient, self.geometry, self.blanks)


def witness_of(wrapper: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return wrapper.detach().as_strided((0,), (1,), 0)


@dataclasses.dataclass(eq=False, repr=False)
class Wrap(Operator):
    """Puts a tensor together from a geometry, inner tensors and carriers."""

    structure: Structure | None
    gradient: Structure | None = None

    name = "wrap"
    kind = Kind.FUNCTION

    def __call__(
        self, geometry: Geometry, tensors: Sequence[Tensor], carriers: Sequence[Tensor] = (), witness: object = None
    ) -> Tensor:
        return wrap(Flat(self.structure, geometry, tensors), self.gradient, carriers)


def witnesses_in(graph: Graph) -> dict[int, set[int]]:
    """For each witness among the inputs, its wrapper's inner tensors. All are positions."""
    positions = {node: at for at, node in enumerate(graph.inputs)}
    return {
        positions[witness]: {positions[x] for x in nodes_in(node.args[1]) if x in positions}
        for node in graph.nodes
        if isinstance(node.target, Wrap)
        for witness in nodes_in(node.kwargs.get("witness"))
    }


@dataclasses.dataclass(eq=False, repr=False)
class Unwrap(Operator):
    """Takes an output apart."""

    gradient: Structure | None

    name = "unwrap"
    kind = Kind.FUNCTION

    def __call__(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tuple(unwrap(tensor, self.gradient))


@dataclasses.dataclass(eq=False, repr=False)
class Rewrap:
    """Puts an output together again, after the graph has run."""

    structure: Structure | None
    gradient: Structure | None

    def __call__(self, geometry: Geometry, *tensors: Tensor) -> Tensor:
        carriers = tensors if tensors[0].requires_grad else ()
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            return wrap(Flat(self.structure, geometry, tensors), self.gradient, carriers)


@dataclasses.dataclass(eq=False, repr=False)
class WithConstants(Operator):
    """A function of one tensor whose other arguments are objects that a node cannot hold, such as a device mesh."""

    function: Target
    args: Sequence[object]
    kwargs: Mapping[str, object]

    kind = Kind.FUNCTION

    def __post_init__(self) -> None:
        self.name = self.function.__qualname__

    def __call__(self, tensor: Tensor) -> object:
        return self.function(tensor, *self.args, **self.kwargs)
