"""Autograd protects the views that `unbind` and `split` make. Compiled code raises where eager does, and only there."""

import pytest
import torch
from helpers import assert_same, gradients, leaf, outcome

import pycompile


def replacing_rows(x):
    y = x * 2
    for at, row in enumerate(y):
        y[at] = row * 3
    return y


def writing_to_rows(x):
    y = x * 2
    for row in y:
        row.mul_(2)
    return y


def gaining_a_history(x):
    y = x.detach() * 2
    for at, row in enumerate(y):
        y[at] = row + x[at]
    return y


def using_a_piece_later(x):
    y = x * 2
    pieces = y.split(1)
    y.mul_(2)
    return pieces[1] + 1


def reading_rows_detached(x):
    y, total = x * 2, 0
    for at, row in enumerate(y):
        total = total + row.detach()
        y[at] = x[at] + total
    return y


def keeping_spoilt_views(x):
    y = x * 2
    with torch.no_grad():
        untracked = y[0]
    y.mul_(2)
    return x.sin(), x.cos(), y, untracked


def observed(function, x):
    result = outcome(function, x)
    if isinstance(result[0], str):
        return result[0]
    return gradients(result[:3], x)


RAISING = [replacing_rows, writing_to_rows, gaining_a_history, using_a_piece_later]


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("function", [*RAISING, reading_rows_detached, keeping_spoilt_views])
def test_writing_to_a_tensor_whose_pieces_are_in_use(function, rows):
    x = leaf(rows, 2)
    want = observed(function, x)
    assert (want == "RuntimeError") == (function in RAISING)
    assert_same(observed(pycompile.compile(function, backend="aot_eager"), x), want, strides=False)
    stats = pycompile.stats()
    assert stats.graphs and not stats.eager_frames and (function in RAISING or not stats.graph_breaks)
