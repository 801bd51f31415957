"""npu_sim's run time against LiteRT's reference kernels, and its estimates against Vela's.

It needs HAL_TEST_DATA set to the directory that contains tflite/. Both runtimes use one thread.
"""

import os
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from tabulate import tabulate

import hal
from benchmarks.timing import measure_interleaved
from hal.runtime.compiled_model import get_runner
from hal_npu_sim.commands import Stream
from hal_npu_sim.timing import simulate_profile
from plugins.npu_sim.tests.oracles import load_litert_reference
from plugins.npu_sim.tests.vela import VELA_ESTIMATES, format_comparison_row

TIMED_MODELS = ("kws_int8", "vww_int8", "resnet8_int8", "mobilenet_v2_224_int8")


def measure_model(path: Path) -> list[float]:
    """Return LiteRT's ms, then npu_sim's ms and speed-up without and with cycle simulation.

    An executor simulates its cycles once. The second measurement repeats that in every run.
    """
    run_reference = load_litert_reference(path.read_bytes())
    with hal.compile(path, backends=["npu_sim"], threads=1) as compiled:
        (desc,) = compiled.inputs
        x = np.random.default_rng(0).integers(0, 256, (1, *desc.shape[1:])).astype(desc.dtype)
        np.testing.assert_array_equal(*compiled.run(x).values(), run_reference([x]))
        (build,) = get_runner(compiled).engine.restore_builds()
        stream = Stream.load(build.directory.path / "0")
        calls = {
            "reference": lambda: run_reference([x]),
            "run": lambda: compiled.run(x),
            "run and profile": lambda: (compiled.run(x), simulate_profile(stream)),
        }
        times = measure_interleaved(calls, rounds=5, pause=0)
    litert_ms, run_ms, profiled_ms = (seconds * 1e3 for seconds in times.values())
    return [litert_ms, run_ms, litert_ms / run_ms, profiled_ms, litert_ms / profiled_ms]


def main() -> None:
    data_directory = Path(os.environ["HAL_TEST_DATA"])
    rows: list[list[Any]] = [
        [name, *measure_model(data_directory / f"tflite/{name}.tflite")] for name in TIMED_MODELS
    ]
    means = [geometric_mean(row[column] for row in rows) for column in (3, 5)]
    rows.append(["geometric mean", None, None, means[0], None, means[1]])
    headers = ["Model", "LiteRT reference, ms", "Run, ms", "Speed-up"]
    headers += ["Run and cycle simulation, ms", "Speed-up"]
    print(tabulate(rows, headers, "github", floatfmt=".3g"), end="\n\n")
    headers = ["Model", "Simulated cycles", "Stall cycles", "Vela cycles", "Cycles / Vela"]
    headers += ["SRAM, KiB", "Vela SRAM, KiB"]
    rows = [format_comparison_row(name, data_directory) for name in VELA_ESTIMATES]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
