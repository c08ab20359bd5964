"""NumPy inside compiled code, beside NumPy itself."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from helpers import assert_compiled, assert_same, check, outcome, run_python
from numpy_cases import CASES

import pycompile
from pycompile.capture.numpy.table import TABLE

DTYPES = (np.float64, np.float32, np.float16, np.int64, np.int32, np.int8, np.uint8, np.bool_)
TOLERANCES = {1: 0, 2: 2e-2, 4: 1e-4, 8: 1e-9}  # by the size of a real number
BATCH = 12  # cases that are compiled together


def program(lines):
    results = "".join(f"    r = None; {line}; results.append(r)\n" for line in lines)
    scope = {"np": np, "torch": torch}
    exec(f"def function(a, b, v, i, s, n, x):\n    results = []\n{results}    return results", scope)
    return scope["function"]


def inputs(seed, rows, dtypes=(np.float64,) * 4, orders="CC"):
    chance = np.random.default_rng(seed)

    def array(dtype, *shape, order="C"):
        is_float = np.issubdtype(dtype, np.floating)
        values = chance.uniform(-3, 4, shape) if is_float else chance.integers(-3 * (dtype != np.uint8), 5, shape)
        return np.array(values, dtype, order=order)

    a, b = (array(dtype, rows, 4, order=order) for dtype, order in zip(dtypes, orders, strict=False))
    return a, b, array(dtypes[2], 4), chance.integers(0, rows, 3), dtypes[3](2), 2 + seed % 2, 0.3 + seed % 7


def assert_alike(got, want, given, originals, slack=0):
    """Types, values, dtypes, layouts, and which of the inputs each array shares memory with."""
    assert type(got) is type(want)
    if isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair, given, originals, slack)
    elif isinstance(want, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        tolerance = max(TOLERANCES[want.real.itemsize], slack) if want.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * 10)
        assert got.flags.c_contiguous == want.flags.c_contiguous or want.dtype == np.intp  # `nonzero` has gaps
        assert [np.shares_memory(got, x) for x in given] == [np.shares_memory(want, x) for x in originals]
    else:
        assert got == pytest.approx(want, 1e-2) if type(want) is float else got == want


def compare(function, compiled, make_inputs):
    given, originals = make_inputs(), make_inputs()
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        got, want = outcome(compiled, *given), outcome(function, *originals)
    slack = max(TOLERANCES[x.itemsize] for x in given[:3] if x.dtype.kind == "f" or x is given[0])
    assert_alike((got, given[:3]), (want, originals[:3]), given[:3], originals[:3], slack)
    return want


@pytest.mark.parametrize("start", range(0, len(CASES), BATCH))
def test_each_function_is_in_the_graph_at_any_size(start):
    function = program(CASES[start : start + BATCH])
    compiled = pycompile.compile(function, fullgraph=True, dynamic=True, backend="prims")
    for seed, rows in ((0, 6), (2, 51)):
        assert type(compare(function, compiled, lambda: inputs(seed, rows))) is list  # noqa: B023
    assert_compiled(graphs=None, fallbacks=None)


def test_the_cases_cover_the_table():
    spellings = {"absolute": "abs", "remainder": "mod", "conjugate": "conj", "around": "round", "invert": "~i"}
    spellings |= {
        "bitwise_or": "|",
        "bitwise_xor": "^",
        "left_shift": "<<",
        "right_shift": ">>",
        "constant_power": "**",
    }
    assert not [name for name in TABLE if not any(spellings.get(name, f".{name}(") in case for case in CASES)]


def test_a_random_program_on_any_dtypes_and_layouts(program_seed):
    """A break is allowed here: NumPy refuses some of these calls, and computes others in dtypes that torch lacks."""
    chance = random.Random(program_seed)
    lines = chance.sample(CASES, 3)
    dtypes, orders = chance.choices(DTYPES, k=4), chance.choices("CF", k=2)
    print(*lines, dtypes, orders, sep="\n")
    function = program(lines)
    compiled = pycompile.compile(function, backend="inductor" if program_seed % 10 == 0 else "prims")
    compare(function, compiled, lambda: inputs(program_seed, 6, dtypes, orders))
    assert not pycompile.stats().eager_frames


def test_special_values_and_a_scalar_that_just_fits():
    def function(a, b, c):
        with_nan = [np.searchsorted(a, a, side) for side in ("left", "right")]
        return a**-0.5, with_nan, stored(b.astype(np.int8), 0, -c.sum())

    special = np.array([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan, np.nan])
    compiled = pycompile.compile(function, fullgraph=True, backend="prims")
    compare(function, compiled, lambda: (special.copy(), np.ones(2), np.full(2, 64.25)))
    assert_compiled(fallbacks=None)


def test_promotion_is_numpys_for_every_pair_of_dtypes():
    def function(arrays):
        scalars = [1, 2.5, True, *[array[1] for array in arrays]]
        return [a * b for a, b in itertools.product(arrays, [*arrays, *scalars])]

    arrays = [np.arange(3).astype(dtype) for dtype in DTYPES]
    assert_alike(pycompile.compile(function, fullgraph=True, backend="aot_eager")(arrays), function(arrays), [], [])
    assert_compiled(fallbacks=None)


def test_numpy_between_torch_calls_fuses_and_starts_warm():
    weights = np.linspace(1, 2, 6, dtype=np.float32)

    def function(x, rate):
        centred = x.numpy() - np.mean(x.numpy(), axis=0, keepdims=True)
        with torch.autocast("cpu"):
            gram = torch.as_tensor(centred.T @ centred)
        return torch.from_numpy(np.tanh(centred) * weights).sum(1) * np.exp(-rate) / np.std(centred), gram

    check(function, torch.randn(4, 6), 0.5)


def test_a_schedule_in_an_array_is_read_afresh_and_takes_one_graph():
    schedule = np.linspace(0.1, 0.9, 50)

    def function(x, t):
        return x * np.sqrt(1 - schedule[t]) if schedule[t] > 0 else x

    compiled = pycompile.compile(function, fullgraph=True, dynamic=True)
    for t in range(2, 30):
        schedule[t] /= 2
        assert_same(compiled(torch.ones(3), t), function(torch.ones(3), t))
    assert_compiled()


def reversed_then_written(a, b):
    mirror = a[::-1]
    a[0] = 7
    return mirror + b


def written_through_reversed(a, b):
    np.flip(a)[0] = 7
    return a + b


def overlapping(a, b):
    a += 1
    return a + b


def trapping(a, b):
    zeros = b - b
    with np.errstate(all="raise"):
        return (a + 1) / zeros


def stored(target, index, value):
    target[index] = value
    return target


LEFT_TO_NUMPY = {
    "scalar out of range": lambda a, b: stored(b.astype(np.int8), 0, a.sum() * 100),
    "list too deep": lambda a, b: stored(a + b, slice(2), [[1, 2]]),
    "narrow bounds": lambda a, b: ((a + b).sum(), np.linspace(np.float32(0.1), 1, 4)),
    "long padding": lambda a, b: np.pad(a.astype(int), 1, constant_values=2**53 + 1),
    "reversed then written": reversed_then_written,
    "written through reversed": written_through_reversed,
    "reversed result": lambda a, b: ((a + b).sum(), a[::-1]),
    "overlapping inputs": overlapping,
    "trapping": trapping,
    "overflow": lambda a, b: (a + b).astype(np.uint8) + 300,
    "index out of range": lambda a, b: (a + 1)[b.astype(int) + 3],
    "division of integers by zero": lambda a, b: a.astype(int) // b.astype(int),
    "not in the table": lambda a, b: np.interp(a + 1, b, a) * 2,
    "unsafe cast": lambda a, b: np.add(a, 0.5, out=(b + 1).astype(int)),
}


@pytest.mark.parametrize("name", LEFT_TO_NUMPY)
def test_what_a_graph_cannot_do_is_left_to_numpy(name):
    def make_inputs():
        base = np.arange(5.0)
        return base[1:], base[:-1], base

    def function(a, b, base):
        return LEFT_TO_NUMPY[name](a, b)

    compare(function, pycompile.compile(function), make_inputs)
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


def test_a_program_without_numpy_does_not_load_the_table():
    code = """
        import sys
        sys.modules["numpy"] = None
        import torch, pycompile
        pycompile.compile(lambda x: x[1] * torch.tensor(2), backend="eager", fullgraph=True)(torch.ones(2))
        print("pycompile.capture.numpy" in sys.modules)
    """
    assert run_python("-c", code).strip() == "False"
