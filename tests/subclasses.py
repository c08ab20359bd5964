"""Wrapper subclasses for tests and fuzzers."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten


class Pair(torch.Tensor):
    """Two tensors that go through every operator side by side."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, first, second):
        layout = first.shape, first.stride(), first.storage_offset()
        return torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=first.dtype, device=first.device)

    def __init__(self, first, second):
        self.first = first
        self.second = second

    def __repr__(self):
        return f"Pair({self.first}, {self.second})"

    def __tensor_flatten__(self):
        return ["first", "second"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Pair(inner["first"], inner["second"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        halves = []
        for name in ("first", "second"):
            half_args, half_kwargs = tree_map_only(cls, lambda x, name=name: getattr(x, name), (args, kwargs or {}))
            halves.append(tree_flatten(function(*half_args, **half_kwargs)))
        (firsts, spec), (seconds, _) = halves
        results = [Pair(a, b) if isinstance(a, torch.Tensor) else a for a, b in zip(firsts, seconds, strict=True)]
        return return_and_correct_aliasing(function, args, kwargs or {}, tree_unflatten(results, spec))


class Scaled(torch.Tensor):
    """Integers times a number. Operators give plain tensors, so its gradient is one too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers, options):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)

    def __init__(self, integers, options):
        self.integers = integers
        self.options = options

    def __repr__(self):
        return f"Scaled({self.integers}, {self.options})"

    def __tensor_flatten__(self):
        return ["integers"], self.options

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Scaled(inner["integers"], context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Scaled(args[0].integers, args[0].options)
        args, kwargs = tree_map_only(cls, lambda x: x.integers.to(x.dtype) * x.options["step"], (args, kwargs or {}))
        return function(*args, **kwargs)


def parts(value):
    """A value with each tensor as its class's name and its plain tensors, which can be compared."""

    def of_tensor(x):
        if hasattr(x, "__tensor_flatten__"):
            return (
                type(x).__name__,
                x.requires_grad,
                [of_tensor(getattr(x, name)) for name in x.__tensor_flatten__()[0]],
            )
        return type(x).__name__, x.as_subclass(torch.Tensor).detach().clone()

    return tree_map_only(torch.Tensor, of_tensor, value)
