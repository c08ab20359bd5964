"""Random loops over blocks that a tensor may skip. Some only scatter rows, and others leave traces that forbid that."""

import random
import textwrap

import torch
from helpers import assert_same, gradients, leaf

import pycompile

# Each opens a block, in which `rows` may be used. The last has nothing to do with them.
OPENINGS = (
    "if mask.any():",
    "if len(rows):",
    "if rows.numel() > 0:",
    "if not mask.sum() == 0:",
    "if len(rows) == 0:\n    continue\nif True:",
    "if not mask.any():\n    continue\nif True:",
    "if x[k, 0] > 0:",
)
VALUES = ("x[{}] @ weights[k]", "x[{}].sin() * shared", "(x * weights[k][0])[{}]", "x[{}].softmax(-1) + out[{}]")
DIVISION = "(x[~mask] / mask.sum())[labels[{}] * 0]"  # without rows, its gradient is NaN
SCATTERS = ("out.index_add_(0, rows, {})", "out[rows] += {}", "out[mask] = {}", "out.index_put_((rows,), {}, True)")
TRACES = ("log.append(k)", "scale += 1", "out *= 2", "out[0] = k", "shared = shared * 2", "next(numbers)", "break")


def program(chance):
    body = []
    for _ in range(chance.randint(1, 2)):
        index = chance.choice(("rows", "mask"))
        body.append(chance.choice(SCATTERS).format(chance.choice((*VALUES, DIVISION)).format(index, index)))
    if leaves_traces := chance.random() < 0.4:
        body.append(chance.choice(TRACES))
    opening = chance.choice(OPENINGS)
    block = f"{opening}\n{textwrap.indent(chr(10).join(body), ' ' * 4)}"
    source = f"""
def function(x, labels, weights, shared):
    out, log, scale, numbers = torch.zeros_like(x), [], 1, iter(range(9))
    for k in range(3):
        mask = labels == k
        rows = mask.nonzero()[:, 0]
{textwrap.indent(block, " " * 8)}
    return out * scale, log, next(numbers), shared.sum()
"""
    return source, not leaves_traces and opening is not OPENINGS[-1] and "~mask" not in source


def test_a_random_block(program_seed):
    chance = random.Random(program_seed)
    source, is_optional = program(chance)
    print(source)
    exec(source, scope := {"torch": torch})
    compiled = pycompile.compile(scope["function"], backend="prims")
    for labels in ([0, 1, 2, 0, 1, 2], [2, 2, 2, 0, 2, 2], [1, 5, 5, 5, 5, 5], [5] * 6):
        inputs = leaf(6, 4), torch.tensor(labels), [leaf(4, 4) for _ in range(3)], leaf(4)
        with torch.set_grad_enabled(program_seed % 3 > 0):
            got, want = (function(*inputs) for function in (compiled, scope["function"]))
        assert_same(got, want)
        assert_same(gradients(got[0], inputs), gradients(want[0], inputs), strides=False)
        if is_optional and 5 not in labels:
            assert pycompile.stats().graphs == 1 and not pycompile.stats().graph_breaks
    assert not pycompile.stats().eager_frames
