"""Times every feature through every interface: a small model, a large one, and that at batch 10.

It needs HAL_TEST_DATA for the delegate's models, and takes several minutes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from safetensors.numpy import load_file

import hal
from examples.webnn_resnet18 import resnet18
from tests import real_models

Case = tuple[str, Callable[[], object]]
EXAMPLES = Path(__file__).parents[1] / "examples"


def measure_median_seconds(call: Callable[[], object]) -> float:
    """Return the median seconds of at least three calls, after one warm-up call."""
    times: list[float] = []
    while len(times) < 4 or (sum(times[1:]) < 0.5 and len(times) < 2000):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


def iterate_api_cases(path: Path, x: Any, work_directory: Path) -> Iterator[Case]:
    compiled, saved_path = hal.compile(path), work_directory / "model.hal"
    yield "`load`, uncached", partial(hal.load, path, cache=False)
    yield "`explain`", partial(hal.explain, path)
    yield "`compile`, uncached", lambda: hal.compile(path, cache=False).close()
    yield "`compile`, cached", lambda: hal.compile(path).close()
    yield "`run`", partial(compiled.run, x)
    yield "A bound call", compiled.bind(x, compiled.run(x))
    yield "`stream().run`", partial(compiled.stream().run, x)
    yield "`submit().result()`", lambda: compiled.submit(x).result()
    with hal.compile(path, isolate=True) as isolated:
        yield "`run`, isolated", partial(isolated.run, x)
    yield "`profile`", partial(compiled.profile, x)
    yield "`verify`", partial(hal.verify, path, x)
    yield "`save`", partial(compiled.save, saved_path)
    yield "`load_compiled`", lambda: hal.load_compiled(saved_path).close()
    samples = np.concatenate([x] * 4)
    yield "`quantize`, 4 samples a row", partial(hal.quantize, path, samples)
    quantized = hal.quantize(path, x[:1])
    for backend, model in (("cpu", quantized), ("npu_sim", quantized), ("gpu", path)):
        with hal.compile(model, backends=backend) as backend_compiled:
            yield (
                f"`run` on {backend}" + ", int8" * (model is quantized),
                partial(backend_compiled.run, x),
            )


def iterate_webnn_cases(is_small: bool, x: Any) -> Iterator[Case]:
    context = hal.webnn.create_context()
    weights = load_file(real_models.download_file("timm/resnet18.a1_in1k", "model.safetensors"))

    def build_graph() -> Any:
        if not is_small:
            return resnet18(context, weights, len(x))
        builder = hal.webnn.MLGraphBuilder(context)
        kernel = builder.constant(np.ones((16, 1, 3, 3), np.float32))
        image = builder.input("image", x.shape, "float32")
        return builder.build({"y": builder.relu(builder.conv2d(image, kernel))})

    yield "WebNN: build", build_graph
    yield "WebNN: `compute`", partial(context.compute, build_graph(), {"image": x})


def iterate_delegate_cases(path: Path, batch: int) -> Iterator[Case]:
    def start_interpreter() -> Interpreter:
        interpreter = Interpreter(str(path), experimental_delegates=[hal.litert.Delegate(path)])
        (details,) = interpreter.get_input_details()
        interpreter.resize_tensor_input(details["index"], [batch, *details["shape"][1:]])
        interpreter.allocate_tensors()
        interpreter.invoke()
        return interpreter

    yield "Delegate: first result", start_interpreter
    yield "Delegate: `invoke`", start_interpreter().invoke


def iterate_cli_cases(path: Path, tflite: Path, x: Any, work_directory: Path) -> Iterator[Case]:
    np.save(inputs := work_directory / "x.npy", x)
    np.save(samples := work_directory / "samples.npy", np.concatenate([x] * 4))
    model_arguments, output = [path, "--input", inputs], ["--output", work_directory / "out"]
    for name, arguments in {
        "devices": [],
        "cache": [],
        "run": model_arguments,
        "explain": [path, "--html", work_directory / "plan.html"],
        "verify": model_arguments,
        "profile": model_arguments,
        "bench": [*model_arguments, "--backends", "cpu", "--runs", 10],
        "compile": [path, *output],
        "convert": [tflite, *output],
        "quantize": [path, "--samples", samples, *output],
    }.items():
        command = [sys.executable, "-m", "hal", name, *map(str, arguments)]
        yield f"`hal {name}`", partial(subprocess.run, command, check=True, capture_output=True)


def main() -> None:
    tflite = Path(os.environ["HAL_TEST_DATA"], "tflite")
    large_paths = real_models.get_model_path("resnet18"), tflite / "vww_f32.tflite"
    workloads = [
        (
            EXAMPLES / "digits.onnx",
            tflite / "kws_int8.tflite",
            np.load(EXAMPLES / "digits.npy")[:1],
        ),
        *(
            (*large_paths, real_models.create_inputs("resnet18", batch)["image"])
            for batch in (1, 10)
        ),
    ]
    rows = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        os.environ["HAL_CACHE_DIR"] = str(work_directory / "cache")
        for index, (path, tflite_path, x) in enumerate(workloads):
            groups = (
                iterate_api_cases(path, x, work_directory),
                iterate_webnn_cases(not index, x),
                iterate_delegate_cases(tflite_path, len(x)),
            )
            for group in (*groups, iterate_cli_cases(path, tflite_path, x, work_directory)):
                for feature, call in group:
                    rows[feature].append(measure_median_seconds(call))
    print("| ms | Small | Large | Large, batch 10 |\n|---|---|---|---|")
    for feature, times in rows.items():
        cells = (f"{t * 1e3:,.0f}" if t > 0.1 else f"{t * 1e3:.3g}" for t in times)
        print(f"| {feature} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
