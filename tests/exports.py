"""Runs exported models, from Python or from C, and compares them with eager."""

import ctypes
import json
import math
import platform
import struct
import subprocess
from pathlib import Path

import torch
from helpers import assert_same
from torch.utils._pytree import tree_leaves

import pycompile
from pycompile.runtime.exported import DTYPES, _Tensor

NATIVE = "avx2" if platform.machine() == "x86_64" else "aarch64"


def tensors_of(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def as_array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def run_exported(folder, *inputs):
    outputs = pycompile.load_exported(folder)(*map(as_array, inputs))
    dtypes = [getattr(torch, entry["dtype"]) for entry in manifest_of(folder)["outputs"]]
    return [torch.from_numpy(x).to(dtype) for x, dtype in zip(outputs, dtypes, strict=True)]


@torch.no_grad()
def assert_like_eager(folder, model, *args, run=run_exported, **kwargs):
    assert_same(run(folder, *tensors_of((args, kwargs))), tensors_of(model(*args, **kwargs)), strides=False)


def dynamic(tensor, *dims):
    pycompile.mark_dynamic(tensor, dims)
    return tensor


class Server:
    """An exported model in a C program. With `cpu`, that is built for AArch64, and QEMU emulates such a processor."""

    def __init__(self, folder, cpu=None, threads=2):
        machine, compiler = ("aarch64", "aarch64-linux-gnu-gcc") if cpu else (platform.machine(), "cc")
        program = folder.with_name(f"{folder.name}-{machine}")
        source = Path(__file__).parent / "exporting" / "server.c"
        linking = [f"-I{folder}", f"-L{folder}", f"-lmodel-{machine}", f"-Wl,-rpath,{folder}"]
        subprocess.run([compiler, "-O1", "-Wall", "-Werror", source, *linking, "-o", program], check=True)
        manifest = manifest_of(folder)
        self.output_count = len(manifest["outputs"])
        emulator = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"] if cpu else []
        self.command = [*emulator, program, folder, *map(str, [threads, len(manifest["inputs"]), self.output_count])]

    def __enter__(self):
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self

    def __exit__(self, *error):
        self.process.communicate()
        assert self.process.returncode == 0

    def __call__(self, *inputs):
        """The outputs. `seconds` is then how long the library took."""
        for x in inputs:
            self.process.stdin.write(_Tensor(0, DTYPES[str(x.dtype).removeprefix("torch.")], x.ndim, tuple(x.shape)))
            self.process.stdin.write(x.detach().contiguous().flatten().view(torch.uint8).numpy())
        self.process.stdin.flush()
        seconds = self.process.stdout.read(8)
        assert seconds, "the program has ended"
        [self.seconds] = struct.unpack("d", seconds)
        return [self._read_tensor() for _ in range(self.output_count)]

    def _read_tensor(self):
        header = _Tensor.from_buffer_copy(self.process.stdout.read(ctypes.sizeof(_Tensor)))
        shape, dtype = header.sizes[: header.rank], getattr(torch, list(DTYPES)[header.dtype - 1])
        data = bytearray(self.process.stdout.read(math.prod(shape) * dtype.itemsize))
        return torch.frombuffer(data, dtype=dtype).view(shape)
