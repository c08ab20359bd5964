"""The primitives. Each stands here once, with its shape rule, the types it takes, and its meaning in torch.

Operands of an elementwise primitive have one shape and one dtype: broadcasting and promotion are explicit.
"""

from __future__ import annotations

import copyreg
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from pycompile.graph import TensorMeta
from pycompile.graph.operators import Kind
from pycompile.graph.randomness import draw_seed
from pycompile.prims.core import (
    BOOL,
    COMPLEX,
    DTYPES,
    ELEMENTS,
    FLOATS,
    FUNCTION_COST,
    INEXACT,
    INTEGERS,
    PRIMS,
    IndexMap,
    Prim,
    Value,
    compute_dtype,
    require,
)
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, hint, product, total
from pycompile.symbolic.scope import depends_on_data, equal, same_shape

T = TypeVar("T")
Shape = Sequence[Size]
Index = Sequence[Size]
NUMBERS, BITS = FLOATS | INTEGERS, INTEGERS | BOOL


def broadcast_shapes(*shapes: Shape) -> tuple[Size, ...]:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            are_by_data = depends_on_data(size) and depends_on_data(result[dim])  # equal ones may well be 1
            if size in (1, result[dim]) or (are_by_data and equal(size, result[dim])):
                continue
            if equal(result[dim], 1):
                result[dim] = size if depends_on_data(size) or not equal(size, 1) else 1
            elif not equal(size, 1):
                require(equal(size, result[dim]))
                result[dim] = size if isinstance(size, int) else result[dim]
    return tuple(result)


def broadcast_to(x: Value, shape: Shape) -> Value:
    return x if x.shape == tuple(shape) else expand(x, tuple(shape))


def _aligned(*operands: object, conditions: int = 0) -> tuple[Value, ...]:
    """The operands as tensors of one shape. Numbers take the dtype of the last tensor."""
    tensors = [x for x in operands if isinstance(x, Value)]
    shape, like = broadcast_shapes(*[x.shape for x in tensors]), tensors[-1]
    assert any(isinstance(x, Value) for x in operands[conditions:]), "no operand gives the dtype"
    return tuple(
        broadcast_to(x, shape) if isinstance(x, Value) else full(shape, x, like.dtype, like.device) for x in operands
    )


def _elementwise(
    name: str,
    dtypes: frozenset[torch.dtype],
    *,
    result: torch.dtype | None = None,
    impl: Callable[..., torch.Tensor] | None = None,
    cost: int = FUNCTION_COST,
    checks_integers: bool = False,
    keeps_range: bool = False,
) -> Prim:
    """A primitive on operands of one of these dtypes. By default it means what torch's function of that name does."""

    def infer(first: TensorMeta, *others: TensorMeta) -> TensorMeta:
        require(first.dtype in dtypes and all(other.dtype == first.dtype for other in others))
        return first.like(first.shape, result)

    impl = impl or getattr(torch, name)
    return Prim(
        name,
        Kind.ELEMENTWISE,
        infer,
        impl,
        prepare=_aligned,
        cost=cost,
        checks_integers=checks_integers,
        keeps_range=keeps_range,
    )


def _quotient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode="trunc")


add = _elementwise("add", ELEMENTS, cost=1)
mul = _elementwise("mul", ELEMENTS, cost=1)
sub = _elementwise("sub", NUMBERS | COMPLEX, cost=1)
neg = _elementwise("neg", NUMBERS | COMPLEX, cost=1)
abs = _elementwise("abs", NUMBERS, cost=1)
maximum = _elementwise("maximum", DTYPES, cost=1, keeps_range=True)
minimum = _elementwise("minimum", DTYPES, cost=1, keeps_range=True)
div = _elementwise("div", INEXACT, cost=4)
# Within two units in the last place. Only decompositions for a GPU make it, where exact division has a slow branch.
approximate_div = _elementwise("approximate_div", FLOATS, impl=torch.div, cost=4)
quotient = _elementwise("quotient", INTEGERS, impl=_quotient, checks_integers=True)
fmod = _elementwise("fmod", NUMBERS, checks_integers=True)

eq = _elementwise("eq", ELEMENTS, result=torch.bool, cost=1)
ne = _elementwise("ne", ELEMENTS, result=torch.bool, cost=1)
lt = _elementwise("lt", DTYPES, result=torch.bool, cost=1)
le = _elementwise("le", DTYPES, result=torch.bool, cost=1)

bitwise_and = _elementwise("bitwise_and", BITS, cost=1, keeps_range=True)
bitwise_or = _elementwise("bitwise_or", BITS, cost=1, keeps_range=True)
bitwise_xor = _elementwise("bitwise_xor", BITS, cost=1, keeps_range=True)
bitwise_not = _elementwise("bitwise_not", BITS, cost=1)
bitwise_left_shift = _elementwise("bitwise_left_shift", INTEGERS, cost=1)
bitwise_right_shift = _elementwise("bitwise_right_shift", INTEGERS, cost=1)

copysign = _elementwise("copysign", FLOATS, cost=1)
floor = _elementwise("floor", FLOATS, cost=1)
ceil = _elementwise("ceil", FLOATS, cost=1)
trunc = _elementwise("trunc", FLOATS, cost=1)
round = _elementwise("round", FLOATS, cost=1)
sqrt = _elementwise("sqrt", INEXACT, cost=4)
pow = _elementwise("pow", FLOATS)
exp = _elementwise("exp", INEXACT)
expm1 = _elementwise("expm1", FLOATS)
log = _elementwise("log", INEXACT)
log1p = _elementwise("log1p", FLOATS)
sin = _elementwise("sin", FLOATS)
cos = _elementwise("cos", FLOATS)
tanh = _elementwise("tanh", FLOATS)
atan2 = _elementwise("atan2", FLOATS)
erf = _elementwise("erf", FLOATS)
hypot = _elementwise("hypot", FLOATS)
RARE_FUNCTIONS = [
    _elementwise(name, FLOATS)
    for name in "tan asin acos atan sinh cosh asinh acosh atanh exp2 log2 log10 erfc lgamma".split()
]

# Of an element from the mean of its row. Only `inductor/rewrites.py` makes it, for a target that has a rule for it.
squared_deviation = _elementwise("squared_deviation", FLOATS, impl=lambda x, mean: (x - mean).square(), cost=2)


def _where(condition: TensorMeta, a: TensorMeta, b: TensorMeta) -> TensorMeta:
    require(condition.dtype == torch.bool and a.dtype == b.dtype)
    return a.like(a.shape)


def _bounds_check(index: torch.Tensor, size: int) -> torch.Tensor:
    if bool(((index < 0) | (index >= size)).any()):
        raise IndexError("index out of range")
    return index


def _converted(x: TensorMeta, dtype: torch.dtype) -> TensorMeta:
    require(x.dtype not in COMPLEX or dtype in COMPLEX | BOOL)  # eager warns of dropping an imaginary part
    return x.like(x.shape, dtype)


def _checked(index: TensorMeta, size: Size) -> TensorMeta:
    return index.like(index.shape)


where = Prim(
    "where", Kind.ELEMENTWISE, _where, torch.where, functools.partial(_aligned, conditions=1), cost=1, keeps_range=True
)
convert = Prim("convert", Kind.ELEMENTWISE, _converted, torch.Tensor.to, cost=1)
bounds_check = Prim("bounds_check", Kind.ELEMENTWISE, _checked, _bounds_check, cost=1, checks_integers=True)
# Computes every element of its operand, for the checks among them that no result depends on. It has no result.
evaluate = Prim("evaluate", Kind.CHECK, lambda x: x, lambda x: None)


# Complex numbers. `complex_parts.py` says what the primitives above mean for them, in terms of these three.


def _complex(real: TensorMeta, imag: TensorMeta) -> TensorMeta:
    require(real.dtype == imag.dtype and real.dtype in (torch.float32, torch.float64))
    return real.like(real.shape, real.dtype.to_complex())


def _part(z: TensorMeta) -> TensorMeta:
    require(z.dtype in COMPLEX)
    return z.like(z.shape, z.dtype.to_real())


complex = Prim("complex", Kind.ELEMENTWISE, _complex, torch.complex, _aligned, cost=0)
real = Prim("real", Kind.ELEMENTWISE, _part, torch.real, cost=0)
imag = Prim("imag", Kind.ELEMENTWISE, _part, torch.imag, cost=0)


# Tensors made from nothing.


def _new(shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorMeta:
    require(dtype in ELEMENTS)
    return TensorMeta(tuple(shape), dtype, device, layouts.dense(shape))


def _full(shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    exact = torch.float64 if isinstance(value, float) or dtype in FLOATS else torch.int64
    exact = torch.complex128 if dtype in COMPLEX else exact
    exact = torch.uint64 if exact is torch.int64 and value >= 2**63 else exact  # as eager takes such a scalar
    return torch.tensor(value, dtype=exact, device=device).to(dtype).expand(list(shape))


full = Prim("full", Kind.SOURCE, lambda shape, value, dtype, device: _new(shape, dtype, device), _full)
iota = Prim("iota", Kind.SOURCE, lambda n, dtype, device: _new((n,), dtype, device),
            lambda n, dtype, device: torch.arange(n, dtype=dtype, device=device))  # fmt: skip
constant = Prim("constant", Kind.SOURCE, lambda t: _new(t.shape, t.dtype, t.device), lambda t: t)
# A scalar of the CPU's on another device. Kernels there are given it by value, which takes no copy and no wait.
from_host = Prim("from_host", Kind.SOURCE, lambda x, device: _new((), x.dtype, device), torch.Tensor.to)
# Two random words from torch's generator. All other random numbers are a function of them and of their position.
seed = Prim("seed", Kind.RANDOM, lambda device: _new((2,), torch.int32, device), draw_seed)


# Views. Each is defined by a function from the operand's shape and the other arguments to an `IndexMap`.


def _view(index_map: Callable[..., IndexMap], impl: Callable[..., torch.Tensor] | None = None) -> Prim:
    def infer(x: TensorMeta, *args: object) -> TensorMeta:
        shape, source = index_map(x.shape, *args)

        def address(axis: int | None) -> Size:
            index = source([int(dim == axis) for dim in range(len(shape))])
            return total(position * step for position, step in zip(index, x.strides, strict=True))

        start = address(None)
        strides = tuple(address(axis) - start for axis in range(len(shape)))
        return TensorMeta(tuple(shape), x.dtype, x.device, strides, x.offset + start)

    def strided(x: torch.Tensor, *args: object) -> torch.Tensor:
        view = infer(TensorMeta(tuple(x.shape), x.dtype, x.device, x.stride(), int(x.storage_offset())), *args)
        return x.as_strided(
            [*map(hint, view.shape)], [*map(hint, view.strides)], hint(view.offset) if view.numel else 0
        )

    return Prim(index_map.__name__, Kind.VIEW, infer, impl or strided, index_map=index_map)


def replaced(items: Sequence[T], dim: int, *new: T) -> tuple[T, ...]:
    """The items, with none or more in place of the one at `dim`."""
    return (*items[:dim], *new, *items[dim + 1 :])


@_view
def permute(shape: Shape, dims: Sequence[int]) -> IndexMap:
    require(sorted(dims) == list(range(len(shape))))
    return [shape[dim] for dim in dims], lambda index: [index[list(dims).index(dim)] for dim in range(len(shape))]


@_view
def expand(shape: Shape, wider: Shape) -> IndexMap:
    added = len(wider) - len(shape)
    require(added >= 0)
    kept = [size == wide or (size != 1 and equal(size, wide)) for size, wide in zip(shape, wider[added:], strict=True)]
    require(all(same or equal(size, 1) for same, size in zip(kept, shape, strict=True)))
    return wider, lambda index: [position if same else 0 for position, same in zip(index[added:], kept, strict=True)]


@_view
def narrow(shape: Shape, dim: int, start: Size, length: Size, step: Size) -> IndexMap:
    return replaced(shape, dim, length), lambda index: replaced(index, dim, start + index[dim] * step)


@_view
def select(shape: Shape, dim: int, position: Size) -> IndexMap:
    return replaced(shape, dim), lambda index: (*index[:dim], position, *index[dim:])


@_view
def unsqueeze(shape: Shape, dim: int) -> IndexMap:
    return (*shape[:dim], 1, *shape[dim:]), lambda index: replaced(index, dim)


@_view
def windows(shape: Shape, dim: int, count: Size, size: Size, step: Size, dilation: Size) -> IndexMap:
    """`count` sliding windows along `dim`; the position within a window is a new last dimension."""
    return (*replaced(shape, dim, count), size), lambda i: replaced(i[:-1], dim, i[dim] * step + i[-1] * dilation)


@_view
def diagonal(shape: Shape, length: Size) -> IndexMap:
    """The diagonal of the last two dimensions."""
    return (*shape[:-2], length), lambda index: (*index, index[-1])


@functools.partial(_view, impl=torch.flip)
def flip(shape: Shape, dims: Sequence[int]) -> IndexMap:
    return shape, lambda index: [shape[dim] - 1 - i if dim in dims else i for dim, i in enumerate(index)]


def _reshape(x: TensorMeta, shape: Shape) -> TensorMeta:
    require(equal(x.numel, product(shape)))
    return x.like(shape)._replace(offset=x.offset)


reshape = Prim("reshape", Kind.VIEW, _reshape, torch.reshape)


# Memory layout. It is the back end's to choose, except where `require_strides` fixes it.


def copy_with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return x.new_empty_strided(x.shape, [*map(hint, layouts.preserved(x.shape, strides))]).copy_(x)


def _require_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return x if x.stride() == tuple(strides) else copy_with_strides(x, strides)


def _as_strided(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


# It gives the strides asked for if they are dense or the operand has them already, else their dense counterpart.
require_strides = Prim(
    "require_strides", Kind.LAYOUT, lambda x, strides: x._replace(strides=tuple(strides)), _require_strides
)
unalias = Prim("unalias", Kind.LAYOUT, lambda x: x, lambda x: copy_with_strides(x, x.stride()))
as_strided = Prim(
    "as_strided",
    Kind.LAYOUT,
    lambda x, shape, strides, offset: TensorMeta(tuple(shape), x.dtype, x.device, tuple(strides), x.offset + offset),
    _as_strided,
)


# Moving data.


def _cat(pieces: Sequence[TensorMeta], dim: int) -> TensorMeta:
    first = pieces[0]
    require(all(same_shape(replaced(x.shape, dim), replaced(first.shape, dim)) for x in pieces))
    require(all(x.dtype == first.dtype and x.ndim == first.ndim for x in pieces))
    return first.like(replaced(first.shape, dim, total(x.shape[dim] for x in pieces)))


def _padded(x: TensorMeta, margins: Sequence[tuple[Size, Size]], value: object) -> TensorMeta:
    return x.like(before + size + after for size, (before, after) in zip(x.shape, margins, strict=True))


def _pad(x: torch.Tensor, margins: Sequence[tuple[int, int]], value: float) -> torch.Tensor:
    return torch.constant_pad_nd(x, [n for pair in reversed(margins) for n in pair], value)


Picks = Sequence[torch.Tensor | int]


def _positions(x: torch.Tensor, shape: Sequence[int], picks: Picks) -> tuple[torch.Tensor, ...]:
    axes = torch.meshgrid([torch.arange(n, device=x.device) for n in shape], indexing="ij") if shape else ()
    return tuple(axes[pick] if isinstance(pick, int) else pick for pick in picks)


def _take(x: torch.Tensor, shape: Sequence[int], picks: Picks) -> torch.Tensor:
    return x[_positions(x, shape, picks)].expand(shape)


def _after_put(x: TensorMeta, picks: Sequence[TensorMeta | int], values: TensorMeta, accumulate: bool) -> TensorMeta:
    require(x.device.type == "cpu" or not torch.are_deterministic_algorithms_enabled())  # a GPU keeps no order
    return x.like(x.shape)


def _put(x: torch.Tensor, picks: Picks, values: torch.Tensor, accumulate: bool) -> torch.Tensor:
    return x.contiguous().index_put(_positions(x, values.shape, picks), values, accumulate)


def put_in_place(x: torch.Tensor, picks: Picks, values: torch.Tensor, accumulate: bool) -> None:
    view = x.data  # which has a version counter of its own
    if picks:
        view.index_put_(_positions(x, values.shape, picks), values, accumulate)
    else:
        view.copy_(view + values if accumulate else values)


def _write(
    x: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    picks: Picks,
    values: torch.Tensor,
    accumulate: bool,
) -> torch.Tensor:
    result = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    put_in_place(result.as_strided(shape, strides, offset), picks, values, accumulate)
    return result


cat = Prim("cat", Kind.MOVEMENT, _cat, torch.cat)
# A `cat` that may take over the storage of its first piece, an input. Only `inductor/passes/appends.py` makes it.
append = Prim("append", Kind.MOVEMENT, _cat, torch.cat)
pad = Prim("pad", Kind.MOVEMENT, _padded, _pad)  # no dimension that gets a margin may be empty
# For each dimension of the operand, `picks` holds an axis of the result or a tensor of indices that are in range.
take = Prim("take", Kind.MOVEMENT, lambda x, shape, picks: x.like(shape), _take)
# The reverse of `take`: a copy of the operand, with the values written or added, in order, where `picks` says.
put = Prim("put", Kind.MOVEMENT, _after_put, _put)
# The next version of an input: a `put` into the view of it that a shape, strides and an offset give. Each version has
# at most one successor, so a back end can write in place, once it has computed what it still needs from the old one.
write = Prim("write", Kind.WRITE, lambda x, *arguments: x, _write)


def _reduction(name: str, dtypes: frozenset[torch.dtype], combine: Prim) -> Prim:
    def infer(x: TensorMeta, dims: Sequence[int]) -> TensorMeta:
        require(x.dtype in dtypes)
        return x.like(size for dim, size in enumerate(x.shape) if dim not in dims)

    def one_by_one(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
        return functools.reduce(getattr(torch, name), sorted(dims, reverse=True), x).to(x.dtype)

    return Prim(name, Kind.REDUCTION, infer, one_by_one, combine=combine)


sum = _reduction("sum", NUMBERS | COMPLEX, add)
prod = _reduction("prod", NUMBERS, mul)
amax = _reduction("amax", DTYPES, maximum)
amin = _reduction("amin", DTYPES, minimum)


def identity_of(reduction: Prim, dtype: torch.dtype) -> float:
    """The number that a reduction starts from."""
    if reduction.combine in (add, mul):
        return 0 if reduction.combine is add else 1
    lowest, highest = _range_of(dtype)
    return lowest if reduction is amax else highest


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype in FLOATS:
        return -math.inf, math.inf
    return (0, 1) if dtype in BOOL else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def keeping_dtype(scan: Callable[..., torch.Tensor], x: torch.Tensor, dim: int) -> torch.Tensor:
    return scan(x, dim, dtype=x.dtype)


def _scan(name: str, combine: Prim) -> Prim:
    def infer(x: TensorMeta, dim: int) -> TensorMeta:
        require(x.dtype in NUMBERS | COMPLEX)
        return x.like(x.shape)

    return Prim(name, Kind.SCAN, infer, functools.partial(keeping_dtype, getattr(torch, name)), combine=combine)


cumsum = _scan("cumsum", add)
cumprod = _scan("cumprod", mul)


# Products, for which a back end has a library or a template. Those of 16-bit floats are float32, so that a bias can be
# added before the one rounding.


def _product(name: str, shape: Callable[..., Shape], impl: Callable[..., torch.Tensor]) -> Prim:
    def infer(a: TensorMeta, b: TensorMeta, *options: object) -> TensorMeta:
        require(a.dtype == b.dtype and a.dtype in NUMBERS | COMPLEX and a.ndim == b.ndim)
        return a.like(shape(a.shape, b.shape, *options), compute_dtype(a.dtype))

    def widened(a: torch.Tensor, b: torch.Tensor, *options: object) -> torch.Tensor:
        return impl(a.to(compute_dtype(a.dtype)), b.to(compute_dtype(a.dtype)), *options)

    return Prim(name, Kind.PRODUCT, infer, widened)


def _multiplied(a: Shape, b: Shape) -> Shape:
    require(equal(a[-1], b[-2]) and same_shape(a[:-2], b[:-2]))
    return (*a[:-1], b[-1])


def _convolved(
    x: Shape,
    weight: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    *eager_call: bool,
) -> Shape:
    channels_in, channels_out = weight[1] * groups, weight[0]
    if transposed:
        channels_in, channels_out = channels_out, channels_in
    require(equal(x[1], channels_in) and equal(weight[0] % groups, 0))
    sizes = []
    for n, k, s, p, d, extra in zip(x[2:], weight[2:], stride, padding, dilation, output_padding, strict=True):
        reach = d * (k - 1) + 1
        sizes.append((n - 1) * s - 2 * p + reach + extra if transposed else (n + 2 * p - reach) // s + 1)
    return (x[0], channels_out, *sizes)


def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *eager_call: bool,
) -> torch.Tensor:
    return torch.convolution(x, weight, None, stride, padding, dilation, transposed, output_padding, groups)


def _unread(like: torch.Tensor, shape: Sequence[int], channels_last: bool) -> torch.Tensor:
    """An operand of which ATen takes only the shape and the layout."""
    order = layouts.channels_last_order(len(shape)) if channels_last else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=like.dtype, device=like.device)


def input_gradient(
    grad: torch.Tensor,
    weight: torch.Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
) -> torch.Tensor:
    """A transposed convolution, by the call that eager's backward makes."""
    options = stride, padding, dilation, False, [0] * len(stride), groups, [True, False, False]
    unread = _unread(grad, shape, channels_last)
    return torch.ops.aten.convolution_backward.default(grad, unread, weight, None, *options)[0]


def correlate(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
) -> torch.Tensor:
    unread = _unread(x, shape, channels_last)
    options = stride, padding, dilation, False, [0] * len(stride), groups, [False, True, False]
    return torch.ops.aten.convolution_backward.default(grad, x, unread, None, *options)[1]


matmul = _product("matmul", _multiplied, torch.matmul)
convolution = _product("convolution", _convolved, convolve)
# Of a convolution that is not transposed. It takes the result's gradient, the input, and then the weight's shape.
weight_gradient = _product("weight_gradient", lambda grad, x, shape, *options: shape, correlate)


def _integer_matmul_meta(a: TensorMeta, b: TensorMeta) -> TensorMeta:
    require(a.dtype == b.dtype == torch.int8 and a.ndim == b.ndim == 2)
    return a.like(_multiplied(a.shape, b.shape), torch.int32)


integer_matmul = Prim("integer_matmul", Kind.PRODUCT, _integer_matmul_meta, torch._int_mm)


def _biased_meta(a: TensorMeta, b: TensorMeta, bias: TensorMeta) -> TensorMeta:
    return a.like((a.shape[0], b.shape[1]), compute_dtype(a.dtype))


def _biased_matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    wide = compute_dtype(a.dtype)
    return torch.addmm(bias.to(wide), a.to(wide), b.to(wide))


def _gelu_matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(_biased_matmul(a, b, bias), approximate="tanh")


# They add a vector to each row. Only `inductor/rewrites.py` makes them, for a target that has rules for them.
biased_matmul = Prim("biased_matmul", Kind.PRODUCT, _biased_meta, _biased_matmul)
gelu_matmul = Prim("gelu_matmul", Kind.PRODUCT, _biased_meta, _gelu_matmul)


def dense_flex_attention(
    scores: torch.Tensor, products: object, query: object, key: object, value: torch.Tensor, *rest: object
) -> torch.Tensor:
    weights = torch._safe_softmax(scores, -1).to(value.dtype)
    return (weights.unflatten(1, (value.shape[1], -1)) @ value.unsqueeze(2)).flatten(1, 2)


def _flex_attention_meta(
    scores: TensorMeta, products: object, query: object, key: TensorMeta, value: TensorMeta, visible: object
) -> TensorMeta:
    require(same_shape(key.shape[:3], value.shape[:3]))
    return value.like((*scores.shape[:3], value.shape[3]))


flex_attention = Prim("flex_attention", Kind.PRODUCT, _flex_attention_meta, dense_flex_attention)


def _named(name: str) -> Prim:
    return PRIMS[name]


copyreg.pickle(Prim, lambda prim: (_named, (prim.name,)))  # so loading one imports this module, which defines it
