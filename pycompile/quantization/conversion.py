"""Finding the layers of a model that can be quantized, and converting them."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from pycompile.quantization import schemes
from pycompile.quantization.layers import FORMAT, QUANTIZED, STORED, QuantizedLayer, quantized_class
from pycompile.quantization.rounding import column_statistics, round_weight

FEWEST_CHANNELS = 16  # with fewer, rounding a convolution's input takes longer than integer products save
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# torch's fused paths read the weights of these modules' layers and do not call them. Each attribute turns one off.
FAST_PATHS = {nn.TransformerEncoderLayer: "activation_relu_or_gelu", nn.TransformerEncoder: "use_nested_tensor"}


def _new_class(layer: object) -> type[QuantizedLayer]:
    cls: type = type(layer)
    return quantized_class(cls)


def _skipped(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        found = [module for name, module in named if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
        if not found:
            raise ValueError(f"skip names {pattern!r}, and the model has no such module")
        skipped.update(*[module.modules() for module in found])
    return skipped


def _is_transposed_linear(module: nn.Module) -> bool:
    """Whether a module of an unknown class holds only a weight and a bias, and is seen to give `x @ weight + bias`."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if weight is None or bias is None or len(module._parameters) + len(module._buffers) + len(module._modules) > 2:
        return False
    if weight.ndim != 2 or bias.shape != weight.shape[1:]:
        return False
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        # Small whole numbers, whose sums are exact in any order.
        sizes = (2, 3, len(weight)), (len(weight), 1), bias.shape, bias.shape
        x, column, row, shift = (torch.randint(-8, 8, size, dtype=torch.float32, device="cpu") for size in sizes)
        matrix = column + row
        try:
            for training in (False, True):
                twin = object.__new__(type(module))
                vars(twin).update(vars(module), training=training, _parameters={"weight": matrix, "bias": shift})
                if not torch.equal(twin.forward(x), x @ matrix + shift):
                    return False
        except Exception:
            return False
    return True


def _holds_matrices(module: nn.Module) -> bool:
    own = [x for x in module.parameters(recurse=False) if not nn.parameter.is_lazy(x)]
    is_layer = isinstance(module, nn.MultiheadAttention) or len(own) == len(list(module.parameters()))
    return is_layer and any(x.ndim > 1 for x in own)


def _obstacle(layer: nn.Module, precision: str) -> str | None:
    """Why the layer must stay as it is."""
    weight = layer._parameters.get("weight")
    if weight is None:
        return "the weight is computed from other parameters"
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.dtype not in FLOATS:
        return "the weight is not an ordinary float tensor"
    if not weight.numel():
        return "the weight is empty"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        return "max_norm changes the weight"
    if isinstance(layer, _ConvNd):
        if precision != "int8":
            return "convolutions have only int8"
        if layer.groups > 1:
            return "a grouped convolution"
        if layer.in_channels < FEWEST_CHANNELS:
            return f"a convolution of fewer than {FEWEST_CHANNELS} channels gains nothing"
    return None


def plan(
    model: nn.Module, precision: str, skip: Sequence[str], is_compiled: Callable[[nn.Module], bool]
) -> tuple[list[list[nn.Module]], Mapping[str, list[str]]]:
    """The layers to convert, with those that share a weight together; and the names of those left, by reason."""
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    skipped = _skipped(model, skip)
    left: dict[str, list[str]] = collections.defaultdict(list)
    holders: dict[int, list[nn.Module | None]] = collections.defaultdict(list)  # None for one that keeps its floats
    for module, name in names.items():
        is_served, reason = False, None
        if module in skipped:
            pass
        elif isinstance(module, QuantizedLayer):
            reason = None if module.precision == precision else f"already quantized to {module.precision}"
        elif isinstance(module, tuple(QUANTIZED)) or _is_transposed_linear(module):
            reason = "compiled by itself; quantize it first" if is_compiled(module) else _obstacle(module, precision)
            is_served = reason is None
        elif _holds_matrices(module):
            reason = f"{type(module).__name__} has no quantized form"
        if reason:
            left[reason].append(name)
        for key, parameter in module._parameters.items():
            holders[id(parameter)].append(module if is_served and key == "weight" else None)

    ties = []
    for sharing in holders.values():
        layers = [layer for layer in sharing if layer is not None]
        if len(layers) == len(sharing) and len({_new_class(layer).as_stored for layer in layers}) == 1:
            _require_finite(layers[0].get_parameter("weight"), names[layers[0]])
            ties.append(layers)
        elif layers:
            left["the weight is shared with a module that needs it as it is"] += [names[layer] for layer in layers]
    return ties, left


def _require_finite(weight: torch.Tensor, name: str) -> None:
    if not (weight.is_meta or torch.stack(weight.aminmax()).float().isfinite().all()):
        raise ValueError(f"the weight of {name} has a NaN or an infinity, so it cannot be quantized")


def _rows(layer: nn.Module) -> torch.Tensor:
    return _new_class(layer).as_stored(layer.get_parameter("weight"))


def _convert_tie(layers: Sequence[nn.Module], precision: str, scheme: schemes.Scheme, is_head: bool) -> None:
    weight = layers[0].get_parameter("weight")
    columns = column_statistics(weight) if is_head else None
    tensors = weight.new_full((), FORMAT), *round_weight(_rows(layers[0]), scheme.bits, scheme.group, columns), columns
    parameters = [None if x is None else nn.Parameter(x, requires_grad=False) for x in tensors]
    stored = dict(zip(STORED, parameters, strict=True))
    for layer in layers:
        others = {key: x for key, x in layer._parameters.items() if key != "weight"}
        layer._parameters.clear()
        layer._parameters.update(stored | others)
        layer.__class__ = _new_class(layer)
        vars(layer).update(
            weight_shape=tuple(weight.shape),
            input_group=scheme.input_group,
            precision=precision,
            pickle_format=FORMAT,
        )


def convert(model: nn.Module, ties: Sequence[Sequence[nn.Module]], precision: str) -> None:
    """One weight at a time, each freed before the next is begun."""
    shapes = [tuple(_rows(layers[0]).shape) for layers in ties]
    vocabularies = {(x.num_embeddings, x.embedding_dim) for x in model.modules() if isinstance(x, nn.Embedding)}
    chosen = schemes.choose(shapes, vocabularies, precision)
    for layers, shape in zip(ties, shapes, strict=True):
        is_head = shape in vocabularies and any(isinstance(layer, nn.Linear) for layer in layers)
        _convert_tie(layers, precision, chosen[shape], is_head)
    for module in model.modules():
        for cls, switch in FAST_PATHS.items():
            if isinstance(module, cls) and any(isinstance(x, QuantizedLayer) for x in module.modules()):
                setattr(module, switch, False)
