"""Writes a record of the machine and its software to the named file. It fails if the extension does not load."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path

import torch

PACKAGES = {"pycompile", "torch", "triton", "transformers", "torchvision", "timm", "accelerate", "numpy"}

record = {
    "name": "machine",
    "python": platform.python_version(),
    "packages": {name: importlib.metadata.version(name) for name in sorted(PACKAGES) if importlib.util.find_spec(name)},
    "cores": len(os.sched_getaffinity(0)),
    "vector_instructions": torch.backends.cpu.get_cpu_capability(),
    "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    "is_mock": "MOCK_CUDA" in os.environ,
}
Path(sys.argv[1]).write_text(json.dumps(record) + "\n", encoding="utf-8")
importlib.import_module("pycompile.runtime.extension")
