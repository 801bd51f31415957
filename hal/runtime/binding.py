"""`CompiledModel.bind`: validates buffers once, and then runs on them, in place if possible."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hal.arrays import check_shape
from hal.descriptors import TensorDesc
from hal.errors import DeviceLostError, InputError, format_choices
from hal.plugin.tensor import HostTensor, Tensor
from hal.runtime.execution.engine import BoundCall
from hal.runtime.model_runner import ModelRunner
from hal.runtime.overlap import has_overlap
from hal.runtime.recovery.circuit_breaker import BreakerState


def bind_buffers(
    runner: ModelRunner, inputs: Any, outputs: Any, hints: Mapping[str, Any] | None
) -> Callable[[], None]:
    """Return a function that runs the model on the buffers in `inputs` and `outputs`."""
    inputs = runner.input_validator.to_dict(inputs)
    outputs = _validate_outputs(runner, outputs)
    output_indices = runner.select_outputs(list(outputs))
    validated_inputs = runner.input_validator.validate(inputs)
    if hints:
        runner.engine.validate_hints(hints)
    tensors = [
        value for value in (*inputs.values(), *outputs.values()) if isinstance(value, Tensor)
    ]
    supervisor = runner.supervisor

    def run_with_copies() -> None:
        results = runner.run(runner.prepare_inputs(inputs), output_indices, hints, None)
        for name, result in results.items():
            _write_output(name, result, outputs[name])

    def create_call() -> BoundCall:
        if hints or runner.has_state or len(outputs) < len(runner.outputs):
            return run_with_copies
        in_place_call = supervisor.call(_bind_in_place, runner, inputs, validated_inputs, outputs)
        return in_place_call or run_with_copies

    call = create_call()

    def run_bound() -> None:
        nonlocal call
        for tensor in tensors:
            if tensor.closed:
                tensor.check_open()
        while True:
            try:
                if call() is None:
                    return None
            except DeviceLostError as error:
                supervisor.record_loss(error)
                raise
            # The program was closed. Only an ordinary run can close the circuit breaker.
            if supervisor.breaker.state is not BreakerState.CLOSED:
                return run_with_copies()
            call = create_call()

    return run_bound


def _bind_in_place(
    runner: ModelRunner,
    inputs: Mapping[str, Any],
    validated_inputs: list[Any],
    outputs: Mapping[str, Any],
) -> BoundCall | None:
    """Return the executor's own bound call, or None if it cannot use the buffers as they are."""
    input_buffers = [inputs.get(desc.name) for desc in runner.inputs]
    output_buffers = [outputs[desc.name] for desc in runner.outputs]
    output_shapes = runner.engine.infer_output_shapes(validated_inputs) or ()
    for desc, shape in zip(runner.outputs, output_shapes, strict=False):
        _check_output_shape(desc.name, shape, outputs[desc.name])
    if has_overlap(output_buffers, input_buffers):
        return None
    backend_names = runner.supervisor.get_plan().backends
    buffers = [
        np.asarray(buffer) if isinstance(buffer, HostTensor) else buffer
        for buffer in (*input_buffers, *output_buffers)
    ]
    pairs = zip(buffers, (*runner.inputs, *runner.outputs), strict=True)
    if not all(_is_usable_in_place(buffer, desc, backend_names) for buffer, desc in pairs):
        return None
    return runner.engine.bind(buffers[: len(input_buffers)], buffers[len(input_buffers) :])


def _is_usable_in_place(buffer: Any, desc: TensorDesc, backend_names: list[str]) -> bool:
    if isinstance(buffer, Tensor):
        owner = getattr(buffer.backend, "name", "")
        return buffer.desc.dtype == desc.dtype and [owner] == backend_names
    return (
        isinstance(buffer, np.ndarray)
        and buffer.dtype == desc.dtype != np.dtype(object)
        and buffer.flags.c_contiguous
        and buffer.flags.aligned
    )


def _validate_outputs(runner: ModelRunner, outputs: Any) -> dict[str, Any]:
    """Return the output buffers by name, or raise `InputError`."""
    descs = {desc.name: desc for desc in runner.outputs}
    if not isinstance(outputs, Mapping) and len(runner.outputs) == 1:
        outputs = {runner.outputs[0].name: outputs}
    if not isinstance(outputs, Mapping) or not outputs:
        raise InputError(f"pass a dict of output buffers by name; {format_choices('', descs)}")
    for name in runner.select_outputs(list(outputs)):
        _check_output_buffer(outputs[name], descs[name])
    if has_overlap(outputs.values()):
        raise InputError("two of the bound outputs share memory")
    return dict(outputs)


def _check_output_buffer(buffer: Any, desc: TensorDesc) -> None:
    if isinstance(buffer, Tensor):
        buffer.check_open()
        shape, dtype = buffer.desc.static_shape or (), np.dtype(buffer.desc.dtype)
    elif isinstance(buffer, np.ndarray) and buffer.flags.writeable:
        shape, dtype = buffer.shape, buffer.dtype
    else:
        raise InputError(f"output {desc.name!r} needs a writable array or a Tensor of {desc}")
    if desc.sequence or (desc.dtype is not None and dtype != desc.dtype):
        raise InputError(f"output {desc.name!r} must be {desc}, but got {dtype}{list(shape)}")
    try:
        check_shape(shape, dtype, desc)
    except InputError as error:
        raise InputError(f"output {error}") from None


def _check_output_shape(name: str, shape: tuple[int, ...], buffer: Any) -> None:
    buffer_shape = buffer.desc.shape if isinstance(buffer, Tensor) else buffer.shape
    if tuple(shape) != buffer_shape:
        raise InputError(
            f"output {name!r} has the shape {shape}, but its buffer has {buffer_shape}"
        )


def _write_output(name: str, result: Any, buffer: Any) -> None:
    _check_output_shape(name, np.shape(result), buffer)
    if isinstance(buffer, Tensor):
        buffer.write(result)
    else:
        buffer[...] = result
