"""Branches and loops that sizes which depend on data decide, and custom operators that give such sizes."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, compare, leaf, outcome

import pycompile

calls = []


@torch.library.custom_op("test_blocks::peaks", mutates_args=())
def peaks(scores: torch.Tensor) -> torch.Tensor:
    calls.append(len(scores))
    return (scores > scores.roll(1)).nonzero()[:, 0].clone()


@peaks.register_fake
def _(scores):
    return scores.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def suppress(scores, groups):
    if len(scores) == 0:
        return torch.empty(0, dtype=torch.int64)
    if len(scores) <= 20:
        return peaks(scores + groups)
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        rows = torch.where(groups == group)[0]
        kept[rows[peaks(scores[rows])]] = True
    return torch.where(kept)[0]


def detect(scores, groups, table):
    chosen = torch.where(scores > 0)[0]
    chosen = chosen[scores[chosen].topk(min(50, len(chosen))).indices]
    kept = chosen[suppress(scores[chosen], groups[chosen])[:10]]
    return scores[kept].sin(), table[groups[kept]]


def scores_with(count, size=80):
    return (torch.rand(size) + 0.1) * torch.where(torch.randperm(size) < count, 1, -1)


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_every_count(dynamic):
    compiled = pycompile.compile(detect, dynamic=dynamic)
    for count in (12, 0, 1, 30, 80):
        size = 80 + count * 5 * bool(dynamic)
        inputs = scores_with(count, size).requires_grad_(), torch.randint(3, (size,)), torch.randn(3)
        calls.clear()
        compare(detect, compiled, *inputs)
        assert calls[: len(calls) // 2] == calls[len(calls) // 2 :] and bool(calls) == bool(count)
    assert_compiled(fallbacks=None)
    assert pycompile.stats().fallbacks["fork"] == 1


def test_a_custom_operator_in_a_block_runs_once_when_a_later_step_fails():
    compiled = pycompile.compile(detect, backend="prims")
    inputs = scores_with(30), torch.arange(80) % 3, torch.randn(1)
    calls.clear()
    assert outcome(compiled, *inputs)[0] == "IndexError"
    assert sum(calls) == 30 and len(calls) == 3
    assert_compiled(fallbacks=None)


def test_a_recorded_selection_is_not_played_back_for_other_rows():
    def function(x):
        rows = x[torch.rand(len(x)).argsort()]  # which kernels draw otherwise than eager
        found = peaks(rows)
        return rows, found, x[x > 1].squeeze()  # whose rank is a guess

    rows, found, _ = pycompile.compile(function, backend="prims")(torch.arange(-40.0, 3))
    assert_same(found, peaks(rows))
    assert_compiled(fallbacks=None, breaks=None)


def paste(patch, box):
    height, width = max(int(box[2] - box[0]), 1), max(int(box[3] - box[1]), 1)
    patch = F.interpolate(patch[None, None], size=(height, width), mode="bilinear")[0, 0]
    image = torch.zeros(12, 12)
    top, bottom = max(box[0], 0), min(box[0] + height, 12)
    image[top:bottom, box[1] : box[1] + width] = patch[top - box[0] : bottom - box[0]]
    return image


def stacked(patches, boxes):
    images = [paste(patch, box) for patch, box in zip(patches, boxes, strict=True)]
    return torch.stack(images) if images else patches.new_empty(0, 12, 12)


def paste_all(patches, boxes, is_kept):
    return stacked(patches[is_kept].sigmoid(), boxes[is_kept]) * 2


BOXES = torch.tensor([[1, 1, 5, 7], [-3, 0, 4, 1], [9, 2, 15, 12], [-1, 4, 14, 4], [3, 3, 3, 3]])


@pytest.mark.parametrize("grad", [False, True])
def test_a_loop_over_rows_that_slices_by_their_values(grad):
    with torch.set_grad_enabled(grad):
        compiled = check(paste_all, leaf(5, 3, 3), BOXES, torch.arange(5) < 4, fallbacks=None)
        for count in (1, 5) if grad else (1, 5, 0):
            compare(paste_all, compiled, leaf(5, 3, 3), BOXES, torch.arange(5) < count)
    assert_compiled(fallbacks=None)


def test_a_wrong_guess_that_there_are_elements_is_made_once():
    def function(x):
        rows = x[x > 0].cos()
        return rows.mean() if len(rows) else None

    compiled = pycompile.compile(function, backend="prims")
    compare(function, compiled, torch.ones(4))
    assert_compiled(fallbacks=None)
    for x in (-torch.ones(4), torch.ones(4), -torch.ones(4)) * 2:
        compare(function, compiled, x)
    assert_compiled(graphs=3, breaks=1, fallbacks=None)


class Holder:
    pass


def stored_outside(holder):
    holder.counts = [0]
    return lambda: holder.counts.append(1), lambda: len(holder.counts)


def stored_on_a_function(holder):
    def change():
        change.count = 2

    return change, lambda: getattr(change, "count", 1)


def closed(holder):
    numbers = (number for number in (1, 2))
    return lambda: numbers.close(), lambda: sum(numbers)


def in_a_branch(x, change):
    rows = x[x > 0]
    if len(rows) > 2:
        change()
    return rows * 2


def in_a_loop(x, change):
    for _ in x[x > 0]:
        change()
    return x * 2


def in_an_optional_block(x, change):
    y, rows = x * 2, torch.where(x > 0)[0]
    if rows.numel():
        change()
        y.index_add_(0, rows, x[rows])
    return y


@pytest.mark.parametrize("place", [in_a_branch, in_a_loop, in_an_optional_block])
@pytest.mark.parametrize("state", [stored_outside, stored_on_a_function, closed])
def test_an_object_changes_only_if_the_code_runs(place, state):
    def function(x, holder):
        change, read = state(holder)
        return place(x, change) * read()

    compiled = pycompile.compile(function, backend="eager")
    for x in (torch.ones(3), -torch.ones(3)):
        assert_same(compiled(x, Holder()), function(x, Holder()))
    assert pycompile.stats().graphs and not pycompile.stats().eager_frames


def test_a_module_that_eager_takes_over_is_not_said_to_be_under_a_dispatch_mode(caplog):
    class Picker(torch.nn.Module):
        def forward(self, x):
            found = peaks(x)
            return found * 2 if len(found) else None

    calls.clear()
    assert pycompile.compile(Picker(), backend="prims")(torch.ones(4)) is None
    assert calls == [4] and "dispatch mode" not in caplog.text
    assert_compiled(fallbacks=None)


def test_a_branch_with_much_to_fuse_stays_a_break():
    def function(x):
        rows = x[x > 0]
        if len(rows) > 2:
            for _ in range(10):
                rows = rows.sin()
        return rows + 1

    check(function, torch.ones(4), graphs=2, breaks=1, fallbacks=None, backend="prims")


@pytest.mark.parametrize(("fullgraph", "breaks"), [(False, 1), (True, 0)])
def test_a_branch_on_large_tensors_is_a_break_where_one_is_allowed(fullgraph, breaks):
    def function(x, y):
        return y.sin().cos() if len(x[x > 0]) > 2 else y + 1

    compiled = pycompile.compile(function, backend="aot_eager", fullgraph=fullgraph)
    compare(function, compiled, torch.ones(4), torch.ones(1 << 18))
    assert_compiled(graphs=1 + breaks, breaks=breaks, fallbacks=None)


def test_a_branch_that_addresses_a_storage_sees_eagers():
    def function(x):
        rest = (x * 2)[1:]
        return rest.as_strided((2,), (1,), 1) + 1 if len(x[x > 0]) > 2 else rest[:2] + 1

    check(function, torch.arange(5.0), graphs=2, breaks=2, fallbacks=None)


def test_a_convolution_takes_a_batch_that_may_be_empty():
    def function(x, weight, is_kept):
        return F.conv2d(x[is_kept], weight, padding=1).relu()

    compiled = pycompile.compile(function)
    for count in (3, 0):
        compare(function, compiled, torch.randn(5, 16, 8, 8), torch.randn(16, 16, 3, 3) / 12, torch.arange(5) < count)
    assert_compiled(fallbacks=1)


@pytest.mark.parametrize(("index", "is_whole"), [(lambda at: at[:2], True), (lambda at: at * 0, False)])
def test_no_index_into_no_elements_reads_nothing(index, is_whole):
    def function(x, y):
        rows = x[x.sum(1) > 0]
        return rows[index(torch.where(y > 0)[0])] + 1, rows[:3].sum(0)

    compiled = pycompile.compile(function)
    x, y = torch.ones(40, 20), torch.ones(40)
    for inputs in ((x, y), (x, -y), (-x, -y)):
        compare(function, compiled, *inputs)
    assert_compiled(fallbacks=None)
    compare(function, compiled, -x, -y)
    assert (pycompile.stats().graphs == 1) == is_whole
    assert outcome(compiled, -x, y) == outcome(function, -x, y)
