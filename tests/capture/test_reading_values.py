"""torch's functions that read the values of tensors, and still stay in the graph."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome

import pycompile

QUICK = {"backend": "prims"}


def test_a_comparison_that_is_only_passed_on_is_no_break():
    log = []

    def compared(x, y):
        log.append(x.allclose(y * 1.0, atol=0.5))
        return x * 2, {"same": torch.equal(x, y), "shapes": torch.equal(x, y[0])}

    x = leaf(3, 4)
    compiled = check(compared, x, x.detach().clone())
    for other in (x.detach() + 0.25, x.detach() + 1, torch.full((3, 4), torch.nan)):
        compare(compared, compiled, x, other)
    assert log[-6:] == [True, True, False, False, False, False]
    assert_compiled()


def test_long_tensors_are_compared_as_they_were_at_the_call():
    def compared(x, y):
        before = x.equal(y), torch.equal(x * 1, y * 1)
        return before, y.add_(1).equal(x)

    check(compared, torch.ones(10_000, requires_grad=True), torch.ones(10_000), **QUICK)


USES = [
    lambda same: 1 if same else 2,
    lambda same: same is True,
    lambda same: isinstance(same, int) + (type(same) is bool),
    lambda same: {True: 1, False: 2}[same],
    lambda same: [same] == [True],
    lambda same: [False, True].index(same) + sum([same, same]),
    lambda same: len(f"{same} {[same]}"),
    lambda same: id(same) == id(True),
    lambda same: torch.ones(2).sum(0, keepdim=same).ndim,
    lambda same: (3, 4)[same],
]


@pytest.mark.parametrize("use", USES)
def test_any_look_at_a_comparison_is_one_break_at_the_call(use):
    def story(compile):
        compiled = compile(lambda x, y: y * use(torch.equal(x + 1, y)))
        return [compiled(torch.zeros(2), torch.full((2,), value)) for value in (1.0, 2.0)]

    check_story(story, breaks=1, backend="eager")


def test_comparisons_in_a_long_loop_each_have_their_own_value():
    def compared(x):
        found = []
        for row in x:
            last = torch.equal(row, x[0])
            found.append(last)
        return found, last

    check(compared, torch.arange(40.0)[:, None] % 3, **QUICK)


def test_a_comparison_that_only_decides_whether_to_raise_is_a_check():
    def refusing(x, y):
        if not torch.allclose(x, y):
            raise KeyError("apart")
        return x + y

    def story(compile):
        compiled = compile(refusing)
        return [outcome(compiled, torch.ones(3), torch.full((3,), value)) for value in (1.0, 2.0, 1.0)]

    check_story(story, graphs=1, **QUICK)


def weights(n):
    return {"fweights": torch.arange(n) % 3, "aweights": torch.linspace(0.5, 2, n)}


def recognized(scores, targets, *lengths, **options):
    return F.ctc_loss(scores.log_softmax(-1), targets, *lengths, **options)


def spectrum(*shape):
    return torch.randn(shape, dtype=torch.complex64, requires_grad=True)


def labels(*shape):
    return torch.randint(1, 5, shape)


# Each function, with its arguments for a size.
CALLS = {
    "cov": (torch.cov, lambda n: [leaf(3, n)]),
    "weighted cov": (lambda x, f, a: x.cov(fweights=f, aweights=a), lambda n: [leaf(3, n), *weights(n).values()]),
    "corrcoef": (torch.corrcoef, lambda n: [leaf(3, n)]),
    "istft": (lambda x, w: torch.istft(x, 16, window=w), lambda n: [spectrum(2, 9, n), torch.hann_window(16)]),
    "gaussian_nll_loss": (F.gaussian_nll_loss, lambda n: [leaf(n), leaf(n), torch.rand(n).add(1).requires_grad_()]),
    "ctc_loss": (recognized, lambda n: [leaf(n, 2, 5), labels(2, 4), torch.tensor([n, 6]), torch.tensor([n % 4, 2])]),
    "ctc_loss of lists": (
        lambda x, y, n: recognized(x, y, [n, n - 1], [3, 1], reduction="none", zero_infinity=True),
        lambda n: [leaf(n, 2, 5), labels(4), n],
    ),
    "lstsq": (lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd")[::2], lambda n: [leaf(2, n, 3), leaf(2, n, 4)]),
    "unique": (lambda x: x.unique(dim=1, return_inverse=True, return_counts=True), lambda n: [labels(2, n)]),
    "counts of unique": (lambda x: x.unique(return_counts=True), lambda n: [labels(2, n)]),
    "unique_consecutive": (lambda x: x.unique_consecutive(dim=-1) * 2, lambda n: [labels(2, n) // 3]),
    "bincount": (torch.bincount, lambda n: [labels(n), labels(n)]),
    "narrow": (lambda x, start: x.narrow(0, start, 2), lambda n: [leaf(n, 2), torch.tensor(n // 3)]),
    "tensor_split": (torch.tensor_split, lambda n: [leaf(n, 2), torch.tensor([n // 3, n - 2])]),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_distant_sizes(name):
    function, arguments = CALLS[name]
    compiled = check(lambda *args: function(*args), *arguments(11), fallbacks=None, dynamic=True, **QUICK)
    compare(function, compiled, *arguments(150))
    assert_compiled(fallbacks=None)


BAD_VALUES = {
    "weighted cov": lambda x, counts, shares: [x, -counts, shares],
    "istft": lambda x, window: [x, window * 0],
    "gaussian_nll_loss": lambda x, y, variance: [x, y, -variance],
    "ctc_loss": lambda x, y, steps, lengths: [x, y, steps * 9, lengths],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_raise_eagers_error_even_if_the_result_is_unused(name):
    function, arguments = CALLS[name]

    def story(compile):
        compiled = compile(lambda *args: (function(*args), args[0] * 2)[1])
        return [outcome(compiled, *given) for given in (arguments(11), BAD_VALUES[name](*arguments(11)))]

    check_story(story, graphs=1, fallbacks=None, **QUICK)


def test_weights_that_leave_no_degrees_of_freedom_give_eagers_warning():
    compiled = pycompile.compile(lambda x, counts: x.cov(fweights=counts), **QUICK)
    x = torch.randn(2, 3)
    with warnings.catch_warnings(action="error"):
        assert_same(compiled(x, torch.tensor([1, 2, 0])), x.cov(fweights=torch.tensor([1, 2, 0])))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert not compiled(x, torch.tensor([1, 0, 0])).isfinite().any()
    assert_compiled(fallbacks=None)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_matrix_of_low_rank_has_no_residuals(batch, backend):
    def story(compile):
        compiled = compile(lambda a, b: torch.linalg.lstsq(a * 2, b, driver="gelss").residuals + 1)
        matrices = [torch.randn(*batch, 5, 2), *[torch.ones(*batch, 5, 2)] * 2]
        return [compiled(a, torch.randn(*batch, 5, 3)) for a in matrices]

    check_story(story, breaks=1, fallbacks=None, backend=backend)


def test_a_split_by_an_input_follows_its_values():
    def story(compile):
        compiled, places = compile(lambda x, places: x.tensor_split(places.add_(0) if x.ndim > 1 else places)), []
        for numbers in (2, 3, [1, 4], [3, 9], [4, -3]):
            places.append(compiled(torch.arange(6.0), torch.tensor(numbers)))
        return places, compiled(torch.ones(6, 1), torch.tensor([2]))

    check_story(story, breaks=1, backend="eager")


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no such operator")
def test_a_warning_of_an_interpreted_operator_is_given_while_tracing():
    options = torch.nn.LinearCrossEntropyOptions()
    compiled = pycompile.compile(lambda *args: F.linear_cross_entropy(*args, label_smoothing=0.5, options=options))
    with pytest.warns(UserWarning, match="ignored"):
        compiled(torch.randn(2, 3), torch.randn(5, 3), labels(2))
    assert_compiled()


def test_tolerances_and_lengths_that_change_share_their_code():
    def function(x, tolerance, steps, lengths):
        loss = recognized(x, torch.arange(1, 5).expand(2, 4), steps, lengths)
        return loss, torch.allclose(x, x + 0.25, 0, tolerance)

    compiled, x = pycompile.compile(function, **QUICK), torch.randn(9, 2, 5)
    for rest in [(0.125, [9, 8], (3, 2)), (0.5, [9, 7], (0, 1)), (0.1875, [1, 9], (1, 4)), (0.375, [9, 9], (2, 0))]:
        compare(function, compiled, x, *rest)
    assert_compiled(graphs=2, fallbacks=None)  # the second has a symbolic tolerance
    assert_same(*[outcome(run, x, -0.5, [9, 9], (2, 2)) for run in (compiled, function)])
