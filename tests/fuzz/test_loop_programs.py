"""Random loops over tensors, which repeat or nearly do. Rolled or unrolled, each agrees with eager."""

import random
import types

import torch
from helpers import assert_compiled, assert_same, fresh_copy, gradients

import pycompile
from pycompile.capture.interpreter import counted, rolling

START = """
def program(x, w, a, box):
    n, b, k, r, total = len(x), w[0] * 1, 1, 0.5, torch.zeros_like(a)
    out, pair, held, ys, zs = x * 0.5, (a, w[1]), {{"h": a}}, [a * 1], []
    box.h = b
    for {header}:
{body}
{after}
    return {results}
"""
HEADERS = [
    "t in range(1, n - 1)",
    "t in reversed(range(1, n - 1))",
    "t in range(1, n - 1, 2)",
    "t in range(n - 2, 0, -1)",
    "t, row in enumerate(x[2:], 1)",
    "row, t in zip(x, range(1, n - 1))",
]
VALUES = "a b a b total pair[0] pair[1] box.h box.count+b held['h'] ys[-1]".split()
VALUES += "x[t] x[t-1] x[-t] x[n-1-t] w[2] x.t()[:,t] out[t]".split()
FORMULAS = [
    "({} * 0.5 + {}).tanh()",
    "{}.sin() - {} * 0.25",
    "({} @ w * 0.2 + {}).cos()",
    "{} * 0.5 + {}.sum() / 8",
    "({} * k + {} * t).cos()",
    "{} * r * 0.25 + ({} + t / 8).sin()",
    "{}.detach().cos() * {}.sigmoid()",
    "torch.where({} > 0.1, {}, 0.5).softmax(0)",
]
REPEATING = [
    "a = {}",
    "a = {}",
    "b = {}",
    "a, b = {}, a",
    "total += {}",
    "total[1:2] += ({})[:1]",
    "out[t] = {}",
    "out[t, :2] -= ({})[2:]",
    "pair = ({}, pair[0])",
    "held['h'] = {}",
    "held = dict(h={})",
    "ys.append({})",
    "zs.append({})",
    "a = {}; zs.append(a)",
    "zs.append(b); b = {}",
    "k += 2",
    "box.h = {}",
    "box.count += 1",
    "r = r * 0.9 + t / 64",
    "a = {} if t < n - 2 else a * 0.5",
    "b = {} if t > 1 else b",
    "with torch.no_grad(): b = {}",
    "for j in range(5): a = {}",
]
NEARLY = [
    "a, b = b, a",
    "b = x[t]",
    "b = total",
    "b = out[t - 1]",
    "a = {} + out[t - 1]",
    "a *= 0.5",
    "b = {} if t % 3 else b",
    "b = {} if t < n - 3 else a",
    "if t > 3: break",
    "if t == 4: continue",
    "k = k * 2 % 7",
    "k = t",
    "box.log.append(t)",
    "box.seen = box.count > 3; box.count += 1",
    "r = 0.25 if r > 0.4 else r * 1.5",
    "ys.append(total)",
    "zs.append(out[t])",
    "ys.insert(0, {})",
    "ys[0] = {}",
    "b = b + (1 if a is b else 2)",
    "b = {} + len(ys)",
    "b = b + x[:t].mean(0)",
]
AFTER = ["pass"] * 8 + [
    "a += 1",
    "b.mul_(2)",
    "total.zero_()",
    "out += 1",
    "ys[-1].add_(1)",
    "ys.append(b)",
    "x.add_(1)",
]
RESULTS = "a;b;total;out;pair;held;k;r;t;torch.stack(ys);torch.cat(ys[::-1]);sum(ys);ys[-1];len(zs)"


def source_of(rng):
    def filled(statement):
        return statement.format(rng.choice(FORMULAS).format(*[f"({x})" for x in rng.choices(VALUES, k=2)]))

    statements = rng.choices(REPEATING, k=rng.randint(1, 4)) + rng.sample(NEARLY, rng.choice([0, 0, 1]))
    rng.shuffle(statements)
    results = rng.sample(RESULTS.split(";"), rng.randint(1, 3))
    results += ["torch.stack(zs, -1) if len(zs) else None"] * any("zs" in x for x in statements)
    body = "\n".join(f"        {filled(statement)}" for statement in statements)
    return START.format(
        header=rng.choice(HEADERS), body=body, after=f"    {rng.choice(AFTER)}", results=", ".join(results)
    )


def observed(program, inputs):
    arguments = fresh_copy(inputs)
    box = types.SimpleNamespace(count=0, log=[])
    result = program(*arguments, box), vars(box)
    return result, arguments, gradients(result, arguments)


def test_loop_program(program_seed, monkeypatch):
    monkeypatch.setattr(counted, "MIN_TRIPS", 4)
    monkeypatch.setattr(rolling, "MIN_CALLS", 0)
    rng, scope = random.Random(program_seed), {"torch": torch}
    exec(source := source_of(rng), scope)
    print(source)
    flags = [rng.random() < 0.4 for _ in range(3)] if rng.random() < 0.6 else [False] * 3
    is_dynamic = rng.random() < 0.4
    backend = "prims" if program_seed % 16 else "inductor"
    compiled = pycompile.compile(scope["program"], backend=backend, dynamic=is_dynamic)
    for length in (10, 17) if is_dynamic else (11,):
        shapes = (length, 4), (4, 4), (4,)
        inputs = [torch.randn(x, dtype=torch.float64).requires_grad_(f) for x, f in zip(shapes, flags, strict=True)]
        try:
            want = observed(scope["program"], inputs)
        except RuntimeError:  # a write that autograd forbids
            inputs = [x.detach() for x in inputs]
            want = observed(scope["program"], inputs)
        got = observed(compiled, inputs)
        assert_same(got[:2], want[:2])
        assert_same(got[2], want[2], strides=False)
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
