"""Attention of a few queries, as in decoding. Its time goes into reading keys and values, so each is read at most once.

The query heads that share a key head are the rows of one tile. If that gives few programs, the keys are split into
pieces, whose results a second kernel combines. All operands are computed where they are read.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

import torch

from pycompile.diagnostics import log
from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, Index
from pycompile.inductor.ir.expressions import Op, walk
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Store, digits, extent
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, reduce
from pycompile.inductor.target import Rule
from pycompile.inductor.triton import scalars
from pycompile.inductor.triton.blocks import MIN_PROGRAMS
from pycompile.inductor.triton.grid import Grid
from pycompile.inductor.triton.launch import kernel_launch
from pycompile.inductor.triton.module import print_module
from pycompile.inductor.triton.printer import Body, Printer
from pycompile.prims import ops
from pycompile.prims.decompositions.helpers import aten
from pycompile.runtime.gpu.triton_kernels import Blocks
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint
from pycompile.tracing.schemas import named_arguments

ATTENTIONS = (
    *[getattr(aten, f"_scaled_dot_product_{kind}_attention").default for kind in ("flash", "efficient", "cudnn")],
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
FEW_QUERIES = 16
MAX_HEAD_BYTES = 512
TILE_SIDE = 16  # the least that tensor cores take
TILE_BYTES = 16 << 10  # of the keys of one step, or of their values
LONG_CACHE = 4096  # keys that a symbolic length is expected to reach
# A mask hides a key that it puts this far below its row's highest. torch gives cuDNN this number for a boolean mask.
HIDDEN = -65504.0
STATISTICS = 4  # columns behind a piece's weighted sums: its highest score, the sum of its weights, and padding

apply = simplify.apply


class Operands(NamedTuple):
    query: Lazy
    key: Lazy
    value: Lazy
    mask: Lazy | None  # in float32, with four dimensions
    reach: tuple[Lazy, Lazy] | None  # as `_reach` gives it
    scale: simplify.Scalar


def few_queries_or(otherwise: Rule | None, ctx: Lowering, node: Node, *args: object, **kwargs: object) -> object:
    """The rule for the forward of a library's attention, of which only the first result may be needed."""
    assert isinstance(node.target, torch._ops.OpOverload)
    given = named_arguments(node.target, node.args, dict(node.kwargs))
    is_plain = not given.get("dropout_p") and not given.get("is_causal")
    if not is_plain or not _suits(node) or {user.args[1] for user in ctx.usage.users[node]} != {0}:
        return otherwise(ctx, node, *args, **kwargs) if otherwise else ctx.call(node.target, args, kwargs, node.meta)
    query, key, value = (_unstored(ctx, node.operand(at)) for at in range(3))
    mask = reach = None
    if isinstance(bias := given.get("attn_bias") or given.get("attn_mask"), Node):
        mask = _broadcast(converted(_unstored(ctx, bias), torch.float32))
        checks_indices = any(op.may_fail for op in walk([key.any_element(), value.any_element()]))
        if mask.meta.shape[3] != 1 and not checks_indices:
            reach = ctx.reaches[bias] = ctx.reaches.get(bias) or _reach(ctx, bias, mask)
    scale = cast("simplify.Scalar | None", kwargs.get("scale"))
    scale = 1 / math.sqrt(hint(query.meta.shape[3])) if scale is None else scale
    return [_attend(ctx, node, Operands(query, key, value, mask, reach, scale))]


def _suits(node: Node) -> bool:
    query, key, value = (node.operand(at).tensor for at in range(3))
    if query.ndim != 4 or query.dtype == torch.float64 or 0 in (*query.shape, *key.shape, *value.shape):
        return False
    _, heads, queries, depth = query.shape
    widths = depth, value.shape[3]
    return (
        all(isinstance(size, int) for size in (heads, key.shape[1], queries, *widths))
        and key.shape[:3] == value.shape[:3]
        and key.shape[0] == query.shape[0]
        and key.shape[2] != 1
        and hint(queries) <= FEW_QUERIES
        and max(map(hint, widths)) * query.dtype.itemsize <= MAX_HEAD_BYTES
    )


def _unstored(ctx: Lowering, operand: Node) -> Lazy:
    """The operand before it was laid out for the library. Nothing then reads that copy, so it is never made."""
    has_source = operand.target is ops.require_strides and operand.operand(0) in ctx.values
    return ctx.tensor(operand.operand(0) if has_source else operand)


def _broadcast(mask: Lazy) -> Lazy:
    """The mask with four dimensions, of size 1 where it does not vary. Any index will do along those."""
    shape = (1,) * (4 - mask.meta.ndim) + mask.meta.shape
    axes = [Symbol(f"i{dim}", limit=size) for dim, size in enumerate(shape)]

    def element(index: Index) -> Op:
        return mask.at([0 if size == 1 else i for i, size in zip(index, shape, strict=True)][4 - mask.meta.ndim :])

    used = element([axis.expr for axis in axes]).symbols
    shape = tuple(extent(axis) if axis in used else 1 for axis in axes)
    return Lazy(mask.meta.like(shape), element, [mask])


def _reach(ctx: Lowering, node: Node, mask: Lazy) -> tuple[Lazy, Lazy]:
    """For each row of the mask, how many keys there are from the first that it shows on, and up to the last."""
    peaks = reduce(ctx, node, ops.amax, mask, [3])
    keys = mask.meta.shape[3]

    def count(from_first: bool, index: Index) -> Op:
        gap = apply(ops.sub, torch.float32, mask.at(index), peaks.at(index[:3]))
        is_hidden = apply(ops.le, torch.bool, gap, simplify.constant(HIDDEN, torch.float32))
        counted = keys - index[3] if from_first else index[3] + 1
        return apply(ops.where, torch.int64, is_hidden, simplify.index(0), simplify.index(counted))

    meta = mask.meta._replace(dtype=torch.int64)
    counts = [Lazy(meta, functools.partial(count, from_first), [mask, peaks]) for from_first in (True, False)]
    onwards, up_to = (ctx.program.realize(reduce(ctx, node, ops.amax, x, [3])) for x in counts)
    return onwards, up_to


def _group_size(operands: Operands) -> int:
    """How many neighbouring query heads read the same keys and values, which the program may have repeated."""
    heads, key_heads = (hint(x.meta.shape[1]) for x in (operands.query, operands.key))

    def is_shared(x: Lazy, repeats: int) -> bool:
        batch, _, key, column = (Symbol(f"i{dim}", limit=size).expr for dim, size in enumerate(x.meta.shape))
        group, member = Symbol("group", limit=key_heads // repeats), Symbol("member", limit=repeats)
        return member not in x.at((batch, group.expr * repeats + member.expr, key, column)).symbols

    divisors = [n for n in range(key_heads, 1, -1) if key_heads % n == 0]
    repeats = next((n for n in divisors if is_shared(operands.key, n) and is_shared(operands.value, n)), 1)
    return heads // key_heads * repeats


def _side(size: Size) -> int:
    return max(1 << (hint(size) - 1).bit_length(), TILE_SIDE)


def _piece_count(tiles: int, steps: int) -> int:
    """Enough to occupy the GPU, and more if each still has many steps. A second launch costs about two steps."""
    pieces = max(min(MIN_PROGRAMS // 2 // tiles, steps), min(4 * MIN_PROGRAMS // tiles, steps // 8), 1)
    return pieces if steps - steps / pieces > 2 else 1


def _attend(ctx: Lowering, node: Node, operands: Operands) -> Lazy:
    meta = ctx.usage.users[node][0].tensor
    batch, heads, queries, width = meta.shape
    _, _, keys, depth = operands.key.meta.shape
    group = _group_size(operands)
    expected = keys if isinstance(keys, int) else max(hint(keys), LONG_CACHE)
    step = min(TILE_BYTES // (max(_side(depth), _side(width)) * meta.dtype.itemsize), 128, _side(expected))
    tiles = batch * (heads // group) * expr.ceildiv(group * queries, TILE_SIDE)
    pieces = _piece_count(max(hint(tiles), 1), -(-expected // step))

    partial = meta.like((batch, heads, queries, pieces, width + STATISTICS), torch.float32)
    result = Buffer(meta._replace(offset=0) if pieces == 1 else partial)
    printer = _Printer(operands, result, group, pieces)
    printed = print_module([printer.body()])
    blocks = Blocks(TILE_SIDE, step, 4)
    log.stage("kernels", lambda: f"# {blocks}\n{printed.source}", [node.origin] if node.origin else [], "Triton kernel")
    stores = [Store(result, 0, printer.scale)]
    ctx.program.steps.append(kernel_launch(printed, [blocks], (tiles * pieces,), walk(printer.expressions), stores))
    if pieces == 1:
        return Lazy.of(result)
    return Lazy.of(ctx.program.store(converted(_combined(ctx, node, Lazy.of(result)), meta.dtype), meta.strides))


def _combined(ctx: Lowering, node: Node, partial: Lazy) -> Lazy:
    """The pieces' sums, on a common scale. Each column finds that scale for itself, so that one kernel does it all."""
    *rows, pieces, columns = partial.meta.shape
    width, dtype = columns - STATISTICS, torch.float32
    terms = partial.meta.like((*rows, width, pieces))
    zero, one, lowest = (simplify.constant(x, dtype) for x in (0, 1, -math.inf))

    def part(index: Index, column: Size) -> Op:
        return partial.at((*index[:3], index[4], column))

    def unless(x: Op, value: Op, instead: Op) -> Op:
        return apply(ops.where, dtype, apply(ops.eq, torch.bool, x, value), instead, x)

    peaks = reduce(ctx, node, ops.amax, Lazy(terms, lambda index: part(index, width), [partial]), [4])

    def scaled(is_total: bool, index: Index) -> Op:
        gap = apply(ops.sub, dtype, part(index, width), unless(peaks.at(index[:4]), lowest, zero))
        return apply(ops.mul, dtype, apply(ops.exp, dtype, gap), part(index, width + 1 if is_total else index[3]))

    sums, totals = (
        reduce(ctx, node, ops.sum, Lazy(terms, functools.partial(scaled, is_total), [partial, peaks]), [4])
        for is_total in (False, True)
    )
    return Lazy(sums.meta, lambda i: apply(ops.div, dtype, sums.at(i), unless(totals.at(i), zero, one)), [sums, totals])


class _Printer(Printer):
    """Prints the kernel. Its products are q[x, k] @ key[l, r] and weights[x, r] @ value[j, c].

    A program has one batch `b`, one group of heads `g`, one tile of their rows `x`, and one piece of the keys.
    """

    def __init__(self, operands: Operands, result: Buffer, group: int, pieces: int) -> None:
        query, key, value, mask, reach, scale = operands
        batch, heads, queries, depth = query.meta.shape
        _, key_heads, keys, width = value.meta.shape
        self.limits = {"b": batch, "g": heads // group, "x": group * queries, "r": keys, "j": keys}
        self.limits |= {"k": depth, "l": depth, "c": width}
        symbols = {name: Symbol(name, limit=limit) for name, limit in self.limits.items()}
        super().__init__(Grid(symbols["x"], symbols["r"], (), is_tiled=True))
        at = {name: 0 if self.limits[name] == 1 else symbol.expr for name, symbol in symbols.items()}
        member, position = digits(at["x"], [group, queries])
        self.row = at["b"], at["g"] * group + member, position
        shared = at["b"], at["g"] * (group * key_heads // heads)
        self.columns_of_row = at["c"]
        self.result, self.pieces, self.dtype = result, pieces, query.meta.dtype

        self.query = query.at((*self.row, at["k"]))
        self.key = key.at((*shared, at["r"], at["l"]))
        self.values = value.at((*shared, at["j"], at["c"]))
        self.scale = simplify.constant(scale, torch.float32)
        self.bias = [mask.at((*self.row, at["r"]))] if mask else []
        self.reach = [
            x.at([0 if size == 1 else i for i, size in zip(self.row, x.meta.shape, strict=True)]) for x in reach or ()
        ]
        self.expressions = [self.query, self.key, self.values, self.scale, *self.bias, *self.reach]

    def body(self) -> Body:
        self.place()
        self.choose_keys()
        self.walk_keys()
        self.write()
        return self.finished(programs="")

    def axis(self, name: str, code: str, limit: str = "") -> None:
        self.emit(f"{name} = {code}")
        self.emit(f"{name}_mask = {name} < {limit or self.size(self.limits[name])}")

    def place(self) -> None:
        tiles, groups = expr.ceildiv(self.limits["x"], TILE_SIDE), self.limits["g"]
        self.emit(f"piece = program % {self.pieces}")
        self.emit(f"tile = program // {self.pieces}")
        self.axis("b", f"tile // {tiles * groups} + tl.zeros([1, 1], INDEX)")
        self.axis("g", f"tile // {tiles} % {groups} + tl.zeros([1, 1], INDEX)")
        self.axis("x", f"tile % {tiles} * HEIGHT + tl.arange(0, HEIGHT)[:, None]")
        for name, shape in (("k", "[None, :]"), ("l", "[:, None]"), ("c", "[None, :]")):
            self.axis(name, f"tl.arange(0, {_side(self.limits[name])}){shape}.to(INDEX)")

    def choose_keys(self) -> None:
        """The pieces divide the stretch of keys that any row of the tile sees."""
        keys = self.size(self.limits["r"])
        onwards, up_to = [f"tl.max({self.value(x)}).to(INDEX)" for x in self.reach] or [keys, keys]
        self.emit(f"start, stop = {keys} - {onwards}, {up_to}")
        if self.pieces > 1:
            self.emit(f"share = (stop - start + {self.pieces} * WIDTH - 1) // ({self.pieces} * WIDTH) * WIDTH")
            self.emit("start += piece * share")
            self.emit("stop = tl.minimum(stop, start + share)")

    def walk_keys(self) -> None:
        """The online softmax. A row that has seen only minus infinity is not shifted, so its weights are 0."""
        kind = scalars.stored_type(self.dtype)
        self.emit(f"query = {self.factor(self.query, frozenset('bgxk'))}.to({kind})")
        self.emit('peak = tl.full([HEIGHT, 1], float("-inf"), tl.float32)')
        self.emit("total = tl.zeros([HEIGHT, 1], tl.float32)")
        self.emit(f"sums = tl.zeros([HEIGHT, {_side(self.limits['c'])}], tl.float32)")
        needed = [self.key, self.values, self.scale, *self.bias]
        outside = self.open_loop("range(start, stop, WIDTH)", needed, {"r", "j"})
        self.axis("r", "first + tl.arange(0, WIDTH)[None, :].to(INDEX)", "stop")
        self.axis("j", "first + tl.arange(0, WIDTH)[:, None].to(INDEX)", "stop")
        key, values = self.factor(self.key, frozenset("bglr")), self.factor(self.values, frozenset("bgjc"))
        self.emit(f"scores = add_product(tl.zeros([HEIGHT, WIDTH], tl.float32), query, {key}, {kind})")
        scores = " + ".join([f"scores * {self.value(self.scale)}", *map(self.value, self.bias)])
        self.emit(f'scores = tl.where(r_mask, {scores}, float("-inf"))')
        self.emit("higher = tl.maximum(peak, tl.max(scores, 1)[:, None])")
        self.emit('shift = tl.where(higher == float("-inf"), 0, higher)')
        self.emit("weights, decay = tl.exp(scores - shift), tl.exp(peak - shift)")
        self.emit("peak, total = higher, total * decay + tl.sum(weights, 1)[:, None]")
        self.emit(f"sums = add_product(sums * decay, weights, {values}, {kind})")
        self.close_loop(outside)

    def write(self) -> None:
        if self.pieces == 1:
            normalised = scalars.converted("(sums / tl.where(total == 0, 1, total))", torch.float32, self.dtype)
            return self.store_part(self.columns_of_row, "bgxc", f"{normalised}.to({scalars.stored_type(self.dtype)})")
        self.store_part(self.columns_of_row, "bgxc", "sums")
        self.store_part(self.limits["c"], "bgx", "peak")
        self.store_part(self.limits["c"] + 1, "bgx", "total")

    def store_part(self, column: Size, axes: str, code: str) -> None:
        piece = [Symbol("piece", limit=self.pieces).expr] if self.pieces > 1 else []
        pointer = self.pointer(self.result, self.result.address((*self.row, *piece, column)), frozenset(axes))
        self.emit(f"tl.store({pointer}, {code}, {self.mask(frozenset(axes))})")
