"""Time to the first result and peak memory, compared with a default ONNX Runtime session.

Every sample is a new process, and the variants are interleaved. All plugins are installed, so a
cold start also lists their devices.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean, median

import numpy as np

from tests import real_models

ROUNDS = 5
_IMPORTS = {
    "ort": "import onnxruntime",
    "warm": "import hal, hal_cpu",
    "cold": "import hal, hal_cpu.compiler, hal_cpu.support, filelock\n"
    "import hal.formats.onnx_file, hal.compilation.compiler, hal.reference.evaluator\n"
    "import hal_gpu, hal_npu_sim, hal_providers, wgpu.backends.wgpu_native",
}
_PROCESS_TEMPLATE = """
import sys, time, json, numpy
{imports}
inputs = dict(numpy.load(sys.argv[2]))
started = time.perf_counter()
{call}
seconds = time.perf_counter() - started
peak = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(json.dumps([seconds, int(peak[0]) / 1024]))
"""


def measure_process(
    variant: str, name: str, inputs: str, cache_directory: str
) -> tuple[float, float, float]:
    """Run one process. Return its seconds excluding imports, its total seconds and peak MiB."""
    call = "hal.compile(sys.argv[1]).run(inputs)"
    if variant == "ort":
        call = "onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)"
    code = _PROCESS_TEMPLATE.format(imports=_IMPORTS[variant], call=call)
    command = [sys.executable, "-c", code, str(real_models.get_model_path(name)), inputs]
    started = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"HAL_CACHE_DIR": cache_directory})
    process_seconds = time.perf_counter() - started
    seconds, peak = json.loads(output)
    return seconds, process_seconds, peak


def measure_model(name: str, rounds: int) -> dict[str, list[float]]:
    """Return the medians of `measure_process` for each variant."""
    samples: dict[str, list[tuple[float, float, float]]] = {variant: [] for variant in _IMPORTS}
    with tempfile.TemporaryDirectory() as directory:
        inputs = f"{directory}/inputs.npz"
        np.savez(inputs, **real_models.create_inputs(name))
        for round_index in range(rounds):
            cache_directory = f"{directory}/cache{round_index}"
            for variant in ("cold", "ort", "warm", "ort", "warm"):
                samples[variant].append(measure_process(variant, name, inputs, cache_directory))
    return {
        variant: [median(column) for column in zip(*rows, strict=True)]
        for variant, rows in samples.items()
    }


def main() -> None:
    print("| Model | ORT, ms | Warm, ms | Speed-up | Cold, ms | Cold / ORT ", end="")
    print("| Process: ORT, warm, ms | Peak: ORT, warm, MiB |\n" + "|---" * 8 + "|")
    warm_speedups, cold_ratios = [], []
    for name in sys.argv[1:] or real_models.REAL_MODELS:
        medians = measure_model(name, int(os.environ.get("ROUNDS", ROUNDS)))
        ort, warm, cold = medians["ort"], medians["warm"], medians["cold"]
        warm_speedups.append(ort[0] / warm[0])
        cold_ratios.append(cold[0] / ort[0])
        print(
            f"| {name} | {ort[0] * 1e3:.0f} | {warm[0] * 1e3:.0f} | {warm_speedups[-1]:.1f}x "
            f"| {cold[0] * 1e3:.0f} | {cold_ratios[-1]:.1f}x "
            f"| {ort[1] * 1e3:.0f}, {warm[1] * 1e3:.0f} | {ort[2]:.0f}, {warm[2]:.0f} |",
            flush=True,
        )
    print(
        f"| geometric mean | | | {geometric_mean(warm_speedups):.1f}x "
        f"| | {geometric_mean(cold_ratios):.1f}x | | |"
    )


if __name__ == "__main__":
    main()
