"""The tensor fuzzer, through generated code on the GPU."""

import pytest
from fuzz.test_tensor_programs import check_quietly
from gpu.stories import IS_MOCK


@pytest.mark.skipif(IS_MOCK, reason="compares values throughout")
def test_tensor_programs(device, program_seed):
    check_quietly(program_seed, device.type, ["inductor"])
