"""Runs one model through every feature on one backend."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

import hal


def _load_arrays(path: Path) -> dict[str, Any]:
    with np.load(path) as file:
        return dict(file)


def _prepare_quantized_model(model_directory: Path, work_directory: str) -> Path:
    samples = [
        model_directory / f"inputs{index}.npz" for index in (1, 2, 3, 5)
    ]  # 4 mirrors photo 0
    path = Path(work_directory, f"{model_directory.name}.onnx")
    if not path.exists():
        hal.quantize(model_directory / "model.onnx", samples).save(path)
    return path


def check_model(model_directory: Path, backend: str, work_directory: str) -> str:
    """Return the fraction of nodes on `backend`, and the first output's error against PyTorch."""
    warnings.simplefilter("ignore", hal.HalWarning)
    inputs = _load_arrays(model_directory / "inputs0.npz")
    path = (
        _prepare_quantized_model(model_directory, work_directory)
        if backend in ("int8", "npu_sim")
        else model_directory / "model.onnx"
    )
    model = hal.load(path, cache=False)
    target_backend = "cpu" if backend == "int8" else backend
    options: dict[str, Any] = {
        "backends": [target_backend, "cpu"],
        "cache": Path(work_directory, "cache"),
    }
    if hal.explain(model, shapes={k: v.shape for k, v in inputs.items()}, **options).unsupported:
        raise RuntimeError("explain lists unsupported nodes")
    with hal.compile(model, **options) as compiled:
        name, actual = next(iter(compiled.run(inputs).items()))
        partitions = compiled.plan.partitions
        if len(compiled.profile(inputs, runs=1).partitions) != len(partitions):
            raise RuntimeError("the profile lacks partitions")
        compiled.save(Path(work_directory, "saved.hal"))
    with warnings.catch_warnings(action="error", category=hal.HalWarning):
        deployed = hal.load_compiled(Path(work_directory, "saved.hal"), cache=False)
    with deployed:
        reloaded_output = deployed.run(inputs)[name]
    if not (report := hal.verify(model, inputs, **options)).ok:
        raise RuntimeError(f"verify reports a mismatch at {report.first_bad_node}")
    fraction = np.mean(
        [partition.backend == target_backend for partition in partitions for _ in partition.nodes]
    )
    np.testing.assert_array_equal(reloaded_output, actual, "the saved model's output differs")
    if not (model_directory / "expected.npz").exists():  # Kokoro, which is published as ONNX
        return f"{fraction:.0%}"
    expected = _load_arrays(model_directory / "expected.npz")[name]
    return f"{fraction:.0%}, {np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}"
