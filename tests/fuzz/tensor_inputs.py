"""The arguments of tensor programs. They are described apart from their sizes, and built afresh for each run."""

from typing import NamedTuple

import torch

SIZES = (1, 2, 3, 5, 8, 17, 33)
DTYPES = (
    *[torch.float32] * 12,
    *(torch.float64, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int64, torch.int32, torch.uint8, torch.bool),
)
# How two like inputs can lie in a buffer whose first dimension is twice as long as theirs, which is n.
SHARING = {
    "the same tensor": lambda buffer, n: [buffer[:n]] * 2,
    "the same elements": lambda buffer, n: [buffer[:n], buffer[:n]],
    "halves": lambda buffer, n: [buffer[:n], buffer[n:]],
    "interleaved": lambda buffer, n: [buffer[::2], buffer[1::2]],
    "overlapping": lambda buffer, n: [buffer[1 : n + 1], buffer[:n]],
}


class Input(NamedTuple):
    axes: tuple[int | None, ...]  # for each dimension, which of a call's sizes it has. None stands for 1.
    order: tuple[int, ...]  # of the dimensions in memory
    dtype: torch.dtype
    requires_grad: bool
    is_leaf: bool  # otherwise it may be written to even if it requires gradients


class Call(NamedTuple):
    sizes: tuple[int, ...]
    sharing: str | None  # between the first two inputs
    count: int
    gain: float
    seed: int  # of the values
    device: str = "cpu"


class Arguments(NamedTuple):
    tensors: list[torch.Tensor]
    leaves: list[torch.Tensor]  # that gradients flow to
    others: dict  # the remaining parameters of a program, by name


def random_input(rng, rank):
    first = rng.randrange(rank) if rng.random() < 0.3 else 0
    axes = tuple(None if rng.random() < 0.15 else axis for axis in range(first, rank))
    order = rng.sample(range(len(axes)), len(axes)) if rng.random() < 0.4 else range(len(axes))
    dtype = rng.choice(DTYPES)
    return Input(axes, tuple(order), dtype, dtype.is_floating_point and rng.random() < 0.6, rng.random() < 0.6)


def build_arguments(inputs, call, is_wide=False):
    """A wide run has float64 in place of every other float."""
    generator, tensors, leaves = torch.Generator().manual_seed(call.seed), [], []

    def build(spec, shape):
        halves = torch.randint(-6 * spec.dtype.is_signed, 7, [shape[dim] for dim in spec.order], generator=generator)
        x = (halves / 2).to(call.device, torch.float64 if is_wide and spec.dtype.is_floating_point else spec.dtype)
        x = x.permute([spec.order.index(dim) for dim in range(len(shape))]).detach()
        if spec.requires_grad:
            leaves.append(x.requires_grad_())
        return x if spec.is_leaf else x.clone()

    shapes = [[1 if axis is None else call.sizes[axis] for axis in spec.axes] for spec in inputs]
    if call.sharing:
        length, *rest = shapes[0]
        tensors += SHARING[call.sharing](build(inputs[0], [2 * length, *rest]), length)
    tensors += [build(inputs[n], shapes[n]) for n in range(len(tensors), len(inputs))]
    runs = torch.zeros((), dtype=int, device=call.device)
    return Arguments(tensors, leaves, {"count": call.count, "gain": call.gain, "runs": runs})
