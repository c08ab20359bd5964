"""`nn.LSTM`, `nn.GRU` and `nn.RNN` on cuDNN.

ATen's own way there looks at where the weights are, which stand-ins cannot tell, and keeps a generator for dropout that
no snapshot restores. So `layers` is recorded in its place. It draws ordinary dropout between calls of cuDNN, and those
find the weights' one buffer as they run.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.graph.operators import Wrapper
from pycompile.records import NamedTuple
from pycompile.tracing.schemas import argument_names, aten, named_arguments
from pycompile.tracing.standin import StandIn

MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}  # cuDNN's numbers, by the names of torch's functions
OPERATORS = (aten._cudnn_rnn.default, aten._cudnn_rnn_backward.default)
WEIGHT_BUFFER = "weight_buf"


class Network(NamedTuple):
    """The arguments of `_cudnn_rnn_flatten_weight`, after the weights."""

    weight_stride0: int  # the number of weights of a layer, in each direction
    input_size: int
    mode: int
    hidden_size: int
    proj_size: int
    num_layers: int
    batch_first: bool
    bidirectional: bool


@functools.cache
def _places(
    network: Network, shapes: tuple[torch.Size, ...], dtype: torch.dtype, device: torch.device
) -> tuple[int, list[int]]:
    """The length of cuDNN's buffer of weights, and where each starts in it."""
    with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device):
        weights = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        buffer = aten._cudnn_rnn_flatten_weight(weights, *network)  # which moves them there
    return len(buffer), [int(weight.storage_offset()) for weight in weights]


def _weight_buffer(arguments: dict[str, Any]) -> torch.Tensor:
    """The buffer in which a module has laid its weights out, or else a new one with copies of them."""
    weights = [weight.detach() for weight in arguments["weight"]]
    first = weights[0]
    network = Network(*[arguments["input"].shape[-1] if x == "input_size" else arguments[x] for x in Network._fields])
    length, starts = _places(network, tuple([x.shape for x in weights]), first.dtype, first.device)
    storage = first.untyped_storage()
    if storage.nbytes() >= length * first.itemsize and all(
        x.data_ptr() == storage.data_ptr() + start * first.itemsize and x.is_contiguous()
        for x, start in zip(weights, starts, strict=True)
    ):
        return first.as_strided((length,), (1,), 0)
    buffer = first.new_zeros(length)  # it has room for biases in any case
    parts = [buffer.as_strided(x.shape, _rows(x), start) for x, start in zip(weights, starts, strict=True)]
    torch._foreach_copy_(parts, weights)
    return buffer


def _rows(weight: torch.Tensor) -> tuple[int, ...]:
    return (*weight.shape[1:], 1)


class WithWeightBuffer(Wrapper):
    """Runs one of `OPERATORS` with the buffer of its weights. A graph holds an empty tensor in that one's place."""

    op: OpOverload

    @property
    def _schema(self) -> torch.FunctionSchema:
        """It keeps the promises of the operator's."""
        return self.op._schema

    def __call__(self, *args: object) -> tuple[object, ...]:
        arguments: dict[str, Any] = named_arguments(self.op, args, {})
        arguments[WEIGHT_BUFFER] = _weight_buffer(arguments)
        if self.op is aten._cudnn_rnn.default:
            *results, buffer = self.op(*arguments.values())
            return *results, buffer.new_empty(0)
        if (
            torch._C._autograd._get_current_graph_task_keep_graph()
        ):  # it writes there, though its schema does not say so
            arguments["reserve"] = arguments["reserve"].clone()
        return tuple(self.op(*arguments.values()))


def _call(
    mode: int, x: torch.Tensor, states: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], *options: bool
) -> Sequence[torch.Tensor]:
    """The output and the last states of as many layers as there are first states."""
    train, bidirectional, batch_first = options
    hidden, cell = states[0], states[1] if len(states) > 1 else None
    size, inner_size = int(hidden.shape[2]), int(states[-1].shape[2])
    count = int(hidden.shape[0])
    values = [x, weights, len(weights) // count, None, hidden, cell, mode, inner_size, size * (size != inner_size)]
    values += [count // (1 + bidirectional), batch_first, 0.0, train, bidirectional, [], None]
    arguments = dict(zip(argument_names(aten._cudnn_rnn.default), values, strict=True))
    if not isinstance(x, StandIn):
        arguments[WEIGHT_BUFFER] = _weight_buffer(arguments)
    results: Sequence[torch.Tensor] = aten._cudnn_rnn.default(*arguments.values())
    return results[: 1 + len(states)]


def _autocast(x: torch.Tensor) -> torch.Tensor:
    """cuDNN's recurrent layers get float16, whichever dtype autocast is set to."""
    return x.half() if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64 else x


def layers(
    name: str,
    input: torch.Tensor,
    hx: torch.Tensor | Sequence[torch.Tensor],
    params: Sequence[torch.Tensor],
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """What `torch.lstm`, or another of `MODES`, gives."""
    x, weights = _autocast(input), [*map(_autocast, params)]
    states = [*map(_autocast, [hx] if isinstance(hx, torch.Tensor) else hx)]
    options = train, bidirectional, batch_first
    with torch._C._DisableAutocast():
        if not (train and dropout and num_layers > 1):
            return tuple(_call(MODES[name], x, states, weights, *options))
        directions, count, last_states = 1 + bidirectional, len(weights) // num_layers, []
        for layer in range(num_layers):
            first = [state.narrow(0, layer * directions, directions) for state in states]
            x = torch.nn.functional.dropout(x, dropout) if layer else x
            x, *last = _call(MODES[name], x, first, weights[layer * count :][:count], *options)
            last_states.append(last)
        return x, *[torch.cat(parts) for parts in zip(*last_states, strict=True)]
