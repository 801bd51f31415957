"""The overhead of the WebNN front end: against the ONNX file, against `run`, and in building.

With pywebnn installed (`pip install pywebnn`; its wheels need Python 3.12), it is timed too.
"""

import time
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
from safetensors.numpy import load_file

import hal
from benchmarks.timing import measure_interleaved
from examples.webnn_resnet18 import resnet18
from hal import webnn
from tests import real_models


def print_row(
    case: str, seconds: float, baseline: float, baseline_name: str, unit: str = "us"
) -> None:
    scale = {"us": 1e6, "ms": 1e3}[unit]
    print(
        f"| {case} | {seconds * scale:.1f} {unit} | {baseline_name} "
        f"| {baseline * scale:.1f} {unit} | {seconds / baseline:.3g} |"
    )


def benchmark_resnet(context: webnn.MLContext) -> None:
    weights = load_file(real_models.download_file("timm/resnet18.a1_in1k", "model.safetensors"))
    graph, inputs = resnet18(context, weights), real_models.create_inputs("resnet18")
    with hal.compile(
        real_models.get_model_path("resnet18"), backends=["cpu"], cache=False
    ) as compiled:
        calls = {
            "webnn": lambda: context.compute(graph, inputs),
            "onnx": lambda: compiled.run(inputs),
        }
        times = measure_interleaved(calls, rounds=31, seconds=0.03, pause=0.005)
    print_row("ResNet-18, compute", times["webnn"], times["onnx"], "the ONNX file", "ms")


def add_operators(builder: webnn.MLGraphBuilder, x: webnn.MLOperand, count: int) -> webnn.MLOperand:
    """Add `count` operators after `x`. Every fourth has its own weights."""
    weights = np.random.default_rng(0).standard_normal((count // 4, 8, 8), np.float32) / 8
    for weight in weights:
        y = builder.relu(builder.matmul(x, builder.constant(weight)))
        x = builder.tanh(builder.add(x, y))
    return x


def build_graph(context: webnn.MLContext, count: int) -> webnn.MLGraph:
    builder = webnn.MLGraphBuilder(context)
    return builder.build(
        {"y": add_operators(builder, builder.input("x", [1, 8], "float32"), count)}
    )


def benchmark_call_overhead(context: webnn.MLContext) -> None:
    graph, inputs = build_graph(context, 4), {"x": np.ones((1, 8), np.float32)}
    run, outputs = graph.compiled.run, {"y": np.empty((1, 8), np.float32)}
    x, y = (context.create_tensor([1, 8], readable=True, writable=True) for _ in "xy")

    def run_round_trip() -> None:
        context.write_tensor(x, inputs["x"])
        context.dispatch(graph, {"x": x}, {"y": y})
        context.read_tensor(y)

    calls: dict[str, Callable[[], object]] = {
        "run": lambda: run(inputs),
        "compute": lambda: context.compute(graph, inputs),
        "compute into the caller's array": lambda: context.compute(graph, inputs, outputs),
        "write, dispatch and read": run_round_trip,
    }
    times = measure_interleaved(calls, seconds=0.05, pause=0.01)
    for name in list(calls)[1:]:
        print_row(f"4 operators, {name}", times[name], times["run"], "`run`")


def benchmark_building(context: webnn.MLContext) -> None:
    def measure_seconds_per_operator(count: int) -> float:
        started = time.perf_counter()
        build_graph(context, count).destroy()
        return (time.perf_counter() - started) / count

    baseline = min(measure_seconds_per_operator(100) for _ in range(5))
    for count in (1_000, 10_000):
        best = min(measure_seconds_per_operator(count) for _ in range(2))
        print_row(f"build time per operator, {count:,} operators", best, baseline, "100 operators")


def compare_with_pywebnn(context: webnn.MLContext) -> None:
    import webnn as peer

    peer_context = peer.ML().create_context(accelerated=False, device_type="cpu")

    def build_peer_graph(count: int) -> object:
        builder = peer_context.create_graph_builder()
        return builder.build(
            {"y": add_operators(builder, builder.input("x", [1, 8], "float32"), count)}
        )

    inputs = {"x": np.ones((1, 8), np.float32)}
    for count in (4, 400):
        hal_graph, peer_graph = build_graph(context, count), build_peer_graph(count)
        calls = {
            "hal": lambda graph=hal_graph: context.compute(graph, inputs),
            "peer": lambda graph=peer_graph: peer_context.compute(graph, inputs),
        }
        np.testing.assert_allclose(calls["hal"]()["y"], calls["peer"]()["y"], atol=1e-4)
        times = measure_interleaved(calls, seconds=0.05)
        print_row(f"{count} operators, compute", times["hal"], times["peer"], "pywebnn")


def main() -> None:
    print("| WebNN on cpu | Time | Baseline | Baseline time | Ratio |\n|---|--:|---|--:|--:|")
    with webnn.create_context(backends=["cpu"], cache=False) as context:
        benchmark_resnet(context)
        benchmark_call_overhead(context)
        benchmark_building(context)
        if find_spec("webnn"):
            compare_with_pywebnn(context)


if __name__ == "__main__":
    main()
