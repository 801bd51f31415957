"""Imports ONNX Runtime, and creates its sessions with the options that all of them need."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from hal.plugin import Options

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

# ORT_DISABLE_TELEMETRY has no effect on Windows, or if the app imported onnxruntime first.
ort.disable_telemetry_events()

__all__ = [
    "DISABLED_OPTIMIZERS_KEY",
    "MODEL_FILE",
    "ORT_VERSION",
    "create_session_options",
    "find_build_conflict",
    "get_max_opset",
    "native",
    "open_session",
    "ort",
]

ORT_VERSION: str = ort.__version__
MODEL_FILE = "model.onnx"
DISABLED_OPTIMIZERS_KEY = "optimization.disable_specified_optimizers"
_MAX_OPSET_BY_RELEASE = {"1.32": 28}
"""Avoids `_query_max_schema_opset`, which adds 20% to a warm start."""
_MAX_COMPLETE_OPSET = 27
"""ONNX Runtime 1.32 has schemas for opset 28, but no QuantizeLinear or DequantizeLinear kernel."""
_LOG_SEVERITY_FATAL = 4  # ONNX Runtime would log each error that it also raises


def create_session_options(options: Options) -> Any:
    """Return session options under which several sessions can share a process."""
    session_options = ort.SessionOptions()
    session_options.log_severity_level = _LOG_SEVERITY_FATAL
    # Without an explicit count, workers are pinned to cores outside the affinity mask.
    session_options.intra_op_num_threads = options.thread_count
    # By default workers spin long after a run, and take CPU time from the next model.
    session_options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    # By default it rounds activations to int8 before a product with 4-bit or 8-bit weights,
    # and merges two consecutive quantizations into one that rounds differently.
    session_options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session_options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    return session_options


def open_session(model: Path | bytes, session_options: Any, providers: list[Any] | None) -> Any:
    """Create a session that raises where ONNX Runtime would fall back to another provider."""
    source = model if isinstance(model, bytes) else str(model)
    return ort.InferenceSession(source, session_options, providers, enable_fallback=False)


def get_max_opset() -> int:
    """Return the highest ONNX opset that this build runs."""
    max_schema_opset = (
        _MAX_OPSET_BY_RELEASE.get(ort.__version__.rpartition(".")[0]) or _query_max_schema_opset()
    )
    return min(max_schema_opset, _MAX_COMPLETE_OPSET)


@cache
def _query_max_schema_opset() -> int:
    return int(max(s.since_version for s in native.get_all_operator_schema() if not s.domain))


def find_build_conflict() -> str | None:
    """Return a warning if several distributions have installed the `onnxruntime` package."""
    site_packages = Path(ort.__file__).parents[1]
    builds = sorted(
        name.partition("-")[0].replace("_", "-")
        for name in os.listdir(site_packages)
        if name.startswith("onnxruntime")
        and "onnxruntime/capi/" in _read_record_file(site_packages / name)
    )
    if len(builds) < 2:
        return None
    return (
        f"{' and '.join(builds)} are both installed, and overwrite each other. "
        "Uninstall both, then install only one of them"
    )


def _read_record_file(dist_info_directory: Path) -> str:
    record = dist_info_directory / "RECORD"
    return record.read_text(encoding="utf-8") if record.is_file() else ""
