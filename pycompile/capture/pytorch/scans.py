"""torch's scans and recurrent layers as plain loops, for capture to interpret and to roll like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from pycompile.capture.registry import TailCall, named_handler

# Taken now, so that the loops call torch's own whatever is patched later.
stack, cat, linear, dropout = torch.stack, torch.cat, torch._C._nn.linear, torch.dropout

Combine = Callable[[object, object], object]
Cell = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor | None]], Sequence[Tensor]]


def _flattened(tree: object) -> list[Tensor]:
    if isinstance(tree, (tuple, list, dict)):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in _flattened(part)]
    return [] if tree is None else [cast(Tensor, tree)]


def _filled(tree: object, leaves: Iterator[Tensor]) -> object:
    if isinstance(tree, dict):
        return {key: _filled(part, leaves) for key, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        parts = [_filled(part, leaves) for part in tree]
        return tree._make(parts) if hasattr(tree, "_make") else type(tree)(parts)
    return None if tree is None else next(leaves)


def _sequences(xs: object, dim: int, reverse: bool) -> list[Tensor]:
    """The tensors in the order of the scan, along their first dimension."""
    tensors = [x.movedim(dim, 0) for x in _flattened(xs)]
    if any(len(x) != len(tensors[0]) for x in tensors):
        raise RuntimeError("the tensors of a scan differ in length")
    return [x.flip(0) for x in tensors] if reverse else tensors


def _stacked(like: object, columns: Sequence[list[Tensor]], dim: int, reverse: bool) -> object:
    stacks = [stack(column).flip(0) if reverse else stack(column) for column in columns]
    return _filled(like, iter([x.movedim(0, dim) if 0 < dim < x.ndim else x for x in stacks]))


def scan(
    combine_fn: Combine, init: object, xs: object, *, dim: int = 0, reverse: bool = False, length: int | None = None
) -> tuple[object, object]:
    sequences = _sequences(xs, dim, reverse)
    if sequences:
        dim %= sequences[0].ndim
        if length is not None and length != len(sequences[0]):
            raise RuntimeError("the length of a scan is not that of its tensors")
        length = len(sequences[0])
    if length is None:
        return init, []
    state, form = init, None
    columns: list[list[Tensor]] = []
    for step in range(length):
        row = _filled(xs, iter([x[step] for x in sequences])) if sequences else None
        state, output = cast("tuple[object, object]", combine_fn(state, row))
        if step == 0:
            form, columns = output, [[] for _ in _flattened(output)]
        for column, leaf in zip(columns, _flattened(output), strict=True):
            column.append(leaf)
    if length == 0:
        raise RuntimeError("a scan has no steps")
    return state, _stacked(form, columns, dim, reverse)


def associative_scan(
    combine_fn: Combine, xs: object, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> object:
    """One slice after another, which is the least work."""
    sequences = _sequences(xs, dim, reverse)
    total = [x[0].contiguous() for x in sequences]
    columns = [[x] for x in total]
    for step in range(1, len(sequences[0])):
        row = [x[step] for x in sequences]
        total = [x.contiguous() for x in _flattened(combine_fn(_filled(xs, iter(total)), _filled(xs, iter(row))))]
        for column, leaf in zip(columns, total, strict=True):
            column.append(leaf)
    return _stacked(xs, columns, dim % sequences[0].ndim, reverse)


for _function in (scan, associative_scan):
    named_handler(f"torch._higher_order_ops.{_function.__name__}", _function.__name__)(
        lambda t, /, *args, _function=_function, **kwargs: TailCall(_function, args, kwargs)
    )


# A cell takes the input's share of its gates, the states, and the recurrent weight, bias and projection.


def _lstm(gates: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Sequence[Tensor]:
    weight, bias, projection = cast("Sequence[Tensor]", weights)
    entry, forget, candidate, release = (gates + linear(states[0], weight, bias)).chunk(4, 1)
    memory = forget.sigmoid() * states[1] + entry.sigmoid() * candidate.tanh()
    hidden = release.sigmoid() * memory.tanh()
    return hidden if projection is None else linear(hidden, projection), memory


def _gru(gates: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Sequence[Tensor]:
    given, recurrent = gates.chunk(3, 1), linear(states[0], cast(Tensor, weights[0]), weights[1]).chunk(3, 1)
    reset, update = (given[0] + recurrent[0]).sigmoid(), (given[1] + recurrent[1]).sigmoid()
    candidate = (given[2] + reset * recurrent[2]).tanh()
    return ((states[0] - candidate) * update + candidate,)


def _rnn_tanh(gates: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Sequence[Tensor]:
    return ((gates + linear(states[0], cast(Tensor, weights[0]), weights[1])).tanh(),)


def _rnn_relu(gates: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Sequence[Tensor]:
    return ((gates + linear(states[0], cast(Tensor, weights[0]), weights[1])).relu(),)


CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu}


def single_step(cell: Cell, input: Tensor, states: Sequence[Tensor], params: Sequence[Tensor]) -> object:
    """What `torch.lstm_cell` or `torch.gru_cell` gives."""
    results = cell(linear(input, params[0], params[2]), states, (params[1], params[3], None))
    return tuple(results) if len(results) > 1 else results[0]


def _direction(
    cell: Cell, x: Tensor, states: Sequence[Tensor], params: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """One layer in one direction. The input's share of the gates is one product for all steps."""
    gates = linear(x, params[0], params[2] if has_biases else None)
    weights = params[1], params[3] if has_biases else None, params[-1] if len(params) % 2 else None
    outputs = []
    for step in range(len(gates)):
        states = cell(gates[step], states, weights)
        outputs.append(states[0])
    return stack(outputs), states


def recurrent_layers(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """What `torch.lstm`, or another of `CELLS`, gives."""
    x = input.transpose(0, 1) if batch_first else input
    first_states = [hx] if isinstance(hx, Tensor) else hx
    directions = 2 if bidirectional else 1
    count = len(params) // (num_layers * directions)
    last_states = []
    for layer in range(num_layers):
        x = dropout(x, rate, train) if layer and rate and train else x
        outputs = []
        for back in range(directions):
            at = layer * directions + back
            own = params[at * count : (at + 1) * count]
            output, states = _direction(
                cell, x.flip(0) if back else x, tuple([s[at] for s in first_states]), own, has_biases
            )
            outputs.append(output.flip(0) if back else output)
            last_states.append(states)
        x = cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *[stack(parts) for parts in zip(*last_states, strict=True)]
