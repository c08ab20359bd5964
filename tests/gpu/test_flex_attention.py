"""`flex_attention` runs in one kernel, which stores no scores."""

import pytest
import torch
from flex_functions import masks_on, scores_on
from gpu.stories import check, with_strides
from torch.nn.attention import flex_attention as flex

import pycompile

pytestmark = pytest.mark.usefixtures("cuda_only")


@pytest.fixture(autouse=True)
def plain_eager(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


@pytest.mark.parametrize(
    ("score", "mask", "queries", "width", "dtype"),
    [
        ("alibi", "window", 230, 64, torch.bfloat16),
        ("capped table", "documents, some unseen", 230, 128, torch.float16),
        ("none", "none", 230, 32, torch.float32),
        ("alibi", "window", 3, 64, torch.bfloat16),
    ],
)
def test_scores_and_masks(score, mask, queries, width, dtype, device):
    def story(run):
        query, key, value = run.randn(2, queries, 4, width).transpose(1, 2), *run.randn(2, 2, 2, 300, width)
        mask_mod = masks_on(device)[mask]
        blocks = mask_mod and flex.create_block_mask(mask_mod, 2, 4, queries, 300, device=device)
        function = run.compile(flex.flex_attention)
        return with_strides(function(query, key, value, scores_on(device)[score], blocks, enable_gqa=True))

    check(story, device, dtype)


def test_the_scores_are_not_stored(device):
    length = 2048
    x = torch.randn(1, 4, length, 64, device=device, dtype=torch.bfloat16)
    blocks = flex.create_block_mask(lambda b, h, q, k: k <= q, None, None, length, length, device=device)
    function = pycompile.compile(flex.flex_attention, fullgraph=True)
    function(x, x, x, None, blocks)
    torch.cuda.reset_peak_memory_stats()
    function(x, x, x, None, blocks)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < length * length
