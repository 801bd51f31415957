"""A loaded build: the executors of its partitions, and the schedule that runs them."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hal.artifacts.manifest import Build
from hal.artifacts.selection_result import ShapeKey
from hal.compilation.request import CompileRequest
from hal.errors import DeviceLostError, HalError
from hal.fork import leak_object
from hal.plugin.backend import Backend
from hal.plugin.executor import RunContext
from hal.plugin.tensor import Tensor
from hal.registry.health import get_health
from hal.runtime.execution.engine import PROGRAM_CLOSED, BoundCall, ProgramClosed
from hal.runtime.execution.schedule import Schedule, StepRunner
from hal.runtime.execution.stage import Stage, load_stage
from hal.runtime.execution.symbols import (
    GuardViolation,
    SymbolEvaluator,
    get_shapes,
    require_dimensions,
)

T = TypeVar("T")


class Program:
    """Runs a build on lists of values in the order of the model's interface. It is thread-safe."""

    def __init__(self, request: CompileRequest, build: Build) -> None:
        """Create an executor for each partition of `build`. Raises `CompileError`."""
        self.build = build
        self.plan = build.manifest.plan
        self.stages: list[Stage] = []
        self._is_closed = False
        self._active_runs: set[object] = set()
        """A token per run. Unlike a counter, it stays correct wherever KeyboardInterrupt occurs."""
        constants = build.read_constants()
        try:
            for index in range(len(build.manifest.parts)):
                self.stages.append(load_stage(build, index, request.options))
        except BaseException:
            self.close_executors()
            raise
        input_names = [desc.name for desc in request.model.interface.inputs]
        table = build.manifest.symbols
        self._symbols = SymbolEvaluator(table, input_names, self.stages) if table else None
        constant_slots = constants | (self._symbols.folded_slots if self._symbols else {})
        self._constants = list(constant_slots.values())
        input_names += constant_slots
        output_names = [desc.name for desc in request.model.interface.outputs]
        self._schedule = Schedule(self.stages, input_names, output_names)
        self._sole_stage: Stage | None = None
        """The only stage, if its inputs and outputs are the model's."""
        has_only_model_values = (
            not (self._symbols and self._symbols.depends_on_data) and not constant_slots
        )
        if len(self.stages) == 1 and has_only_model_values:
            stage = self.stages[0]
            if (stage.input_names, stage.output_names) == (input_names, output_names):
                self._sole_stage = stage
        is_direct = len(self._schedule.steps) == 1 and table is None
        self._direct_stage = self._sole_stage if is_direct else None
        """`_sole_stage`, if it needs no transfers or symbols. A run then skips the schedule."""
        for stage in self.stages:
            get_health(stage.backend.plugin, stage.backend.name).add_client(self)

    @property
    def busy(self) -> bool:
        """Whether a run is in progress."""
        return bool(self._active_runs)

    @property
    def lost_backend(self) -> Backend | None:
        """The backend that has raised `DeviceLostError`, if any."""
        return next((s.task.backend for s in self._schedule.steps if s.task.is_lost), None)

    def accepts_shapes(self, shapes: ShapeKey) -> bool:
        """Return whether inputs of these `shapes` satisfy the guards of its symbolic shapes."""
        symbols = self._symbols
        return symbols is None or not isinstance(symbols.bind_inputs(shapes), GuardViolation)

    def run(
        self,
        inputs: Sequence[Any],
        context: RunContext | None = None,
        run_step: StepRunner | None = None,
    ) -> list[Any] | ProgramClosed:
        """Return the outputs for validated inputs. Raises `GuardViolationError`."""
        token = object()
        try:
            self._active_runs.add(token)
            if self._is_closed:
                return PROGRAM_CLOSED
            if self._direct_stage is not None and run_step is None:
                outputs = [*self._direct_stage.run(inputs, context)]
                for output in outputs:
                    if type(output) is not np.ndarray or not output.flags.c_contiguous:
                        return list(map(_normalize_output, outputs))
                return outputs
            if self._symbols is not None:
                run_schedule = partial(self._run_schedule, inputs, context)
                return self._symbols.run(run_schedule, inputs, context, run_step)
            return self._run_schedule(inputs, context, run_step)
        finally:
            self._active_runs.discard(token)

    def _run_schedule(
        self, inputs: Sequence[Any], context: RunContext | None, run_step: StepRunner | None
    ) -> list[Any]:
        schedule = self._schedule
        input_count = schedule.input_count
        slots = [*inputs, *self._constants] + [None] * (schedule.slot_count - input_count)
        try:
            for step in schedule.steps:
                values = [slots[slot] for slot in step.input_slots]
                outputs = run_step(step, values) if run_step else step.task.run(values, context)
                for slot, output in zip(step.output_slots, outputs, strict=True):
                    slots[slot] = _normalize_output(output)
                for slot in step.dead_slots:
                    _free_device_memory(slots[slot])
                    slots[slot] = None
        except BaseException:
            for value in slots[input_count:]:
                _free_device_memory(value)
            raise
        # The caller owns the outputs, so one that is an input or a constant is copied.
        return [
            slots[slot] if slot >= input_count else copy.deepcopy(slots[slot])
            for slot in schedule.output_slots
        ]

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> BoundCall | None:
        """Return a call that runs in place without copies, if the executor provides one."""
        stage = self._sole_stage
        if stage is None:
            return None
        shapes = get_shapes(inputs)
        bind = partial(stage.call, stage.executor.bind, inputs, outputs)
        executor_call = self._apply_dimensions(stage, shapes, bind)()
        if executor_call is None:
            return None
        if not stage.executor.thread_safe:
            executor_call = partial(stage.call, executor_call)
        executor_call = self._apply_dimensions(stage, shapes, executor_call)
        active_runs = self._active_runs

        def run_bound() -> ProgramClosed | None:
            token = object()
            try:
                active_runs.add(token)
                if self._is_closed:
                    return PROGRAM_CLOSED
                executor_call()
                return None
            except Exception as error:
                stage.raise_error(error)
            finally:
                active_runs.discard(token)

        return run_bound

    def infer_output_shapes(
        self, input_shapes: Sequence[tuple[int, ...]]
    ) -> Sequence[tuple[int, ...]] | None:
        """Return the output shapes, if the executor can compute them without a run."""
        stage = self._sole_stage
        if stage is None:
            return None
        call = partial(stage.executor.output_shapes, input_shapes)
        return self._apply_dimensions(stage, tuple(input_shapes), call)()

    def _apply_dimensions(
        self, stage: Stage, shapes: ShapeKey, call: Callable[[], T]
    ) -> Callable[[], T]:
        """Wrap `call`, so that `stage` has the symbols for inputs of these `shapes` during it."""
        if self._symbols is None:
            return call
        dimensions = require_dimensions(self._symbols.bind_inputs(shapes))
        return partial(stage.call_with_dimensions, dimensions, call)

    def close(self) -> None:
        """Close the executors, then release the artifact directory."""
        self.close_executors()
        self.build.directory.close()

    def close_executors(self) -> None:
        """Wait for the runs in progress, then close the executors. The build stays loadable."""
        self._is_closed = True
        while self._active_runs:
            time.sleep(0.001)
        stages, self.stages, self._symbols = self.stages, [], None
        self._sole_stage = self._direct_stage = None
        self._schedule = Schedule([], [], [])
        for stage in stages:
            with suppress(HalError if stage.is_lost else DeviceLostError):  # nothing left to free
                stage.call(stage.executor.close)

    def abandon(self) -> None:
        """In a forked child, close the program and leak its executors, whose threads are gone."""
        self._is_closed = True
        self._active_runs.clear()
        leak_object(self)


def _normalize_output(value: Any) -> Any:
    """Convert an executor's numpy scalar or strided view to a contiguous array."""
    if isinstance(value, np.ndarray):
        return value if value.flags.c_contiguous else value.copy()
    return np.asarray(value) if isinstance(value, np.generic) else value


def _free_device_memory(value: Any) -> None:
    if isinstance(value, Tensor):
        value.close()
