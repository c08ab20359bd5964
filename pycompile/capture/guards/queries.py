"""The functions of ours that guards call.

Stored guards name them, so they stand apart from the handlers that use them, which a warm start does not import.
"""

from __future__ import annotations

import contextvars
import functools
import gc
import hashlib
import inspect
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.capture.guards.sources import MISSING
from pycompile.capture.python_types import container_kind
from pycompile.graph import Modes
from pycompile.graph.leafness import is_leaf
from pycompile.graph.switches import Switch, switched_to
from pycompile.runtime.extension import _C
from pycompile.symbolic.expr import Size, Symbol, evaluate

LARGEST_HALF = 65504  # beyond it, whether eager reports an overflow depends on the value


# Containers and other objects.


def stored_items(container: object) -> tuple[Any, ...]:
    """A builtin container's items or keys, ignoring any `__iter__` of a subclass."""
    kind: Any = container_kind(container) or type(container)
    return tuple(kind.__iter__(container))


def packed(kind: Callable[[Sequence[object]], object], *items: object) -> object:
    return kind(items)


def stored_values(mapping: object) -> tuple[Any, ...]:
    """A dict's values, ignoring any `values` of a subclass."""
    return tuple(container_kind(mapping).values(mapping))


def stored_length(value: object) -> int:
    """A builtin container's length, ignoring any `__len__` of a subclass. For anything else it is -1."""
    bases: tuple[Any, ...] = (dict, list, tuple, set, frozenset)
    for base in bases:
        if isinstance(value, base):
            return base.__len__(value)
    return -1


def underlying_mapping(view: object) -> object:
    """The mapping behind a dict view or a mapping proxy. It is their only referent, and no attribute gives it."""
    return gc.get_referents(view)[0]


def attribute_or_missing(value: object, name: str) -> object:
    return getattr(value, name, MISSING)


def context_value(variable: contextvars.ContextVar[object]) -> object:
    """A context variable's value or its own default, or else `MISSING`."""
    try:
        return variable.get()
    except LookupError:
        return MISSING


def signature_of(function: types.FunctionType, is_method: bool) -> inspect.Signature:
    return inspect.signature(types.MethodType(function, object()) if is_method else function)


# Numbers and text.


def evaluate_size(size: Size, symbols: Sequence[Symbol], *values: int) -> int:
    return evaluate(size, dict(zip(symbols, values, strict=True)))


def is_huge_float(value: float) -> bool:
    """Whether the value is NaN, or may overflow a float16."""
    return not abs(value) < LARGEST_HALF


def is_special_float(value: float) -> bool:
    """Whether the value is huge, or is one for which derivatives take short cuts."""
    return value in (0, 1) or is_huge_float(value)


def next_power_of_2(number: int) -> int:
    """As Triton has it."""
    return 1 << (number - 1).bit_length() if number > 0 else 0


def as_hash(number: int) -> int:
    """What `hash` makes of the result of a `__hash__`."""
    return number if -sys.maxsize - 1 <= number <= sys.maxsize and number != -1 else hash(number)


def escape_non_ascii(text: str) -> str:
    """What `ascii` makes of the result of a `repr`."""
    return text.encode("ascii", "backslashreplace").decode()


# NumPy, which a program has imported if its guards call these.

# The dtypes that NumPy has too, under the same names.
ARRAY_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)


def array_as_tensor(array: Any) -> torch.Tensor | None:
    """A tensor on the array's memory, if there can be one."""
    flags = array.flags
    if not (flags.writeable and flags.aligned):
        return None
    try:
        tensor = torch.from_numpy(array)
    except (TypeError, ValueError):
        return None
    return tensor if array.dtype.kind != "u" or array.itemsize == 1 else None


def traps_float_errors() -> bool:
    """Whether NumPy does more about an overflow or a division by zero than to warn."""
    return not {"ignore", "warn"}.issuperset(sys.modules["numpy"].geterr().values())


def call_on_list(function: Callable[[list[object]], object], *items: object) -> object:
    return function(list(items))


# Tensors and torch's modes.


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in memory, at its strides and as they are."""
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and not (
            tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj() or tensor.is_meta
        )


def overlap_of(written_count: int, by_storage: bool, *tensors: torch.Tensor) -> bool:
    """Whether one of the first `written_count` tensors shares memory with any other."""
    return _C.overlap(written_count, by_storage, *tensors)


def are_writable(*tensors: torch.Tensor) -> bool:
    """Whether the present mode allows writes to all of them."""
    return torch.is_inference_mode_enabled() or not any(map(torch.Tensor.is_inference, tensors))


def is_aligned(tensor: torch.Tensor, itemsize: int) -> bool:
    """Whether it starts at a multiple of so many bytes in its storage."""
    return int(tensor.storage_offset()) * tensor.itemsize % itemsize == 0


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    return is_leaf(tensor) or (tensor._base is not None and tensor._base.is_leaf)


def is_protected_view(tensor: torch.Tensor) -> bool:
    """Whether autograd refuses a write to this view: it is one of several that a call made, or has no history."""
    autograd: Any = torch._C._autograd
    return tensor._is_view() and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT


def enabled_overrides() -> tuple[bool, bool]:
    """Whether torch calls go to the `__torch_function__` of subclasses, and to that of modes."""
    return torch._C._is_torch_function_enabled(), not torch._C._is_torch_function_all_disabled()


def plain_view(tensor: torch.Tensor, cls: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
    """The tensor under another class. Gradients flow through it whatever the present mode."""
    if torch.is_grad_enabled():
        return torch._C.TensorBase.as_subclass(tensor, cls)
    with torch.enable_grad():
        return torch._C.TensorBase.as_subclass(tensor, cls)


def tensor_field(tensor: torch.Tensor, name: str) -> object:
    with torch._C.DisableTorchFunction():
        return vars(torch._C.TensorBase)[name].__get__(tensor)


# Under a function mode, these are called out of its sight.
ABOUT_TENSORS = (
    *(torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset, torch.Tensor.is_inference),
    *(overlap_of, are_writable, is_aligned, is_leaf_or_its_view, is_protected_view),
)
_unpacked: dict[int, tuple[torch.Tensor | None, ...]] = {}  # by the id of the packed weights, which never change


def unpacked_linear(packed: Any) -> tuple[torch.Tensor | None, ...]:
    """A quantized layer's integer weights, their scales, their zero points unless those are zero, and its bias."""
    if id(packed) not in _unpacked:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            weight, bias = torch.ops.quantized.linear_unpack(packed)
            if weight.qscheme() == torch.per_tensor_affine:
                scales, zeros = (torch.tensor([x], device="cpu") for x in (weight.q_scale(), weight.q_zero_point()))
            else:
                scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            zero_points = zeros.int() if zeros.any() else None
            bias = None if bias is None else bias.detach()
            _unpacked[id(packed)] = weight.int_repr(), scales.float(), zero_points, bias
        weakref.finalize(packed, _unpacked.pop, id(packed))
    return _unpacked[id(packed)]


def quantized_engine() -> str:
    return str(torch.backends.quantized.engine)


def autocast_state() -> tuple[object, ...]:
    return Modes.current().autocast, torch.is_autocast_cache_enabled()


@functools.cache
def gpu_properties(index: int) -> object:
    return torch.cuda.get_device_properties(index)


# Functions under `functools.lru_cache`.


def cache_limit(cached: functools._lru_cache_wrapper[object]) -> int | None:
    return cached.cache_info().maxsize


def call_with_keywords(function: Callable[..., object], names: Sequence[str], *values: object) -> object:
    """Calls a function, passing the last of the values under `names`."""
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def call_in_modes(modes: Modes, function: Callable[..., object], names: Sequence[str], *values: object) -> object:
    with Modes.restored():
        modes.apply()
        return call_with_keywords(function, names, *values)


# Lazy initialization that tracing did for real, and that a process which loads the guards does once.


def load_module(name: str, members: Sequence[str]) -> None:
    __import__(name, fromlist=members)


@functools.cache
def source_digest(module: str) -> str | None:
    """A hash of a module's text, or None if it has no file."""
    path = pathlib.Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def load_lazy_attribute(namespace: object, name: str) -> None:
    hasattr(namespace, name)


def settle_attention_priority() -> None:
    """Has torch choose a kernel for attention on a GPU. The first time, it replaces their order of priority."""
    if torch.cuda.is_initialized():
        query = torch.empty(1, 1, 8, 64, dtype=torch.float16, device="cuda")
        with switched_to(((Switch.MATH, True),)):  # so that there is one
            torch._fused_sdp_choice(query, query, query)


def create_optimizer_state(optimizer: Any, list_count: int, has_grads: Sequence[bool | None]) -> None:
    """Creates the state that the first step of one of torch's optimizers would.

    `has_grads` says for each parameter whether it will have a gradient by then, or is None if that stays as it is.
    """
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    changed = [(x, x.grad, has) for x, has in zip(parameters, has_grads, strict=True) if has is not None]
    try:
        for parameter, _, has_grad in changed:
            parameter.grad = parameter.detach() if has_grad else None  # only its layout matters
        with torch.no_grad():
            for group in optimizer.param_groups:
                optimizer._init_group(group, *[[] for _ in range(list_count)])
    finally:
        for parameter, gradient, _ in changed:
            parameter.grad = gradient


SETUPS = (create_optimizer_state,)  # unlike the others, these are needed once for each object that they are given


def as_integers(numbers: Sequence[object]) -> torch.Tensor | None:
    """A vector on the CPU, if they are all Python's integers and it can hold them."""
    if not numbers or not all(type(n) is int and abs(n) < 2**63 for n in numbers):
        return None
    with torch._C.DisableTorchFunction():
        return torch.tensor(numbers, device="cpu")
