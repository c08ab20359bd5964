"""Loops that repeat become one loop in the plan, and all others are unrolled. Both agree with eager."""

import collections
import dataclasses
import math

import pytest
import torch
from helpers import assert_compiled, check, check_story, compare, gradients, leaf, outcome
from torch import nn

import pycompile
from pycompile.capture.interpreter import rolling

STEPS = 18
State = collections.namedtuple("State", "position velocity")


@dataclasses.dataclass
class Box:
    value: object
    count: int = 0


@pytest.fixture(autouse=True)
def rolling_short_loops(monkeypatch):
    monkeypatch.setattr(rolling, "MIN_CALLS", 0)


def scan_along_time(x, w):
    h, ys = torch.zeros(4), []
    for t in range(len(x)):
        h = (h @ w + x[t]).tanh()
        ys.append(h * 2)
    return torch.stack(ys, dim=1), h * 1


def advantages_backwards(x, w):
    out, last = torch.zeros_like(x[1:]), 0
    for t in reversed(range(len(x) - 1)):
        out[t] = last = x[t] - 0.9 * x[t + 1] + 0.5 * last * w[0]
    return out


def rows_in_containers(x, w):
    state, box, window = State(w[0], w[1]), Box(w[2]), collections.deque([w[3], w[3]], maxlen=2)
    for t, (row, other) in enumerate(zip(x, x.flip(0), strict=True)):
        state = State(state.position + state.velocity * row, state.velocity * 0.5 + other * t)
        box.value, box.count = box.value.sin() + window[0], box.count + 2
        window.append(state.position.cos() * box.count)
    return state.position * 1, box.value * 1, box.count, t


def written_in_place(x, w):
    total, y = torch.zeros(4), w * 1
    for row in x:
        total += row * w[0]
        y[1:3] += total * 0.5
    return total, y


def last_of_a_list(x, w):
    path = [w[0]]
    for t in range(len(x)):
        path.append(path[-1] * 0.5 + x[t] / len(path))
    return torch.cat(path[::-1]), path[-1] * 1, sum(path)


def state_that_the_last_trip_spoils(x, w):
    """The last state is never used, and has no finite derivative."""
    h, ys = w[0].exp(), []
    for t in range(len(x)):
        ys.append(h.sin())
        h = (h * x[t].sigmoid() * min(len(x) - 1 - t, 1)).sqrt()
    return torch.stack(ys)


def last_trip_differs(x, w):
    h, ys = w[0], []
    for t in reversed(range(len(x))):
        h = (h * w[1] + x[t]).sin()
        if t > 0:
            h = h + x[t - 1]
        ys.append(h)
    return torch.stack(ys), t


ROLLED = [
    last_trip_differs,
    scan_along_time,
    advantages_backwards,
    rows_in_containers,
    written_in_place,
    last_of_a_list,
    state_that_the_last_trip_spoils,
]


@pytest.mark.parametrize("program", ROLLED)
def test_one_loop_serves_every_length(program, repeats):
    compiled = pycompile.compile(program, dynamic=True, fullgraph=True)
    for length in (7, 61):
        compare(program, compiled, leaf(length, 4), leaf(4, 4))
    assert_compiled()
    assert repeats[0] == 1 and repeats[-1] >= 1


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_floats_that_change_are_computed_as_python_does(backend, repeats):
    def driven(x, dt):
        time = 0
        for step in range(3000):
            x = x + dt * (math.sin(step * dt) - time * x)
            time += dt
        return x, time

    check(driven, leaf(3, dtype=torch.float64), 1e-3, backend=backend, fullgraph=True, stored=False)
    assert repeats == [1, 1] * (backend == "inductor")


def test_a_list_may_begin_with_an_argument(repeats):
    def trajectory(x):
        path = [x]
        for _ in range(STEPS):
            path.append(path[-1].sin())
        return torch.stack(path)

    check(trajectory, torch.randn(4), stored=False)
    assert repeats == [1]


def test_a_loop_comes_back_from_the_cache(repeats):
    check(scan_along_time, leaf(STEPS, 4), leaf(4, 4))
    assert repeats == [1, 1]


def recurrence_in_a_tensor(x, w):
    for t in range(1, len(x)):
        x[t] = x[t - 1] * 0.5 + x[t] + w[0]
    return x[-1] * 2


def loops_in_a_loop(x, w):
    h = w[0]
    for row in x.t().unbind(1):
        for k in range(STEPS):
            h = (h + row * k).sin()
    return h


def windows_and_a_comprehension(x, w):
    return torch.stack([x[t : t + 2].sum(0) * w[0] for t in range(STEPS - 1)])


def left_to_aten(x, w):
    for row in x:
        w = torch.linalg.inv(w * 0.1 + torch.diag(row.abs() + 1))
    return w


def first_trips_differ(x, w):
    h, before = None, w[1]
    for t in range(STEPS):
        h, before = x[t] * 2 if h is None else h * 0.5 + before, w[0] * 1 if t < 1 else h
    return h, before


@pytest.mark.parametrize(
    "program", [recurrence_in_a_tensor, loops_in_a_loop, windows_and_a_comprehension, left_to_aten, first_trips_differ]
)
def test_rolled_without_gradients(program, repeats):
    check(program, torch.randn(STEPS, 4), torch.randn(4, 4), fallbacks=None, stored=False)
    assert sum(repeats) >= 1


def decides_by_the_index(x, h):
    for t in range(STEPS):
        h = h + x[t] if t % 5 else h * 2
    return h


def leaves_early(x, h):
    for t in range(STEPS):
        h = h + x[t]
        if t > 0:
            break
    return h


def decides_by_a_float(x, h):
    scale = 1.0
    for t in range(STEPS):
        h, scale = h + x[t] * scale, scale * 0.9 if scale > 0.5 else 1.0
    return h


def doubles_an_integer(x, h):
    n = 1
    for _ in range(STEPS):
        h, n = h + n, n * 2
    return h


def grows(x, h):
    for t in range(STEPS):
        h = torch.cat([h, x[t]])
    return h


def reads_its_list(x, h):
    ys = []
    for row in x:
        ys.append(row * h)
    ys.reverse()
    return torch.stack(ys), sum(1 for _ in ys)


def writes_to_what_it_has_listed(x, h):
    ys = []
    for row in x:
        h = h + row
        ys.append(h)
    h.zero_()
    return torch.stack(ys)


def lists_what_it_writes_to(x, h):
    ys = []
    for row in x:
        h += row
        ys.append(h)
    return torch.stack(ys)


def leaves_a_view(x, h):
    for t in range(STEPS):
        h, row = h + 1, x[t]
    row.zero_()
    return h


def advances_an_iterator(x, h):
    numbers = iter(range(100))
    for _ in range(STEPS):
        h = h + next(numbers)
    return h


def asks_for_identity(x, h):
    before = first = h
    for _ in range(STEPS):
        before, h = h, h + (5 if before is first else 1)
    return h


def asks_for_the_identity_of_a_row(x, h):
    rows = x.unbind()
    for row in rows:
        h = h + row * (5 if row is rows[-1] else 1)
    return h


def writes_from_the_second_trip(x, h):
    log = {"count": 0}
    for t in range(STEPS):
        h = h + 1
        if t:
            log[len(log)] = 1
    return h, len(log)


def transposes_in_place(x, h):
    m = x[:4] * 1
    for _ in range(STEPS):
        h = (h @ m.t_()).tanh()
    return h


def transposes_what_it_has_listed(x, h):
    m, ys = x[:4], []
    for row in x:
        m = m + row
        ys.append(m)
    m.t_()
    return torch.stack(ys)


@pytest.mark.parametrize(
    "program",
    [
        decides_by_the_index,
        leaves_early,
        decides_by_a_float,
        doubles_an_integer,
        grows,
        reads_its_list,
        writes_to_what_it_has_listed,
        lists_what_it_writes_to,
        leaves_a_view,
        advances_an_iterator,
        asks_for_identity,
        asks_for_the_identity_of_a_row,
        writes_from_the_second_trip,
        transposes_in_place,
        transposes_what_it_has_listed,
    ],
)
def test_what_does_not_repeat_is_unrolled(program, capsys, monkeypatch):
    monkeypatch.setenv("PYCOMPILE_LOG", "aten")
    check(program, torch.randn(STEPS, 4), torch.randn(4), fullgraph=True, backend="aot_eager")
    log = capsys.readouterr().err
    assert "aten." in log and " = scan(" not in log


def test_a_state_in_attributes(repeats):
    class Neuron(nn.Module):
        def __init__(self):
            super().__init__()
            self.potential, self.steps = torch.zeros(4), 0

        def forward(self, x):
            self.potential = 0.9 * self.potential + x
            self.steps += 1
            return self.potential.sigmoid()

    def story(compile):
        neuron = Neuron()
        run = compile(lambda x: torch.stack([neuron(row) for row in x]))
        return [(run(torch.randn(STEPS, 4)), neuron.potential, neuron.steps) for _ in range(2)]

    check_story(story)
    assert set(repeats) == {1}


def test_a_new_container_in_an_attribute():
    def stepping(box, x):
        for t in range(STEPS):
            x, box.value = x + 1, [t]
        return x

    check(stepping, Box(None), torch.ones(4), backend="aot_eager")


def test_a_late_write_shows_in_a_conjugate():
    def fading(x):
        z = torch.complex(x, x).add_(1)
        view, total = z.conj(), z * 0
        for t in range(STEPS):
            total = total + view
            if t:
                z *= 0.5
        return total

    compare(fading, pycompile.compile(fading, backend="aot_eager"), torch.ones(4))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


def test_a_break_in_a_loop_of_symbolic_length():
    def printing(x):
        for t, row in zip(range(len(x)), x, strict=True):
            x = x + row
            if t == 2:
                pycompile.graph_break()
        return x

    compare(printing, pycompile.compile(printing, dynamic=True), torch.randn(5, 2))
    assert_compiled(graphs=None, breaks=None)


def test_second_derivatives_are_loops_too(repeats):
    def story(compile):
        x, w = leaf(STEPS, 4), leaf(4, 4)
        [first] = torch.autograd.grad(compile(scan_along_time)(x, w)[0].square().sum(), w, create_graph=True)
        return first, gradients(first, [x, w])

    check_story(story)
    assert repeats[-1] >= 1


def test_shared_work_and_the_gradient_of_a_weight_are_computed_outside(capsys, monkeypatch):
    def recurrent(x, w):
        h = x[0]
        for row in x:
            h = (nn.functional.linear(h, w.exp()) * 0.1 + row).tanh()
        return h

    def plain(x, w):
        h = x[0]
        for row in x:
            h = (nn.functional.linear(h, w) + row).tanh()
        return h

    monkeypatch.setenv("PYCOMPILE_LOG", "aten")
    for program in (recurrent, plain):
        check(program, leaf(STEPS, 2, 4), leaf(4, 4), backend="aot_eager")
    bodies = [text for text in capsys.readouterr().err.split("def ") if text.partition("(")[0].endswith("_body")]
    assert [text.count("aten.exp.") for text in bodies] == [0] * 4
    assert [text.count("aten.mm.") for text in bodies[2:]] == [1, 1]


def test_a_backward_in_the_graph(repeats):
    def step(x, w):
        return torch.autograd.grad(scan_along_time(x, w)[0].square().sum(), w)

    check(step, torch.randn(STEPS, 4), leaf(4, 4), stored=False)
    assert repeats == [2]


def test_what_only_an_unused_result_needs_gets_no_gradient(repeats):
    def both(x, w):
        h, ys = x[0], []
        for row in x:
            h = h.sin() + row
            ys.append(h * w)
        return h * 1, torch.stack(ys)

    def story(compile):
        x, w = leaf(STEPS, 4), leaf(4)
        return gradients(compile(both)(x, w)[0], [x, w])

    check_story(story)
    assert repeats[0] == 1


def test_a_last_state_that_is_returned_has_its_whole_gradient(repeats):
    def both(x):
        h, ys = x[0], []
        for row in x:
            h = h.sin() + row
            ys.append(h * 2)
        return h, torch.stack(ys)

    def story(compile):
        h, ys = compile(both)(x := leaf(STEPS, 4))
        return torch.autograd.grad(ys.square().sum(), [h, x])

    check_story(story)
    assert sum(repeats) >= 2


def test_unused_last_states_do_not_make_the_forward_run_again(repeats):
    def story(compile):
        torch.manual_seed(0)
        layer = nn.GRU(3, 4)
        return gradients(compile(layer)(torch.randn(STEPS, 2, 3))[0], list(layer.parameters()))

    check_story(story)
    assert repeats == [1, 1]


def test_an_input_that_eager_does_not_save_may_change_before_the_backward(repeats):
    def story(compile):
        x, w = torch.randn(STEPS, 4), leaf(4, 4)
        result = compile(scan_along_time)(x, w)
        x.zero_()
        return gradients(result, [w])

    check_story(story)
    assert repeats == [1, 1]


def test_a_bad_index_in_a_late_trip_raises_and_changes_nothing_more_than_in_eager(repeats):
    def lookups(table, ids, total):
        for t in range(STEPS):
            total += table[ids[t : t + 1]]
        return total

    ids = torch.zeros(STEPS, dtype=torch.int64).index_fill(0, torch.tensor(11), 9)
    totals = torch.zeros(2, 1, 3)
    runs = (pycompile.compile(lookups), lookups)
    got, want = (outcome(run, torch.ones(2, 3), ids, total) for run, total in zip(runs, totals.clone(), strict=True))
    assert got == want and got[0] == "IndexError"
    assert repeats[-1] == 1


def test_each_trip_draws_numbers_of_its_own(repeats):
    def walk(x):
        return torch.stack([x + torch.randn_like(x) for _ in range(STEPS)])

    assert len(pycompile.compile(walk)(torch.zeros(3)).unique()) == 3 * STEPS
    check_story(lambda compile: compile(walk)(torch.zeros(3)), eager_random=True, fallbacks=None)
    assert repeats == [1, 1]


def test_a_backward_goes_by_the_numbers_that_the_forward_drew(repeats):
    def noisy(x, w):
        h = x[0]
        for row in x:
            h = nn.functional.dropout((h * w + row).sin(), 0.25) + torch.empty(4).normal_() * torch.rand(4) * w
        return h

    def story(compile):
        x, w = leaf(STEPS, 4), leaf(4)
        result = compile(noisy)(x, w)
        return result, gradients(result, [x, w]), torch.rand(2)

    check_story(story, eager_random=True, fallbacks=None)
    assert repeats == [1, 1]


def test_a_loop_over_complex_tensors(repeats):
    def split_step(wave, potential):
        for _ in range(STEPS):
            wave = torch.fft.ifft(torch.fft.fft(wave * (1j * potential).exp()) * 0.9j)
        return wave

    check(split_step, leaf(8, dtype=torch.complex128), leaf(8, dtype=torch.float64), fallbacks=None, stored=False)
    assert repeats == [1, 1]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 5, num_layers=2, proj_size=2, batch_first=True),
        lambda: nn.GRU(3, 4, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_take_one_graph_for_all_lengths(layer, repeats):
    model = layer()
    compiled = pycompile.compile(model, dynamic=True, fullgraph=True)
    for shape in ((6, 6, 3), (33, 20, 3)):
        compare(model, compiled, leaf(*shape))
    assert_compiled()
    assert all(repeats)
