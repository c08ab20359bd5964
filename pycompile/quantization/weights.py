"""What `layer.weight` gives once the float weight is gone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

READ_ONLY = "a quantized weight cannot be changed. Change the float model, or merge adapters into it, and then quantize"
METADATA = {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "is_floating_point", "requires_grad", "grad"}
METADATA |= {"device", "is_cpu", "is_cuda", "is_meta", "is_nested"}
ASSIGNMENTS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class Layer(Protocol):
    def dequantized(self) -> Tensor: ...


class ReadOnlyWeight(Tensor):
    """Dequantizes when its values are used, since models often ask only for its dtype or device.

    A write to it, or to a view of it, would go to a temporary and be lost, so it raises.
    """

    source: Layer | Tensor  # a view has its values
    _is_param = True  # by which torch takes a subclass for a Parameter

    @staticmethod
    def of(source: Layer | Tensor, like: Tensor) -> ReadOnlyWeight:
        weight = like.as_subclass(ReadOnlyWeight)
        weight.source = source
        return weight

    def _plain(self) -> Tensor:
        return self.source if isinstance(self.source, Tensor) else self.source.dequantized()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")  # type: ignore[attr-defined]
        if name in ("data", "detach"):
            return args[0]
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_in_place = name in ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        written = next(iter([*args, *kwargs.values()])) if is_in_place else kwargs.get("out")
        if isinstance(written, cls):
            raise RuntimeError(READ_ONLY)
        plain_args, plain_kwargs = tree_map_only(cls, cls._plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if args and isinstance(args[0], cls) and type(result) is Tensor and result._base is not None:
            first = plain_args[0]
            if result._base is first or result._base is first._base:
                return cls.of(result, result)
        return result
