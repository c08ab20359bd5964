"""An optimizer's step on the parameters of BERT-base: `pytest tests/benchmarks/test_optimizer.py`."""

import functools

import pytest
import torch
from helpers import assert_compiled

import pycompile

LAYER = [*[(768, 768), (768,)] * 4, (3072, 768), (3072,), (768, 3072), *[(768,)] * 5]
SHAPES = [(30522, 768), (512, 768), (2, 768), (768,), (768,), *LAYER * 12, (768, 768), (768,)]
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
}


def stepper(name, compile):
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = OPTIMIZERS[name](parameters, lr=1e-2, foreach=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    @compile
    def update():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    def step():
        update()
        schedule.step()
        return parameters[-2].detach().clone()

    return step


@pytest.mark.parametrize("compiler", ["eager", "pycompile"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step(benchmark, name, compiler):
    benchmark.group, benchmark.name = f"{name} with clipping and a schedule", compiler
    step = stepper(name, pycompile.compile if compiler == "pycompile" else lambda function: function)
    results = [step() for _ in range(3)]
    benchmark.pedantic(step, rounds=7)
    if compiler == "pycompile":
        reference = stepper(name, lambda function: function)
        torch.testing.assert_close(results, [reference() for _ in range(3)])
        assert_compiled(graphs=1 + (name == "SGD"))
