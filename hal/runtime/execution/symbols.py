"""Evaluates a build's `SymbolTable` during a run: symbols, guards and folded values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hal.artifacts.selection_result import ShapeKey
from hal.ops.sizes import compile_sizes, get_symbols, parse_size
from hal.planning.symbol_table import FoldedValue, GuardViolationError, SymbolTable
from hal.plugin.executor import RunContext
from hal.runtime.execution.schedule import Step, StepRunner
from hal.runtime.execution.stage import Stage

Dimensions = Mapping[str, int]
"""The value of each symbol."""

_MAX_CACHED_SHAPES = 1024


@dataclass(frozen=True)
class GuardViolation:
    """Why a program with symbolic shapes cannot run some sizes."""

    reason: str


def get_shapes(values: Sequence[Any]) -> ShapeKey:
    """Return the shape of each array or `Tensor`, and None for any other value."""
    return tuple([getattr(getattr(value, "desc", value), "shape", None) for value in values])


@dataclass
class _Checkpoint:
    """The symbols that the model's inputs, or the outputs of one stage, determine."""

    sources: list[tuple[str, int, int]]
    """(symbol, index of the value, axis)."""
    guards: list[str]
    """The guards for which these are the last symbols to become known."""
    stages: list[Stage] = field(default_factory=list)
    """The stages with symbolic shapes that run before the next checkpoint."""

    def __post_init__(self) -> None:
        self._evaluate_guards = compile_sizes(self.guards)

    def bind_symbols(self, known: Dimensions, shapes: ShapeKey) -> Dimensions | GuardViolation:
        dimensions = dict(known)
        for symbol, index, axis in self.sources:
            size = (shapes[index] or ())[axis]
            if dimensions.setdefault(symbol, size) != size:
                return GuardViolation(f"{symbol} is both {dimensions[symbol]} and {size}")
        for guard, value in zip(self.guards, self._evaluate_guards(dimensions), strict=True):
            if value < 0:
                return GuardViolation(f"the guard {guard} >= 0 fails for {dimensions}")
        for stage in self.stages:
            if not stage.accepts_dimensions(dimensions):
                return GuardViolation(f"backend {stage.backend.name!r} declines {dimensions}")
        return dimensions


class _FoldedTensor:
    """Occupies the slot of a folded value, which is computed where it is read."""

    def __init__(self, value: FoldedValue) -> None:
        self._desc = value.desc
        self._evaluate = compile_sizes(value.elements)

    def __deepcopy__(self, memo: object) -> _FoldedTensor:
        return self

    def compute_array(self, dimensions: Dimensions) -> Any:
        array = np.array(self._evaluate(dimensions), np.int64).astype(self._desc.dtype)
        return array.reshape(self._desc.static_shape or ())


class SymbolEvaluator:
    """The symbols of one program. It is thread-safe."""

    def __init__(self, table: SymbolTable, input_names: list[str], stages: list[Stage]) -> None:
        self.folded_slots = {value.desc.name: _FoldedTensor(value) for value in table.folded_values}
        """The placeholders that the schedule passes in place of the folded values."""
        self._input_dimensions: dict[ShapeKey, Dimensions | GuardViolation] = {}
        self._checkpoints: dict[object, _Checkpoint] = {}
        """By the stage that precedes each, or None for the model's inputs."""
        pending_guards = {guard: get_symbols(parse_size(guard)) for guard in table.guards}
        known_symbols: set[str] = set()
        for stage, names in [(None, input_names), *((s, s.output_names) for s in stages)]:
            if stage and stage.backend.device.capabilities.symbolic_shapes:
                next(reversed(self._checkpoints.values())).stages.append(stage)
            sources = [
                (s, names.index(name), axis) for s, name, axis in table.sources if name in names
            ]
            if sources or stage is None:
                known_symbols.update(symbol for symbol, _, _ in sources)
                guards = [g for g, symbols in pending_guards.items() if symbols <= known_symbols]
                for guard in guards:
                    del pending_guards[guard]
                self._checkpoints[stage] = _Checkpoint(sources, guards)

    @property
    def depends_on_data(self) -> bool:
        """Whether some symbols are known only during a run."""
        return len(self._checkpoints) > 1

    def bind_inputs(self, shapes: ShapeKey) -> Dimensions | GuardViolation:
        """Return the symbols for inputs of these `shapes`, if they satisfy the guards."""
        result = self._input_dimensions.get(shapes)
        if result is None:
            if len(self._input_dimensions) >= _MAX_CACHED_SHAPES:
                self._input_dimensions.clear()
            result = self._checkpoints[None].bind_symbols({}, shapes)
            self._input_dimensions[shapes] = result
        return result

    def run(
        self,
        run_schedule: Callable[[StepRunner], list[Any]],
        inputs: Sequence[Any],
        context: RunContext | None,
        run_step: StepRunner | None,
    ) -> list[Any]:
        """Call `run_schedule` with a runner that supplies symbols and folded values to each step.

        Raises `GuardViolationError` before any step that relies on a violated guard.
        """
        dimensions = require_dimensions(self.bind_inputs(get_shapes(inputs)))

        def compute_folded(values: Sequence[Any]) -> list[Any]:
            return [v.compute_array(dimensions) if type(v) is _FoldedTensor else v for v in values]

        def run_symbolic_step(step: Step, values: Sequence[Any]) -> Sequence[Any]:
            nonlocal dimensions
            task, values = step.task, compute_folded(values)
            call = (
                partial(run_step, step, values) if run_step else partial(task.run, values, context)
            )
            outputs = task.call_with_dimensions(dimensions, call) if type(task) is Stage else call()
            if checkpoint := self._checkpoints.get(task):
                dimensions = require_dimensions(
                    checkpoint.bind_symbols(dimensions, get_shapes(outputs))
                )
            return outputs

        return compute_folded(run_schedule(run_symbolic_step))


def require_dimensions(result: Dimensions | GuardViolation) -> Dimensions:
    """Return the dimensions in `result`, or raise `GuardViolationError`."""
    if isinstance(result, GuardViolation):
        raise GuardViolationError(result.reason)
    return result
