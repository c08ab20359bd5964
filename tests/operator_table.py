"""Writes `docs/operators.md` from the compiler's own tables: `python tests/operator_table.py`."""

import itertools
import textwrap
from pathlib import Path

from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims.core import PRIMS
from pycompile.prims.decompose import COMPLEX_DECOMPOSITIONS, DECOMPOSITIONS
from pycompile.tracing.library_shapes import RULES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

`python tests/operator_table.py` generates this page. Composite operators, such as `linear` and `einsum`, are taken
apart by ATen before they reach these tables.
"""
REST = """\
Every operator that is not named on this page stays one call of ATen inside the graph: among them the factorizations
and solvers of `torch.linalg`, FFTs, medians, histograms, `grid_sample`, `embedding_bag`, `cdist`, Bessel and gamma
functions, and the rest on complex numbers. So does an operator from above whose decomposition declines its arguments.
`explain` and `stats().fallbacks` name those in your program.

A dry run on zeros gives the shapes of such a call. Its sizes stay symbolic if a formula fits a few such runs, and each
new size then costs one more.
"""


def names(operators):
    return sorted({operator.name().partition("::")[2].partition(".")[0] for operator in operators})


def listed(words):
    return ", ".join(f"`{word}`" for word in words)


def page():
    prims = itertools.groupby(sorted(PRIMS.values(), key=lambda prim: prim.kind), lambda prim: prim.kind)
    rows = [f"| {kind} | {listed(sorted(prim.name for prim in group))} |" for kind, group in prims]
    decomposed = [op for op in DECOMPOSITIONS if op.namespace == "aten" and not isinstance(op, StridedDraw)]
    static = [op for op in decomposed if not DECOMPOSITIONS[op].layout and op not in RULES]
    symbolic = [op for op in decomposed if op not in static]
    groups = {
        "Decomposed, elementwise": [op for op in symbolic if DECOMPOSITIONS[op].pointwise],
        "Decomposed, others": [op for op in symbolic if not DECOMPOSITIONS[op].pointwise],
        "Decomposed, with shapes from dry runs": static,
        "Decomposed on complex numbers too": COMPLEX_DECOMPOSITIONS,
        "Calls of ATen with a shape rule": [op for op in RULES if op not in DECOMPOSITIONS],
    }
    parts = [
        INTRODUCTION,
        f"## The {len(PRIMS)} primitives\n",
        "\n".join(["| kind | primitives |", "|---|---|", *rows, ""]),
    ]
    for title, operators in groups.items():
        parts += [f"## {title}\n", textwrap.fill(listed(names(operators)), 120) + "\n"]
    return "\n".join([*parts, "## Other calls of ATen\n", REST])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
