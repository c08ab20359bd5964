"""Decompositions, by family. Only operators that gain from fusion have one."""

from pycompile.prims.decompositions import (
    activations,
    arithmetic,
    complex_numbers,
    creation,
    indexing,
    losses,
    movement,
    norms,
    pooling,
    products,
    random,
    reductions,
    resampling,
    views,
    writes,
)

__all__ = [
    "activations",
    "arithmetic",
    "complex_numbers",
    "creation",
    "indexing",
    "losses",
    "movement",
    "norms",
    "pooling",
    "products",
    "random",
    "reductions",
    "resampling",
    "views",
    "writes",
]
