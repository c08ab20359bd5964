"""Inference with `freezing` beside ONNX Runtime and OpenVINO, in float32. Each peer is skipped unless it is installed.

`pip install onnx onnxruntime openvino`, then `pytest tests/benchmarks/test_engines.py -s`.
"""

import contextlib
import io
import statistics
import sys
import time

import pytest
import torch
from torch import nn

import pycompile

ROUNDS = 7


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


def open_vino(exported):
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(exported), "CPU", settings)
    return lambda x: compiled(x.numpy())[0]


def engines_for(model, x):
    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, dynamo=False)
    engines = {"pycompile": pycompile.compile(model, freezing=True)}
    for name, make in {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}.items():
        with contextlib.suppress(ImportError):
            engines[name] = make(file.getvalue())
    return engines


def seconds(run, x):
    time.sleep(0.25)  # until the last engine's threads have stopped spinning
    start = time.perf_counter()
    run(x)
    return time.perf_counter() - start


@torch.no_grad()
def test_against_the_engines(monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # without it, OpenVINO sends nothing
    ratios = {}
    for name, make in MODELS.items():
        model, x = make()
        engines, wanted = engines_for(model.eval(), x), model(x)
        for run in [*engines.values()] * 2:
            assert (torch.as_tensor(run(x)) - wanted).norm() <= 1e-3 * wanted.norm()
        rounds = [[seconds(run, x) for run in engines.values()] for _ in range(ROUNDS)]
        times = dict(zip(engines, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        print(f"\n{name}:", ", ".join(f"{engine} {1e3 * took:.0f} ms" for engine, took in times.items()), end="")
        for engine in engines.keys() - {"pycompile"}:
            ratios.setdefault(engine, []).append(times[engine] / times["pycompile"])
    for engine, each in ratios.items():
        print(f"\npycompile over {engine}: {statistics.geometric_mean(each):.2f}x", end="")
    assert (pycompile.stats().graphs, pycompile.stats().eager_frames) == (len(MODELS), 0)
