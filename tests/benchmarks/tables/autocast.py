"""The training workloads again, with each model's forward under bfloat16 autocast."""

import functools

import torch
from workloads import WORKLOADS, Workload

GROUP = "training under autocast"
TOLERANCE = 0.05  # of the loss, and of the gradients' norms


def prepare_under_autocast(prepare, compile):
    def compile_under_autocast(model):
        forward = torch.autocast("cpu", torch.bfloat16)(compile(model))

        def run(*args, **kwargs):
            result = forward(*args, **kwargs)
            return result.float() if torch.is_tensor(result) else result  # losses are in float32

        return run

    return prepare(compile_under_autocast)


def loss_and_gradient_norms(results):
    """In bfloat16, rounding flips so many ReLUs that gradients agree in size far better than element by element."""
    loss, gradients = results
    return loss, [gradient.norm() for gradient in gradients]


AUTOCAST = {
    f"{title}, under autocast": Workload(
        GROUP, functools.partial(prepare_under_autocast, workload.prepare), TOLERANCE, loss_and_gradient_norms
    )
    for title, workload in WORKLOADS.items()
    if workload.group == "training"
}
