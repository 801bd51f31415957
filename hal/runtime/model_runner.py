"""The implementation behind `CompiledModel`, which streams, bound calls and tools also use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hal.compilation.request import CompileRequest
from hal.errors import InputError, format_choices
from hal.options import Priority
from hal.plugin.executor import RunContext
from hal.runtime.execution.engine import Engine
from hal.runtime.execution.local_engine import LocalEngine
from hal.runtime.input_validation import InputValidator, create_initial_state, get_dimension_sizes
from hal.runtime.recovery.supervisor import Supervisor, notify_device_lost

if TYPE_CHECKING:
    from hal.runtime.scheduling.batcher import Batcher
    from hal.runtime.scheduling.request import Request
    from hal.runtime.scheduling.submitter import Submitter


class ModelRunner:
    """Owns a model's engine, and maps the application's named values to the engine's lists.

    The engine's inputs and outputs include the model's state. `inputs` and `outputs` exclude it.
    """

    def __init__(self, request: CompileRequest) -> None:
        self.supervisor = _create_supervisor(request)
        self.engine = engine = self.supervisor.engine
        state = request.model.interface.state
        state_inputs = set(state.values())
        self.has_state = bool(state)
        self.inputs = [desc for desc in engine.inputs if desc.name not in state_inputs]
        self.outputs = [desc for desc in engine.outputs if desc.name not in state]
        self.input_validator = InputValidator(self.inputs)
        indices = {desc.name: index for index, desc in enumerate(engine.outputs)}
        self.engine_output_indices = indices
        self._output_indices = {desc.name: indices[desc.name] for desc in self.outputs}
        self._submitters: list[Submitter] = []
        self._batcher: Batcher | None = None
        if (request.options.max_batch or 1) > 1:
            from hal.runtime.scheduling import batcher

            try:
                self._batcher = batcher.Batcher(self.supervisor)
            except BaseException:
                engine.close()
                raise

    @property
    def submitter(self) -> Submitter:
        """Created on first use. Threads that race to create it all get the first one."""
        if not self._submitters:
            from hal.runtime.scheduling.submitter import Submitter

            self._submitters.append(Submitter(self.supervisor, self._batcher))
        return self._submitters[0]

    def prepare_inputs(self, inputs: Any) -> list[Any]:
        """Validate the application's `inputs`, and return the engine's, with the initial state."""
        values = self.input_validator.validate(inputs)
        if not self.has_state:
            return values
        sizes = get_dimension_sizes(self.inputs, values)
        by_name = {desc.name: value for desc, value in zip(self.inputs, values, strict=True)}
        return [
            by_name[desc.name] if desc.name in by_name else create_initial_state(desc, sizes)
            for desc in self.engine.inputs
        ]

    def select_outputs(self, names: Sequence[str] | None) -> Mapping[str, int]:
        """Map each requested output, or all for None, to its index among the engine's outputs."""
        indices = self._output_indices
        if names is None:
            return indices
        if isinstance(names, str) or not isinstance(names, Iterable):
            names = [names]
        selected = {}
        for name in names:
            if not isinstance(name, str) or name not in indices:
                choices = format_choices(name, indices)
                raise InputError(f"the model has no output {name!r}; {choices}")
            selected[name] = indices[name]
        return selected

    def run(
        self,
        values: Sequence[Any],
        output_indices: Mapping[str, int] | None,
        hints: Mapping[str, Any] | None,
        timeout: float | None,
        context: RunContext | None = None,
    ) -> dict[str, Any]:
        """Run on all of the engine's inputs: directly, or with a `timeout` through the queue.

        `output_indices` is from `select_outputs`, or None for all outputs including the state.
        `context` applies to a direct run without `hints`.
        """
        indices = self.engine_output_indices if output_indices is None else output_indices
        if timeout is not None:
            submitter = self.submitter
            return submitter.run(submitter.create_request(values, indices, hints, timeout))
        if hints:
            context = RunContext(self.engine.validate_hints(hints))
        outputs = self.supervisor.run(values, context)
        return {name: outputs[index] for name, index in indices.items()}

    def create_request(
        self,
        inputs: Any,
        outputs: Sequence[str] | None,
        hints: Mapping[str, Any] | None,
        timeout: float | None,
        priority: Priority | None,
    ) -> Request:
        """Validate the arguments of `CompiledModel.submit`, and copy `inputs` into a request."""
        values, indices = self.prepare_inputs(inputs), self.select_outputs(outputs)
        request = self.submitter.create_request(values, indices, hints, timeout, priority)
        request.copy_inputs()
        return request

    def close(self, *, cancel: bool) -> None:
        """Finish or `cancel` the submitted requests, then close the engine."""
        self.engine.begin_shutdown(cancel=False)
        for submitter in self._submitters:
            submitter.close(cancel=cancel)
        self.engine.begin_shutdown(cancel=cancel)
        self.engine.close()


def _create_supervisor(request: CompileRequest) -> Supervisor:
    """Create the local or the isolated engine for `request`, and its supervisor."""
    on_loss = partial(notify_device_lost, request.options.on_device_lost)
    # The engine's request gets pickled, so it must not contain the callback.
    request = replace(request, options=request.options.model_copy(update={"on_device_lost": None}))
    engine: Engine
    if request.options.isolate:
        from hal.runtime.isolation.proxy_engine import IsolatedEngine

        engine = IsolatedEngine(request, on_loss)
    else:
        engine = LocalEngine(request)
    return Supervisor(engine, on_loss)
