"""The cpu backend compared with LiteRT's default (XNNPACK), and the delegate's overhead.

It needs `ai-edge-litert`, and HAL_TEST_DATA set to the directory that contains tflite/. Arguments
select the models whose names contain one of them.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tabulate import tabulate

import hal
from benchmarks.timing import measure_interleaved

MIN_SECONDS_FOR_MEAN = 100e-6
"""The mean covers the models that take LiteRT at least this long at one thread."""


def create_input(desc: hal.TensorDesc) -> np.ndarray:
    rng, shape = np.random.default_rng(0), [size or 1 for size in desc.shape]
    if desc.dtype.kind == "f":
        return rng.random(shape, np.float32)
    return rng.integers(0, 256, shape).astype(desc.dtype)


def create_litert_call(
    path: Path, inputs: dict[str, np.ndarray], **options: Any
) -> Callable[[], object]:
    """Return a call that, like `run`, copies the inputs in and returns outputs the caller owns."""
    interpreter = Interpreter(str(path), **options)
    interpreter.allocate_tensors()
    feed = [(d["index"], inputs[d["name"]]) for d in interpreter.get_input_details()]
    outputs = [d["index"] for d in interpreter.get_output_details()]

    is_stateful = bool(hal.load(path).interface.state)

    def run() -> list[np.ndarray]:
        for index, value in feed:
            interpreter.set_tensor(index, value)
        if is_stateful:  # as `run` starts from zero
            interpreter.reset_all_variables()
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def measure_overhead(slower: Callable[[], object], faster: Callable[[], object]) -> float:
    """Return the median difference of alternating calls. A difference of medians is too noisy."""
    differences, end = [], time.perf_counter() + 0.6
    while (started := time.perf_counter()) < end:
        slower()
        midpoint = time.perf_counter()
        faster()
        differences.append(2 * midpoint - started - time.perf_counter())
    return statistics.median(differences)


def measure_model(path: Path) -> dict[str, float] | None:
    inputs = {desc.name: create_input(desc) for desc in hal.load(path).inputs}
    calls = {}
    for threads in (1, 2):
        try:
            calls[f"litert {threads}"] = create_litert_call(path, inputs, num_threads=threads)
        except (ValueError, RuntimeError):
            return None
        compiled = hal.compile(path, backends=["cpu"], threads=threads)
        calls[f"hal {threads}"] = lambda compiled=compiled: compiled.run(inputs)
    delegate = hal.litert.Delegate(path, backends=["cpu"], threads=1)
    calls["delegate"] = create_litert_call(
        path, inputs, num_threads=1, experimental_delegates=[delegate]
    )
    overhead = measure_overhead(calls.pop("delegate"), calls["hal 1"]) / len(delegate.partitions)
    return measure_interleaved(calls, rounds=9, seconds=0.03, pause=0.02) | {"overhead": overhead}


def main() -> None:
    paths = sorted(Path(os.environ["HAL_TEST_DATA"], "tflite").glob("*.tflite"))
    rows, ratios = [], {1: [], 2: []}
    for path in (p for p in paths if any(word in p.name for word in sys.argv[1:] or [""])):
        if (times := measure_model(path)) is None:
            rows.append([path.stem, "does not load", *["-"] * 6])
            continue
        row = [path.stem]
        for threads, thread_ratios in ratios.items():
            litert_seconds, hal_seconds = times[f"litert {threads}"], times[f"hal {threads}"]
            row += [
                f"{litert_seconds * 1e6:.0f}",
                f"{hal_seconds * 1e6:.0f}",
                f"{hal_seconds / litert_seconds:.2f}",
            ]
            thread_ratios += (
                [hal_seconds / litert_seconds] if times["litert 1"] >= MIN_SECONDS_FOR_MEAN else []
            )
        rows.append([*row, f"{times['overhead'] * 1e6:.0f}"])
    headers = ["LiteRT {}, us", "nnhal {}, us", "nnhal / LiteRT"]
    headers = [text.format(n) for n in ("1 thread", "2 threads") for text in headers]
    print(tabulate(rows, ["Model", *headers, "Delegate overhead, us per partition"], "github"))
    for threads, thread_ratios in ratios.items():
        if thread_ratios:
            mean = statistics.geometric_mean(thread_ratios)
            print(
                f"\nGeometric mean of {len(thread_ratios)} ratios, {threads} thread(s): {mean:.2f}"
            )


if __name__ == "__main__":
    main()
