import pytest
import torch
import torch.nn.functional as F
from helpers import check, check_story, leaf

from pycompile.inductor.passes import memory

CLASSES = 4500


@pytest.fixture
def largest(monkeypatch):
    """The number of elements in the largest buffer of any plan so far."""
    sizes, lifetimes = [], memory.lifetimes

    def spy(waves):
        spans = lifetimes(waves)
        sizes.extend(memory.byte_count(buffer) // buffer.meta.dtype.itemsize for buffer in spans)
        return spans

    monkeypatch.setattr(memory, "lifetimes", spy)
    return lambda: max(sizes)


def inputs():
    labels = torch.randint(0, CLASSES, (4, 301))
    labels[1, 200:] = -100
    return leaf(4, 301, 16), leaf(CLASSES, 16), leaf(CLASSES), labels


LOSSES = {
    "plain": lambda h, w, b, y: F.cross_entropy(F.linear(h, w, b).view(-1, CLASSES), y.view(-1)),
    "shifted and capped": lambda h, w, b, y: F.cross_entropy(
        (30 * torch.tanh(F.linear(h, w)[..., :-1, :].float() / 30)).flatten(0, 1),
        y[:, 1:].flatten(),
        label_smoothing=0.1,
    ),
    "summed": lambda h, w, b, y: (
        F.cross_entropy(F.linear(h.flatten(0, 1), w.detach(), b), y.flatten(), reduction="sum") / 1000
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_never_stored_whole(name, dynamic, largest):
    check(LOSSES[name], *inputs(), dynamic=dynamic)
    assert largest() <= 301 * CLASSES


def test_without_gradients(largest):
    with torch.no_grad():
        check(LOSSES["plain"], *inputs())
    assert largest() <= 301 * CLASSES


def test_logits_that_are_an_output_or_whose_operand_changes_stay_whole(largest):
    def function(h, w, b, y):
        hidden = h.detach().flatten(0, 1) * 1
        logits, other = F.linear(hidden, w.detach()), F.linear(hidden, w.detach(), b.detach())
        hidden.mul_(2)
        return F.cross_entropy(logits, y.flatten()), F.cross_entropy(other, y.flatten()), other

    check(function, *inputs())
    assert largest() == 4 * 301 * CLASSES


def test_second_derivatives_and_a_batch_that_is_all_ignored():
    def story(compile):
        (h, w, b, y), loss = inputs(), compile(LOSSES["plain"])
        [slope] = torch.autograd.grad(loss(h, w, b, y), h, create_graph=True)
        nothing = loss(h, w, b, torch.full_like(y, -100))
        return torch.autograd.grad(slope.pow(2).sum() * 100, w), nothing, torch.autograd.grad(nothing, b)

    check_story(story, graphs=1)


def test_fewer_rows_than_the_example_had_chunks():
    def story(compile):
        loss, found = compile(lambda h, w, y: F.cross_entropy(F.linear(h, w), y), dynamic=True), []
        for rows in (1200, 2, 3, 5):
            h, w = leaf(rows, 16), leaf(CLASSES, 16)
            value = loss(h, w, torch.randint(0, CLASSES, (rows,)))
            found.append((value, torch.autograd.grad(value, (h, w))))
        return found

    check_story(story)
