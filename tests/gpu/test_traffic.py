import pytest
import torch
from gpu.stories import IS_MOCK
from helpers import assert_compiled

import pycompile

pytestmark = [pytest.mark.usefixtures("cuda_only"), pytest.mark.skipif(not IS_MOCK, reason="only the mock counts")]

# Each with the bytes that it must read and write, for each element of its float32 input.
LEAST = {
    "pointwise": (lambda x: (x.sin() + x).half(), 4, 2),
    "a slice": (lambda x: x[:64].exp(), 1, 1),
    "softmax": (lambda x: (x * 2).softmax(-1), 4, 4),
}


@pytest.mark.parametrize("name", LEAST)
def test_a_kernel_moves_only_its_inputs_and_outputs(name, device):
    from benchmarks.traffic import launches_of

    function, read, written = LEAST[name]
    compiled, x = pycompile.compile(function), torch.empty(256, 1024, device=device)
    compiled(x)
    [launch] = launches_of(lambda: compiled(x))
    assert (launch.bytes("read"), launch.bytes("written")) == (read * x.numel(), written * x.numel())
    assert_compiled()
