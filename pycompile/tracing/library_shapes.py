"""Shape rules for common operators that stay ATen calls. Without one, an operator gets a dry run at each new size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, leaves, leaves_of, map_leaves
from pycompile.graph.ir import Meta, filled_like, is_sequence
from pycompile.graph.randomness import RandomState
from pycompile.prims.core import COMPLEX, FLOATS, INTEGERS, compute_dtype, require
from pycompile.prims.decompositions.helpers import wrap_dim
from pycompile.prims.decompositions.products import attended
from pycompile.prims.ops import broadcast_shapes
from pycompile.prims.registry import in_format, is_channels_last, tensors_in
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, bounds, ceildiv, hint
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import at_most, current_scope, equal, less, same_shape, specialize
from pycompile.tracing import recurrent
from pycompile.tracing.dry_run import infer_by_running
from pycompile.tracing.extrapolation import infer_symbolically
from pycompile.tracing.schemas import aten, named_arguments

Rule = Callable[..., Meta]  # it takes the arguments of the call, with `TensorMeta` for tensors
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[OpOverload, Rule] = {}


def rule(*operators: OpOverload) -> Callable[[RuleT], RuleT]:
    def register(function: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    query: TensorMeta, key: TensorMeta, value: TensorMeta, *args: object, **kwargs: object
) -> tuple[TensorMeta, TensorMeta]:
    # ATen does not check this. An equality would merge the lengths' symbols, and repeated layers would stop matching.
    if not all(at_most(a, b) and at_most(b, a) for a, b in zip(key.shape, value.shape, strict=True)):
        raise Unsupported("attention is given keys and values of different sizes", "Give it one value for each key.")
    log_sums = query.like(query.shape[:3], compute_dtype(query.dtype))
    return attended(query, {"query": query}), attended(log_sums, {"query": query})


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    grad: TensorMeta, query: TensorMeta, key: TensorMeta, value: TensorMeta, *args: object, **kwargs: object
) -> tuple[TensorMeta, ...]:
    return tuple(x.like(x.shape, order=(0, 2, 1, 3)) for x in (query, key, value))


def _attention_on_gpu(
    op: OpOverload,
    rounding: int,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    *args: object,
    **kwargs: object,
) -> Meta:
    """The rule for a GPU's fused attention: a dry run on the example, into which the symbolic sizes are put back.

    What it hands to its backward differs between releases of torch.
    The logarithms of the softmax's sums are padded to a multiple of `rounding`.
    """
    before = RandomState([query.device] if query.device.type == "cuda" else [])  # its dropout draws
    try:
        results = infer_by_running(op, (query, key, value, *args), kwargs, query.device.type == "meta", fix=hint)
    finally:
        before.restore()
    assert is_sequence(results)
    result, log_sums, *rest = results
    assert isinstance(result, TensorMeta)
    batch, heads, length = query.shape[:3]
    require(equal(key.shape[2], value.shape[2]))  # which a kernel in the library's place counts on

    def with_sizes(meta: TensorMeta, *leading: Size) -> TensorMeta:
        require(tuple(map(hint, leading)) == meta.shape[: len(leading)])
        return meta.like((*leading, *meta.shape[len(leading) :]), order=layouts.order_of(meta.strides))

    if isinstance(log_sums, TensorMeta) and log_sums.ndim > 2:
        log_sums = with_sizes(log_sums, batch, heads, log_sums.shape[2] and ceildiv(length, rounding) * rounding)
    lengths = iter((length, key.shape[2]))
    rest = [next(lengths) if type(x) is int else x for x in rest]
    return with_sizes(result, batch, heads, length, value.shape[3]), log_sums, *rest


for _name, _rounding in (("flash", 1), ("efficient", 32), ("cudnn", 1)):
    _op = getattr(aten, f"_scaled_dot_product_{_name}_attention").default
    rule(_op)(functools.partial(_attention_on_gpu, _op, _rounding))


@rule(aten._scaled_dot_product_flash_attention_backward.default)
@rule(aten._scaled_dot_product_cudnn_attention_backward.default)
def attention_backward_on_gpu(
    grad: TensorMeta, query: TensorMeta, key: TensorMeta, value: TensorMeta, *args: object, **kwargs: object
) -> tuple[TensorMeta, ...]:
    return tuple(map(_preserved, (query, key, value)))


@rule(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_attention_backward(
    grad: TensorMeta, query: TensorMeta, key: TensorMeta, value: TensorMeta, *args: object, **kwargs: object
) -> tuple[TensorMeta | None, ...]:
    op = aten._scaled_dot_product_efficient_attention_backward.default
    arguments = named_arguments(op, (grad, query, key, value, *args), kwargs)
    *_, mask_needs_grad = leaves(arguments["grad_input_mask"])
    mask = arguments["attn_bias"]
    if not (mask_needs_grad and isinstance(mask, TensorMeta)):
        return *attention_backward(grad, query, key, value), None
    padded = mask.like((*mask.shape[:-1], ceildiv(mask.shape[-1], 16) * 16))
    return *attention_backward(grad, query, key, value), padded._replace(shape=mask.shape)


def _like_sequence(x: TensorMeta, width: Size, batch_first: object) -> TensorMeta:
    return x.like((*x.shape[:2], width), order=(1, 0, 2) if batch_first else None)


@rule(aten._cudnn_rnn.default)
def recurrent_layers(x: TensorMeta, *args: object) -> tuple[TensorMeta, ...]:
    """Only a dry run tells how much cuDNN reserves for a backward, so training fixes the sizes."""
    op = aten._cudnn_rnn.default
    arguments = named_arguments(op, (x, *args), {})
    if x.ndim != 3 or arguments["dropout"] or arguments["weight_buf"] is not None:
        raise Unsupported(f"{op} is called directly")
    hidden, *cell = tensors_in([arguments["hx"], arguments["cx"]])
    reserved = 0
    if arguments["train"]:
        zeros = map_leaves(lambda y: filled_like(y, 0, specialize) if isinstance(y, TensorMeta) else y, (x, *args))
        reserved = len(cast(torch.Tensor, recurrent.WithWeightBuffer(op)(*zeros)[3]))
    output = _like_sequence(x, hidden.shape[2] * (2 if arguments["bidirectional"] else 1), arguments["batch_first"])
    last = hidden.like(hidden.shape), hidden.like(cell[0].shape if cell else (0,))
    return output, *last, x.like((reserved,), torch.uint8), x.like((0,))


@rule(aten._cudnn_rnn_backward.default)
def recurrent_layers_backward(x: TensorMeta, weights: Sequence[TensorMeta], *args: object) -> Meta:
    arguments = named_arguments(aten._cudnn_rnn_backward.default, (x, weights, *args), {})
    states = [y.like(y.shape) if isinstance(y, TensorMeta) else None for y in (arguments["hx"], arguments["cx"])]
    *_, weights_need_grad = leaves(arguments["output_mask"])
    gradients: list[Meta] = [weight.like(weight.shape) for weight in weights if weights_need_grad]
    return _like_sequence(x, x.shape[2], arguments["batch_first"]), *states, gradients


@rule(aten.addmm.default, aten.baddbmm.default)
def scaled_product(bias: TensorMeta, a: TensorMeta, b: TensorMeta, **factors: object) -> TensorMeta:
    """The rule for `addmm` and `baddbmm` in float16, which are left to ATen."""
    require(bias.dtype == a.dtype == b.dtype == torch.float16 and a.ndim == b.ndim > 1)
    require(same_shape((*a.shape[:-2], a.shape[-1]), b.shape[:-1]))
    shape = (*a.shape[:-1], b.shape[-1])
    require(same_shape(broadcast_shapes(bias.shape, shape), shape))
    return a.like(shape)


def _like_self(x: TensorMeta, *args: object, **kwargs: object) -> TensorMeta:
    return x.like(x.shape)


def _preserved(x: TensorMeta, *args: object, **kwargs: object) -> TensorMeta:
    return x._replace(strides=layouts.preserved(x.shape, x.strides), offset=0)


rule(aten.index_put.default, aten._index_put_impl.default, aten.diagonal_scatter.default)(_preserved)
rule(aten.scatter_reduce.two, aten.index_reduce.default, aten.bernoulli.p)(_like_self)
rule(aten.masked_scatter.default)(lambda x, mask, source: x.like(broadcast_shapes(x.shape, mask.shape)))
rule(aten.uniform.default, aten.normal_functional.default)(_preserved)


@rule(aten.cumsum.default, aten.cumprod.default)
def scan(x: TensorMeta, dim: int, dtype: torch.dtype | None = None) -> TensorMeta:
    wrap_dim(dim, x.ndim)
    return x.like(x.shape, dtype or (x.dtype if x.dtype.is_floating_point or x.dtype.is_complex else torch.int64))


@rule(aten.sort.default, aten.sort.stable)
def sort(x: TensorMeta, *args: object, **kwargs: object) -> tuple[TensorMeta, TensorMeta]:
    return _preserved(x), _preserved(x)._replace(dtype=torch.int64)


@rule(aten.topk.default)
def topk(x: TensorMeta, k: Size, dim: int = -1, *options: object) -> tuple[TensorMeta, TensorMeta]:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and at_most(0, k) and at_most(k, x.shape[dim]))
    values = x.like((*x.shape[:dim], k, *x.shape[dim + 1 :]))
    return values, values._replace(dtype=torch.int64)


@rule(aten.unfold_backward.default)
def overlap_add(grad: TensorMeta, shape: Sequence[Size], dim: int, size: Size, step: Size) -> TensorMeta:
    require(shape and grad.dtype in FLOATS | COMPLEX and less(0, step) and less(0, size))
    dim = wrap_dim(dim, len(shape))
    require(same_shape(grad.shape, (*shape[:dim], (shape[dim] - size) // step + 1, *shape[dim + 1 :], size)))
    return grad.like(shape)


@rule(aten.linalg_lstsq.default)
def least_squares(a: TensorMeta, b: TensorMeta, *args: object, driver: str | None = None) -> Meta:
    """The results for matrices of full rank. Where the rank has a say in their shapes, capture adds a check of it."""

    def results(driver: str | None) -> list[TensorMeta]:
        op = aten.linalg_lstsq.default
        return leaves_of(TensorMeta, infer_symbolically(op, (a, b, *args), {"driver": driver}, False, tuple))

    require(a.device.type == "cpu")
    solution, residuals, *rest = results(driver)
    return solution, results("gels")[1] if residuals_go_by_rank(a, driver) else residuals, *rest


def residuals_go_by_rank(a: TensorMeta, driver: object) -> bool:
    """The drivers that take an SVD give no residuals unless every matrix has full rank."""
    return str(driver).lower() in ("gelsd", "gelss") and less(a.shape[-1], a.shape[-2]) and less(0, a.numel)


RESAMPLING = [
    f"upsample_{name}d" for name in "nearest1 nearest2 nearest3 linear1 bilinear2 bicubic2 trilinear3".split()
]


@rule(*[getattr(aten, name).default for name in RESAMPLING])
def resample(x: TensorMeta, sizes: Sequence[Size], *options: object) -> TensorMeta:
    require(x.ndim == len(sizes) + 2 and x.dtype in FLOATS and all(less(0, size) for size in (*sizes, *x.shape)))
    return in_format(x.like((*x.shape[:2], *sizes)), is_channels_last(x))


@rule(*[getattr(aten, f"{name}_backward").default for name in RESAMPLING])
def resample_backward(grad: TensorMeta, sizes: Sequence[Size], shape: Sequence[Size], *options: object) -> TensorMeta:
    return in_format(grad.like(shape), is_channels_last(grad))


# Operators whose results reveal a size or number that depends on data.


def _new_size(most: Size) -> Size:
    require(current_scope().trusts_data)
    return current_scope().new_data_symbol(guess=max(hint(most) // 2, 2), low=0)


def item(x: TensorMeta) -> Meta:
    require(current_scope().trusts_data and x.numel == 1 and x.dtype in FLOATS | INTEGERS)
    symbol = current_scope().new_data_symbol(guess=2, low=-math.inf)
    return SymbolicFloat(symbol) if x.dtype in FLOATS else symbol


def nonzero(x: TensorMeta) -> TensorMeta:
    return x.like((_new_size(x.numel), x.ndim), torch.int64, order=(1, 0))


def unique(x: TensorMeta, ordered: bool = True, inverse: bool = False, counts: bool = False) -> tuple[TensorMeta, ...]:
    size = _new_size(x.numel)
    extras = [x.shape if inverse else (0,), (size,) if counts else (0,)]
    return x.like((size,)), *[x.like(shape, torch.int64) for shape in extras]


def unique_slices(x: TensorMeta, dim: int, *options: object) -> Meta:
    """On the CPU, the inverse and the counts are made whether or not they are asked for."""
    require(x.device.type == "cpu" and x.ndim)
    if not less(0, x.numel):
        return infer_by_running(aten.unique_dim.default, (x, dim, *options), {}, False)
    dim = wrap_dim(dim, x.ndim)
    size = _new_size(x.shape[dim])
    order = dim, *[other for other in range(x.ndim) if other != dim]
    slices = x.like((*x.shape[:dim], size, *x.shape[dim + 1 :]), order=order)
    return slices, x.like((x.shape[dim],), torch.int64), x.like((size,), torch.int64)


def unique_runs(x: TensorMeta, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Meta:
    if not (x.ndim and less(0, x.numel)):
        return infer_by_running(aten.unique_consecutive.default, (x, inverse, counts, dim), {}, False)
    if dim is not None and (dim, x.ndim) != (0, 1):
        return unique_slices(x, dim)
    size = _new_size(x.numel)
    extras = [x.shape if inverse else (0,), (size,) if counts else (0,)]
    return x.like((size,)), *[x.like(shape, torch.int64) for shape in extras]


def repeat_interleave(repeats: TensorMeta, output_size: Size | None = None) -> TensorMeta:
    require(repeats.ndim == 1)
    return repeats.like((_new_size(repeats.numel * 4) if output_size is None else output_size,))


def bincount(x: TensorMeta, weights: TensorMeta | None = None, minlength: Size = 0) -> TensorMeta:
    """The guess is that no value reaches `minlength`, which is how a program states its number of bins."""
    require(current_scope().trusts_data and x.ndim == 1 and x.dtype in INTEGERS and at_most(0, minlength))
    require(weights is None or (weights.dtype in FLOATS | INTEGERS and same_shape(weights.shape, x.shape)))
    size = current_scope().new_data_symbol(guess=max(hint(minlength), 2), low=max(bounds(minlength)[0], 0))
    if weights is None or not less(0, x.numel):
        return x.like((size,), torch.int64)
    return x.like((size,), torch.float32 if weights.dtype == torch.float32 else torch.float64)


def ctc_loss(log_probs: TensorMeta, *args: object) -> Meta:
    """The table that it keeps for the backward is as wide as the longest target needs."""
    require(log_probs.device.type == "cpu" and log_probs.ndim == 3)
    require(log_probs.dtype in (torch.float32, torch.float64))
    steps, batch, _ = log_probs.shape
    return log_probs.like((batch,)), log_probs.like((batch, steps, _new_size(steps)))


rule(aten._ctc_loss_backward.Tensor)(lambda grad, log_probs, *args: log_probs.like(log_probs.shape))


REVEALING: dict[OpOverload, Rule] = {
    aten._local_scalar_dense.default: item,
    aten.nonzero.default: nonzero,
    aten.bincount.default: bincount,
    aten._unique.default: lambda *args: unique(*args)[:2],
    aten._unique2.default: unique,
    aten.unique_dim.default: unique_slices,
    aten.unique_consecutive.default: unique_runs,
    aten._ctc_loss.Tensor: ctc_loss,
    aten.repeat_interleave.Tensor: repeat_interleave,
}
RULES.update(REVEALING)
