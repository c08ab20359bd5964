"""Shape rules for common operators that stay ATen calls. Without one, an operator is rehearsed and its sizes fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pycompile.graph import TensorMeta
from pycompile.prims.core import compute_dtype
from pycompile.symbolic import strides as layouts
from pycompile.tracing.schemas import aten

RULES: dict[Any, Callable[..., Any]] = {}


def rule(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(query: TensorMeta, *args: Any, **kwargs: Any) -> tuple[TensorMeta, TensorMeta]:
    output = query._replace(strides=layouts.preserved(query.shape, query.strides), offset=0)
    return output, query.like(query.shape[:3], compute_dtype(query.dtype), order=(0, 2, 1))


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(grad: TensorMeta, *args: Any, **kwargs: Any) -> tuple[TensorMeta, ...]:
    return tuple(x.like(x.shape, order=(0, 2, 1, 3)) for x in args[:3])
