"""Stand-ins: tensors with metadata, aliasing and a place in autograd, but no data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch._ops import OpOverload
from torch.autograd.function import FunctionCtx

from pycompile.errors import Unsupported
from pycompile.graph import Node, TensorMeta, map_leaves
from pycompile.graph.ir import Meta, map_results
from pycompile.graph.printer import describe
from pycompile.symbolic.expr import Expr, Size, total
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.schemas import is_view

HAS_NO_DATA = "pycompile's stand-in for a tensor has no data"
# What a read of such data raises. A CPU build of torch cannot be given a message, and has two of its own.
NO_DATA_MESSAGES = (HAS_NO_DATA, "its data is not allocated yet", "Cannot access data pointer")
_set_access_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)


@dataclasses.dataclass(eq=False, repr=False)
class Memory:
    """What a tensor and its views share."""

    base: StandIn
    layout: TensorMeta  # as first created
    is_input: bool = False
    writes: int = 0
    restrides: int = 0  # changes of a tensor's own shape or strides, as by `t_`
    is_absent: bool = False  # whether it is one of torch's zero tensors, which stand for absent derivatives
    addressed: bool = False  # whether a result has depended on where in its storage the base starts


class StandIn(torch.Tensor):
    """A tensor with everything but data. Its own fields are underscored to stay clear of `Tensor`'s."""

    _meta: TensorMeta
    _memory: Memory
    _node: Node | None  # in the graph being recorded
    _constant: torch.Tensor | None = None  # its first value, if it is small and made of Python's numbers
    _found: tuple[object, StandIn] | None = None  # of a mask: when it was searched, and its `nonzero`
    _wrapper: torch.Tensor | None = None  # of a `torch.func` transform, if this is only its facade in capture

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    trace_view: ClassVar[Callable[..., object]]  # set by the tracer, without which there are no views

    @staticmethod
    def __new__(cls, meta: TensorMeta, memory: Memory | None = None) -> StandIn:
        self = _new_tensor(cls, meta)
        # A composite operator may read a tensor's data without the dispatcher, as a packed RNN does for its sizes.
        if _set_access_error:
            _set_access_error(self.untyped_storage()._cdata, HAS_NO_DATA)
        else:
            torch._C._set_throw_on_mutable_data_ptr(self)
        self._meta = meta
        self._memory = memory or Memory(self, meta)
        self._node = None
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Unlike `Tensor`'s, it takes symbolic sizes."""
        return self.numel() * self.itemsize

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"StandIn({describe(self._meta)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Serves the one call that comes outside a tracer: autograd takes a view again to update its `grad_fn`."""
        if any(other is not cls for other in types):  # a wrapper subclass, whose call it is
            return NotImplemented
        if not is_view(func):
            raise Unsupported(f"{func} was called on a tensor that has no data")
        return cls.trace_view(func, types, args, kwargs)

    def _restride(self, meta: TensorMeta) -> None:
        """Changes the tensor object's own shape and strides, as `squeeze_` and its kin do."""
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            self.data = StandIn(meta)
        self._meta = meta
        self._memory.restrides += 1


def _new_tensor(cls: type[StandIn], meta: TensorMeta) -> StandIn:
    make = torch.Tensor._make_wrapper_subclass
    shape, dtype, device, strides, offset = meta
    if Expr not in map(type, (*shape, *strides, offset)):
        return make(cls, shape, strides, offset, dtype=dtype, device=device)  # type: ignore[arg-type]
    # torch works out the size of a symbolic storage by dozens of calls into Python, so it does that once for a layout.
    memo = current_scope().memo
    known: Any = memo.get((cls, meta))
    sizes, steps, start, byte_count = known or (*map_leaves(to_torch, (shape, strides, offset)), None)
    tensor = make(cls, sizes, steps, start, dtype=dtype, device=device, storage_size=byte_count)
    if known is None:
        memo[cls, meta] = sizes, steps, start, tensor.untyped_storage().nbytes()
    return tensor


def input_stand_in(meta: TensorMeta, requires_grad: bool, is_leaf: bool = True) -> StandIn:
    tensor = StandIn(meta)
    tensor.requires_grad_(requires_grad)
    if requires_grad and not is_leaf:
        with torch.enable_grad():
            tensor = _Computed.apply(tensor)
    tensor._memory.is_input = True
    return tensor


class _Computed(torch.autograd.Function):
    """Gives an input a history, so that it may be written to."""

    @staticmethod
    def forward(ctx: FunctionCtx, leaf: StandIn) -> StandIn:
        ctx.set_materialize_grads(False)
        return StandIn(leaf._meta)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: StandIn | None) -> tuple[StandIn | None, ...]:
        return grads


def extent(meta: TensorMeta) -> Size:
    """One past the last element's position."""
    reach = total((size - 1) * step for size, step in zip(meta.shape, meta.strides, strict=True))
    return 0 if 0 in meta.shape else meta.offset + reach + 1


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    if isinstance(tensor, StandIn):
        return tensor._meta
    return TensorMeta(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride())


def describe_value(value: object) -> Meta:
    """What a node's `meta` holds for this result, or for several."""
    return value._meta if type(value) is StandIn else map_results(_describe_one, value)


def _describe_one(value: object) -> Meta:
    return meta_of(value) if isinstance(value, torch.Tensor) else cast(Meta, from_torch(value))  # a number, or None
