"""The checker of loop programs rejects each kind of fault. It also sees every program that other tests compile."""

import dataclasses

import pytest
import torch

import pycompile
from pycompile.errors import CompileError
from pycompile.graph import TensorMeta
from pycompile.inductor import compiler
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.checker import InvalidProgram, check_program
from pycompile.inductor.ir.expressions import Elementwise, IndexValue, Load
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Address, Call, Kernel, Nest, Store, Strided, Template
from pycompile.prims import ops
from pycompile.symbolic.expr import Symbol

META = TensorMeta((4,), torch.float32, torch.device("cpu"), (1,))
X, Y, UNWRITTEN = Buffer(META, BufferKind.INPUT), Buffer(META, BufferKind.FRESH), Buffer(META)
ROW, OTHER = Symbol("i", limit=4), Symbol("k", limit=4)
ELEMENT = Load.of(X, ROW.expr)
POSITION = IndexValue(torch.int64, ROW.expr)


def nest(value=ELEMENT, address=ROW.expr, loops=(ROW,), reduced=0, reduction=None, buffer=Y, vector=None):
    return Nest(loops, reduced, (Store(buffer, address, value, reduction),), vector)


def check(*steps):
    check_program(Program([X], list(steps), [Strided(Y, META)]))


FAULTS = {
    "nothing has written": [
        [nest(Load.of(UNWRITTEN, ROW.expr))],
        [nest(Load.of(UNWRITTEN, ROW.expr)), nest(buffer=UNWRITTEN)],
        [nest(Load.of(Y, ROW.expr))],
        [nest(buffer=UNWRITTEN)],
        [Call(torch.neg, (), {}, Y, (UNWRITTEN,), (Y,))],
        [Template("gemm", ((Address(UNWRITTEN), Address(Y)),), (Y,), 1)],
        [Kernel(None, (nest(buffer=UNWRITTEN),), None, scratch=(UNWRITTEN,)), nest(Load.of(UNWRITTEN, ROW.expr))],
    ],
    "no loop or input binds": [
        [nest(Load.of(X, OTHER.expr))],
        [nest(address=OTHER.expr)],
        [nest(Load.of(X, Symbol("s0", hint=3).expr))],
        [nest(loops=(Symbol("j", limit=ROW.expr + 1), ROW))],
        [nest(address=OTHER.expr, loops=(ROW, OTHER), reduced=1, reduction=ops.sum)],
    ],
    "stores torch.int64": [[nest(POSITION)]],
    "loads torch.float64": [[nest(Elementwise(torch.float32, ops.convert, (Load(torch.float64, X, ROW.expr),)))]],
    "takes add": [[nest(Elementwise(torch.float32, ops.add, (ELEMENT, POSITION)))]],
    "takes lt": [[nest(Elementwise(torch.float32, ops.lt, (ELEMENT, ELEMENT)))]],
    "two loops": [[nest(loops=(ROW, ROW))]],
    "more loops": [[nest(reduced=2)]],
    "no reduced loop": [[nest(reduction=ops.sum)]],
    "vectorizes": [[nest(vector=1)]],
    "shares out": [[Kernel(None, (nest(loops=(ROW, OTHER), reduced=1, reduction=ops.sum),), OTHER)]],
}


def test_the_programs_that_the_faults_are_put_into_are_valid():
    check(nest())
    check(nest(buffer=UNWRITTEN), nest(Load.of(UNWRITTEN, ROW.expr), vector=0))
    check(Kernel(None, (nest(loops=(ROW, OTHER), reduced=1, reduction=ops.sum),), ROW))


@pytest.mark.parametrize(("problem", "steps"), [(text, steps) for text, cases in FAULTS.items() for steps in cases])
def test_a_fault_is_named(problem, steps):
    with pytest.raises(InvalidProgram, match=problem):
        check(*steps)


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("eliminate_dead_steps", lambda program: dataclasses.replace(program, steps=program.steps[1:])),
        ("fuse", lambda program, schedules: program.steps[::-1]),
    ],
)
def test_a_broken_pass_is_caught(monkeypatch, name, broken):
    monkeypatch.setattr(compiler, name, broken)
    with pytest.raises(CompileError, match="nothing has written"):
        pycompile.compile(lambda x: x.softmax(1), fullgraph=True)(torch.randn(4, 50))
