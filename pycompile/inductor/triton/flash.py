"""Flash attention's forward: an online softmax over tiles of keys, of scores that are any function of the products.

With a few queries, as in decoding, the time goes into reading keys and values, so each is read at most once: the query
heads that share a key head are the rows of one tile. If that gives few programs, the keys are split into pieces, whose
results a second kernel combines.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch

from pycompile.diagnostics import log
from pycompile.graph import Node, TensorMeta
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, Index
from pycompile.inductor.ir.expressions import Op, walk
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Store, digits
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, reduce
from pycompile.inductor.triton import scalars
from pycompile.inductor.triton.blocks import MIN_PROGRAMS, power_of_two
from pycompile.inductor.triton.grid import Grid
from pycompile.inductor.triton.launch import kernel_launch
from pycompile.inductor.triton.module import print_module
from pycompile.inductor.triton.printer import Body, Printer
from pycompile.prims import ops
from pycompile.prims.core import FLOATS
from pycompile.records import NamedTuple
from pycompile.runtime.gpu import cuda
from pycompile.runtime.gpu.triton_kernels import Blocks
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

FEW_QUERIES = 16
MAX_HEAD_BYTES = 512
TILE_SIDE = 16  # the least that tensor cores take
TILE_BYTES = 16 << 10  # of the keys of one step, or of their values
LONG_CACHE = 4096  # keys that a symbolic length is expected to reach
STATISTICS = 4  # columns behind a piece's weighted sums: its highest score, the sum of its weights, and padding
TENSOR_CORES = 80  # the first architecture whose products Triton does not widen to float32
# For many queries, by the bytes of a factor and the most features.
TALL_TILES = {
    2: {64: Blocks(128, 64, 4), 128: Blocks(128, 64, 8), 256: Blocks(64, 32, 4)},
    4: {64: Blocks(64, 32, 4), 128: Blocks(32, 32, 4), 256: Blocks(16, 16, 4)},
}

apply = simplify.apply


class Operands(NamedTuple):
    """All are computed where they are read."""

    query: Lazy
    key: Lazy
    value: Lazy
    score: Callable[[Op, Index], Op]  # in float32, of the product at a batch, a head, a query and a key
    # For each query, how many keys there are from the first that it sees on, and up to the last. They broadcast.
    reach: tuple[Lazy, Lazy] | None


class _Tiling(NamedTuple):
    group: int  # of heads, whose queries are the rows of the same tiles
    pieces: int  # of the keys
    blocks: Blocks


@dataclasses.dataclass(eq=False, repr=False)
class _Product(Op):
    """That of the query in a tile's row with the key in its column."""

    label = "product"
    row: Size
    column: Size

    def parts(self) -> Sequence[Op | Size]:
        return self.row, self.column


def suits(query: TensorMeta, key: TensorMeta, value: TensorMeta) -> bool:
    if query.ndim != 4 or query.dtype not in FLOATS - {torch.float64} or 0 in (*query.shape, *key.shape, *value.shape):
        return False
    widths = query.shape[3], value.shape[3]
    return (
        all(isinstance(size, int) for size in (query.shape[1], key.shape[1], *widths))
        and key.shape[:3] == value.shape[:3]
        and key.shape[0] == query.shape[0]
        and key.shape[2] != 1
        and max(map(hint, widths)) * query.dtype.itemsize <= MAX_HEAD_BYTES
    )


def has_few_queries(query: TensorMeta) -> bool:
    return isinstance(query.shape[2], int) and query.shape[2] <= FEW_QUERIES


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
    return max(power_of_two(hint(size)), TILE_SIDE)


def _piece_count(tiles: int, steps: int) -> int:
    """Enough to occupy the GPU, and more if each still has many steps. A second launch costs about two steps."""
    pieces = max(min(MIN_PROGRAMS // 2 // tiles, steps), min(4 * MIN_PROGRAMS // tiles, steps // 8), 1)
    return pieces if steps - steps / pieces > 2 else 1


def _tile_count(query: TensorMeta, group: int, height: int) -> Size:
    batch, heads, queries, _ = query.shape
    return batch * (heads // group) * expr.ceildiv(group * queries, height)


def _tiling(operands: Operands) -> _Tiling:
    query = operands.query.meta
    _, _, keys, width = operands.value.meta.shape
    side = max(_side(query.shape[3]), _side(width))
    is_widened = query.device.type == "cuda" and cuda.architecture(query.device) < TENSOR_CORES
    if not has_few_queries(query):
        tiles = TALL_TILES[4 if is_widened else query.dtype.itemsize]
        return _Tiling(1, 1, next(blocks for most, blocks in tiles.items() if side <= most))
    group = _group_size(operands)
    expected = keys if isinstance(keys, int) else max(hint(keys), LONG_CACHE)
    step = min(TILE_BYTES // (side * query.dtype.itemsize), 32 if is_widened else 128, _side(expected))
    pieces = _piece_count(max(hint(_tile_count(query, group, TILE_SIDE)), 1), -(-expected // step))
    return _Tiling(group, pieces, Blocks(TILE_SIDE, step, 4))


def attend(ctx: Lowering, node: Node, meta: TensorMeta, operands: Operands) -> Lazy:
    """Launches the kernel, for a result that is laid out as `meta` says."""
    group, pieces, blocks = tiling = _tiling(operands)
    partial = meta.like((*meta.shape[:3], pieces, meta.shape[3] + STATISTICS), torch.float32)
    result = Buffer(meta._replace(offset=0) if pieces == 1 else partial)
    printer = _Printer(operands, result, tiling)
    printed = print_module([printer.body()])
    log.stage("kernels", lambda: f"# {blocks}\n{printed.source}", [node.origin] if node.origin else [], "Triton kernel")
    programs = _tile_count(meta, group, blocks.height) * pieces
    stores = [Store(result, 0, printer.score)]
    ctx.program.steps.append(kernel_launch(printed, [blocks], (programs,), walk(printer.expressions), stores))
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

    def __init__(self, operands: Operands, result: Buffer, tiling: _Tiling) -> None:
        query, key, value, score, reach = operands
        group, self.pieces, self.blocks = tiling
        batch, heads, queries, depth = query.meta.shape
        _, key_heads, keys, width = value.meta.shape
        self.limits = {"b": batch, "g": heads // group, "x": group * queries, "r": keys, "j": keys}
        self.limits |= {"k": depth, "l": depth, "c": width}
        symbols = {name: Symbol(name, limit=limit) for name, limit in self.limits.items()}
        super().__init__(Grid(symbols["x"], symbols["r"], (), is_tiled=True))
        at = {name: 0 if self.limits[name] == 1 else symbol.expr for name, symbol in symbols.items()}
        member, position = digits(at["x"], [group, queries])
        self.row = at["b"], at["g"] * group + member, position
        shared = at["b"], at["g"] * (group * key_heads) // heads
        self.columns_of_row = at["c"]
        self.result, self.dtype = result, query.meta.dtype

        self.query = query.at((*self.row, at["k"]))
        self.key = key.at((*shared, at["r"], at["l"]))
        self.values = value.at((*shared, at["j"], at["c"]))
        self.products = _Product(torch.float32, symbols["x"].expr, symbols["r"].expr)
        self.score = score(self.products, (*self.row, at["r"]))
        self.reach = [
            x.at([0 if size == 1 else i for i, size in zip(self.row, x.meta.shape, strict=True)]) for x in reach or ()
        ]
        self.expressions = [self.query, self.key, self.values, self.score, *self.reach]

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
        """A head's last tile comes first, since under a causal mask it takes the longest."""
        groups = self.limits["g"]
        self.emit(f"tiles = {self.size(expr.ceildiv(self.limits['x'], self.blocks.height))}")
        self.emit(f"piece = program % {self.pieces}")
        self.emit(f"tile = program // {self.pieces}")
        self.axis("b", f"tile // (tiles * {groups}) + tl.zeros([1, 1], INDEX)")
        self.axis("g", f"tile // tiles % {groups} + tl.zeros([1, 1], INDEX)")
        self.axis("x", "(tiles - 1 - tile % tiles) * HEIGHT + tl.arange(0, HEIGHT)[:, None]")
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
        outside = self.open_loop("range(start, stop, WIDTH)", [self.key, self.values, self.score], {"r", "j"})
        self.axis("r", "first + tl.arange(0, WIDTH)[None, :].to(INDEX)", "stop")
        self.axis("j", "first + tl.arange(0, WIDTH)[:, None].to(INDEX)", "stop")
        key, values = self.factor(self.key, frozenset("bglr")), self.factor(self.values, frozenset("bgjc"))
        nothing = "tl.zeros([HEIGHT, WIDTH], tl.float32)"
        self.names[self.products] = self.define(f"add_product({nothing}, query, {key}, {kind})")
        self.emit(f'scores = tl.where(r_mask, {self.value(self.score)}, float("-inf"))')
        self.emit("scores = tl.broadcast_to(scores, [HEIGHT, WIDTH])")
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
