"""Distinguishes a bug in a backend's graph optimizer from a race or an incorrect kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hal.compare import compare_values, get_tolerance
from hal.errors import BackendError, HalError
from hal.graph.view import Graph
from hal.registry.discovery import get_backend
from hal.tools.verify.execution import Values, compile_uncached
from hal.tools.verify.failure import Failure

_REPEAT_COUNT = 5
_OPTIMIZE_HINT = "optimize"


def is_deterministic(failure: Failure) -> bool:
    """Return whether repeated runs all fail, or all return the same incorrect outputs."""
    results: list[Values] = []
    try:
        with compile_uncached(failure.model, failure.options) as compiled:
            for _ in range(_REPEAT_COUNT):
                try:
                    results.append(compiled.run(failure.inputs))
                except BackendError:
                    results.append({})
    except BackendError:
        return True
    first_result = results[0]
    return not _outputs_match(failure, first_result, failure.expected) and all(
        _outputs_match(failure, result, first_result) for result in results[1:]
    )


def find_unoptimized_hints(failure: Failure, backend: str) -> dict[str, Any] | None:
    """Return the `hints` that disable the optimizer of `backend`, if they fix `failure`."""
    hints_model = get_backend(backend).hints_model
    if hints_model is None or _OPTIMIZE_HINT not in hints_model.model_fields:
        return None
    hints = dict(failure.options.get("hints", {}))
    backend_hints = hints.get(backend, hints.get(backend.partition(":")[0], {}))
    hints[backend] = dict(backend_hints) | {_OPTIMIZE_HINT: False}
    return hints if _is_fixed_by(failure, {"hints": hints}) else None


def find_failing_backend(failure: Failure, trusted_backends: Sequence[str]) -> str:
    """Return the backend of a whole-model `failure`: the first whose removal fixes it."""
    backends: list[str] = failure.options["backends"]
    if len(backends) == 1:
        return backends[0]
    for backend in backends:
        if find_unoptimized_hints(failure, backend):
            return backend
    for backend in backends:
        remaining = [
            name for name in dict.fromkeys((*backends, *trusted_backends)) if name != backend
        ]
        if _is_fixed_by(failure, {"backends": remaining}):
            return backend
    return backends[0]


def _is_fixed_by(failure: Failure, changed_options: Mapping[str, Any]) -> bool:
    try:
        with compile_uncached(failure.model, {**failure.options, **changed_options}) as compiled:
            return _outputs_match(failure, compiled.run(failure.inputs), failure.expected)
    except HalError:
        return False


def _outputs_match(failure: Failure, actual: Values, expected: Values) -> bool:
    if bool(actual) != bool(expected):  # One of the runs failed.
        return False
    allow_fp16 = failure.options.get("allow_fp16", False)
    quantized_names = {
        desc.name for desc in Graph(failure.model.load_graph()).outputs if desc.quant
    }
    return all(
        compare_values(
            actual[name],
            value,
            get_tolerance(value, allow_fp16=allow_fp16, quantized=name in quantized_names),
        ).ok
        for name, value in expected.items()
    )
