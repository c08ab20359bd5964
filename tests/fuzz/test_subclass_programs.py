"""Random tensor programs on instances of subclasses, and under function modes."""

import contextlib
import random
import re
import warnings

import torch
from fuzz import tensor_programs
from fuzz.tensor_inputs import build_arguments
from fuzz.tensor_programs import REFUSALS, Rehearsal, Unfit
from fuzz.watching import run_named
from subclasses import Pair, parts
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

import pycompile


class Bare(torch.Tensor):
    pass


class Listed(torch.Tensor):
    """Its results are plain, but for those of a few functions."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result.as_subclass(cls) if function in (torch.Tensor.add, torch.Tensor.mul, torch.cat) else result


class Noting(TorchFunctionMode):
    def __init__(self, notes):
        self.notes = notes

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.notes.append(function)
        return function(*args, **(kwargs or {}))


def paired(x):
    return Pair(x.detach().clone(), x.detach().clone()).requires_grad_(x.requires_grad)


# How the inputs are dressed, and the mode that the program is called under.
SETTINGS = {
    "bare": (lambda x: x.as_subclass(Bare), lambda notes: contextlib.nullcontext()),
    "listed": (lambda x: x.as_subclass(Listed), lambda notes: torch.device("cpu")),
    "mode": (lambda x: x, Noting),
    "pair": (paired, lambda notes: contextlib.nullcontext()),
}


def observe(function, program, call, setting):
    dress, mode = SETTINGS[setting]
    arguments, notes = build_arguments(program.inputs, call), []
    tensors = [dress(x) for x in arguments.tensors]
    leaves = [x for x in tensors if x.requires_grad] if setting == "pair" else arguments.leaves
    with mode(notes):
        results = function(*tensors, *arguments.others.values())
    roots = [x for x in results if x.requires_grad]
    gradients = torch.autograd.grad([x.sum() for x in roots], leaves, allow_unused=True) if roots else None
    return tree_flatten(parts((results, tensors, gradients)))[0], notes


def uses_a_result(program):
    """Whether a tensor that it computes and returns is also an operand."""
    _, *lines, last = program.source().strip().splitlines()
    made, used = (set(re.findall(r"v\d+", " ".join(line.partition("=")[side] for line in lines))) for side in (0, 2))
    return not set(re.findall(r"v\d+", last)).isdisjoint(made & used)


def check_program(seed):
    rng = random.Random(seed)
    setting = rng.choice(list(SETTINGS))
    program, example = tensor_programs.random_program(rng, 8)
    while "checkpoint(" in program.source() or any(x.dtype.itemsize == 2 for x in program.inputs):
        program, example = tensor_programs.random_program(rng, 8)
    example = example._replace(sharing=None)
    print(program.source(), *program.inputs, setting, sep="\n")
    eager = program.function()
    compiled = pycompile.compile(eager, backend="aot_eager", dynamic=rng.choice([None, True]))
    for call in (example, example._replace(sizes=tuple(tensor_programs.odd_sizes(rng, example.sizes)))):
        try:
            Rehearsal(program, call)
            want, wanted_notes = observe(eager, program, call, setting)
        except (*REFUSALS, Unfit):
            continue
        got, notes = observe(compiled, program, call, setting)
        assert notes == wanted_notes
        for a, b in zip(got, want, strict=True):
            if isinstance(b, torch.Tensor):
                torch.testing.assert_close(a, b, rtol=2e-2, atol=2e-2, equal_nan=True)
            else:
                assert a == b
        stats = pycompile.stats()
        assert not stats.eager_frames, stats
        may_break = setting == "pair" or any(line.step.may_break or line.step.writes for line in program.lines)
        may_break |= setting != "mode" and any(x.requires_grad for x in program.inputs) and uses_a_result(program)
        assert may_break or (stats.graphs and not stats.graph_breaks), stats


def test_subclass_programs(program_seed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|<string>|fuzz")
        run_named(f"subclass program {program_seed}", check_program, program_seed)
