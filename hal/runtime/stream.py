"""`CompiledModel.stream`: carries state from one run to the next."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from hal.descriptors import TensorDesc
from hal.errors import BackendError, InputError, OptionError, format_choices, format_names
from hal.fork import create_fork_safe_lock
from hal.plugin.executor import RunContext
from hal.runtime.input_validation import InputValidator, create_initial_state, get_dimension_sizes
from hal.runtime.model_runner import ModelRunner

_TRANSIENT_THRESHOLD_BYTES = 256 << 10
"""Above this input size, it is faster to leave the state in the executor's memory pool."""


class Stream:
    """A sequence of runs in which some outputs become the next run's inputs.

    State starts at zero. A dimension that no other input determines, such as the length of a
    key-value cache, starts empty. Passing a state input to `run` replaces its value. A failed run
    leaves the state unchanged.
    """

    def __init__(self, runner: ModelRunner, feedback: Mapping[str, str]) -> None:
        _check_feedback(feedback, runner.inputs, runner.outputs)
        self._runner = runner
        self._feedback = {**runner.engine.request.model.interface.state, **feedback}
        descs, state_names = runner.engine.inputs, set(self._feedback.values())
        self._state_descs = {desc.name: desc for desc in descs if desc.name in state_names}
        self._validator = InputValidator(descs)
        self._stateless_validator = InputValidator([d for d in descs if d.name not in state_names])
        self._lock = create_fork_safe_lock()
        self._state: dict[str, Any] | None = None

    def run(
        self,
        inputs: Any = None,
        outputs: Sequence[str] | None = None,
        hints: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Like `CompiledModel.run`. Omitting the fed-back outputs from `outputs` avoids a copy."""
        inputs = self._stateless_validator.to_dict(inputs)
        output_names = self._runner.select_outputs(outputs)
        with self._lock:
            state = self._create_initial_state(inputs) if self._state is None else self._state
            values = self._validator.validate({**state, **inputs})
            context = None
            if sum(getattr(value, "nbytes", 0) for value in values) > _TRANSIENT_THRESHOLD_BYTES:
                context = RunContext()
                context.transient = True
            try:
                results = self._runner.run(values, None, hints, timeout, context)
            except BackendError as error:
                empty = [name for name in state if name not in inputs and np.size(state[name]) == 0]
                if empty and self._state is None and type(error) is BackendError:
                    advice = (
                        f"{format_names(empty, 3)} started empty: if that is wrong, pass an "
                        "initial value"
                    )
                    raise BackendError(f"{str(error).rstrip()} ({advice})") from error
                raise
            self._state = {name: results[output] for output, name in self._feedback.items()}
        return {
            name: copy.deepcopy(results[name])
            if context or name in self._feedback
            else results[name]
            for name in output_names
        }

    def reset(self) -> None:
        """Return to the initial state."""
        with self._lock:
            self._state = None

    def close(self) -> None:
        """Free the state."""
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create_initial_state(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        validator = self._stateless_validator
        stateless = {name: value for name, value in inputs.items() if name not in self._state_descs}
        sizes = get_dimension_sizes(validator.descs, validator.validate(stateless))
        state: dict[str, Any] = {}
        for name, desc in self._state_descs.items():
            if desc.sequence or desc.optional:
                state[name] = None if desc.optional else []
            elif desc.shape is not None:
                state[name] = create_initial_state(desc, sizes)
            elif name not in inputs:
                raise InputError(f"the shape of {name!r} is unknown: pass its initial value")
        return state


def _check_feedback(
    feedback: Mapping[str, str], inputs: Sequence[TensorDesc], outputs: Sequence[TensorDesc]
) -> None:
    sources, targets = ({desc.name: desc for desc in descs} for descs in (outputs, inputs))
    if len(set(feedback.values())) < len(feedback):
        raise OptionError("feedback: two outputs feed the same input")
    for output_name, input_name in feedback.items():
        for kind, name, descs in (("output", output_name, sources), ("input", input_name, targets)):
            if name not in descs:
                choices = format_choices(name, descs)
                raise OptionError(f"feedback: there is no {kind} {name!r}; {choices}")
        source, target = sources[output_name], targets[input_name]
        if source.dtype is not None and source.dtype != np.dtype(target.dtype):
            raise OptionError(
                f"feedback: {output_name!r} is {source}, but {input_name!r} is {target}"
            )
