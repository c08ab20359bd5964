"""The dispatch mode under which torch's own code runs on stand-ins, and which can record the ATen calls it makes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves
from pycompile.graph.assumptions import add_checks
from pycompile.graph.ir import is_custom_operator, is_sequence
from pycompile.graph.modes import DispatchMode
from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims.registry import DECOMPOSITIONS
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, total
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import at_most, less, same_shape
from pycompile.tracing import schemas
from pycompile.tracing.constants import folded, is_small
from pycompile.tracing.library_shapes import REVEALING
from pycompile.tracing.matmul import symbolic_matmul
from pycompile.tracing.rewrites import rewrite_for
from pycompile.tracing.schemas import aten
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import HAS_NO_DATA, Memory, StandIn

# With the elementwise operators, these are the ones in which a float can vary without a new compilation.
TAKE_REALS = (aten.scalar_tensor.default, aten.full.default, aten.full_like.default, aten.fill_.Scalar)


class Tracer(DispatchMode):
    """Answers ATen calls on stand-ins with new stand-ins, and records them if it is given a graph."""

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__()
        self.graph = graph
        self.touched: list[Memory] = []  # what was written to or addressed, for the caller to look through
        self.had_effect = self.met_custom_operator = False
        self.conjugates: list[tuple[Memory, Memory]] = []  # of copies that eager would have made views, and of what
        self.from_factory: StandIn | None = None
        self.exits = contextlib.ExitStack()

    def __enter__(self) -> Tracer:
        self.exits.enter_context(symbolic_matmul())
        return super().__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.exits:
            super().__exit__(kind, error, traceback)
        if isinstance(error, RuntimeError) and HAS_NO_DATA in str(error):
            raise Unsupported("an operator reads sizes from a tensor's values") from error

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs)
        except Unsupported as unsupported:
            if self.graph is not None:
                unsupported.at(self.graph.provenance)
            raise

    def call(self, op: OpOverload, *args: object, **kwargs: object) -> StandIn:
        """Traces a call that gives one tensor."""
        return self._dispatch(op, args, kwargs)

    def call_several(self, op: OpOverload, *args: object) -> Sequence[StandIn]:
        """Traces a call that gives a list or a tuple of tensors."""
        return self._dispatch(op, args, {})

    def _dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default and not isinstance(args[0], StandIn):
            return self._adopt(args[0])
        args, kwargs = map_leaves(self._adopt, (args, kwargs or {}))
        rewrite = rewrite_for(self, func, args, kwargs)
        self.from_factory = None
        if rewrite:
            return rewrite.replace(self, *args, **kwargs)
        if func not in TAKE_REALS and not _decomposes_pointwise(_functional(func, args)):
            args, kwargs = map_leaves(
                lambda leaf: float(leaf) if isinstance(leaf, SymbolicFloat) else leaf, (args, kwargs)
            )
        if torch.Tag.inplace_view in func.tags:
            return self._restride(func, args, kwargs)
        if written := schemas.written_names(func, args):
            if _is_strided_draw(func, args, written):
                return self._draw(func, args, kwargs)
            return self._write(func, args, kwargs, written)
        meta = infer(func, *_metas((args, kwargs)))
        if func is aten.as_strided.default:
            self._address(args[0]._memory, meta)
        result = self._results(self._record(func, args, kwargs, meta), meta, args[0] if schemas.is_view(func) else None)
        if isinstance(result, StandIn):
            result._constant = folded(func, args, kwargs, meta)
            self.from_factory = result if schemas.is_factory(func) else None
        return result

    def _adopt(self, leaf: Any) -> Any:
        """Our form of an argument. A real tensor can only be a literal that this very call made, and is recorded."""
        if isinstance(leaf, StandIn) or not isinstance(leaf, torch.Tensor):
            return from_torch(leaf)
        if leaf.layout != torch.strided or leaf.requires_grad:
            raise Unsupported("a call made a tensor that cannot be a constant")
        meta = TensorMeta((), leaf.dtype, leaf.device, ()).like(leaf.shape)
        result = self._results(self._record(aten.lift_fresh_copy.default, (leaf.contiguous(),), {}, meta), meta, None)
        result._constant = leaf.contiguous() if is_small(meta) else None
        return result

    def _record(self, op: OpOverload | StridedDraw, args: Any, kwargs: Any, meta: Any) -> Any:
        self.had_effect |= meta is None or op in REVEALING or torch.Tag.nondeterministic_seeded in op.tags
        self.met_custom_operator |= is_custom_operator(op)
        if self.graph is None:
            return None
        add_checks(self.graph)
        is_training = op in schemas.NOTICE_GRAD_MODE and torch.is_grad_enabled()
        target = schemas.ForTraining(op) if is_training and isinstance(op, OpOverload) else op
        return self.graph.unpack(self.graph.add(target, map_leaves(node_of, args), map_leaves(node_of, kwargs), meta))

    def _results(self, node: Any, meta: Any, viewed: StandIn | None) -> Any:
        if is_sequence(meta):
            results = [self._results(node and node[index], item, viewed) for index, item in enumerate(meta)]
            return results if isinstance(meta, list) else tuple(results)
        if not isinstance(meta, TensorMeta):
            return to_torch(meta)
        tensor = StandIn(meta, None if viewed is None else viewed._memory)
        tensor._node = node
        return tensor

    def _address(self, memory: Memory, view: TensorMeta) -> None:
        if view.dtype != memory.layout.dtype or not at_most(_extent(view), _extent(memory.layout)):
            raise Unsupported("as_strided reaches outside the tensor it is given")
        if not layouts.is_dense(memory.layout.shape, memory.layout.strides):
            raise Unsupported("as_strided on a tensor with gaps or overlaps")
        memory.addressed = True
        self.touched.append(memory)

    def _restride(self, op: OpOverload, args: Any, kwargs: Any) -> StandIn:
        tensor: StandIn = args[0]
        twin = schemas.out_of_place(op)
        if op is aten.detach_.default and not tensor.requires_grad:
            return tensor
        if isinstance(twin, schemas.OnCopies) or not schemas.is_view(twin):
            raise Unsupported(f"{op} changes a tensor's storage")
        if tensor._memory.is_input and tensor is tensor._memory.base:
            raise Unsupported(f"{op} changes the shape of an input in place")
        view = self._dispatch(twin, args, kwargs)
        tensor._restride(view._meta)
        tensor._node = view._node
        tensor._constant = None
        return tensor

    def _draw(self, op: OpOverload, args: Any, kwargs: Any) -> StandIn:
        target = args[0]
        layout = args[0]._meta
        meta = layout._replace(strides=layouts.preserved(layout.shape, layout.strides), offset=0)
        node = self._record(StridedDraw(op), (target, layout.strides, *args[1:]), kwargs, meta)
        return self._dispatch(aten.copy_.default, (target, self._results(node, meta, None)), {})

    def _write(self, op: OpOverload, args: Any, kwargs: Any, written: Sequence[str]) -> Any:
        arguments = schemas.named_arguments(op, args, kwargs)
        twin, twin_args, twin_kwargs = schemas.out_of_place_call(op, args, kwargs)
        if rewrite_for(self, twin, twin_args, twin_kwargs):
            raise Unsupported(f"{op} writes to an `out` argument")
        results = infer(twin, *_metas((twin_args, twin_kwargs)))
        results = tuple(results) if isinstance(results, tuple) and is_sequence(results) else (results,)
        new = results[: -len(written)]
        updates = results[-len(written) :]
        operands = [leaf for leaf in leaves(arguments) if isinstance(leaf, StandIn)]
        for name, update in zip(written, updates, strict=True):
            for target, meta in zip(leaves(arguments.get(name)), leaves(update), strict=True):
                if target is not None:
                    _check_write(op, target, meta, operands, exact_dtype=name != "self")
                    target._memory.writes += 1
                    self.touched.append(target._memory)
        self.had_effect = True
        fresh = iter(self._results(self._record(op, args, kwargs, new), new, None))
        returned = [next(fresh) if name is None else arguments[name] for name in schemas.returned_arguments(op)]
        return schemas.as_returned(returned)


def _is_strided_draw(op: OpOverload, args: Any, written: Sequence[str]) -> bool:
    is_draw = op.namespace == "aten" and torch.Tag.nondeterministic_seeded in op.tags and written == ("self",)
    return is_draw and not layouts.is_contiguous(args[0]._meta.shape, args[0]._meta.strides)


def _decomposes_pointwise(op: OpOverload | schemas.OnCopies) -> bool:
    return isinstance(op, OpOverload) and op in DECOMPOSITIONS and DECOMPOSITIONS[op].pointwise


def _functional(op: OpOverload, args: Any) -> Any:
    return schemas.out_of_place(op) if schemas.written_names(op, args) else op


def _metas(arguments: Any) -> Any:
    return map_leaves(lambda leaf: leaf._meta if isinstance(leaf, StandIn) else leaf, arguments)


def _extent(meta: TensorMeta) -> Size:
    """One past the last element's position."""
    reach = total((size - 1) * step for size, step in zip(meta.shape, meta.strides, strict=True))
    return 0 if 0 in meta.shape else meta.offset + reach + 1


def _check_write(
    op: OpOverload, target: StandIn, new: TensorMeta, operands: Sequence[StandIn], exact_dtype: bool
) -> None:
    old = target._meta
    fits = new.dtype == old.dtype or (not exact_dtype and torch.can_cast(new.dtype, old.dtype))
    if not fits or not same_shape(old.shape, new.shape) or old.dtype != target._memory.layout.dtype:
        raise Unsupported(f"the result of {op} does not fit the tensor it is written to")
    if any(layouts.may_overlap(meta.shape, meta.strides) for meta in (old, target._memory.layout)):
        raise Unsupported(f"{op} writes to a tensor whose elements share memory")
    sharing = [operand._meta for operand in operands if operand._memory is target._memory]
    if sharing.count(old) > 1 and not _reads_in_step(op):
        raise Unsupported(f"{op} reads memory that it also writes")
    for other in sharing:
        meets = other != old and less(other.offset, _extent(old)) and less(old.offset, _extent(other))
        if meets and not _interleaved(old, other):
            raise Unsupported(f"{op} reads memory that it also writes")


def _reads_in_step(op: OpOverload) -> bool:
    """Whether an operand may be the very tensor written. Other operators refuse that, or read their own writes."""
    is_elementwise = torch.Tag.pointwise in op.tags or _decomposes_pointwise(schemas.out_of_place(op))
    return is_elementwise or op is aten.copy_.default or op.namespace != "aten" or "_foreach" in op.name()


def _interleaved(a: TensorMeta, b: TensorMeta) -> bool:
    """Whether two views, such as columns of one matrix, keep to separate parts of every row."""
    for period in {step for size, step in zip(a.shape, a.strides, strict=True) if size != 1}:
        spans = []
        for view in (a, b):
            inner = [(n - 1) * step for n, step in zip(view.shape, view.strides, strict=True) if step % period != 0]
            spans.append((view.offset % period, view.offset % period + total(inner)))
        (a_first, a_last), (b_first, b_last) = spans
        if less(a_last, period) and less(b_last, period) and (less(a_last, b_first) or less(b_last, a_first)):
            return True
    return False


def node_of(value: Any) -> Node | Any:
    return value._node if isinstance(value, StandIn) else from_torch(value)


StandIn.trace_view = lambda *call: Tracer().__torch_dispatch__(*call)
