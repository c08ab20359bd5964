"""Which loop nests share a Triton kernel, and the launch that starts it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pycompile.diagnostics import log
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.loops import GridLaunch, Kernel, Nest, extent, points
from pycompile.inductor.passes import tiling
from pycompile.inductor.passes.fusion import Group, ReductionShapes, Schedule
from pycompile.inductor.passes.horizontal import Form
from pycompile.inductor.triton import blocks
from pycompile.inductor.triton.bands import BandPrinter
from pycompile.inductor.triton.dots import DotPrinter
from pycompile.inductor.triton.grid import Grid, arranged, dot_in, scattering
from pycompile.inductor.triton.launch import grid_launch
from pycompile.inductor.triton.long_rows import LongRowPrinter
from pycompile.inductor.triton.module import print_module
from pycompile.inductor.triton.printer import Body, Printer
from pycompile.inductor.triton.splitting import split_reduction
from pycompile.runtime.gpu.triton_kernels import MAX_ARGUMENTS, Blocks
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

MAX_SIDE_BY_SIDE = 64  # grids in a launch. Each adds to the kernel's compile time.


def _normalised(nest: Nest, shapes: ReductionShapes) -> list[Nest]:
    return split_reduction(tiling.renumbered(tiling.simplified(nest)), shapes)


def _join(group: Group, nest: Nest) -> Nest | None:
    has_product = any(dot_in(member) for member in (*group.nests, nest))
    if group.whole or (has_product and any(member.reduced for member in (*group.nests, nest))):
        return None
    grid = arranged([*group.nests, nest])
    if grid is None or (grid.band and not blocks.suits_bands(extent(grid.r))):
        return None
    group.arrangement = grid
    return nest


def _seeks_partner(nest: Nest) -> bool:
    """The two matrix-vector products of a gated unit share a kernel, which then also applies the gate."""
    grid = arranged([nest]) if nest.reduced else None
    return grid is not None and blocks.is_matrix_vector(grid)


def _scatters_together(first: Kernel, second: Kernel) -> bool:
    return points(first.nests[0].loops) == points(second.nests[0].loops)


def _printer_for(grid: Grid) -> type[Printer]:
    if dot_in(grid.as_nest()):
        return DotPrinter
    if grid.band:
        return BandPrinter
    return Printer if grid.is_tiled or blocks.is_persistent(grid) else LongRowPrinter


def _body(group: Group) -> Body:
    """The code of a complete group, which is printed once."""
    if isinstance(group.arrangement, Body):
        return group.arrangement
    if isinstance(group.whole, Kernel):
        grids = [scattering(nest) for nest in group.whole.nests]
        grid = grids[0]._replace(stores=tuple(store for each in grids for store in each.stores))
    else:
        whole = group.arrangement or arranged(group.nests)
        assert isinstance(whole, Grid)
        grid = whole._replace(stores=tuple(store for store in whole.stores if store.buffer not in group.private))
    group.arrangement = body = _printer_for(grid)(grid).body()
    return body


def _form(group: Group) -> Form | None:
    """A scatter keeps its place, since an undo log counts on the order of writes."""
    if group.whole:
        return None
    body = _body(group)
    kinds = [(x.meta.dtype, x.meta.device) if isinstance(x, Buffer) else type(x) is int for x in body.fields]
    arguments = sum(not isinstance(field, int) for field in body.fields)
    # One member whose rows are not whole vectors would cost all the others their vector loads.
    is_even = all(x <= GPU_VECTOR_LENGTH or x % GPU_VECTOR_LENGTH == 0 for x in body.fields if isinstance(x, int))
    # Many short rows would mostly idle in the blocks of long ones.
    has_many_rows = extent(body.grid.r) != 1 and hint(extent(body.grid.x)) > blocks.MIN_PROGRAMS
    width = blocks.candidates(body.grid)[0].width if has_many_rows or blocks.is_matrix_vector(body.grid) else None
    dot = dot_in(body.grid.as_nest())
    code = (body.lines, *kinds, body.grid.reads_along_x, is_even, width, dot and dot.tile)
    return Form(code, min(MAX_SIDE_BY_SIDE, MAX_ARGUMENTS // arguments))


def _programs(grids: Sequence[Grid], block: Blocks) -> Size:
    return expr.total(
        expr.ceildiv(extent(grid.x), grid.band or block.height)
        * (expr.ceildiv(extent(grid.r), block.width) if grid.is_tiled else 1)
        for grid in grids
    )


def _finish(tunes: bool, groups: Sequence[Group]) -> GridLaunch:
    bodies = [_body(group) for group in groups]
    grids = [body.grid for body in bodies]
    printed = print_module(bodies)
    widest = max(grids, key=lambda grid: (blocks.candidates(grid)[0].width, hint(points([grid.x]))))
    choices = blocks.candidates(widest)
    origins = Kernel(None, tuple(nest for group in groups for nest in group.nests), None).origins()
    log.stage("kernels", lambda: f"# {choices[0]}\n{printed.source}", origins, "Triton kernel")
    repeatable = not any(store.accumulates for store in widest.stores)
    choices = choices if tunes and repeatable else choices[:1]
    return grid_launch(printed, grids, choices, functools.partial(_programs, grids))


def schedule(tunes: bool) -> Schedule:
    return Schedule(_normalised, _join, functools.partial(_finish, tunes), _form, _seeks_partner, _scatters_together)
