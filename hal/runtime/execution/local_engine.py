"""The `Engine` that runs in this process: finds or loads the program for each run's inputs."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hal.artifacts.manifest import Build, Manifest
from hal.artifacts.selection_result import ShapeKey
from hal.artifacts.weight_collector import collect_weights
from hal.compilation.input_shapes import apply_input_ranges
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.descriptors import TensorDesc
from hal.errors import HalError, HalWarning, UnsupportedError, format_names
from hal.fork import register_fork_handler
from hal.planning.candidates import get_candidates
from hal.planning.plan import Plan, StaticShapesRequired
from hal.planning.symbol_table import GuardViolationError
from hal.plugin.executor import RunContext
from hal.registry.discovery import list_plugins
from hal.registry.hints import validate_hints
from hal.runtime.execution.engine import PROGRAM_CLOSED, BackendRef, BoundCall, Engine
from hal.runtime.execution.program import Program
from hal.runtime.execution.program_cache import ProgramCache
from hal.runtime.execution.program_loader import load_program, try_load_build
from hal.runtime.execution.schedule import StepRunner
from hal.runtime.execution.stage import InputsDeclinedError
from hal.runtime.execution.symbols import get_shapes
from hal.runtime.selection.selector import BackendSelector

if TYPE_CHECKING:
    from hal.runtime.profiling import Profile


class PlanStatus(NamedTuple):
    """An engine's `backends`, and its `plan` if it has one yet."""

    plan: Plan | None
    backends: list[BackendRef]


class _ProgramKey(NamedTuple):
    shapes: ShapeKey | None = None
    """None for the program that runs inputs of any shape."""
    excluded_backends: frozenset[str] = frozenset()
    """For a fallback program, the backends that declined the inputs."""


_GENERAL_KEY = _ProgramKey()


class LocalEngine(Engine):
    """Holds one program for all inputs, or one for each recent input shape."""

    def __init__(self, request: CompileRequest) -> None:
        self.request = request = request.normalize_hints()
        self.inputs = request.inputs
        self.outputs: Sequence[TensorDesc] = request.model.interface.outputs
        self._selector = BackendSelector(request)
        self._programs = ProgramCache[_ProgramKey, Program](Program.close)
        self._suspended_builds: dict[_ProgramKey, Build] = {}
        """The builds to load again after a fork or the loss of a device."""
        self._sole_program: Program | None = None
        """The program for all inputs, if no lookup is needed to find it."""
        self._plan: Plan | None = None
        self._plan_status: PlanStatus | None = None
        self._warning_keys: set[object] = set()
        self._is_closed = False
        self._has_guards = False
        """Whether a program has symbolic shapes, so that some inputs may need a static one."""

        result = load_program(self._get_request(_GENERAL_KEY), self._warn)
        if isinstance(result, BenchmarkRequired):
            baseline_request = replace(request, backend_order=result.baseline)
            result = load_program(baseline_request, self._warn)
            if isinstance(result, Program) and not result.build.manifest.symbols:
                self._selector.is_pending = True
            else:  # the baseline needs an accelerator too, so there is nothing to compare with
                self.request = baseline_request
        self.compiles_per_shape = not isinstance(result, Program)
        if isinstance(result, Program):
            self._programs.put(_GENERAL_KEY, result)
            self._has_guards = result.build.manifest.symbols is not None
            if request.shapes and not result.build.manifest.symbols:
                self.outputs = _apply_compiled_shapes(self.outputs, result.build.manifest)
            for stage in result.stages:
                self.inputs = apply_input_ranges(self.inputs, stage.executor.input_ranges())
            if not self._selector.is_pending:
                self._activate_program(result)
                self._free_weights()
        register_fork_handler(self, LocalEngine._abandon_programs)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            from hal.compilation.planning import explain_placement

            self._plan = explain_placement(self.request.model, self.request.options).plan
        return self._plan

    @property
    def backends(self) -> list[BackendRef]:
        return self.plan_status.backends

    @property
    def plan_status(self) -> PlanStatus:
        """The same object for as long as the plan is unchanged. This never plans."""
        plan, status = self._plan, self._plan_status
        if status is None or status.plan is not plan:
            self._plan_status = status = PlanStatus(plan, _rank_backends(plan, self.request))
        return status

    def run(
        self,
        inputs: Sequence[Any],
        context: RunContext | None = None,
        run_step: StepRunner | None = None,
    ) -> Sequence[Any]:
        """Return all outputs. `run_step`, if any, is called to run each step."""
        while True:
            try:
                program = self._sole_program or self.get_program(inputs)
                try:
                    outputs = program.run(inputs, context, run_step)
                except GuardViolationError:  # by a size that depends on data
                    program = self._get_static_program(_ProgramKey(get_shapes(inputs)))
                    outputs = program.run(inputs, context, run_step)
            except InputsDeclinedError as error:
                return self._run_fallback(inputs, context, run_step, error)
            if outputs is not PROGRAM_CLOSED:
                return outputs
            self._sole_program = None

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> BoundCall | None:
        return self.get_program(inputs).bind(inputs, outputs)

    def infer_output_shapes(self, inputs: Sequence[Any]) -> Sequence[tuple[int, ...]] | None:
        shapes = [shape or () for shape in get_shapes(inputs)]
        return self.get_program(inputs).infer_output_shapes(shapes)

    def validate_hints(self, hints: Mapping[str, Any]) -> Mapping[str, Any]:
        return validate_hints(hints)

    def profile(self, inputs: Sequence[Any], run_count: int) -> Profile:
        from hal.runtime.execution.profiler import profile_runs

        self.restore_builds()  # executors read their artifacts again in order to profile
        return profile_runs(lambda run_step: self.run(inputs, None, run_step), run_count)

    def save(self, path: Path) -> None:
        from hal.artifacts.archive import save_archive

        save_archive(self.request.model, self.request.options, self.restore_builds(), path)

    def pop_lost_backend(self) -> BackendRef | None:
        with self._programs.write_lock:
            for program in self._programs.to_dict().values():
                if backend := program.lost_backend:
                    self._suspend_programs(Program.close_executors)
                    return BackendRef.from_backend(backend)
        return None

    def invalidate_plans(self) -> None:
        with self._programs.write_lock:
            self._suspend_programs(Program.close_executors)
            while self._suspended_builds:
                self._suspended_builds.popitem()[1].directory.close()

    def extend_deadline(self, deadline: float) -> float:
        return deadline

    def begin_shutdown(self, *, cancel: bool) -> None:
        """Do nothing: a hung driver in this process cannot be stopped."""

    def close(self) -> None:
        with self._programs.write_lock:
            self._is_closed = True
            self.invalidate_plans()

    def get_program(self, inputs: Sequence[Any]) -> Program:
        """Return the program for `inputs`, after any benchmark or compilation that it needs."""
        shapes = get_shapes(inputs)
        if self._selector.is_pending:
            with self._programs.write_lock:
                if self._selector.is_pending and not self._selector.should_defer(shapes):
                    self._select_backends(inputs, shapes)
        program = self._programs.get_or_create(self._get_key(shapes), self._load_required_program)
        if not program.accepts_shapes(shapes):
            return self._get_static_program(_ProgramKey(shapes))
        self._activate_program(program)
        return program

    def is_ready(self, inputs: Sequence[Any]) -> bool:
        """Return whether a run on `inputs` needs no benchmark, compilation or loading."""
        if self._sole_program:
            return True
        shapes = get_shapes(inputs)
        program = self._programs.get(self._get_key(shapes))
        if program and not program.accepts_shapes(shapes):
            program = self._programs.get(_ProgramKey(shapes))
        return not self._selector.is_pending and program is not None

    def restore_builds(self) -> list[Build]:
        """Recompile each build whose files were deleted, and return all builds but fallbacks."""
        with self._programs.write_lock:
            self._check_open()
            active_builds = {key: p.build for key, p in self._programs.to_dict().items()}
            builds = self._suspended_builds | active_builds
            for key, build in builds.items():
                if not build.directory.is_intact():
                    program, self._sole_program = self._load_required_program(key), None
                    self._programs.put(key, program)
                    builds[key] = program.build
        return [
            self._selector.add_failed_backends(build)
            for key, build in builds.items()
            if not key.excluded_backends
        ]

    def _run_fallback(
        self,
        inputs: Sequence[Any],
        context: RunContext | None,
        run_step: StepRunner | None,
        error: InputsDeclinedError,
    ) -> Sequence[Any]:
        """Run without each backend that declines these inputs."""
        excluded: frozenset[str] = frozenset()
        while True:
            excluded |= {error.backend}
            key = _ProgramKey(get_shapes(inputs), excluded)
            try:
                program = self._get_fallback_program(key)
            except UnsupportedError as reason:
                raise UnsupportedError(f"{error}. There is no fallback: {reason}") from error
            self._plan, self._sole_program = program.plan, None  # the next run restores both
            try:
                try:
                    outputs = program.run(inputs, context, run_step)
                except GuardViolationError:
                    outputs = self._get_static_program(key).run(inputs, context, run_step)
            except InputsDeclinedError as next_error:
                error = next_error
                continue
            if outputs is not PROGRAM_CLOSED:
                names = format_names(program.plan.backends)
                self._warn(f"{error}. Such runs use {names}", key=excluded)
                return outputs

    def _get_fallback_program(self, key: _ProgramKey) -> Program:
        """Return the fallback program for any shape if there is one, or else the one for `key`."""
        programs, general_key = self._programs, key._replace(shapes=None)
        if program := programs.get(key) or programs.get(general_key):
            return program
        with programs.write_lock:
            result = programs.get(key) or programs.get(general_key) or self._load(general_key)
            if isinstance(result, StaticShapesRequired):
                return programs.get_or_create(key, self._load_required_program)
            if programs.get(key) is None:
                programs.put(general_key, result)
            return result

    def _get_static_program(self, key: _ProgramKey) -> Program:
        """Return the program for the shapes of `key`, which violate a guard of the general one."""
        program = self._programs.get_or_create(key, self._load_required_program)
        self._activate_program(program)
        return program

    def _select_backends(self, inputs: Sequence[Any], shapes: ShapeKey) -> None:
        """Run the benchmark of automatic selection, and replace the baseline with its winners."""
        from hal.runtime.selection.benchmark import BackendBenchmark

        static_key = _ProgramKey(shapes)
        baseline = self._programs.get_or_create(_GENERAL_KEY, self._load_required_program)
        static_request, partial_result = (
            self._get_request(static_key),
            self._selector.partial_result,
        )
        benchmark = BackendBenchmark(
            self.request, static_request, load_program, baseline, partial_result
        )
        result, general_program, static_program = benchmark.run(inputs, shapes)
        self._programs.put(_GENERAL_KEY, general_program)
        self._has_guards |= general_program.build.manifest.symbols is not None
        if static_program:
            self._programs.put(static_key, static_program)
        self._selector.set_result(result)
        self._free_weights()

    def _get_key(self, shapes: ShapeKey) -> _ProgramKey:
        is_static = self.compiles_per_shape or shapes == self._selector.static_shapes
        return _ProgramKey(shapes) if is_static else _GENERAL_KEY

    def _get_request(self, key: _ProgramKey) -> CompileRequest:
        pairs = zip(self.inputs, key.shapes or (), strict=False)
        shapes = {desc.name: shape for desc, shape in pairs if shape is not None}
        order = self._selector.get_backend_order(None if key.excluded_backends else key.shapes)
        return replace(
            self.request,
            shapes={**self.request.shapes, **shapes},
            backend_order=order or self.request.backend_order,
            excluded_backends=key.excluded_backends,
        )

    def _load(self, key: _ProgramKey) -> Program | StaticShapesRequired:
        """Load the suspended build for `key`, or else a cached or newly compiled one."""
        self._check_open()
        request, build = self._get_request(key), self._suspended_builds.pop(key, None)
        if build and build.directory.is_intact() and (program := try_load_build(request, build)):
            return program
        # A device may have come online since construction. It is not benchmarked.
        while isinstance(result := load_program(request, self._warn), BenchmarkRequired):
            request = replace(request, backend_order=result.baseline)
        self._has_guards |= isinstance(result, Program) and bool(result.build.manifest.symbols)
        self._free_weights()
        return result

    def _load_required_program(self, key: _ProgramKey) -> Program:
        result = self._load(key)
        if isinstance(result, StaticShapesRequired):
            shapes = self._get_request(key).shapes
            raise UnsupportedError(f"{self.request.model.name} has no plan for the shapes {shapes}")
        return result

    @property
    def _has_one_program(self) -> bool:
        """Whether the general program runs all inputs, now and later."""
        selector = self._selector
        has_static_programs = self.compiles_per_shape or self._has_guards or selector.static_shapes
        return not (selector.is_pending or has_static_programs)

    def _activate_program(self, program: Program) -> None:
        """Make `program`'s plan the current plan."""
        if (selection := self._selector.result) and not program.plan.measurements:
            program.plan = selection.add_measurements(program.plan)
        self._plan = program.plan
        if self._has_one_program:
            self._sole_program = program

    def _free_weights(self) -> None:
        """Free the graphs of past compilations. The executors have their own weights."""
        if self._has_one_program:
            self.request.release_graph()
        collect_weights()

    def _suspend_programs(self, stop: Callable[[Program], None]) -> None:
        """Call `stop` on each program, and keep its build to load again."""
        self._sole_program = None
        for key, program in self._programs.to_dict().items():
            self._suspended_builds[key] = program.build
            stop(self._programs.pop(key))

    def _abandon_programs(self) -> None:
        self._suspend_programs(Program.abandon)

    def _warn(self, message: str, key: object = None) -> None:
        """Warn once for each `key`, which defaults to `message`."""
        if (key := key or message) not in self._warning_keys:
            self._warning_keys.add(key)
            warnings.warn(f"{self.request.model.name}: {message}", HalWarning, stacklevel=5)

    def _check_open(self) -> None:
        if self._is_closed:
            raise HalError(f"the compiled model of {self.request.model.name} is closed")


def _apply_compiled_shapes(outputs: Sequence[TensorDesc], manifest: Manifest) -> list[TensorDesc]:
    """Return `outputs` with the static shapes that they have in `manifest`."""
    descs = (*manifest.constants, *(desc for part in manifest.parts for desc in part.outputs))
    shapes = {desc.name: desc.shape for desc in descs if desc.static_shape is not None}
    return [d.model_copy(update={"shape": shapes.get(d.name, d.shape)}) for d in outputs]


def _rank_backends(plan: Plan | None, request: CompileRequest) -> list[BackendRef]:
    """Return the backends of `plan` by descending node count, or else the first candidate."""
    if plan is None:
        backends = get_candidates(request.options).backends[:1]
    else:
        node_counts = Counter(part.backend for part in plan.partitions for _ in part.nodes)
        open_backends = (b for p in list_plugins() if p.is_open for b in p.get_backends())
        backends = [backend for backend in open_backends if backend.name in node_counts]
        backends.sort(key=lambda backend: -node_counts[backend.name])
    return list(map(BackendRef.from_backend, backends))
