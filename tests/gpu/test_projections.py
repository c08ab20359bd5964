"""Attention reads slices of a joint projection where they lie."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gpu.stories import check, with_strides

from pycompile.inductor.planning import work


def attend(projection):
    query, key, value = projection.unflatten(-1, (3, 4, 64)).movedim(2, 0).contiguous().transpose(2, 3)
    return F.scaled_dot_product_attention(query, key, value)


@pytest.mark.usefixtures("cuda_only")
def test_a_projection_with_its_bias_needs_no_kernel(device):
    def story(run):
        x, weight, bias = run.randn(128, 48, 256), run.randn(256, 768) / 16, run.randn(768)
        return with_strides(run.compile(lambda x: attend(x @ weight + bias))(x))

    with mock.patch.object(work, "plan_grid", wraps=work.plan_grid) as launches:
        check(story, device, torch.bfloat16)
    assert launches.call_count == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_input_may_start_anywhere(dtype, device):
    def story(run):
        function, results = run.compile(attend, dynamic=True), []
        for start, length in ((0, 48), (3, 300)):
            memory = run.leaf(start + 2 * length * 768)
            output = function(memory[start:].view(2, length, 768))
            results.append((with_strides(output), run.gradients([output], [memory])))
        return results

    check(story, device, dtype, graphs=None)
