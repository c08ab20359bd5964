"""The steps whose failure must find the inputs unchanged, because eager then runs the frame again."""

from __future__ import annotations

import torch

from pycompile.graph.failures import validates_values
from pycompile.inductor.ir.loops import Call, GridLaunch, Nest, Replica, Step


def may_fail(step: Nest | Step) -> bool:
    """On a GPU, a bad index is an assertion that nothing survives, and running out of memory does not count."""
    if isinstance(step, GridLaunch):
        return step.may_fail
    if isinstance(step, Replica):
        return may_fail(step.step)
    is_on_gpu = any(buffer.meta.device.type != "cpu" for buffer in (*step.writes(), *step.reads()))
    if isinstance(step, Call):
        validates = isinstance(step.function, torch._ops.OpOverload) and validates_values(step.function)
        return not is_on_gpu or step.may_alias or validates  # what may keep its operands is not known to us
    nests = [step] if isinstance(step, Nest) else [nest for kernel in step.kernels() for nest in kernel.nests]
    return not is_on_gpu and any(op.may_fail for nest in nests for op in nest.ops())
