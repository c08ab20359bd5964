"""The steps of plans, their checker and their encoding, on plans that are written by hand."""

import pickle
import struct
import typing

import pytest
import torch

from pycompile.errors import AssumptionFailed
from pycompile.graph import TensorMeta
from pycompile.runtime.cache import pickling
from pycompile.runtime.executable import link
from pycompile.runtime.plan import load_plan
from pycompile.runtime.plan.checker import InvalidPlan, check_plan
from pycompile.runtime.plan.encoding import OPCODES, encode
from pycompile.runtime.plan.program import Plan
from pycompile.runtime.plan.signature import Ownership, Signature, SizeParameter, TensorParameter
from pycompile.runtime.plan.steps import (
    Allocate,
    AllocateOrReuse,
    Assume,
    BumpVersions,
    CallTorch,
    Compute,
    Constant,
    CopyInto,
    Expect,
    GetItem,
    Instruction,
    Int,
    Launch,
    Layout,
    ReadAddress,
    ReadNumber,
    ReadSize,
    Relation,
    Release,
    Repeat,
    ReserveArena,
    Run,
    SizeFunction,
    Step,
    Value,
    View,
)
from pycompile.symbolic.program import FUNCTIONS

CPU = torch.device("cpu")
ONE, FOUR, KERNEL, A, B, C = map(Int, range(2, 8))
X, Y, Z, W = map(Value, range(4))
VECTOR = Layout((FOUR,), (ONE,))
TENSOR, SIZE = TensorParameter(TensorMeta((4,), torch.float32, CPU, (1,))), SizeParameter(0)


def plan_of(parameters, steps, results=(), ownership=Ownership.BORROWED, kernels=None):
    signature = Signature(tuple(parameters), tuple(results), ownership)
    return Plan(signature, tuple(steps), 8, 4, {ONE: 1, FOUR: 4}, kernels or {}, {})


def function_of(*arguments, **keywords):
    plan = check_plan(plan_of(*arguments, **keywords))
    return load_plan(plan, "a plan", "", plan.signature.ownership is Ownership.CONSUMED)


def test_the_extension_knows_every_step():
    assert list(OPCODES) == [step.__name__ for step in typing.get_args(Step)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arithmetic_is_pythons(name):
    compute = Compute((Instruction(SizeFunction[name.upper()], C, A, B),))
    run = function_of([SIZE, SIZE], [ReadNumber(A, X), ReadNumber(B, Y), compute], [C])
    for pair in ((17, 5), (-17, 5), (2**40, -3)):
        assert run(*pair) == (FUNCTIONS[name](*pair),)


@pytest.mark.parametrize(
    ("relation", "allowed"), [(Relation.ZERO, [0]), (Relation.NONZERO, [-1, 1]), (Relation.NONNEGATIVE, [0, 1])]
)
def test_an_assumption_is_checked(relation, allowed):
    run = function_of([SIZE], [ReadNumber(A, X), Assume(A, relation)])
    for size in (-1, 0, 1):
        if size in allowed:
            run(size)
        else:
            with pytest.raises(AssumptionFailed, match=f"does not satisfy {size} "):
                run(size)


def test_a_float_is_read_as_its_bits():
    run = function_of([SIZE], [ReadNumber(A, X)], [A])
    assert run(-2.5) == struct.unpack("q", struct.pack("d", -2.5)) and run(True) == (1,)


def test_a_call_gets_lists_numbers_and_keywords():
    def echo(*args, **kwargs):
        return args, kwargs, torch.is_grad_enabled()

    call = CallTorch(Y, Constant(echo), (X, (FOUR, (X,), Constant(None)), Constant((1, 2)), ONE), ("shape", "dim"))
    [result] = function_of([SIZE], [call], [Y])(7)
    assert result == ((7, [4, [7], None]), {"shape": (1, 2), "dim": 1}, False)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("step", [ReadSize(A, Y, 0), Expect(Y, torch.float32, VECTOR)], ids=["size", "expect"])
@pytest.mark.parametrize("result", [None, 3, [torch.ones(4)], torch.tensor(1.0)])
def test_a_result_that_breaks_its_promise_is_an_error(step, result):
    run = function_of([], [CallTorch(X, Constant(lambda: (0, result)), ()), GetItem(Y, X, 1), step])
    with pytest.raises(RuntimeError, match=r"in place of a tensor|its rule promised"):
        run()


def test_writes_to_an_input_are_seen_by_autograd():
    weight, x = torch.ones(4, requires_grad=True), torch.arange(4.0)
    loss = (weight * weight).sum()
    function_of([TENSOR, TENSOR], [CopyInto(X, Y)])(weight, x)
    assert weight.equal(x) and weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_through_a_view_moves_no_version_until_it_is_bumped():
    steps = [View(Z, X, ONE, VECTOR), CopyInto(Z, Y)]
    x, y = torch.zeros(5), torch.ones(4)
    function_of([TENSOR, TENSOR], steps)(x, y)
    assert x.tolist() == [0, 1, 1, 1, 1] and x._version == 0
    with torch.inference_mode():
        has_no_counter = torch.ones(4)
    function_of([TENSOR, TENSOR], [*steps, BumpVersions((X, Y))])(x, has_no_counter)
    assert x._version == 1


HOLDERS = {
    "nothing": lambda x: None,
    "a name": lambda x: x,
    "a view": lambda x: x[1:],
    "an alias": lambda x: x.detach(),
    "autograd": lambda x: x * torch.ones(4, requires_grad=True),
    "an array": lambda x: x.numpy(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_input_is_reused_only_if_nothing_else_holds_it(holder):
    steps = [AllocateOrReuse(Y, X, torch.float32, CPU, VECTOR)]
    run = function_of([TENSOR], steps, [Y, X], ownership=Ownership.CONSUMED)
    arguments = [torch.ones(4)]
    held = HOLDERS[holder](arguments[0])
    result, donor = run(arguments)
    assert not arguments
    assert (result.data_ptr() == donor.data_ptr()) == (held is None)


def test_part_of_a_storage_is_not_reused():
    steps = [AllocateOrReuse(Y, X, torch.float32, CPU, VECTOR)]
    result, donor = function_of([TENSOR], steps, [Y, X], ownership=Ownership.CONSUMED)([torch.ones(8)[:4].detach()])
    assert result.data_ptr() != donor.data_ptr()


def launching(*arguments, function=KERNEL):
    return Run(ONE, (Launch(False, function, arguments, "label"),))


CALL = CallTorch(Y, Constant(torch.neg), (X,))
INVALID = {
    "uses i5, which is not defined before it": [Assume(A, Relation.ZERO), ReadAddress(A, X)],
    "uses v1, which is not defined before it": [CallTorch(Z, Constant(torch.cat), ((X, Y),))],
    "uses v0, which has been released": [Release((X,)), ReadAddress(A, X)],
    r"step 3 \(Run\) uses an address in v0, which has been released": [
        ReadAddress(A, X),
        Compute((Instruction(SizeFunction.ADD, B, A, FOUR),)),
        Release((X,)),
        launching(B),
    ],
    "the result uses v0, which has been released": [Release((X,))],
    "defines v0 a second time": [Allocate(X, torch.float32, CPU, VECTOR)],
    "defines i3 a second time": [ReadAddress(FOUR, X)],
    "defines v4, which is not one of its 4": [Allocate(Value(4), torch.float32, CPU, VECTOR)],
    "uses v1, which is not known to be a tensor": [CALL, ReadAddress(A, Y)],
    "uses 4 as an integer register": [launching(4)],
    "uses i2 as a value register": [Release((ONE,))],
    "launches i3, which is neither": [launching(function=FOUR)],
    "has 1 sizes but 0 strides": [Allocate(Y, torch.float32, CPU, Layout((FOUR,), ()))],
    "reserves the arena a second time": [ReserveArena(A, FOUR), ReserveArena(B, FOUR)],
    "may replace v0, whose address has been read": [ReadAddress(A, X), Expect(X, torch.float32, VECTOR)],
    "has more keywords than arguments": [CallTorch(Y, Constant(torch.neg), (), ("input",))],
    "releases or keeps v0 in a trip": [Repeat(A, FOUR, (Release((X,)),), ONE)],
    "uses i6, which is not defined before it": [Repeat(A, ONE, (ReserveArena(B, FOUR),), ONE), launching(B)],
    "is of no known kind": [print],
}


@pytest.mark.parametrize("problem", INVALID)
def test_the_checker_names_what_is_wrong(problem):
    with pytest.raises(InvalidPlan, match=problem):
        check_plan(plan_of([TENSOR], INVALID[problem], [X], kernels={"": KERNEL}))


def test_a_damaged_image_is_refused():
    steps = [CALL, Expect(Y, torch.float32, VECTOR), View(Z, Y, ONE, VECTOR), Allocate(W, torch.int8, CPU, VECTOR)]
    whole = encode(plan_of([TENSOR], steps, [(Y, FOUR)]))
    damaged = [whole.image[:length] for length in range(len(whole.image))]
    damaged += [whole.image + bytes(4), struct.pack("i", 99) + whole.image[4:], whole.image[:-4] + struct.pack("i", 8)]
    for image in damaged:
        with pytest.raises(ValueError, match="a plan's image"):
            link(whole._replace(image=image), "a plan", "")


def test_a_plan_is_called_as_it_was_planned():
    with pytest.raises(ValueError, match="planned for borrowed arguments"):
        load_plan(plan_of([], []), "a plan", "", True)
    with pytest.raises(RuntimeError, match="wrong number of inputs"):
        function_of([TENSOR], [])()


def test_what_is_stored_needs_no_step_classes():
    stored = pickling.dumps(function_of([TENSOR], [CALL], [Y]))
    assert b"pycompile.runtime.executable" in stored and b"pycompile.runtime.plan" not in stored
    assert pickle.loads(stored)(torch.ones(4))[0].tolist() == [-1] * 4
