"""Kernels that differ only in constants are built once."""

import pytest
import torch
from helpers import compare

import pycompile
from pycompile.inductor.cpp.sharing import MAX_PASSED, marked, shared_bodies


def test_only_constants_that_differ_become_arguments():
    bodies = [f"f({marked(a)}, {marked(8)}, {marked(a)}, {marked(b)});" for a, b in [(3, 4), (5, 4), (6, 7)]]
    *shared, other = shared_bodies([*[(body, 2) for body in bodies], (f"g({marked(3)});", 2)])
    assert [x.constants for x in shared] == [(3, 4), (5, 4), (6, 7)] and other == ("g(3);", ())
    assert {x.body.splitlines()[-1] for x in shared} == {"f(constant2, 8, constant2, constant3);"}


def test_kernels_that_differ_in_many_constants_keep_them():
    bodies = [" ".join(marked(start + at) for at in range(MAX_PASSED + 1)) for start in (1, 50)]
    assert [x.constants for x in shared_bodies([(body, 1) for body in bodies])] == [(), ()]


@pytest.mark.parametrize(
    ("shapes", "kernels"),
    [
        ([(5, 64), (7, 96), (9, 160)], 1),
        ([(300, 512), (400, 512)], 1),
        ([(300, 512), (400, 768)], 2),  # the compiler may know the length of a hot inner loop
    ],
)
def test_tensors_of_several_sizes_share_a_kernel(shapes, kernels):
    def function(*xs):
        return [(x * 2).softmax(-1) for x in xs]

    compare(function, pycompile.compile(function), *map(torch.randn, shapes))
    assert pycompile.stats().kernels == kernels
