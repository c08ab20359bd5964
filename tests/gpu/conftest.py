import os

import pytest
import torch
from helpers import exit_if_broken

pytest.register_assert_rewrite("gpu.stories")


@pytest.fixture(autouse=True)
def device(request):
    device = torch.device(request.config.getoption("--device"))
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield device
    if "PYTEST_XDIST_WORKER" in os.environ:
        exit_if_broken(device)


@pytest.fixture
def cuda_only(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
