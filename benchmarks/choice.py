"""Automatic backend selection, compared with each single backend.

Software GPUs are made eligible here, which they never are for users, and fake devices with fixed
latencies are added. Set HAL_TEST_NEW_MESA to include the WebGPU provider.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hal
from benchmarks.timing import measure_interleaved
from hal.plugin import Backend, Compiler, Device, Executor, hookimpl
from tests import real_models


class FixedLatencyBackend(Backend, Compiler, Executor):
    """Returns a precomputed output after busy-waiting for `seconds`."""

    seconds = 0.0
    output: Any = None

    def check(self, op: Any) -> None:
        return None

    def compile(self, graph: Any, context: Any) -> None:
        pass

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        end = time.perf_counter() + self.seconds
        while time.perf_counter() < end:
            pass
        return [self.output.copy()]


class FixedLatencyPlugin:
    def __init__(self, output: Any, seconds: dict[str, float]) -> None:
        self.output, self.seconds = output, seconds

    @hookimpl
    def hal_devices(self) -> list[Device]:
        return [Device(name=name, type="npu") for name in self.seconds]

    @hookimpl
    def hal_create_backend(self, device: Device) -> Backend:
        backend = FixedLatencyBackend(device)
        backend.seconds = self.seconds[device.name]
        backend.output = self.output + 1 if device.name == "wrong" else self.output
        return backend

    @hookimpl
    def hal_create_compiler(self, backend: FixedLatencyBackend) -> Compiler:
        return backend

    @hookimpl
    def hal_create_executor(self, backend: FixedLatencyBackend) -> Executor:
        return backend


def benchmark_selection(case: str, path: Path, x: Any, backend_names: list[str]) -> None:
    started = time.perf_counter()
    compiled = hal.compile(path)
    compiled.run(x)
    first_result_seconds = time.perf_counter() - started
    calls = {
        name: partial(hal.compile(path, backends=[name, "cpu"]).run, x) for name in backend_names
    }
    times = measure_interleaved(
        calls | {"": partial(compiled.run, x)}, rounds=11, seconds=0.05, pause=0.02
    )
    automatic, candidate_count = times.pop(""), len(compiled.plan.measurements)
    single_times = ", ".join(f"{name} {seconds * 1e3:.3g}" for name, seconds in times.items())
    ratio = automatic / min(times.values())
    print(
        f"| {case} | {single_times} | {compiled.plan.backends[0]} of {candidate_count} "
        f"| {ratio:.2f} | {first_result_seconds:.1f} |"
    )


def main() -> None:
    if icd_path := os.environ.get("HAL_TEST_NEW_MESA"):
        os.environ.update(VK_ICD_FILENAMES=icd_path, ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1")
    print("| Model | Single backends, ms | Selected | Selected / best | First result, s |")
    print("|---" * 5 + "|")
    path, x = real_models.get_model_path("resnet18"), real_models.create_inputs("resnet18")
    cpu = hal.compile(path, backends="cpu")
    seconds = measure_interleaved({"cpu": partial(cpu.run, x)})["cpu"]
    for relative_latencies in (
        {"near": 0.6, "fast": 0.5, "wrong": 0.1},
        {"slow": 1.2, "wrong": 0.1},
    ):
        latencies = {name: factor * seconds for name, factor in relative_latencies.items()}
        with hal.register(FixedLatencyPlugin(cpu.run(x)["logits"], latencies)):
            benchmark_selection(
                "ResNet-18, fake devices", path, x, ["cpu", *list(relative_latencies)[:-1]]
            )
    gpus = hal.get_backends("gpu")
    for backend in gpus:
        backend.device = backend.device.model_copy(update={"simulated": False})
    names = ["cpu", *(backend.name for backend in gpus)]
    examples = Path(__file__).parents[1] / "examples"
    benchmark_selection("digits", examples / "digits.onnx", np.load(examples / "digits.npy"), names)
    benchmark_selection("ResNet-18", path, x, names)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HAL_CACHE_DIR"] = cache
        main()
