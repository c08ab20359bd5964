"""Random programs on complex and real tensors, with conjugated views, writes and gradients, at two sizes."""

import random

import torch
import torch.nn.functional as F
from fuzz.tensor_programs import REFUSALS
from fuzz.tensor_steps import MOVES
from fuzz.watching import listed_breaks
from helpers import assert_compiled, compare, fresh_copy, gradients

import pycompile

STEPS = [step.text for step in MOVES] + 2 * [
    line.strip()
    for line in """
    {a} + {b}
    {a} - {b} * 1j
    (2 - 1j) - {a}
    {a} * {b}
    {a} * {b}.conj()
    {a} / ({b}.abs() + 1j)
    {a} / count
    {a} ** 2
    {a}.conj()
    {a}.mT.conj()
    {a}.real
    {a}.imag
    ({a} + 9).abs()
    ({a} + 9).angle()
    ({a} * 0.01).exp()
    ({a}.sgn() + 2).log()
    ({a}.sgn() + 2).sqrt()
    {a}.cdouble()
    torch.complex({a}.real, {b}.real)
    torch.polar({a}.real ** 2 + 1, {b}.real)
    torch.view_as_real({a} * 1j)
    torch.view_as_complex(torch.stack([{a}.real, -{a}.real], -1))
    torch.where({a}.real > 0.123, {a}, {b})
    torch.full_like({a}, 1 + 2j)
    {a}.sum({d})
    {a}.mean({d}, keepdim=True)
    {a}.cumsum({d})
    {a} @ {b}.mT.conj()
    torch.fft.fft({a}, dim={d})
    {a}.mul_(1j)
    {a}[..., 1:].add_({n})
    """.strip().splitlines()
]
MAX_ELEMENTS = 20_000
CAUSES = (
    "conjugated",
    "by design",
    "write",
    "written",
    "its backward fails",
)  # of the breaks that are allowed


def function_of(lines, results):
    scope = {"torch": torch, "F": F}
    exec("\n    ".join(["def program(v0, v1, v2, count):", *lines, f"return {results}"]), scope)
    return scope["program"]


def random_inputs(rng, sizes):
    tensors = [torch.randn(sizes, dtype=dtype) for dtype in (torch.cdouble, torch.cdouble, torch.double)]
    tensors = [x.T.contiguous().T if rng.random() < 0.3 else x for x in tensors]
    return *[x.requires_grad_(rng.random() < 0.5) for x in tensors], 3


def eager_accepts(function, inputs):
    try:
        results = function(*(arguments := fresh_copy(inputs)))
        gradients(results, arguments)
    except REFUSALS:
        return False
    return all(0 < x.numel() <= MAX_ELEMENTS and x.abs().max() < 1e4 for x in results)


def random_program(rng, inputs):
    lines = []
    for _ in range(14):
        new = len(lines) + 3
        a, b = rng.choice([new - 1, rng.randrange(new)]), rng.randrange(new)
        text = rng.choice(STEPS).format(a=f"v{a}", b=f"v{b}", d=rng.randrange(2), e=-1, n=rng.randint(1, 3))
        everything = "".join(f"v{n}, " for n in range(new + 1))
        if eager_accepts(function_of([*lines, f"v{new} = {text}"], everything), inputs):
            lines.append(f"v{new} = {text}")
    kept = [f"v{n}" if rng.random() < 0.2 else f"v{n} * 1" for n in range(3, len(lines) + 3) if rng.random() < 0.4]
    print(*lines, kept, sep="\n")
    return function_of(lines, f"[{', '.join([*kept, f'v{len(lines) + 2} + 1'])}]")


def test_program(program_seed):
    rng = random.Random(program_seed)
    torch.manual_seed(program_seed)
    calls = [random_inputs(random.Random(program_seed), sizes) for sizes in ((5, rng.choice([5, 9])), (37, 37))]
    program = random_program(rng, calls[0])
    backend = "inductor" if program_seed % 3 == 0 else "prims"  # the C++ compiler takes most of the time
    compiled = pycompile.compile(program, backend=backend, dynamic=rng.random() < 0.3)
    with listed_breaks() as breaks:
        for inputs in filter(lambda inputs: eager_accepts(program, inputs), calls):
            compare(program, compiled, *inputs)
    assert all(any(cause in each.message for cause in CAUSES) for each in breaks), breaks
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
