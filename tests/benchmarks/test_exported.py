"""Exported models, run from C, beside `freezing` and ONNX Runtime: their speed, their start and their size.

ONNX Runtime is skipped unless it is installed. Its int8 is dynamic quantization, which leaves convolutions in float32.
It is timed through its Python binding, and its start is a session's, in a process that has already imported it.

`pip install onnx onnxruntime`, then `pytest tests/benchmarks/test_exported.py -s`.
"""

import contextlib
import statistics
import time

import pytest
import torch
from deployed import DEPLOYED
from exports import Server

import pycompile

ROUNDS = 9
STARTS = 5
SECONDS_PER_ROUND = 0.1  # of each engine, at the least
TOLERANCES = {"float32": 1e-4, "int8": 0.2}


def as_onnx(model, example, precision, path):
    from onnxruntime.quantization import quantize_dynamic

    names = [f"input{at}" for at in range(len(example))]
    axes = {
        name: {dim: f"size{dim}" for dim in vars(x).get("_dynamo_dynamic_indices", ())}
        for name, x in zip(names, example, strict=True)
    }
    torch.onnx.export(model, tuple(example), path, input_names=names, dynamic_axes=axes, dynamo=False)
    if precision == "int8":
        quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return path


def onnx_runtime(path):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, {f"input{at}": x.numpy() for at, x in enumerate(inputs)})


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def steady_time(run, inputs):
    """A C program reports its own time, which leaves out the pipe."""
    time.sleep(0.05)  # until the last engine's threads have stopped spinning
    times = []
    while sum(times) < SECONDS_PER_ROUND:
        took = seconds(lambda: run(*inputs))
        times.append(run.seconds if isinstance(run, Server) else took)
    return statistics.median(times)


def start_time(server, inputs):
    start = time.perf_counter()
    with server:
        server(*inputs)
        return time.perf_counter() - start


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", DEPLOYED)
@torch.no_grad()
def test_against_freezing_and_onnx_runtime(name, precision, tmp_path):
    model, example, calls = DEPLOYED[name]()
    wanted, onnx, folder = [model(*inputs) for inputs in calls], None, tmp_path / "model"
    with contextlib.suppress(ImportError):
        onnx = as_onnx(model, example, precision, str(tmp_path / "model.onnx"))
    model = pycompile.quantize(model, precision) if precision == "int8" else model
    exporting = seconds(lambda: pycompile.export(model, example, folder))
    [library], weights = folder.glob("*.so"), folder / "weights.safetensors"
    sizes = [path.stat().st_size / 1e6 for path in (library, weights)]
    print(f"\n{name} in {precision}: export {exporting:.1f} s, library {sizes[0]:.2f} MB, weights {sizes[1]:.0f} MB")

    race(model, example, calls, wanted, TOLERANCES[precision], folder, onnx)
    assert pycompile.stats().graphs and not pycompile.stats().eager_frames


def race(model, example, calls, wanted, tolerance, folder, onnx):
    server, frozen = Server(folder, threads=torch.get_num_threads()), pycompile.compile(model, freezing=True)
    frozen(*example)
    starts = {"exported": lambda: start_time(server, calls[0])}
    engines = {"exported": server, "freezing": lambda *inputs: [frozen(*inputs)]}
    if onnx:
        starts["ONNX Runtime"] = lambda: seconds(lambda: onnx_runtime(onnx)(*calls[0]))
        engines["ONNX Runtime"] = onnx_runtime(onnx)
    report("first result", {key: [start() for _ in range(STARTS)] for key, start in starts.items()})
    with server:
        for inputs, result in zip(calls, wanted, strict=True):
            errors = [(torch.as_tensor(run(*inputs)[0]) - result).norm() / result.norm() for run in engines.values()]
            assert max(errors[:2]) <= tolerance and max(errors) <= 2 * tolerance  # ONNX Runtime's int8 is coarser
            rounds = [[steady_time(run, inputs) for run in engines.values()] for _ in range(ROUNDS)]
            report(list(inputs[0].shape), dict(zip(engines, zip(*rounds, strict=True), strict=True)))


def report(title, times):
    print(f"  {title}:", ", ".join(f"{key} {1e3 * statistics.median(each):.1f} ms" for key, each in times.items()))
