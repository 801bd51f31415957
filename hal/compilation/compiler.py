"""Plans and compiles a request, and plans again without each backend that fails."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from hal.artifacts.compile_cache import record_static_shapes_required
from hal.artifacts.device_snapshot import DeviceSnapshot
from hal.artifacts.manifest import Build, CompileError
from hal.artifacts.weight_collector import track_weights
from hal.compilation.build_writer import write_build
from hal.compilation.partition_compiler import compile_partitions
from hal.compilation.planning import plan_request, resolve_candidates
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.errors import ModelError, UnsupportedError, format_names
from hal.graph.validation import find_shape_error
from hal.planning.candidates import Candidates
from hal.planning.placement import Placement
from hal.planning.plan import StaticShapesRequired

T = TypeVar("T")

_STATIC_SHAPES_REASON = (
    "it needs static shapes, and the control flow compiles only with dynamic shapes"
)


def compile_request(
    request: CompileRequest, load: Callable[[Build], T]
) -> T | StaticShapesRequired | BenchmarkRequired:
    """Compile `request` into a `Build`, add that to the cache, and return `load(build)`.

    `load` is the caller's last step. If it raises `CompileError`, the build is discarded and the
    backend counts as failed, as if its compiler had raised. Raises `UnsupportedError` if an
    operator has no backend, or the first `CompileError` if no backend remains after it.
    """
    compilation = _Compilation(request, load)
    candidates = resolve_candidates(request)
    if candidates.requires_benchmark and not request.backend_order:
        return BenchmarkRequired(candidates.get_baseline_order())
    return compilation.run(candidates)


class _Compilation(Generic[T]):
    """The attempts to compile one request."""

    def __init__(self, request: CompileRequest, load: Callable[[Build], T]) -> None:
        self._request = request
        self._load = load
        self._cache_key = request.compute_cache_key()
        self._start_time = time.perf_counter()
        self._first_error: CompileError | None = None

    def run(self, candidates: Candidates) -> T | StaticShapesRequired:
        request = self._request
        while True:
            placement = plan_request(request, candidates)
            if isinstance(placement, StaticShapesRequired):
                if request.model.source and not candidates.failures:
                    snapshot = DeviceSnapshot.capture(candidates)
                    record_static_shapes_required(request.store, self._cache_key, snapshot)
                return placement
            track_weights(placement.graph.ir)
            try:
                return self._compile_placement(placement)
            except CompileError as error:
                if error is self._first_error:  # no backend remains
                    raise
                self._check_model_shapes(placement, error)
                if request.shapes and placement.has_dynamic_control_flow(error.backend):
                    with suppress(CompileError, UnsupportedError):
                        return self._compile_with_dynamic_shapes(placement, error)
                self._first_error = self._first_error or error
                candidates.exclusions[error.backend] = error.reason
                candidates.failures[error.backend] = error.reason

    def _compile_placement(self, placement: Placement) -> T:
        if placement.unsupported_ops:
            raise self._first_error or placement.create_unsupported_error()
        request, candidates = self._request, placement.candidates
        warning = _format_warning(placement, self._first_error)
        return write_build(
            request,
            partial(compile_partitions, placement, request.options, warning),
            self._load,
            # A failure may be transient, so a plan that works around one is not cached.
            cache_key="" if candidates.failures else self._cache_key,
            snapshot=DeviceSnapshot.capture(candidates),
            start_time=self._start_time,
        )

    def _check_model_shapes(self, placement: Placement, error: CompileError) -> None:
        """Raise `ModelError` if a CPU backend failed and shape inference rejects the model too.

        Neither is conclusive alone: shape inference also rejects some valid models.
        """
        backends = placement.candidates.backends
        is_cpu = any(b.name == error.backend and b.device.type == "cpu" for b in backends)
        if is_cpu and (message := find_shape_error(placement.graph.ir)):
            name = self._request.model.name
            raise ModelError(f"{name} is not a valid model: {message}") from error

    def _compile_with_dynamic_shapes(self, placement: Placement, error: CompileError) -> T:
        """Retry with the model's dynamic shapes, after an `error` with static shapes.

        An engine validates static shapes even in branches that never run.
        """
        placement.restore_dynamic_shapes(self._request.model.load_graph())
        with suppress(CompileError):
            return self._compile_placement(placement)
        # Constant folding has written the invalid sizes into the graph, so plan again without it.
        backends = placement.candidates.backends
        names = (b.name for b in backends if not b.device.capabilities.dynamic_shapes)
        candidates = placement.candidates.exclude_backends(
            dict.fromkeys(names, _STATIC_SHAPES_REASON)
        )
        candidates.failures[error.backend] = error.reason
        dynamic_placement = plan_request(replace(self._request, shapes={}), candidates)
        assert isinstance(dynamic_placement, Placement)
        return self._compile_placement(dynamic_placement)


def _format_warning(placement: Placement, error: CompileError | None) -> str | None:
    """Return the warning for a plan that works around a failure or uses `reference` unasked."""
    plan, candidates = placement.plan, placement.candidates
    backend_names = format_names(plan.backends)
    messages = [f"{error}. It runs on {backend_names} instead"] if error else []
    messages += (
        f"backend {name!r} failed while planning: {reason}. The model runs on {backend_names}"
        for name, reason in candidates.device_failures.items()
    )
    last_resorts = {backend.name for backend in candidates.backends if backend.last_resort}
    nodes = [node for p in plan.partitions if p.backend in last_resorts for node in p.nodes]
    if candidates.automatic and nodes:
        message = f"{len(nodes)} node(s) run on the slow reference backend"
        if any(b.device.type == "cpu" and not b.last_resort for b in candidates.backends):
            message += (
                f", since no other backend supports them: {format_names(nodes, 5)}. "
                "The plan gives the reasons"
            )
        else:
            message += (
                ". For speed, install the cpu plugin (nnhal-cpu): in the nnhal checkout, "
                "`pip install ./plugins/cpu`"
            )
        messages.append(message)
    return "; ".join(messages) or None
