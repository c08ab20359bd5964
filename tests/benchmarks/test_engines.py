"""Inference with `freezing` beside ONNX Runtime and OpenVINO. Each peer is skipped unless it is installed.

int8 is `quantize` for pycompile, and dynamic quantization for ONNX Runtime, which leaves convolutions in float32.

`pip install onnx onnxruntime openvino`, then `pytest tests/benchmarks/test_engines.py -s`.
"""

import contextlib
import copy
import statistics
import sys
import time

import pytest
import torch
from torch import nn

import pycompile

ROUNDS = 7
TOLERANCES = {"float32": 1e-3, "int8": 0.15}


class LastHidden(nn.Module):
    def __init__(self, family):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, use_cache=False))

    def forward(self, ids):
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids))[0]


def vision(name, batch):
    return pytest.importorskip("timm").create_model(name), torch.randn(batch, 3, 224, 224)


MODELS = {
    "ResNet-50": lambda: vision("resnet50", 4),
    "MobileNetV3": lambda: vision("mobilenetv3_large_100", 8),
    "ViT-S": lambda: vision("vit_small_patch16_224", 4),
    "BERT": lambda: (LastHidden("bert"), torch.randint(5, 8000, (2, 128))),
    "GPT-2": lambda: (LastHidden("gpt2"), torch.randint(5, 8000, (1, 128))),
}


def onnx_runtime(exported):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]


def quantized_onnx_runtime(exported):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(exported, f"{exported}.int8", op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return onnx_runtime(f"{exported}.int8")


def open_vino(exported):
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(exported), "CPU", settings)
    return lambda x: compiled(x.numpy())[0]


PEERS = {
    ("ONNX Runtime", "float32"): onnx_runtime,
    ("OpenVINO", "float32"): open_vino,
    ("ONNX Runtime", "int8"): quantized_onnx_runtime,
}


def engines_for(model, x, path):
    """By name and precision."""
    torch.onnx.export(model, (x,), path, dynamo=False)
    engines = {
        ("pycompile", "float32"): pycompile.compile(model, freezing=True),
        ("pycompile", "int8"): pycompile.compile(pycompile.quantize(copy.deepcopy(model), "int8"), freezing=True),
    }
    for engine, make in PEERS.items():
        with contextlib.suppress(ImportError):
            engines[engine] = make(path)
    return engines


def seconds(run, x):
    time.sleep(0.25)  # until the last engine's threads have stopped spinning
    start = time.perf_counter()
    run(x)
    return time.perf_counter() - start


@torch.no_grad()
def test_against_the_engines(monkeypatch, tmp_path):
    pytest.importorskip("onnx")
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # without it, OpenVINO sends nothing
    ratios = {}
    for name, make in MODELS.items():
        model, x = make()
        engines, wanted = engines_for(model.eval(), x, str(tmp_path / "model.onnx")), model(x)
        for (_, precision), run in [*engines.items()] * 2:
            assert (torch.as_tensor(run(x)) - wanted).norm() <= TOLERANCES[precision] * wanted.norm()
        rounds = [[seconds(run, x) for run in engines.values()] for _ in range(ROUNDS)]
        times = dict(zip(engines, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        print(f"\n{name}:", ", ".join(f"{' in '.join(it)} {1e3 * took:.0f} ms" for it, took in times.items()), end="")
        for engine in engines.keys() & PEERS:
            ratios.setdefault(engine, []).append(times[engine] / times["pycompile", engine[1]])
    for engine, each in ratios.items():
        print(f"\npycompile over {' in '.join(engine)}: {statistics.geometric_mean(each):.2f}x", end="")
    assert (pycompile.stats().graphs, pycompile.stats().eager_frames) == (2 * len(MODELS), 0)
