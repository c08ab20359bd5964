"""The tensor fuzzer's programs, exported and then called at other sizes."""

import random
import re

import pytest
import torch
from accuracy import assert_accurate
from exports import NATIVE, run_exported
from fuzz import tensor_programs
from fuzz.tensor_inputs import build_arguments
from fuzz.tensor_programs import MAX_ELEMENTS_WHEN_HUGE, REFUSALS, Rehearsal, Unfit, float64_by_default
from fuzz.tensor_runs import Jitter

import pycompile
from pycompile.errors import CompileError

MAX_LINES = 8


def exportable_program(rng):
    """One with dense inputs that neither share memory nor require gradients, and to which it does not write."""
    while True:
        program, example = tensor_programs.random_program(rng, MAX_LINES)
        program.inputs = [x._replace(order=tuple(sorted(x.order)), requires_grad=False) for x in program.inputs]
        example = example._replace(sharing=None)
        needs_torch = any(line.step.may_break or line.step.fallbacks for line in program.lines)
        if not needs_torch and "runs." not in program.source() and is_fit(program, example):
            return program, example


def is_fit(program, call):
    try:
        return not Rehearsal(program, call, 2 * MAX_ELEMENTS_WHEN_HUGE).writes_an_input()
    except (Unfit, *REFUSALS):
        return False


def run_eager(program, call, is_wide=False):
    tensors, _, others = build_arguments(program.inputs, call, is_wide)
    return [*program.function(is_wide)(*tensors, **others)]


def judge(program, call, got):
    eager = run_eager(program, call)
    with float64_by_default():
        exact = run_eager(program, call, is_wide=True)
        with Jitter(max((x.dtype for x in (*eager, torch.ones(0).float()) if x.is_floating_point()), key=epsilon)):
            jittered = [run_eager(program, call, is_wide=True) for _ in range(4)]
    assert len(got) == len(eager)
    for at, (a, b, c) in enumerate(zip(got, eager, exact, strict=True)):
        assert_accurate(a, b, c, noise=max(float((run[at].double() - c.double()).abs().max()) for run in jittered))


def epsilon(dtype):
    return torch.finfo(dtype).eps


@pytest.mark.filterwarnings("ignore:None of the inputs")
@torch.no_grad()
def test_exported_programs(slow_seed, tmp_path):
    rng = random.Random(slow_seed)
    program, example = exportable_program(rng)
    print(program.source(), *program.inputs, example, sep="\n")
    tensors, _, others = build_arguments(program.inputs, example)
    function = program.function()
    try:
        pycompile.export(lambda *inputs: function(*inputs, **others), tensors, tmp_path, dynamic=True, targets=[NATIVE])
    except CompileError as refusal:
        assert "write_strided needs ATen" in str(refusal) and re.search(r"\.(unfold|expand)\(", program.source())
        return
    judge(program, example, run_exported(tmp_path, *tensors))
    sizes = [tensor_programs.odd_sizes(rng, example.sizes), tensor_programs.tiny_sizes(rng, example.sizes)]
    for each in filter(None, [*sizes, tensor_programs.huge_sizes(rng, program, example)]):
        call = example._replace(sizes=tuple(each), seed=rng.getrandbits(32))
        if is_fit(program, call):
            print(call)
            try:
                got = run_exported(tmp_path, *build_arguments(program.inputs, call).tensors)
            except RuntimeError as refusal:
                assert "was not exported for the sizes" in str(refusal)  # where `compile` would compile again
            else:
                judge(program, call, got)
