"""Compiles a small transformer, and compares it with eager."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from pycompile.commands.bench import compare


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


def run() -> int:
    torch.manual_seed(0)
    model, x = nn.Sequential(*[Block(128, 4) for _ in range(4)]).eval(), torch.randn(4, 256, 128)
    print(f"model         4 transformer blocks on {list(x.shape)}, {torch.get_num_threads()} threads")
    return compare(model, (x,), fullgraph=True)
