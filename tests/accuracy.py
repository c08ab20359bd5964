"""Accuracy judged against float64: compiled code may be a small multiple of eager's own error away from it."""

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

SLACK = 4  # times eager's largest error
ROUNDINGS = 8  # units in the last place of the largest value, for when eager happens to be exact
FLOAT64_ROUNDINGS = 4096  # nothing wider can judge these results, so eager's own error is unknown


def widened(value):
    """The same nest of values, with each floating-point tensor copied to a float64 leaf."""

    def widen(x):
        dtype = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, widen, value)


def assert_accurate(got, eager, exact, slack=SLACK, roundings=ROUNDINGS, scale=0.0, noise=0.0):
    """`got` is about as near to `exact` as `eager` is. The three are like nests of tensors and other values.

    `exact` is what eager gives for `widened` inputs. Shapes, dtypes, integers and whatever is no tensor must equal
    eager's. A NaN or an infinity must be eager's or `exact`'s. Where results cancel, as a sum's can, `scale` gives the
    size of the terms, to which the `roundings` then apply. `noise` is an error that eager avoids only by luck.
    """
    (ours, structure), (theirs, wanted_structure) = tree_flatten(got), tree_flatten(eager)
    assert structure == wanted_structure, (structure, wanted_structure)
    for position, (a, b, c) in enumerate(zip(ours, theirs, tree_flatten(exact)[0], strict=True)):
        where = f"value {position}"
        assert torch.is_tensor(a) == torch.is_tensor(b), f"{where} is {a!r} in place of {b!r}"
        if not torch.is_tensor(b):
            assert a == b or (a != a and b != b), f"{where} is {a!r} in place of {b!r}"
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{where}: {a.dtype} {a.shape}, not {b.dtype} {b.shape}"
        if b.is_floating_point() or b.is_complex():
            _assert_floats_accurate(where, a.detach(), b.detach(), c.detach(), slack, roundings, scale, noise)
        else:
            assert torch.equal(a, b), f"{where} differs in {int((a != b).sum())} of {b.numel()} elements:\n{a}\n{b}"


def _assert_floats_accurate(where, got, eager, exact, slack, roundings, scale, noise):
    if not got.numel() or torch.equal(got, eager):
        return
    limits = torch.finfo(eager.dtype)
    got, eager, exact, rounded = map(_as_real_float64, (got, eager, exact, exact.to(eager.dtype)))
    is_judged = got.isfinite() & exact.isfinite()
    is_explained = is_judged | _agree(got, eager) | _agree(got, rounded)
    assert is_explained.all(), f"{where} has NaN or infinities in other places:\n{got}\n{eager}"

    error = _largest(got - exact, is_judged)
    eagers_error = _largest(eager - exact, is_judged & eager.isfinite())
    unit = limits.eps * max(_largest(exact, is_judged), scale, limits.smallest_normal)
    allowed = slack * max(eagers_error, noise) + unit * (FLOAT64_ROUNDINGS if limits.bits == 64 else roundings)
    errors = f"{error:.3g} from float64, eager is {eagers_error:.3g}, and {allowed:.3g} is allowed"
    assert error <= allowed, f"{where} is {errors}:\n{got}\n{exact}"


def _as_real_float64(x):
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()


def _agree(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _largest(x, mask):
    return float(x.abs().where(mask, 0).max())
