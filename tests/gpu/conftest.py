import os

import pytest
import torch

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


def exit_if_broken(device):
    """Has xdist replace this process if CUDA or its generator no longer works, which would fail every later test."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        os._exit(1)


@pytest.fixture
def cuda_only(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
