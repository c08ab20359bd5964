"""The memory of CUDA graphs, judged by what torch's allocator really did. This needs no values."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from gpu.models import encoder_layer
from gpu.stories import assert_value, expecting_replays
from helpers import assert_compiled
from torch import nn

import pycompile
from pycompile.inductor.triton import eligibility
from pycompile.runtime.gpu import cuda, recordings

pytestmark = pytest.mark.usefixtures("cuda_only")


def span(tensor):
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def overlap(first, second):
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a in first for b in second)


@pytest.fixture
def footprints(monkeypatch):
    """For each graph, all the memory that was allocated as it was recorded."""
    found, record = {}, cuda.record

    def watched(function, device, sibling):
        torch.cuda.memory._record_memory_history("all", context=None, clear_history=True)
        try:
            graph, result = record(function, device, sibling)
            events = torch.cuda.memory._snapshot()["device_traces"][device.index]
        finally:
            torch.cuda.memory._record_memory_history(None)
        found[graph] = [range(x["addr"], x["addr"] + x["size"]) for x in events if x["action"] == "alloc"]
        assert found[graph]
        return graph, result

    monkeypatch.setattr(cuda, "record", watched)
    return found


def test_no_replay_touches_what_another_backward_needs(footprints, monkeypatch, device):
    replay, lenders, checks = recordings.Recording.replay, {}, []

    def checked(recording, inputs):
        for lender in lenders.values():
            is_own = any(x is None for x in inputs) and lender is borrowed[-1]
            if lender.number in lender.pool.loans and not is_own:
                checks.append(overlap(footprints[recording.graph], [*map(span, lender.lent)]))
        lenders[recording.number] = recording
        return replay(recording, inputs)

    monkeypatch.setattr(recordings.Recording, "replay", checked)
    layers = [pycompile.compile(encoder_layer().to(device), mode="reduce-overhead") for _ in range(2)]
    choices, pending, borrowed = random.Random(0), [], []
    for _ in range(150):
        if len(pending) < choices.randint(1, 4):
            pending.append(choices.choice(layers)(torch.randn(4, 32, 64, device=device)))
            continue
        output = pending.pop(choices.randrange(len(pending)))
        loan = output.grad_fn.loan
        borrowed.append(loan and loan.lender)
        output.square().sum().backward()
        del output, loan
    assert len(checks) > 100 and not any(checks)
    assert_compiled(fallbacks=None)


@pytest.fixture(params=[False, True], ids=["alone", "beside the user's graph"])
def own_graph(request, device):
    if not request.param:
        return None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(4, device=device)
    return graph


@pytest.mark.usefixtures("own_graph")
def test_graphs_of_two_streams_share_no_memory(footprints, device):
    function = pycompile.compile(lambda x, w, b: F.linear(x, w, b).relu() @ w, mode="reduce-overhead")
    inputs = [torch.randn(shape, device=device) for shape in ((64, 64), (64, 64), 64)]
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)
    first, second = footprints.values()
    assert not overlap(first, second)
    assert min(max(map(len, spans)) for spans in (first, second)) >= 2**20, "each has a workspace for cuBLAS"
    assert_compiled()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it can only free the workspaces of all streams")
def test_recording_leaves_the_workspaces_that_the_users_own_graphs_may_use(device):
    function, x = pycompile.compile(lambda x: x @ x, mode="reduce-overhead"), torch.randn(64, 64, device=device)
    function(x)
    with torch.cuda.graph(own := torch.cuda.CUDAGraph()):
        x.sin()
    gc.collect()
    before = torch.cuda.memory_allocated()
    with expecting_replays(1, device):
        function(x)
    assert torch.cuda.memory_allocated() == before
    own.replay()
    assert_compiled()


def test_replayed_training_reserves_about_as_much_as_the_default_mode(device):
    def reserved(mode):
        layers.zero_grad()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        model = pycompile.compile(layers, mode=mode)
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(8192, 1024, device=device)).square().mean().backward()
        return torch.cuda.memory_reserved() - before

    layers = nn.Sequential(*[x for _ in range(12) for x in (nn.Linear(1024, 1024), nn.GELU())]).to(device)
    default = reserved("default")
    with expecting_replays(6, device):
        assert reserved("reduce-overhead") <= 1.25 * default
    assert_compiled(graphs=2, fallbacks=None)


def test_a_recording_that_fails_leaves_the_generator_and_the_allocator_working(device, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    monkeypatch.setattr(eligibility, "_waits", lambda node: False)
    waiting = pycompile.compile(lambda x: torch.linalg.inv(x.view(64, 8, 8)), mode="reduce-overhead")
    first, second = (pycompile.compile(f, mode="reduce-overhead") for f in (lambda x: F.dropout(x), lambda x: x.sin()))
    x = torch.randn(4096, device=device)
    inverses = [(first(x), waiting(x))[1] for _ in range(2)]
    assert capsys.readouterr().err.count("recording it failed") == 1
    assert_value(torch.randn_like(x).std() > 0.5)
    assert_value(torch.allclose(*inverses))
    before = torch.cuda.memory_reserved()
    torch.empty(2**27, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before
    with expecting_replays(3, device):
        first(x), second(x), first(x), second(x)
    assert_compiled(graphs=3, fallbacks=None)
