"""`flex_attention`. The user's functions of one score are traced on all scores at once, and go into the template."""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import TailCall, handler, named_handler
from pycompile.errors import Unsupported
from pycompile.graph import Node, leaves
from pycompile.prims.decompositions.products import VISIBILITY_BLOCK, flex_attention_op
from pycompile.prims.registry import DECOMPOSITIONS
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

RANK = 4  # batch, head, query, key
# With the pointwise operators, these mean for all scores at once what they mean for one.
ELEMENTWISE = frozenset(
    "to type float double long int bool half bfloat16 clone detach contiguous where isfinite square softplus "
    "ones_like zeros_like full_like new_ones new_zeros new_full new_tensor clip __invert__".split()
)
ALIASES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and": "mul", "or": "mul", "xor": "mul"}
POINTWISE = {
    op.overloadpacket for op, entry in DECOMPOSITIONS.items() if entry.pointwise and isinstance(op, OpOverload)
}


class AllAtOnce:
    """Checks and rewrites the calls of a function whose arguments have gained four dimensions."""

    def __init__(self, t: Trace, arguments: Sequence[StandIn]) -> None:
        self.trace = t
        self.start = len(t.recorder.graph.nodes)
        self.batched = {x._node for x in arguments}
        self.subscripts: dict[Any, tuple[Any, ...]] = {}  # of `table[i]`, on its way to `table[i][j]`

    def __call__(self, function: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        self.catch_up()
        if function is torch.Tensor.__getitem__ and (earlier := self.subscripts.get(args[0]._node)):
            return function, (earlier[0], (*earlier[1:], *_as_tuple(args[1])))
        return function, args

    def catch_up(self) -> None:
        recorder = self.trace.recorder
        for node in recorder.graph.nodes[self.start :]:
            if any(x in self.subscripts for x in node.operands):
                raise Unsupported("a function of flex_attention uses a whole row of a tensor")
            if self.batched.isdisjoint(node.operands):
                continue
            if node.target is torch.Tensor.__getitem__ and node.args[0] not in self.batched:
                table = node.operand(0)
                indices = _as_tuple(node.args[1])
                if not all(type(x) is int or (isinstance(x, Node) and x in self.batched) for x in indices):
                    raise Unsupported("a function of flex_attention slices a tensor")
                if len(indices) < table.tensor.ndim:
                    self.subscripts[node] = tuple(recorder.stand_ins.get(x, x) for x in (table, *indices))
                    continue
            elif not _is_elementwise(node.target) or any(
                x not in self.batched and x.tensor.ndim for x in node.operands
            ):
                raise Unsupported(f"a function of flex_attention calls {node.operator.name}")
            if node.tensor.ndim:
                self.batched.add(node)
        self.start = len(recorder.graph.nodes)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_elementwise(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    stems = {name.strip("_"), name.strip("_").removeprefix("r")} if name.startswith("__") else {name}
    return name in ELEMENTWISE or any(
        getattr(aten, ALIASES.get(stem, stem), None) in POINTWISE for stem in stems if stem
    )


def on_all(function: Any, *arguments: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("only capture can do this")


@handler(on_all)
def _on_all(t: Trace, function: Any, *arguments: Any) -> Any:
    t.recorder.adapter = adapter = AllAtOnce(t, arguments)
    try:
        result = t.realize(t.call(function, *arguments))
        adapter.catch_up()
    finally:
        t.recorder.adapter = None
    if type(result) is not StandIn or result.ndim != (RANK if result._node in adapter.batched else 0):
        raise Unsupported("a function of flex_attention does not give one number")
    return result


def _positions(sizes: Sequence[Any], device: torch.device, multiple: int = 1) -> list[torch.Tensor]:
    """The batch, head, query and key indices. The last two are padded to a multiple by repeating their end."""
    ends = [*sizes[:2], *[(size + multiple - 1) // multiple * multiple for size in sizes[2:]]]
    axes = [torch.arange(end, device=device).clamp(max=size - 1) for end, size in zip(ends, sizes, strict=True)]
    return [axis.view([-1 if dim == place else 1 for dim in range(RANK)]) for place, axis in enumerate(axes)]


def _visible_blocks(mask_mod: Any, sizes: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Which blocks of scores have any unmasked. As in eager, only `mask_mod` counts, never a stale block mask."""
    places = _positions(sizes, device, VISIBILITY_BLOCK)
    mask = on_all(mask_mod, *places)
    mask = mask.expand(torch.broadcast_shapes(mask.shape, places[2].shape, places[3].shape))
    return mask.unflatten(3, (-1, VISIBILITY_BLOCK)).unflatten(2, (-1, VISIBILITY_BLOCK)).any(5).any(3)


def _attention(query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: Any, options: Any) -> Any:
    """What is interpreted in place of the `flex_attention` operator. Its statistics are logarithms to base 2."""
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = [x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value)]
    with torch.autocast(query.device.type, enabled=False):
        group = query.shape[1] // key.shape[1]
        wide = torch.promote_types(query.dtype, torch.float32)
        keys, values = [x.unsqueeze(2).expand(query.shape[0], -1, group, -1, -1).flatten(1, 2) for x in (key, value)]
        products = query.to(wide) @ keys.to(wide).mT
        places = [x.expand(products.shape) for x in _positions(products.shape, query.device)]
        scores = torch.where(on_all(block_mask[-1], *places), on_all(score_mod, products * scale, *places), -math.inf)
        scores = scores.expand(products.shape).to(wide)
        if scores.requires_grad or value.requires_grad or key.shape[0] != query.shape[0]:
            result = torch._safe_softmax(scores, -1).to(query.dtype) @ values
        else:
            visible = _visible_blocks(block_mask[-1], products.shape, query.device)
            result = flex_attention_op(scores, products, query, key, value, visible)
        return _laid_out_like(result, query), scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _laid_out_like(result: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(query).copy_(result) if result.shape == query.shape else result


named_handler("torch._higher_order_ops.flex_attention", "FlexAttentionHOP.__call__")(
    lambda t, operator, *args: TailCall(_attention, args)
)


def _unmasked(query: torch.Tensor, key: Any, block_size: int, mask_mod: Any) -> Any:
    """A substitute for an empty block mask, with all that `flex_attention` reads. A real one would take `vmap`."""
    fields = {"kv_num_blocks": query, "BLOCK_SIZE": (block_size, block_size), "mask_mod": mask_mod}
    return types.SimpleNamespace(**fields, as_tuple=lambda: (mask_mod,))


@named_handler("torch.nn.attention.flex_attention", "_create_empty_block_mask")
def empty_block_mask(t: Trace, query: Any, key: Any) -> TailCall:
    module = t.heap.track_external(sys.modules["torch.nn.attention.flex_attention"])
    return TailCall(
        _unmasked, (query, key, *[t.call(getattr, module, x) for x in ("_LARGE_SPARSE_BLOCK_SIZE", "noop_mask")])
    )


@named_handler("torch._dynamo.decorators", "mark_static")
def mark_static(t: Trace, tensor: Any, index: Any = None) -> None:
    shape = t.call(getattr, tensor, "shape")
    t.as_constant(
        [shape[dim] for dim in (range(len(shape)) if t.as_constant(index) is None else leaves(t.as_constant(index)))]
    )
