"""Labels a kernel or a template with what it computes and how much, for `explain`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from pycompile.diagnostics.labels import KernelLabel
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.loops import Kernel, Template, extent, points
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size

PRODUCTS = ("gemm", "gemv", "winograd", "quantized_gemm")  # whose arguments begin with m, n, k and the batches
MAX_SHAPES = 3  # of a kernel's operands, and of its results


def kernel_label(text: str, step: Kernel | Template, work: Size) -> KernelLabel:
    label = KernelLabel(text)
    label.origins = step.origins()
    label.launches = len(step.launches) if isinstance(step, Template) else 1
    label.operations = work
    reads, writes = step.reads(), step.writes()
    if isinstance(step, Kernel):
        reads = [buffer for buffer in reads if buffer not in writes]
        writes = [buffer for buffer in writes if buffer not in step.scratch]
        label.traffic = [(_bytes(x), _accesses(step, x) * x.meta.dtype.itemsize) for x in (*reads, *writes)]
    else:
        label.traffic = [(size, size) for size in map(_bytes, (*reads, *writes))]
    if isinstance(step, Template) and step.function in PRODUCTS:
        problems = [cast("Sequence[Size]", launch[:4]) for launch in step.launches]
        label.operations = expr.total(map(expr.product, problems))
        m, n, k, batches = problems[0]
        label.shapes = "{} x " * (batches != 1) + "[{}, {}] @ [{}, {}]"
        label.sizes = [*[batches] * (batches != 1), m, k, k, n]
    else:
        sides = [
            list(dict.fromkeys(x.meta.shape for x in side if x.meta.shape))[:MAX_SHAPES] for side in (reads, writes)
        ]
        label.shapes = " -> ".join(" ".join(f"[{', '.join(['{}'] * len(x))}]" for x in side) or "[]" for side in sides)
        label.sizes = [size for side in sides for shape in side for size in shape]
    return label


def _bytes(buffer: Buffer) -> Size:
    return buffer.meta.numel * buffer.meta.dtype.itemsize


def _accesses(kernel: Kernel, buffer: Buffer) -> Size:
    """Far fewer than its elements where it is a table to look up in, or a cache to append to."""
    of_row = expr.total(points(x.loops) for x in kernel.nests if buffer in x.writes() or buffer in x.reads())
    return of_row * extent(kernel.row) if kernel.row else of_row
