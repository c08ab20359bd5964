"""Results whose strides, shapes or dtypes are not the obvious ones, or differ between the CPU and CUDA."""

import pytest
import torch
import torch.nn.functional as F
from gpu.stories import check, with_strides

CASES = {
    "group norm": lambda x: [F.group_norm(x.contiguous(memory_format=torch.channels_last), 2)],
    "batch norm in evaluation": lambda x: torch.native_batch_norm(
        x, None, None, x.detach()[0, :, 0, 0], x.detach()[1, :, 0, 0].square() + 1, False, 0.1, 1e-5
    ),
    "pooling of one volume": lambda x: [F.max_pool3d(x.movedim(0, -1).contiguous().movedim(-1, 0), 2)],
    "gaps": lambda x: [y := x.new_empty_strided(x.shape, (1000, 150, 20, 2)).copy_(x), y[1]],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_results_are_laid_out_as_in_eager(name, dtype, device):
    def story(run):
        x = run.leaf(3, 4, 6, 7)
        outputs = run.compile(CASES[name])(x)
        return with_strides(*outputs), run.gradients(outputs[:1], [x])

    check(story, device, dtype)
