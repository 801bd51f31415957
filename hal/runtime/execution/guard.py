"""Protects the app's arrays from an executor that is not `trusted`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.descriptors import TensorDesc, get_dtype_name
from hal.plugin.tensor import Tensor


class ExecutorGuard:
    """Copies inputs and outputs, since drivers compute in place, return views and reuse buffers."""

    def __init__(self, outputs: Sequence[TensorDesc]) -> None:
        self._outputs = [(desc, desc.static_shape) for desc in outputs]

    def run(self, method: Callable[..., Any], inputs: Sequence[Any], *arguments: Any) -> Any:
        """Call `method` on copies of `inputs`, and return validated copies of its outputs."""
        outputs = method(list(map(_copy_value, inputs)), *arguments)
        if not isinstance(outputs, list | tuple) or len(outputs) != len(self._outputs):
            return outputs  # the caller rejects this, as it does for any executor
        is_on_device = bool(inputs) and isinstance(inputs[0], Tensor)
        for value, (desc, shape) in zip(outputs, self._outputs, strict=True):
            if isinstance(value, Tensor):
                continue
            if is_on_device:
                raise TypeError(f"with device_memory, output {desc.name!r} must be a Tensor")
            if type(value) is not np.ndarray or value.dtype != desc.dtype or value.shape != shape:
                _validate_output(value, desc)
        return list(map(_copy_value, outputs))


def _copy_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return list(map(_copy_value, value)) if isinstance(value, list) else value


def _validate_output(value: Any, desc: TensorDesc) -> None:
    if desc.sequence or desc.optional or desc.dtype is None:
        return
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"output {desc.name!r} is a {type(value).__name__}, not a numpy array")
    shape = value.shape if desc.shape is None else desc.shape
    is_shape_valid = len(shape) == value.ndim and all(
        expected == size or not isinstance(expected, int)
        for expected, size in zip(shape, value.shape, strict=True)
    )
    if not is_shape_valid or value.dtype != desc.dtype:
        actual = f"{get_dtype_name(value.dtype)}{list(value.shape)}"
        raise ValueError(f"output {desc.name!r} must be {desc}, but its executor returned {actual}")
