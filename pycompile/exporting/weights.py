"""The file of weights: what the plans read, as they read it, in safetensors."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import numpy
import safetensors.torch
import torch

from pycompile.graph import TensorMeta
from pycompile.inductor.ir.layout import last_offset
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import hint

LINE = 64  # bytes. Each tensor starts on a cache line, so that no vector straddles two.
LENGTH_BYTES = 8  # before the header


class Chunk(NamedTuple):
    """As in `csrc/export/description.h`."""

    offset: int
    bytes: int
    checksum: int


class Weights:
    """Collects tensors, each content once. Their chunks are numbered from 1, after the header's."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._numbers: dict[bytes, int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        tensor = tensor.detach()
        stored = _in_whole_lines(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        digest = hashlib.sha256(_as_bytes(stored).data).digest()
        if digest not in self._numbers:
            is_part = stored.nbytes < stored.untyped_storage().nbytes()  # safetensors refuses tensors that overlap
            self._tensors.append(stored.clone() if is_part else stored)
            self._numbers[digest] = len(self._tensors)
        return self._numbers[digest]

    def save(self, path: Path) -> list[Chunk]:
        tensors = {str(number): tensor for number, tensor in enumerate(self._tensors, 1)}
        safetensors.torch.save_file(tensors, path, {"padding": ""})
        if padding := -len(_header(path)) % LINE:
            safetensors.torch.save_file(tensors, path, {"padding": " " * padding})
        header = _header(path)
        entries = json.loads(header[LENGTH_BYTES:])
        chunks = [Chunk(0, len(header), _checksum(numpy.frombuffer(header, numpy.uint8)))]
        for name, tensor in tensors.items():
            offset = len(header) + entries[name]["data_offsets"][0]
            chunks.append(Chunk(offset, tensor.nbytes, _checksum(_as_bytes(tensor))))
        return chunks


def _in_whole_lines(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is contiguous and fills its lines. Otherwise the memory that it spans, with zeros after it."""
    if tensor.is_contiguous() and tensor.nbytes % LINE == 0:
        return tensor
    meta = TensorMeta(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride())
    span = tensor.as_strided([hint(last_offset(meta)) + 1], [1])
    return torch.cat([span, span.new_zeros(-span.nbytes % LINE // span.itemsize)])


def _as_bytes(tensor: torch.Tensor) -> numpy.ndarray:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _header(path: Path) -> bytes:
    """With its length before it."""
    with path.open("rb") as file:
        length = file.read(LENGTH_BYTES)
        return length + file.read(int.from_bytes(length, "little"))


def _checksum(data: numpy.ndarray) -> int:
    """The sum of the 64-bit words, times 1, 3, 5 and so on. It goes at the speed of memory."""
    words = data.view(numpy.uint64)
    return int(words @ numpy.arange(1, 2 * len(words), 2, dtype=numpy.uint64))
