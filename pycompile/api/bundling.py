"""`save_cache` and `load_cache`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable

import torch

from pycompile.capture.dispatch import storage
from pycompile.capture.dispatch.background import workers
from pycompile.capture.dispatch.variant import GpuModel, gpu_models
from pycompile.diagnostics import log
from pycompile.runtime import environment
from pycompile.runtime.cache import bundles, store
from pycompile.runtime.cpu import isa


def save_cache(path: str | os.PathLike[str], *, targets: Iterable[str] = ()) -> None:
    """Writes all that was compiled or loaded since the last `reset()` to one file, for `load_cache`.

    Args:
        targets: other instruction sets to build the same code for, beside this processor's: "avx2", "avx512" or
            "portable". Features may follow, as in "avx512+avx512_bf16".
    """
    own = isa.host()
    hosts = dict.fromkeys([own, *map(isa.named, [targets] if isinstance(targets, str) else targets)])
    with workers.lock:
        workers.wait()
        blobs: dict[str, bytes] = {}
        variants = [x for name, key in storage.in_use.items() for x in storage.unpickled(key, [name])]
        for host in hosts:
            # Those from a bundle may be for fewer features than this processor has.
            if foreign := [x for x in variants if not x.name.startswith(x.key.folder(host))]:
                from pycompile.driver.retargeting import retarget  # late, as it brings the compiler

                blobs |= retarget(foreign, host)
    manifest = bundles.Manifest(
        environment.software(),
        {host.name: environment.templates_digest(host) for host in hosts},
        sorted({_spelled(model) for x in variants for model in x.variant.gpus.values()}),
        Counter(x.key.title for x in variants),
    )
    bundles.write(path, manifest, store.in_use | blobs)


def load_cache(path: str | os.PathLike[str], *, strict: bool = False) -> None:
    """Makes the code in a file of `save_cache` available to this process. It writes nothing to disk.

    If the file is for other software or another processor, there is a warning, or with `strict` a `ValueError`.
    The file holds code that will run: trust it as you would a program.
    """
    bundle = bundles.read(path)
    if causes := obstacles(bundle):
        message = f"{os.fspath(path)} cannot serve this process: {'; '.join(causes)}"
        if strict:
            raise ValueError(message)
        log.warn_once(message, f"{message}. Its code will be compiled again")
    store.bundled.update(bundle.blobs)
    store.bundled_features.update(_runnable(bundle.manifest).values() if bundle.manifest else ())


def obstacles(bundle: bundles.Bundle) -> list[str]:
    """What keeps this process from using the bundle's code."""
    manifest = bundle.manifest
    if manifest is None:
        return ["it was saved by an earlier release of pycompile"]
    own, host = environment.software(), isa.host()
    causes = [
        f"it is for {name} {theirs}, and this is {own[name]}"
        for name, theirs in manifest.software.items()
        if own.get(name, theirs) != theirs
    ]
    if not (runnable := _runnable(manifest)):
        causes.append(f"it is for the instruction set {' or '.join(manifest.processors)}, and this is {host.name}")
    elif not causes and environment.templates_digest(host) not in map(manifest.processors.get, runnable):
        causes.append("it is for another build of this release of pycompile; install the same wheel")
    if manifest.gpus:
        gpus = gpu_models(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        if missing := set(manifest.gpus) - set(map(_spelled, gpus.values())):
            causes.append(f"it is for the GPU {' and '.join(sorted(missing))}, which this machine lacks")
    return causes if bundle.blobs else [*causes, "it is empty, as nothing had been compiled"]


def _runnable(manifest: bundles.Manifest) -> dict[str, tuple[str, ...]]:
    """The bundle's processors that have this one's instruction set and none but its features, with their features."""
    base, *features = isa.host().name.split("+")
    parts = {name: name.split("+") for name in manifest.processors}
    return {name: tuple(rest) for name, (first, *rest) in parts.items() if first == base and {*rest} <= {*features}}


def _spelled(model: GpuModel) -> str:
    name, (major, minor) = model
    return f"{name} (sm_{major}{minor})"
