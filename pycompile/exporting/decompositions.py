"""Decompositions for exported models alone. They are there because ATen is not, and may well be slower than it."""

from __future__ import annotations

import functools
import itertools
import math

import torch

from pycompile.inductor.cpp.templates.structs import FLOAT_DTYPES, MAX_HEAD_WIDTH
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.helpers import (
    aten,
    filled,
    is_float,
    isnan,
    lowest,
    positions,
    reduce,
    wrap_dim,
)
from pycompile.prims.decompositions.resampling import fold
from pycompile.prims.registry import Table, decomposes, decomposes_static
from pycompile.symbolic.expr import Size, bounds
from pycompile.symbolic.scope import at_most, equal, less, specialize

MAX_ROUNDS = 32  # of selecting the next best element
MAX_RANKED = 4096  # elements along a dimension, each of which is compared with every other
BILINEAR, NEAREST = 0, 1
ZEROS, BORDER = 0, 1

STANDALONE: Table = {}

decomposes_static(aten.col2im, table=STANDALONE)(fold)


@decomposes_static(aten._weight_norm_interface.default, table=STANDALONE)
def weight_norm(direction: Value, length: Value, dim: int = 0) -> tuple[Value, Value]:
    require(is_float(direction) and length.ndim == direction.ndim)
    wide, others = direction.widened(), [other for other in range(direction.ndim) if other != dim]
    norms = ops.sqrt(reduce(ops.sum, wide * wide, others))
    return (wide * (length.to(wide.dtype) / norms)).to(direction.dtype), norms


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default, table=STANDALONE)
def attention(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value]:
    """For heads that no template takes. It holds all the scores."""
    batch, heads, queries, width = query.shape
    require(not (isinstance(width, int) and width <= MAX_HEAD_WIDTH and query.dtype in FLOAT_DTYPES))
    require(not dropout_p and all(less(0, size) for size in (*query.shape, *key.shape)))
    count, keys = batch * key.shape[1], key.shape[2]  # the heads that share a key head are rows of one matrix
    rows = heads // key.shape[1] * queries

    def product(a: Value, b: Value, depth: Size, columns: Size) -> Value:
        result = ops.matmul(ops.reshape(a, (count, rows, depth)), ops.reshape(b.widened(), (count, depth, columns)))
        return ops.reshape(result, (batch, heads, queries, columns))

    scores = product(query.widened(), ops.permute(key, (0, 1, 3, 2)), width, keys)
    scores = scores / ops.sqrt(filled(scores, width, ())) if scale is None else scores * scale
    scores = scores if attn_mask is None else scores + attn_mask.to(scores.dtype)
    scores = ops.where(positions(scores, 3) <= positions(scores, 2), scores, -math.inf) if is_causal else scores
    peak = reduce(ops.amax, scores, (3,))
    is_blind = ops.eq(peak, -math.inf)  # a query that sees no key gives zeros
    peak = ops.where(is_blind, 0, peak)
    weights = ops.exp(scores - peak)
    total = ops.where(is_blind, 1, reduce(ops.sum, weights, (3,)))
    result = product(weights, value, keys, value.shape[3]) / total
    return result.to(query.dtype), ops.select(ops.log(total) + peak, 3, 0)


def _picked(x: Value, dim: int, index: Value) -> tuple[Value, Value]:
    return ops.take(x, index.shape, ops.replaced(range(x.ndim), dim, index)), index


def _sortable(x: Value, dim: int) -> int:
    require(x.ndim and x.dtype != torch.bool and all(less(0, size) for size in x.shape))
    return wrap_dim(dim, x.ndim)


def _order(x: Value, dim: int, descending: bool) -> Value:
    """The indices of a stable sort, in which NaN is the greatest. An element's place is how many precede it."""
    require(bounds(x.shape[dim])[1] <= MAX_RANKED)
    own, other = ops.unsqueeze(x, dim + 1), ops.unsqueeze(x, dim)
    low, high = (own, other) if descending else (other, own)
    is_tie = ops.eq(own, other) | (isnan(own) & isnan(other))
    is_earlier = positions(other, dim + 1) < positions(own, dim)
    precedes = ops.where(is_tie, is_earlier, (low < high) | isnan(high))
    places = ops.sum(precedes.to(torch.int32), (dim + 1,)).to(torch.int64)
    indices = ops.broadcast_to(positions(x, dim), x.shape)
    return ops.put(filled(indices, 0), ops.replaced(range(x.ndim), dim, places), indices, False)


@decomposes(aten.sort.default, aten.sort.stable, table=STANDALONE)
def sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Value, Value]:
    dim = _sortable(x, dim)
    return _picked(x, dim, _order(x, dim, descending))


@decomposes(aten.topk.default, table=STANDALONE)
def topk(x: Value, k: Size, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> tuple[Value, Value]:
    dim = _sortable(x, dim)
    size = x.shape[dim]
    require(less(0, k) and at_most(k, size))
    if bounds(k)[1] > MAX_ROUNDS:
        return _picked(x, dim, ops.narrow(_order(x, dim, largest), dim, 0, k, 1))
    place, keys = positions(x, dim), x.widened()
    keys = keys if largest else -keys if is_float(x) else ~keys
    is_free = filled(x, 1).to(torch.bool)
    chosen = []
    for _ in range(specialize(k)):
        competes = is_free if largest else is_free & ~isnan(keys)
        best = reduce(ops.amax, ops.where(competes, keys, lowest(keys.dtype)), (dim,))
        # Where no number is the best, the first NaN is next.
        priority = ops.where(ops.eq(keys, best), place, ops.where(isnan(keys), place + size, 2 * size))
        first = reduce(ops.amin, ops.where(is_free, priority, 2 * size), (dim,))
        chosen.append(ops.where(first < size, first, first - size))
        is_free = is_free & ops.ne(place, chosen[-1])
    return _picked(x, dim, ops.cat(chosen, dim))


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, table=STANDALONE)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    require(is_float(x) and grid.dtype == x.dtype and mode in (BILINEAR, NEAREST) and padding in (ZEROS, BORDER))
    require(all(less(0, size) for size in (*x.shape, *grid.shape)))
    require(equal(grid.shape[0], x.shape[0]) and equal(grid.shape[-1], x.ndim - 2))
    shape = (*x.shape[:2], *grid.shape[1:-1])

    def neighbours(axis: int, size: Size) -> list[tuple[Value, Value, Value]]:
        """The index of each along an axis, its weight, and whether it lies inside."""
        where = ops.unsqueeze(ops.select(grid, grid.ndim - 1, x.ndim - 3 - axis), 1).widened() + 1
        where = where / 2 * (size - 1) if align_corners else (where * size - 1) / 2
        where = ops.minimum(ops.maximum(where, 0), size - 1) if padding == BORDER else where
        first = ops.floor(where) if mode == BILINEAR else ops.round(where)
        taps = (
            [(first, first + 1 - where), (first + 1, where - first)]
            if mode == BILINEAR
            else [(first, filled(first, 1))]
        )
        found = []
        for at, weight in taps:
            is_inside = (at >= 0) & (at <= size - 1)
            found.append((ops.broadcast_to(ops.where(is_inside, at, 0).to(torch.int64), shape), weight, is_inside))
        return found

    total = filled(x.widened(), 0, shape)
    for corner in itertools.product(*itertools.starmap(neighbours, enumerate(x.shape[2:]))):
        indices, weights, insides = zip(*corner, strict=True)
        value = ops.where(functools.reduce(Value.__and__, insides), ops.take(x, shape, (0, 1, *indices)).widened(), 0)
        total = total + value * functools.reduce(Value.__mul__, weights)
    return total.to(x.dtype)
