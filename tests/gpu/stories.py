"""Runs a story three times: compiled, in eager, and in eager in float64, which judges the other two.

A story is a function that takes a `Run`, makes its tensors and models with it, and returns a nest of results.
On the mock of CUDA everything is computed and asserted, except that the verdicts on values are ignored.
"""

import contextlib
import dataclasses
import os
import warnings
from unittest import mock

import torch
from helpers import assert_compiled, significant_strides
from torch.utils._pytree import keystr, tree_flatten_with_path

import pycompile

IS_MOCK = "MOCK_CUDA" in os.environ
SLACK = 4  # times eager's own error
# The relative error that is allowed beyond that, by the precision of the computation.
FLOORS = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
WAIT_WARNING = "called a synchronizing CUDA operation"


@dataclasses.dataclass
class Run:
    """One of a story's three runs. Each draws the same numbers, on the CPU."""

    device: torch.device
    dtype: torch.dtype
    autocast_dtype: torch.dtype | None = None
    options: dict | None = None  # for `pycompile.compile`; None in eager
    is_exact: bool = False

    def compile(self, target, **options):
        return target if self.options is None else pycompile.compile(target, **self.options, **options)

    def place(self, value):
        """A floating-point tensor or a module on the device, rounded to the story's dtype even if run in float64."""
        return value.to(self.dtype).to(self.device, torch.float64 if self.is_exact else self.dtype)

    def randn(self, *shape):
        return self.place(torch.randn(shape))

    def leaf(self, *shape):
        return self.randn(*shape).requires_grad_()

    def randint(self, end, *shape):
        return torch.randint(end, shape).to(self.device)

    def autocast(self):
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def gradients(self, outputs, inputs):
        """For a random gradient of each output that has a history."""
        roots = [x for x in outputs if x.requires_grad]
        return torch.autograd.grad(roots, inputs, [self.randn(*x.shape).to(x.dtype) for x in roots], allow_unused=True)

    @property
    def is_compiled_for_gpu(self):
        return self.options is not None and self.device.type == "cuda"

    @contextlib.contextmanager
    def without_waits(self):
        """Fails if compiled code makes the host wait for the GPU."""
        if not self.is_compiled_for_gpu:
            yield
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", WAIT_WARNING)
            torch.cuda.set_sync_debug_mode("warn")  # an error would only send the call to eager
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = sum(WAIT_WARNING in str(warning.message) for warning in caught)
        assert not waits, f"the host waited for the GPU {waits} times"


@contextlib.contextmanager
def expecting_replays(least, device):
    """Fails if CUDA graphs are replayed fewer times than that."""
    real = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=real) as replay:
        yield
    count = replay.call_count
    replay.reset_mock()  # which holds the graphs
    assert device.type != "cuda" or count >= least, f"{count} replays of CUDA graphs, and {least} were expected"


def assert_value(condition, message=""):
    """Asserts something about the values in tensors, which the mock does not compute."""
    assert bool(condition) or IS_MOCK, message


def _distance(a, b):
    """Equal infinities are no distance apart, and a NaN fails every comparison."""
    a, b = a.detach().double(), b.detach().double()
    return float((a - b).masked_fill(a == b, 0).norm())


def assert_accurate(got, eager, exact, precision):
    """Each tensor by itself is about as near to `exact` as eager's is, and has eager's form."""
    (ours, structure), (theirs, eagers_structure), (truths, _) = map(tree_flatten_with_path, (got, eager, exact))
    assert structure == eagers_structure
    for (path, a), (_, b), (_, truth) in zip(ours, theirs, truths, strict=True):
        where = f"result{keystr(path)}"
        assert type(a) is type(b), where
        if not torch.is_tensor(b):
            assert a == b, where
            continue
        assert (a.shape, a.dtype, a.device, a.requires_grad) == (b.shape, b.dtype, b.device, b.requires_grad), where
        if not b.is_floating_point():
            assert_value(torch.equal(a, b), f"{where} differs from eager's")
            continue
        error, eagers_error = _distance(a, truth), _distance(b, truth)
        size = float(truth.detach().double().nan_to_num(0, 0, 0).norm())
        message = f"{where}, of norm {size:.3g}, is {error:.3g} from float64, where eager is {eagers_error:.3g}"
        assert_value(error <= SLACK * eagers_error + FLOORS[precision] * size, message)


def with_strides(*tensors):
    """For a story to return, so that the strides must be eager's too."""
    return [(tensor, significant_strides(tensor)) for tensor in tensors]


def check(story, device, dtype=torch.float32, autocast=None, graphs=1, breaks=0, fallbacks=None, replays=0, **options):
    """`graphs`, `breaks` and `fallbacks` are those of `assert_compiled`, and `replays` is the least number."""

    def results_of(run):
        torch.manual_seed(0)
        return story(run)

    eager = results_of(Run(device, dtype, autocast))
    exact = results_of(Run(device, dtype, is_exact=True))
    with expecting_replays(replays, device):
        got = results_of(Run(device, dtype, autocast, options))
        assert_compiled(graphs, breaks, fallbacks=fallbacks)
    assert_accurate(got, eager, exact, autocast or dtype)
