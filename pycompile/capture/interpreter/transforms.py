"""Torch calls under `torch.func` transforms and forward-mode autograd, which are recorded flat.

torch's own batching rules and derivatives run on its wrappers around stand-ins. The graph gets the ATen calls that come
out below all transforms, so no later stage knows of them. Traced code holds a facade for each wrapper: a stand-in with
the wrapper's shape, and no node.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, leaves_of, map_leaves
from pycompile.graph.ir import is_sequence
from pycompile.graph.leafness import is_leaf
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import equal
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn, extent
from pycompile.tracing.tracer import Args, Kwargs, Tracer, node_of
from pycompile.tracing.transform_rules import transform_rules

C: Any = torch._C
FUNCTORCH = C._functorch
NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)


class Flattener(Tracer):
    """Hands each ATen call to `record`, as one that can be made again above autograd."""

    def __init__(self, record: Callable[[OpOverload, object, object], None]) -> None:
        super().__init__()
        self.record = record
        self.operands: list[StandIn] = []
        self.results: list[StandIn] = []
        self._untracked: list[StandIn] = []  # new results of calls that came without gradients

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        # The calls inside an operator's own autograd Function come by, but its backward does not.
        if error is None and any(not x._memory.writes and not is_leaf(x) for x in self._untracked):
            raise Unsupported("an operator with a backward of its own is called under a torch.func transform")

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        operands = leaves_of(StandIn, (args, kwargs))
        if any(x._node is None for x in operands):
            raise Unsupported(f"{func} is given a tensor that has left its torch.func transform")
        if func is aten._new_zeros_with_same_feature_meta.default:
            return self._blank_tangent(operands[0], operands[1], (kwargs or {}).get("self_num_batch_dims", 0))
        args = self._with_tensors_for_numbers(func, args, operands)
        arguments = map_leaves(node_of, (args, kwargs or {}))
        had_effect, self.had_effect = self.had_effect, False
        result = super().__torch_dispatch__(func, types, args, kwargs)
        results = leaves_of(StandIn, result)
        if not torch.is_grad_enabled():
            self._untracked += [x for x in results if x._node is None]
        if self.had_effect or any(x._node is None for x in results):
            with C._DisableAutocast():  # its casts have come by as calls of their own
                self.record(aten.clone.default if func is aten.lift_fresh.default else func, arguments, result)
        self.had_effect |= had_effect
        self.operands += operands
        self.results += results
        return result

    def _with_tensors_for_numbers(self, func: OpOverload, args: Args, operands: Sequence[StandIn]) -> Args:
        """A number that C++ has wrapped in a tensor arrives bare, and few operators take it so from Python."""
        if operands and C._should_allow_numbers_as_tensors(func.overloadpacket.__name__):
            return args

        def convert(value: Any, parameter: torch.Argument) -> object:
            if not (isinstance(value, NUMBERS) and isinstance(parameter.type, torch.TensorType)):
                return value
            example = 0.0 if isinstance(value, torch.SymFloat) else 0 if isinstance(value, torch.SymInt) else value
            with C._DisableTorchDispatch():
                alone = torch.float64 if isinstance(example, (float, complex)) else torch.bool
                other = torch.empty(1, dtype=operands[0].dtype if operands else alone)
                dtype = torch.result_type(other, example)
            return self.__torch_dispatch__(aten.scalar_tensor.default, (), (value,), {"dtype": dtype})

        return tuple(map(convert, args, func._schema.arguments))

    def _blank_tangent(self, tangent: StandIn, primal: StandIn, batch_dims: Any) -> object:
        """Zeros that lie in their storage as the primal does in its own, for each member of the tangent's batches."""
        meta = primal._meta
        batch = tangent._meta.shape[:batch_dims]
        size = extent(primal._memory.layout)
        layout = [*batch, *meta.shape], [*layouts.dense((*batch, size))[:-1], *meta.strides]

        def call(op: OpOverload, *args: object, **options: object) -> Any:
            return self.__torch_dispatch__(op, (), tuple(map_leaves(to_torch, args)), options)

        if layouts.is_dense(meta.shape, meta.strides) and equal(meta.numel, size):
            blank = call(aten.empty_strided.default, *layout, dtype=meta.dtype, device=meta.device)
            return call(aten.zeros_like.default, blank)
        storage = call(aten.zeros.default, [*batch, size], dtype=meta.dtype, device=meta.device)
        view = call(aten.as_strided.default, storage, *layout, meta.offset)
        view._memory.base = view  # autograd has not seen the storage
        return view


class Transforms:
    """The transforms that the traced code is inside. torch sees their layers only for the length of one call."""

    def __init__(self) -> None:
        self.layers: list[object] = []  # the outermost first
        self.dual_level: int | None = None  # of forward-mode autograd
        self.entered_at = 0  # the break step before the outermost transform
        self._facades: dict[int, StandIn] = {}  # by the id of the wrapper, which each keeps alive

    @property
    def are_active(self) -> bool:
        return bool(self.layers) or self.dual_level is not None

    def cover(self, operands: Sequence[StandIn]) -> bool:
        """Whether a call must be recorded flat. Wrappers outlive their layer in the function that `vjp` gives."""
        return self.are_active or any(x._wrapper is not None for x in operands)

    def refuse(self, what: str) -> None:
        if self.are_active:
            raise Unsupported(f"{what} under a torch.func transform or forward-mode autograd")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the layers on torch's stack, and takes off whichever are there afterwards."""
        for layer in self.layers:
            FUNCTORCH.push_dynamic_layer_stack(layer)
        try:
            yield
        finally:
            depth = FUNCTORCH.get_dynamic_layer_stack_depth()
            self.layers = [FUNCTORCH.pop_dynamic_layer_stack() for _ in range(depth)][::-1]

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Has calls recorded as they are outside any transform."""
        state = self.layers, self.dual_level
        self.layers, self.dual_level = [], None
        try:
            yield
        finally:
            self.layers, self.dual_level = state

    def leave_dual_level(self) -> None:
        """That level belongs to the process, so it must be left even if tracing stops inside it."""
        if self.dual_level is not None:
            C._exit_dual_level(level=self.dual_level)
            self.dual_level = None

    def call(self, function: Callable[..., object], args: Sequence[object], kwargs: Kwargs) -> object:
        """Calls a function on the wrappers behind its arguments. Its results are for `facades`."""
        args, kwargs = map_leaves(wrapper_of, (tuple(args), kwargs))
        torch.clear_autocast_cache()  # a cast that an earlier call made within itself has no node
        with self.applied(), transform_rules():
            return function(*args, **kwargs)

    def facades(self, result: object) -> object:
        """A call's results, as traced code may hold them."""
        if is_sequence(result) and leaves_of(torch.Tensor, result):
            return type(result)([self.facades(item) for item in result])  # type: ignore[call-arg]
        if not (isinstance(result, torch.Tensor) and FUNCTORCH.is_functorch_wrapped_tensor(result)):
            return result
        shape, strides = (tuple(map(from_torch, sizes)) for sizes in (result.shape, result.stride()))
        meta = TensorMeta(shape, result.dtype, result.device, strides)
        if id(result) not in self._facades:
            self._facades[id(result)] = StandIn(meta)
        facade = self._facades[id(result)]
        facade._wrapper = result
        if isinstance(values := beneath_derivatives(result), StandIn):
            facade._constant = values._constant  # it only tells capture to try `item`, which asks the stand-in
        if facade._meta != meta:  # as after `unsqueeze_`
            facade._restride(meta)
        return facade


def wrapper_of(value: object) -> object:
    """The wrapper, if the value is a facade."""
    return value._wrapper if type(value) is StandIn and value._wrapper is not None else value


def beneath_derivatives(value: object) -> object:
    """The stand-in that has a facade's values. Under a batch there is none, and this gives that batch's wrapper."""
    value = wrapper_of(value)
    while isinstance(value, torch.Tensor) and FUNCTORCH.is_gradtrackingtensor(value):
        value = FUNCTORCH.get_unwrapped(value)
    return value
