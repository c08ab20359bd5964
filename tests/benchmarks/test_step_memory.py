"""The peak memory of a whole training step, compiled and in eager. Each is measured in a process of its own."""

import os
import sys

import pytest
from helpers import run_python

PROGRAM = r"""
import sys

import torch
import torch.nn.functional as F
from benchmarks.tables.memory import megabytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile

rows, width, zeroes, recomputes, compiles = map(eval, sys.argv[1:])
blocks = [
    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(4)
]
model = nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters())


def step(x, labels):
    if zeroes == "first":
        optimizer.zero_grad()
    for block in blocks:
        x = x + (checkpoint(block, x, use_reentrant=False) if recomputes else block(x))
    loss = F.cross_entropy(x, labels)
    if zeroes == "between":
        optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if zeroes == "last":
        optimizer.zero_grad()
    return loss


batch = torch.randn(rows, width), torch.randint(width, (rows,))
run = pycompile.compile(step, fullgraph=True) if compiles else step
before = megabytes("RssAnon")
for _ in range(2):
    run(*batch)
print(megabytes("VmHWM") - megabytes("RssFile") - before)
"""
FIXED_MEGABYTES = 5  # for the loaded code and two threads' workspaces
CASES = {
    "activations": (16384, 128, "first", False),
    "checkpoints": (16384, 128, "first", True),
    "weights, zeroed first": (64, 1024, "first", False),
    "weights, zeroed before the backward": (64, 1024, "between", False),
    "weights, zeroed last": (64, 1024, "last", False),
}


@pytest.mark.parametrize("case", CASES)
def test_a_whole_step_takes_no_more_memory_than_in_eager(case):
    """Large blocks go straight back to the system. The first compiled run fills the cache, so no compiler counts."""
    environment = {"MALLOC_MMAP_THRESHOLD_": 1 << 16, "OMP_NUM_THREADS": 2, "PYTHONPATH": os.pathsep.join(sys.path)}
    eager, _, compiled = (
        float(run_python("-c", PROGRAM, *map(repr, CASES[case]), flag, **environment)) for flag in (False, True, True)
    )
    print(f"\n{case}: {compiled:.0f} MB compiled, {eager:.0f} MB in eager")
    assert compiled <= eager + FIXED_MEGABYTES
