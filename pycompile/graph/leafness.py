"""Whether a tensor is a leaf of the autograd graph, also where torch refuses to say."""

from __future__ import annotations

import torch


def is_leaf(tensor: torch.Tensor) -> bool:
    """`tensor.is_leaf` raises for a view that autograd protects, once its base has been written.

    Such a view is still of use without gradients, as is `weight[0]` after `weight[0] += 1` under `no_grad`.
    """
    try:
        return tensor.is_leaf
    except RuntimeError:
        autograd = torch._C._autograd
        untracked = autograd.CreationMeta.NO_GRAD_MODE, autograd.CreationMeta.INFERENCE_MODE
        return autograd._get_creation_meta(tensor) in untracked
