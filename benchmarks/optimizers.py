"""The operators by which the cpu backend's optimized graph differs from a default session's.

    python -m benchmarks.optimizers [MODEL.onnx ...]

A missed fusion shows here without any timing. The default is the real models of `benchmarks.cpu`.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

import hal
from benchmarks.cpu import MODEL_NAMES, prepare_model
from hal.runtime.compiled_model import get_runner


def count_operators(path: Path) -> Counter[str]:
    graph = onnx.load(path, load_external_data=False).graph
    return Counter(node.op_type for node in graph.node)


def format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())


def compare_operators(path: Path, work_directory: Path) -> tuple[Counter[str], Counter[str]]:
    """Return the operators that only a default session has, and those that only cpu has."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.optimized_model_filepath = str(work_directory / "default.onnx")
    onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    default_counts = count_operators(work_directory / "default.onnx")
    with hal.compile(path, backends="cpu", cache=False) as compiled:
        (build,) = get_runner(compiled).engine.restore_builds()
        cpu_counts = count_operators(build.directory.path / "0" / "model.onnx")
    return default_counts - cpu_counts, cpu_counts - default_counts


def main() -> None:
    print("| Model | Only in ONNX Runtime | Only in nnhal |\n|---|---|---|")
    for name in sys.argv[1:] or MODEL_NAMES:
        path = prepare_model(name) if name in MODEL_NAMES else Path(name)
        with tempfile.TemporaryDirectory() as work_directory:
            differences = compare_operators(path, Path(work_directory))
        print(f"| {name} | {' | '.join(map(format_counts, differences))} |", flush=True)


if __name__ == "__main__":
    main()
