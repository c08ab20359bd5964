"""Random programs in which a user's Triton kernel reads and writes views, among torch's own reads and writes."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from helpers import check

from pycompile.inductor.passes import launches, memory, undo

programs = pytest.importorskip("triton_programs")

MAKERS = [
    lambda a, b: a + b,
    lambda a, b: a.clone(),
    lambda a, b: torch.zeros_like(a),
    lambda a, b: a @ b,
    lambda a, b: a.flip(0),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.view(16).view(4, 4),
    lambda a, b: torch.where(torch.ones(4, 1, dtype=torch.bool), a, b),
]
# The rows that are read and those that are written. A launch's programs run in any order, so they are equal or apart.
ROWS = [(slice(None), slice(None)), (slice(0, 2), slice(2, 4)), (slice(1, None, 2), slice(0, None, 2))]

picks = st.integers(0, 11)
steps = st.tuples(st.sampled_from(["make", "launch", "launch", "write"]), picks, picks, picks)


def run(program, returned, values):
    for kind, which, first, second in program:
        a, b = values[first % len(values)], values[second % len(values)]
        if kind == "make":
            values.append(MAKERS[which % len(MAKERS)](a, b))
        elif kind == "write":
            a[which % 4 :].sub_(1)
        else:
            read, written = ROWS[which % len(ROWS)]
            source, target = a[read], b[written]
            programs.triple_rows[(len(source),)](source, target, source.stride(0), target.stride(0), 3, BLOCK=4)
    return [values[-1], *[values[pick % len(values)] * 2 for pick in returned]]


@pytest.fixture(params=["as on the CPU", "as on a GPU"])
def target(request, monkeypatch):
    """On a GPU no call counts as a risk, so kernels write straight into inputs."""
    if request.param == "as on a GPU":
        monkeypatch.setenv("PYCOMPILE_TARGET", "triton")
        for module in (launches, memory, undo):
            monkeypatch.setattr(module, "may_fail", lambda step: False)


@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 2, 1))
@hypothesis.given(st.lists(steps, min_size=2, max_size=8), st.lists(picks, min_size=1, max_size=2))
def test_launches_among_other_reads_and_writes(target, program, returned):
    inputs = torch.randint(-2, 3, (2, 4, 4)).double()
    check(lambda a, b: run(program, returned, [a, b]), *map(torch.clone, inputs), fullgraph=True, stored=False)
