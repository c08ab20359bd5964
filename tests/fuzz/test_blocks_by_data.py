"""Random branches and loops on a count that depends on data. Some can be blocks, and others leave traces."""

import random
import textwrap

import torch
from helpers import assert_same, gradients, leaf, outcome

import pycompile

TESTS = ("len(rows) > 2", "len(rows) == 0", "rows.numel()", "not rows.shape[0] <= 1", "len(rows) != len(others)")
LOOPS = (
    "for row, label in zip(rows, picked):",
    "for i, row in enumerate(rows):\n    label = picked[i] + i % 2",
    "for i in range(len(rows)):\n    row, label = rows[i], picked[i]",
)
# Each gives a new vector, and can be in a block. The others may give an older tensor, or one of another kind.
VALUES = ("rows.sum(0) * weight", "(rows[:2] * weight).flatten()", "(x[0] + weight).sin() * rows.sum()")
ODD_VALUES = ("weight", "rows[:, 0]", "torch.zeros(4)", "rows * 2", "None", "weight * len(rows)", "torch.rand(4) * 0")
PIECES = (
    "row * weight",
    "(row * weight)[max(label, 1) :].sum() + row",
    "row.cos() * weight if label > 1 else row + weight",
    "row[min(2, label - 1) : label + 1].sum() * weight",
)
ODD_PIECES = ("row", "row[:label].clone()", "row * len(out)", "row.detach() * 2", "label * 2")
WRITES = ("marks[picked[:1]] += 1", "marks[1:3] = 5", "marks[:2] = weight[:2] * rows.sum()")
TRACES = ("log.append(1)", "scale += 1", "x[0] = 0", "weight = weight * 2", "next(numbers)", "raise ValueError")
EXITS = ("if label > 2: break", "if label > 2: continue", "if label > 2: return weight + 1", "if label > 1: scale = 3")


def program(chance):
    is_plain = chance.random() < 0.4

    def choice(plain, odd):
        return chance.choice(plain if is_plain or chance.random() < 0.6 else odd)

    if chance.random() < 0.5:
        first, second = (f"{choice(['pass'], WRITES + TRACES)}\n" for _ in range(2))
        first, second = (f"{start}return {choice(VALUES, ODD_VALUES)}" for start in (first, second))
        body = f"if {chance.choice(TESTS)}:\n{textwrap.indent(first, ' ' * 4)}\n{second}"
    else:
        piece = f"(lambda row, label, weight, out: {choice(PIECES, ODD_PIECES)})(row, label, weight, out)"
        trip = f"{choice(['pass'], WRITES + TRACES + EXITS)}\nout.append({piece})"
        end = choice(["torch.stack(out)", "torch.cat(out)", "sum(out)"], ["out", "out[-1]", "len(out) * scale"])
        body = f"{chance.choice(LOOPS)}\n{textwrap.indent(trip, ' ' * 4)}\nreturn {end} if out else None"
    source = f"""
def inner(x, rows, others, picked, weight, marks, log, numbers):
    out, scale = [], 1
{textwrap.indent(body, " " * 4)}

def function(x, labels, weight):
    x, mask, marks, log, numbers = x * 2, labels > 0, torch.zeros_like(labels, dtype=x.dtype), [], iter(range(99))
    result = inner(x, x[mask], x[labels > 2], labels[mask], weight, marks, log, numbers)
    return result, result is weight, marks * 2, x.sum(), log, next(numbers)
"""
    return source, is_plain


def test_a_random_block(program_seed):
    source, is_plain = program(random.Random(program_seed))
    print(source)
    exec(source, scope := {"torch": torch})
    compiled = pycompile.compile(scope["function"], backend="prims")
    for labels in ([0, 1, 2, 3, 1, 2], [3, 0, 0, 0, 0, 0], [3, 3, 3, 0, 0, 0], [0] * 6, [2, 1, 0, 0, 0, 0]):
        inputs = leaf(6, 4), torch.tensor(labels), leaf(4)
        with torch.set_grad_enabled(program_seed % 3 > 0):
            got, want = (outcome(function, *inputs) for function in (compiled, scope["function"]))
        assert_same(got, want)
        for part in (0, 2) if len(want) > 2 else ():
            if found := gradients(want[part], inputs):
                assert_same(gradients(got[part], inputs), found, strides=False)
                break
        if is_plain and labels[0] == 3:
            assert pycompile.stats().graphs == 1 and not pycompile.stats().graph_breaks
    assert not pycompile.stats().eager_frames
