"""The cpu backend in steady state, compared with a default ONNX Runtime session.

For OpenVINO's column: `uv pip install --no-deps openvino`, which omits its telemetry.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnx
import onnxruntime

import hal
from benchmarks.timing import measure_interleaved
from tests import real_models

FOUR_NODES = """<ir_version: 10, opset_import: ["": 21]> g (float[1, 16] x) => (float[1, 16] y) {
    a = Relu(x)  b = Add(a, x)  c = Mul(b, a)  y = Sigmoid(c) }"""


MODEL_NAMES = (*real_models.REAL_MODELS, "mobilenetv2", "resnet18-int8", "resnet50-int8")


def prepare_model(name: str) -> Path:
    """Return the file of one of `MODEL_NAMES`. An int8 ResNet comes from `hal.quantize`."""
    if name in real_models.REAL_MODELS or not name.endswith("-int8"):
        return real_models.get_model_path(name)
    path = real_models.MODEL_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        samples = [real_models.create_inputs(name, batch=2)]
        hal.quantize(real_models.get_model_path(name.removesuffix("-int8")), samples).save(path)
    return path


def create_openvino_call(path: Path, inputs: dict[str, Any]) -> Callable[[], object]:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    return partial(openvino.Core().compile_model(path, "CPU", settings), inputs)


def benchmark_steady_state() -> None:
    print(
        "| Model | Batch | ORT, ms | nnhal, ms | nnhal / ORT | OpenVINO, ms |\n" + "|---" * 6 + "|"
    )
    ratios = []
    for name in MODEL_NAMES:
        path = prepare_model(name)
        session, compiled = onnxruntime.InferenceSession(path), hal.compile(path)
        for batch in (1, 8):
            inputs = real_models.create_inputs(name, batch)
            calls = {
                "ort": partial(session.run, None, inputs),
                "hal": partial(compiled.run, inputs),
            }
            if importlib.util.find_spec("openvino"):
                calls["openvino"] = create_openvino_call(path, inputs)
            times = measure_interleaved(calls, rounds=11)
            ratios.append(times["hal"] / times["ort"])
            openvino_cell = f"{times['openvino'] * 1e3:.1f}" if "openvino" in times else ""
            cells = f"{times['ort'] * 1e3:.1f} | {times['hal'] * 1e3:.1f} | {ratios[-1]:.2f}"
            print(f"| {name} | {batch} | {cells} | {openvino_cell} |", flush=True)
    print(f"| geometric mean | | | | {geometric_mean(ratios):.2f} | |")


def benchmark_call_overhead() -> None:
    data = onnx.parser.parse_model(FOUR_NODES).SerializeToString()
    session, compiled = onnxruntime.InferenceSession(data), hal.compile(data)
    x = np.ones((1, 16), np.float32)
    times = measure_interleaved(
        {
            "ort": lambda: session.run(None, {"x": x}),
            "run()": lambda: compiled.run({"x": x}),
            "a bound call": compiled.bind({"x": x}, {"y": np.empty_like(x)}),
        },
        rounds=15,
        pause=0,
    )
    for name in ("run()", "a bound call"):
        print_row(f"Four nodes, {name}", times["ort"], times[name])


def benchmark_round_robin() -> None:
    paths = [real_models.get_model_path(f"mobilenetv2-{seed}") for seed in range(8)]
    sessions, compiled_models = map(onnxruntime.InferenceSession, paths), map(hal.compile, paths)
    inputs = real_models.create_inputs("mobilenetv2")
    calls_by_runtime = {
        "ort": [partial(session.run, None, inputs) for session in sessions],
        "hal": [partial(compiled.run, inputs) for compiled in compiled_models],
    }
    calls = {
        runtime: lambda batch=batch: [call() for call in batch]
        for runtime, batch in calls_by_runtime.items()
    }
    times = measure_interleaved(calls, seconds=0.5, pause=0.5)
    print_row("Eight MobileNetV2s, round-robin", times["ort"], times["hal"])


def print_row(case: str, ort_seconds: float, hal_seconds: float) -> None:
    cells = f"{ort_seconds * 1e6:,.1f} | {hal_seconds * 1e6:,.1f} | {hal_seconds / ort_seconds:.2f}"
    print(f"| {case} | {cells} |", flush=True)


if __name__ == "__main__":
    print("| Case | ORT, us | nnhal, us | nnhal / ORT |\n" + "|---" * 4 + "|")
    benchmark_call_overhead()
    benchmark_round_robin()
    print()
    benchmark_steady_state()
