"""The Triton target: kernels for a GPU, with products left to ATen unless they are tuned."""

from __future__ import annotations

import functools

from pycompile.inductor.lowering.contractions import is_channels_last_safe
from pycompile.inductor.target import Target
from pycompile.inductor.triton.rules import RULES
from pycompile.inductor.triton.schedule import schedule
from pycompile.inductor.triton.storage import STORAGE
from pycompile.runtime.cpu.isa import Host


@functools.cache
def triton_target(isa: Host, tunes: bool) -> Target:
    """With `tunes`, each kernel times its possible block sizes when it is first launched."""
    return Target(
        isa,
        RULES,
        STORAGE,
        schedule(tunes),
        prefers_channels_last=lambda node: is_channels_last_safe(isa, node.operand(0).tensor),
        accumulates=lambda dtype: dtype.itemsize >= 4,  # there are no narrower atomics on every GPU
        generate_code=lambda steps: {},  # the schedule has printed each kernel
        writes_early=True,
        has_tensor_cores=True,
    )
