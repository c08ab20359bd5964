import os
import platform
import subprocess
from pathlib import Path

import filelock
import pytest
import torch

from pycompile.inductor.cpp.templates import attention, gemm, microkernels, structs
from pycompile.inductor.lowering.context import Lowering
from pycompile.runtime.cpu import isa

TEMPLATES = Path(__file__).parents[2] / "csrc" / "templates"
EMULATED = Path(__file__).with_name("emulated_microkernels.h")


@pytest.fixture(scope="session")
def wide_host(tmp_path_factory):
    """An emulation of AVX-512: its vectors, tiles and bf16 dot products, in instructions that any host has."""
    base = tmp_path_factory.getbasetemp()
    library = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "wide.so"  # one for all the workers
    flags = [*isa.HOSTS["AVX2"].flags] if isa.host() is not isa.PORTABLE else []
    command = ["c++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-DVECTOR_BYTES=64"]
    table = [f'-DMICROKERNELS="{EMULATED}"', "-I", TEMPLATES]
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run([*command, *flags, *table, *sorted(TEMPLATES.rglob("*.cpp")), "-o", library], check=True)
    return isa.Host(vector_bytes=64, flags=tuple(flags), templates=library, features=("avx512_bf16", "avx512_vnni"))


@pytest.fixture(params=["native", "AVX2", "portable", "wide"])
def each_host(request, monkeypatch):
    if request.param == "AVX2" and (platform.machine() != "x86_64" or isa.host() is not isa.HOSTS["AVX512"]):
        pytest.skip("it is the native one, or cannot run here")
    hosts = {"native": isa.host(), "AVX2": isa.HOSTS["AVX2"], "portable": isa.PORTABLE}
    monkeypatch.setattr(isa, "PORTABLE", hosts.get(request.param) or request.getfixturevalue("wide_host"))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")


@pytest.fixture
def avx512(request, monkeypatch):
    """Makes AVX-512 the host, with just the given features. It is emulated if this processor lacks BF16 or VNNI."""
    is_real = {"avx512_bf16", "avx512_vnni"} <= set(isa.host().features)
    wide = isa.host() if is_real else request.getfixturevalue("wide_host")

    def use(*features):
        monkeypatch.setattr(isa, "PORTABLE", wide._replace(features=features))
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")

    return use


@pytest.fixture
def lowered(monkeypatch):
    """A set that gets each kind of job with its micro-kernel, as in "Gemm in float32", and "ATen" for any call."""
    found = set()

    def flattened(job):
        found.add(f"{type(job).__name__} in {microkernels.table(isa.host())[job.microkernel].name}")
        return structs.flattened(job)

    def call(*args, lower=Lowering.call, **kwargs):
        found.add("ATen")
        return lower(*args, **kwargs)

    monkeypatch.setattr(gemm, "flattened", flattened)
    monkeypatch.setattr(attention, "flattened", flattened)
    monkeypatch.setattr(Lowering, "call", call)
    return found
