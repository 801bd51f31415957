"""Runs each exported model through load, explain, run, verify, profile and save on each backend.

    python -m benchmarks.zoo DIRECTORY [MODEL ...] [--backends cpu gpu ...]

`export.py` fills DIRECTORY. "int8" and "npu_sim" run the model quantized on half of the other
inputs. Each model and backend gets its own process. The exit status is 1 if any of them fails.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.zoo.steps import check_model

BACKENDS = ("cpu", "reference", "gpu", "webgpu", "int8", "npu_sim")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    arguments = parser.parse_args()
    names = arguments.models or sorted(
        p.parent.name for p in arguments.directory.glob("*/model.onnx")
    )
    print(
        f"| Model | {' | '.join(arguments.backends)} |\n"
        + "|---" * (len(arguments.backends) + 1)
        + "|"
    )
    failed = False
    for name in names:
        cells = []
        with tempfile.TemporaryDirectory() as work_directory:
            for backend in arguments.backends:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                    future = worker.submit(
                        check_model, arguments.directory / name, backend, work_directory
                    )
                    error = future.exception()
                failed |= error is not None
                cells.append(f"FAILED: {error!r:.300}" if error else future.result())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
