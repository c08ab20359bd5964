"""Compiles a small transformer, and compares it with eager."""

from __future__ import annotations

import statistics
import time
import timeit

import torch
import torch.nn.functional as F
from torch import nn

from pycompile import api

TOLERANCE = 1e-4
ROUNDS = 15


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_gate = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        length = x.shape[1]
        query, key, value = (
            self.project(self.before_attention(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        scores = (query @ key.mT / key.shape[-1] ** 0.5).masked_fill(future, -torch.inf)
        x = x + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        gate, hidden = self.up(self.before_gate(x)).chunk(2, -1)
        return x + self.down(F.gelu(gate) * hidden)


@torch.no_grad()
def run() -> int:
    torch.manual_seed(0)
    model, x = nn.Sequential(*[Block(128, 4) for _ in range(4)]).eval(), torch.randn(4, 256, 128)
    start = time.perf_counter()
    compiled = api.compile(model, fullgraph=True)
    result = compiled(x)
    seconds, expected = time.perf_counter() - start, model(x)
    error = float((result - expected).norm() / expected.norm())
    times = [[timeit.timeit(lambda f=f: f(x), number=3) / 3 for f in (model, compiled)] for _ in range(ROUNDS)]  # type: ignore[misc]
    eager, ours = map(statistics.median, zip(*times, strict=True))
    print(f"model         4 transformer blocks on {list(x.shape)}, {torch.get_num_threads()} threads")
    print(f"compile time  {seconds:.2f} s ({api.stats().graphs} graph, {api.stats().kernels} kernels)")
    print(f"speed-up      {eager / ours:.2f}x ({1e3 * ours:.1f} ms against eager's {1e3 * eager:.1f} ms)")
    print(f"error         {error:.1e} relative to eager")
    return int(not error < TOLERANCE)
