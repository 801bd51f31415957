"""The state of one model's automatic backend selection."""

from hal.artifacts.manifest import Build
from hal.artifacts.selection_result import SelectionResult, ShapeKey
from hal.compilation.request import CompileRequest
from hal.planning.candidates import BackendOrder

MAX_DEFERRED_RUNS = 8
"""How many runs with an empty input may pass before the benchmark uses one."""


class BackendSelector:
    """Holds the selection result, from the cache or from this process's benchmark."""

    def __init__(self, request: CompileRequest) -> None:
        self._request = request
        self._cache_key = "" if request.options.backends else request.compute_cache_key()
        cached = SelectionResult.load(request.store, self._cache_key) if self._cache_key else None
        self.result = cached if cached and cached.is_final else None
        self.partial_result = None if self.result else cached
        """The result of an unfinished benchmark, which the next one resumes."""
        self.is_pending = False
        """Whether the next run must run the benchmark first."""
        self._deferred_run_count = 0

    @property
    def static_shapes(self) -> ShapeKey | None:
        """The input shapes for which a plan with static shapes was selected, if any."""
        return self.result.static_shapes if self.result else None

    def get_backend_order(self, shapes: ShapeKey | None) -> BackendOrder | None:
        """Return the selected order for inputs of these `shapes`, or None before a selection."""
        if self.result is None:
            return None
        static_order = self.result.static_order if shapes == self.static_shapes else None
        return static_order or self.result.general_order

    def should_defer(self, shapes: ShapeKey) -> bool:
        """Return whether to postpone the benchmark past a run on inputs of these `shapes`.

        An empty input, such as a decoder's first cache, tests neither accuracy nor speed.
        """
        pairs = zip(self._request.inputs, shapes, strict=True)
        if not any(shape and 0 in shape and desc.static_shape is None for desc, shape in pairs):
            return False
        self._deferred_run_count += 1
        return self._deferred_run_count <= MAX_DEFERRED_RUNS

    def set_result(self, result: SelectionResult) -> None:
        """Use `result` from now on, and cache it."""
        self.result, self.is_pending = result, False
        result.save(self._request.store, self._cache_key)

    def add_failed_backends(self, build: Build) -> Build:
        """Return `build` with the backends that failed in the benchmark added to its manifest."""
        failed = build.manifest.failed + (self.result.failed_backends if self.result else ())
        return build.update_manifest(failed=tuple(dict.fromkeys(failed)))
