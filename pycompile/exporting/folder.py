"""The steps of an export, and the folder that it writes."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from pycompile.errors import Unsupported
from pycompile.exporting.capturing import WholeGraph, refusing
from pycompile.exporting.description import Level, TargetCode, describe
from pycompile.exporting.examples import Example, dtype_name
from pycompile.exporting.linking import Workshop, link_library, with_readable_table
from pycompile.exporting.planning import Variant, plan_variant
from pycompile.exporting.targets import TARGETS, Target, feature_levels
from pycompile.exporting.variants import capture_variants
from pycompile.exporting.weights import Weights
from pycompile.inductor.cpp.standalone import nodes_at_any_depth
from pycompile.prims.registry import tensors_in
from pycompile.runtime.cpu.isa import Host
from pycompile.runtime.exported import FORMAT, MANIFEST, library_name
from pycompile.symbolic.expr import Size

HEADER = "model.h"
WEIGHTS = "weights.safetensors"
FILES = (*{library_name(target.machine) for target in TARGETS.values()}, HEADER, WEIGHTS, MANIFEST)


def write_folder(example: Example, dynamic: bool | None, targets: Sequence[Target], path: Path) -> None:
    """The files are made apart and then moved in, so a failure changes nothing, and a running model goes on."""
    _check_destination(path)
    with refusing(example.model):
        graphs = capture_variants(example, dynamic)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path if path.exists() else path.parent, prefix=".export") as scratch:
            made = Path(scratch)
            _make_files(example, graphs, targets, made)
            path.mkdir(exist_ok=True)
            for name in FILES:
                if (made / name).exists():
                    (made / name).replace(path / name)
                else:
                    (path / name).unlink(missing_ok=True)


def _check_destination(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"an export is a folder, and {path} is a file")
    is_export = any(path.glob(library_name("*")))
    if taken := [name for name in FILES if (path / name).exists() and not is_export]:
        raise FileExistsError(f"{path} holds no exported model, so its {taken[0]} is not replaced")


def _make_files(example: Example, graphs: Sequence[WholeGraph], targets: Sequence[Target], made: Path) -> None:
    shops = {machine: Workshop(made / machine, machine) for machine in dict.fromkeys(x.machine for x in targets)}
    weights = Weights()
    codes = [_compile(graphs, with_readable_table(shops[target.machine], target), weights) for target in targets]
    chunks = weights.save(made / WEIGHTS)
    for machine, shop in shops.items():
        own = [code for code in codes if code.target.machine == machine]
        link_library(shop, own, describe(example, graphs[0], own, chunks), made / library_name(machine))
        shutil.copyfile(shop.folder / "csrc/export" / HEADER, made / HEADER)
    shutil.copymode(made / HEADER, made / WEIGHTS)  # safetensors makes a file that only its owner can read
    libraries = {x: hashlib.sha256((made / library_name(x)).read_bytes()).hexdigest() for x in shops}
    manifest = {"format": FORMAT, **_signature(example, graphs[0]), "targets": [x.name for x in targets]}
    (made / MANIFEST).write_text(json.dumps({**manifest, "library_sha256": libraries}, indent=1) + "\n")


def _compile(graphs: Sequence[WholeGraph], target: Target, weights: Weights) -> TargetCode:
    dtypes = {meta.dtype for meta in tensors_in([node.meta for node in nodes_at_any_depth(graphs[0].graph)])}
    levels = [Level(isa.features, [*_variants(graphs, isa, weights)]) for isa in feature_levels(target, dtypes)]
    return TargetCode(target, levels)


def _variants(graphs: Sequence[WholeGraph], isa: Host, weights: Weights) -> Iterator[Variant]:
    """Without those for small sizes that would need ATen, as the variance of one element does."""
    for whole in graphs:
        try:
            yield plan_variant(whole, isa, weights)
        except Unsupported:
            if not whole.is_optional:
                raise


def _signature(example: Example, general: WholeGraph) -> dict[str, list[dict[str, object]]]:
    def entry(name: str, dtype: torch.dtype, shape: Iterable[Size]) -> dict[str, object]:
        sizes = [size if isinstance(size, int) else None for size in map(general.trace.scope.simplify, shape)]
        return {"name": name, "dtype": dtype_name(dtype), "sizes": sizes}

    return {
        "inputs": [entry(x.name, x.dtype, shape) for x, shape in zip(example.inputs, general.shapes, strict=True)],
        "outputs": [entry(name, meta.dtype, meta.shape) for name, meta in general.outputs],
    }
