"""The gpu backend on one adapter: checks it against cpu, measures its tilings, and compares it
with ONNX Runtime's WebGPU provider and ncnn's Vulkan backend. All runs are float32, and include
the upload and the read-back.

    python -m benchmarks.gpu [--backend gpu:1] [tilings] [first] [MODEL ...]

The provider needs a newer lavapipe than Debian's, so the one that HAL_TEST_NEW_MESA names is used
if VK_ICD_FILENAMES is not set. For ncnn: `pip install --no-deps ncnn pnnx`. The peers choose
their own adapter, so on a machine with several, leave only one in VK_ICD_FILENAMES.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import hal
from benchmarks.timing import measure_interleaved
from tests import networks, real_models

HEADLINE_MODELS = ("resnet18", "resnet50", "mobilenetv2", "minilm")
MODEL_BUILDERS = {
    "ten-nodes": networks.build_ten_nodes,
    "vit": networks.build_vit,
    "unet": networks.build_unet,
    "yolo": networks.build_yolo,
}
DEFAULT_SECTIONS = ("tilings", *HEADLINE_MODELS, "ten-nodes", "first")
TOLERANCE = 1e-4

_PROVIDER_SETUP = """
import onnxruntime as ort, onnxruntime_ep_webgpu as webgpu
ort.set_default_logger_severity(3)
if not any(device.ep_name == webgpu.get_ep_name() for device in ort.get_ep_devices()):
    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
settings = ort.SessionOptions()
devices = [device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name()]
settings.add_provider_for_devices(devices[:1], {})
session = ort.InferenceSession(path, settings, enable_fallback=False)
assert webgpu.get_ep_name() in session.get_providers()
run = lambda inputs: session.run(None, inputs)
"""
_HAL_SETUP = "import hal\nrun = hal.compile(path, backends=[backend]).run\n"
_PROCESS_TEMPLATE = (
    "import sys, numpy\npath, backend = sys.argv[1:3]\n{}run(dict(numpy.load(sys.argv[3])))"
)


def prepare_model(name: str, directory: Path) -> tuple[Path, dict[str, Any]]:
    """Return the path and the inputs of model `name`."""
    if name not in MODEL_BUILDERS:
        return real_models.get_model_path(name), real_models.create_inputs(name)
    model = MODEL_BUILDERS[name]()
    (directory / f"{name}.onnx").write_bytes(model.SerializeToString())
    return directory / f"{name}.onnx", networks.create_inputs(model)


def create_provider_call(path: Path, inputs: dict[str, Any]) -> Callable[[], Any] | None:
    """Return a call that runs on ONNX Runtime's WebGPU provider, or None if it is unavailable."""
    scope: dict[str, Any] = {"path": str(path)}
    try:
        exec(_PROVIDER_SETUP, scope)  # the same source is timed in new processes
    except Exception as error:
        print(f"no WebGPU provider: {error!r}", file=sys.stderr)
        return None
    return lambda: scope["run"](inputs)[0]


def create_ncnn_call(name: str, path: Path, inputs: dict[str, Any]) -> Callable[[], Any] | None:
    """Return a call that runs an image classifier on ncnn's Vulkan, or None if unavailable."""
    converter = importlib.util.find_spec("pnnx")
    if "image" not in inputs or not converter or not importlib.util.find_spec("ncnn"):
        return None
    import ncnn

    directory = real_models.MODEL_DIRECTORY / "ncnn"
    if not (directory / f"{name}.ncnn.bin").exists():
        directory.mkdir(exist_ok=True)
        shutil.copy(path, directory)
        program = Path(converter.origin or "").with_name("pnnx")
        command = [program, path.name, "inputshape=[1,3,224,224]", "fp16=0"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    net.set_vulkan_device(0)
    net.load_param(str(directory / f"{name}.ncnn.param"))
    net.load_model(str(directory / f"{name}.ncnn.bin"))

    def run() -> Any:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(inputs["image"][0]))
            return np.array(extractor.extract("out0")[1])

    return run


def compare_runtimes(name: str, backend: str, directory: Path) -> tuple[dict[str, float], float]:
    """Return each runtime's seconds per run, and gpu's error relative to the largest output."""
    path, inputs = prepare_model(name, directory)
    with hal.compile(path, backends=["cpu"]) as reference:
        expected = next(iter(reference.run(inputs).values()))
    with hal.compile(path, backends=[backend]) as compiled:
        candidates = {
            "hal": lambda: next(iter(compiled.run(inputs).values())),
            "provider": create_provider_call(path, inputs),
            "ncnn": create_ncnn_call(name, path, inputs),
        }
        calls = {runtime: run for runtime, run in candidates.items() if run}
        errors = {
            runtime: np.abs(run() - expected).max() / np.abs(expected).max()
            for runtime, run in calls.items()
        }
        if not all(error <= TOLERANCE for error in errors.values()):
            sys.exit(f"{name}: relative error against cpu exceeds {TOLERANCE}: {errors}")
        return measure_interleaved(
            calls, rounds=3 if name in HEADLINE_MODELS else 7, pause=0.02
        ), errors["hal"]


def benchmark_models(names: list[str], backend: str, directory: Path) -> None:
    print("| Model | Error | gpu, ms | WebGPU provider, ms | Speed-up | ncnn, ms | Speed-up |")
    print("|---" * 7 + "|")
    ratios = []
    for name in names:
        seconds, error = compare_runtimes(name, backend, directory)
        hal_seconds = seconds["hal"]
        peers = (
            f"{seconds[peer] * 1e3:.4g} | {seconds[peer] / hal_seconds:.1f}x"
            if peer in seconds
            else " |"
            for peer in ("provider", "ncnn")
        )
        print(
            f"| {name} | {error:.0e} | {hal_seconds * 1e3:.4g} | {' | '.join(peers)} |", flush=True
        )
        if name in HEADLINE_MODELS and "provider" in seconds:
            ratios.append(seconds["provider"] / hal_seconds)
    if len(ratios) == len(HEADLINE_MODELS):
        print(f"| geometric mean of the first four | | | | {geometric_mean(ratios):.1f}x | | |")
    print()


def benchmark_tilings(backend: Any) -> None:
    from hal_gpu.compiler.tuning import measure_tilings
    from hal_gpu.tilings import TILINGS

    shapes = [(1, 512, 1024), (128, 512, 1024), (1024, 512, 256)]
    columns = [measure_tilings(backend.open(), TILINGS.values(), shape) for shape in shapes]
    print("| Tiling, GFLOP/s | " + " | ".join("x".join(map(str, shape)) for shape in shapes) + " |")
    print("|---" * 4 + "|")
    for name in columns[0]:
        rates = (
            2 * np.prod(shape) / column[name] / 1e9
            for shape, column in zip(shapes, columns, strict=True)
        )
        print(f"| {name} | " + " | ".join(f"{rate:.1f}" for rate in rates) + " |")
    print(flush=True)


def benchmark_first_result(backend: str, directory: Path) -> None:
    """Time complete processes that load a model and run it once, with every cache warm."""
    print("| First result | gpu, s | WebGPU provider, s | Speed-up |\n" + "|---" * 4 + "|")
    for name in ("resnet18", "minilm"):
        path, inputs = prepare_model(name, directory)
        np.savez(directory / "inputs.npz", **inputs)
        samples: dict[str, list[float]] = {_HAL_SETUP: [], _PROVIDER_SETUP: []}
        for code in [*samples] * 9:
            command = [
                sys.executable,
                "-c",
                _PROCESS_TEMPLATE.format(code),
                path,
                backend,
                "inputs.npz",
            ]
            started = time.perf_counter()
            process = subprocess.run(command, cwd=directory, capture_output=True)
            samples[code].append(np.nan if process.returncode else time.perf_counter() - started)
        hal_seconds, provider_seconds = map(median, samples.values())
        cells = f"{hal_seconds:.2f} | {provider_seconds:.2f} | {provider_seconds / hal_seconds:.2f}"
        print(f"| {name} | {cells}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gpu")
    parser.add_argument(
        "sections", nargs="*", help=", ".join(sorted({*DEFAULT_SECTIONS, *MODEL_BUILDERS}))
    )
    arguments = parser.parse_args()
    sections = arguments.sections or DEFAULT_SECTIONS
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    if icd_path := os.environ.get("HAL_TEST_NEW_MESA"):
        os.environ.setdefault("VK_ICD_FILENAMES", icd_path)
    backend = hal.get_backend(arguments.backend)
    print(f"Adapter: {backend.device.name}, {backend.device.version}.")
    if backend.device.simulated:
        print("It is a software adapter: these figures say nothing about a real GPU.")
    print()
    with tempfile.TemporaryDirectory() as directory:
        if "tilings" in sections:
            benchmark_tilings(backend)
        if names := [section for section in sections if section not in ("tilings", "first")]:
            benchmark_models(names, backend.name, Path(directory))
        if "first" in sections:
            benchmark_first_result(backend.name, Path(directory))


if __name__ == "__main__":
    main()
