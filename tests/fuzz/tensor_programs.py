"""Writes random tensor programs, and chooses the calls that each is put through."""

import contextlib
import dataclasses
import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fuzz import tensor_steps
from fuzz.tensor_inputs import SHARING, SIZES, Call, Input, build_arguments, random_input
from fuzz.tensor_steps import Step
from torch.utils.checkpoint import checkpoint

import pycompile

GLOBALS = {"torch": torch, "F": F, "checkpoint": checkpoint, "pycompile": pycompile}
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError)  # how eager rejects a line
EXACT_BITS = 20  # of float32's 24, which leaves some for partial sums
MAX_ELEMENTS, MAX_ELEMENTS_WHEN_HUGE = 30_000, 600_000


class Line(NamedTuple):
    text: str
    step: Step
    a: int  # the numbers of the values that it reads
    b: int
    is_exact: bool


@dataclasses.dataclass
class Program:
    """Its values are named v0, v1, ...: first the inputs, then one for each line."""

    inputs: list[Input]
    lines: list[Line] = dataclasses.field(default_factory=list)
    results: list[int] = dataclasses.field(default_factory=list)

    def is_exact(self, value):
        return value < len(self.inputs) or self.lines[value - len(self.inputs)].is_exact

    def source(self):
        parameters = "".join(f"v{n}, " for n in range(len(self.inputs)))
        results = "".join(f"v{n}, " for n in self.results)
        body = [*[line.text for line in self.lines], f"return {results}v0 * 1"]
        return "\n    ".join([f"def program({parameters}count, gain, runs):", *body])

    def function(self, is_wide=False):
        scope = dict(GLOBALS)
        exec(widen(self.source()) if is_wide else self.source(), scope)
        return scope["program"]


def widen(source):
    return source.replace("torch.float32", "torch.float64")


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Unfit(Exception):
    """Eager runs the line, but its result is too large, undefined, or not as exact as later lines assume."""


class Rehearsal:
    """An eager run of a program, line by line, beside one in float64."""

    def __init__(self, program, call, most_elements=MAX_ELEMENTS):
        self.most_elements, self.scopes = most_elements, []
        for is_wide in (False, True):
            arguments = build_arguments(program.inputs, call, is_wide)
            self.scopes.append(GLOBALS | arguments.others | {f"v{n}": x for n, x in enumerate(arguments.tensors)})
        self.values = [self.scopes[0][f"v{n}"] for n in range(len(program.inputs))]
        self.inputs = list(self.values)
        for line in program.lines:
            self.run(line)

    def run(self, line):
        a, b, name = self.values[line.a], self.values[line.b], f"v{len(self.values)}"
        if line.step.writes and overlap_in_part(a, b):
            raise Unfit
        if "{b}" in line.step.text and size_of_result(line.step, a, b) > 4 * self.most_elements:
            raise Unfit
        exec(line.text, self.scopes[0])
        with float64_by_default():
            exec(widen(line.text), self.scopes[1])
        narrow, widened = ([scope[f"v{n}"]._version for n in range(len(self.values))] for scope in self.scopes)
        if narrow != widened:  # a cast that copies is an alias in float64, and has been written through
            raise Unfit
        value, wide = (scope[name].detach() for scope in self.scopes)
        if value.ndim > 5 or not 0 < value.numel() <= self.most_elements:
            raise Unfit
        if value.is_floating_point() and not (is_exact(value, wide) if line.is_exact else wide.abs().max() < 2**15):
            raise Unfit
        if not value.is_floating_point() and not torch.equal(value, wide):
            raise Unfit
        self.values.append(self.scopes[0][name])

    def writes_an_input(self):
        return any(x._version for x in self.inputs)

    def differentiate(self):
        """Raises if a write has spoilt what the backward needs."""
        if roots := [x for x in self.values if x.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(x) for x in roots], retain_graph=True)


def size_of_result(step, a, b):
    """About how many elements a step makes of two tensors. It must be known first, as they may not fit in memory."""
    if ".long()]" in step.text:
        return math.prod(a.shape[1:]) * b.numel()
    if "@" in step.text:
        depth = a.shape[-2 if "mT @" in step.text else -1]
        return a.numel() * b.numel() // depth**2
    return math.prod(map(max, itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)))


def is_exact(value, wide):
    largest = float(wide.abs().max())
    if not largest < 2**24 or not torch.equal(value.double(), wide):
        return False
    return not (wide * 2.0 ** (EXACT_BITS - math.frexp(largest)[1])).frac().any()


def overlap_in_part(a, b):
    """If so, what `a.add_(b)` gives depends on the order of eager's loop."""
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    places = torch.arange(a.untyped_storage().nbytes() // a.itemsize)
    of_a, of_b = (places.as_strided(x.shape, x.stride(), x.storage_offset()) for x in (a, b))
    return not torch.equal(of_a, of_b) and bool(torch.isin(of_a, of_b).any())


def random_line(rng, program, values, step):
    """None if the step would take a rounded value to a kink, or write one into an exact value."""
    a, b = rng.choice([len(values) - 1, rng.randrange(len(values))]), rng.randrange(len(values))
    b = b if "{b}" in step.text else a
    are_exact = program.is_exact(a) and program.is_exact(b)
    if not are_exact and (step.needs_exact or (step.writes and program.is_exact(a))):
        return None
    d, e = (rng.randrange(max(values[a].ndim, 1)) for _ in range(2))
    m, t = rng.choice(tensor_steps.MULTIPLIERS), rng.choice(tensor_steps.CASTS)
    text = step.text.format(a=f"v{a}", b=f"v{b}", d=d, e=e, n=rng.randint(1, 3), m=m, t=t)
    return Line(f"v{len(values)} = {text}", step, a, b, are_exact and not step.rounds)


def random_program(rng, most_lines, has_transforms=False):
    """A program and its example call. It grows one line at a time, keeping the lines that eager accepts."""
    sizes = tuple(rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4])))
    sizes = sizes if math.prod(sizes) < MAX_ELEMENTS // 4 else sizes[:2]
    program = Program([random_input(rng, len(sizes)) for _ in range(rng.randint(1, 3))])
    if len(program.inputs) > 1 and rng.random() < 0.5:
        program.inputs[1] = program.inputs[0]
    example = Call(sizes, random_sharing(rng, program), rng.randint(1, 3), 0.5, rng.getrandbits(32))
    checkpoints, rehearsal = rng.choice([0, 0, 0, 0.3]), Rehearsal(program, example)
    for choices in [tensor_steps.STEPS] * rng.randint(3, most_lines) + [tensor_steps.ROUNDING] * rng.randint(0, 2):
        step = rng.choice(choices)
        if step in tensor_steps.PURE and rng.random() < checkpoints:
            step = tensor_steps.checkpointed(step, is_reentrant=rng.random() < 0.3, has_effect=rng.random() < 0.2)
        elif has_transforms and step in tensor_steps.PURE:
            for _ in range(rng.choice([0, 1, 1, 2])):
                step = tensor_steps.transformed(step, rng.choice(tensor_steps.TRANSFORMS))
        if line := random_line(rng, program, rehearsal.values, step):
            try:
                rehearsal.run(line)
                if step.writes:
                    rehearsal.differentiate()
                program.lines.append(line)
            except (*REFUSALS, Unfit):
                rehearsal = Rehearsal(program, example) if step.writes else rehearsal
    last = len(rehearsal.values) - 1
    program.results = [*[n for n in range(len(program.inputs), last) if rng.random() < 0.3], last]
    return program, example


def random_sharing(rng, program):
    return rng.choice([None, *SHARING]) if program.inputs[1:2] == program.inputs[:1] else None


def varied(rng, program, call, sizes):
    """A call like the last, with these sizes and perhaps other scalars or other sharing."""
    call = call._replace(sizes=tuple(sizes), seed=rng.getrandbits(32))
    if rng.random() < 0.6:
        call = call._replace(count=rng.choice([2, 3, 4, 5, 1, 0, -2, 300]), gain=rng.choice([1.5, -2.0, 0.0, 1.0]))
    return call._replace(sharing=random_sharing(rng, program)) if rng.random() < 0.25 else call


def odd_sizes(rng, example):
    return [rng.choice([3, 7, 9, 19, 37, 67] if len(example) < 3 else [3, 7, 9, 19]) for _ in example]


def tiny_sizes(rng, example):
    return [rng.choice([1, 2, 2, size]) for size in example]


def huge_sizes(rng, program, call):
    """One size is a thousand times larger or more, unless the values would then outgrow their limit."""
    axis = rng.randrange(len(call.sizes))
    others = [min(size, rng.choice([3, 5, 17])) for size in call.sizes]

    def sizes_at(factor):
        return (*others[:axis], call.sizes[axis] * factor + rng.randrange(2), *others[axis + 1 :])

    try:
        near, far = (Rehearsal(program, call._replace(sizes=sizes_at(factor))).values for factor in (4, 16))
    except (*REFUSALS, Unfit):
        return sizes_at(4)
    for factor in (30_000, 3000, 1000, 100):
        powers = [round(math.log(y.numel() / x.numel(), 4)) for x, y in zip(near, far, strict=True)]
        if all(y.numel() * (factor / 16) ** n < MAX_ELEMENTS_WHEN_HUGE for y, n in zip(far, powers, strict=True)):
            return sizes_at(factor)
    return sizes_at(16)
