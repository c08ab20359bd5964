"""Compares exported models with eager."""

import json
import platform

import torch
from helpers import assert_same
from torch.utils._pytree import tree_leaves

import pycompile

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
