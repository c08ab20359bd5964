"""A whole training step as one graph: the backward, clipping, the optimizer and an average of the weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import pycompile

model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=50)


@pycompile.compile(fullgraph=True)
def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()  # no one sees the gradients afterwards, so they are never allocated
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)
    return loss.detach()


for _ in range(50):
    x = torch.randn(128, 16)
    loss = step(x, x[:, :4].argmax(1))
    schedule.step()
print(loss)
