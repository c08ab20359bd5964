"""A loss made of derivatives: a network learns to solve u'' = -u with u(0) = 0 and u'(0) = 1."""

import torch
from torch import nn

import pycompile

net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)


def derivative(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


@pycompile.compile(fullgraph=True)
def error(points: torch.Tensor) -> torch.Tensor:
    x = points.clone().requires_grad_()
    u = net(x)
    slope = derivative(u, x)
    return (derivative(slope, x) + u).square().mean() + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2


for _ in range(50):
    optimizer.zero_grad()
    loss = error(torch.linspace(0, 3, 200)[:, None])
    loss.backward()  # a third derivative, which is compiled too
    optimizer.step()
print(loss)
