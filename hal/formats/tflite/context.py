"""The interface of operator converters: `OperatorContext` and the converter registry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from onnx_ir import Value

from hal.descriptors import Array, is_float
from hal.errors import DeclineError
from hal.formats.tflite.constants import dequantize_array
from hal.formats.tflite.emitter import Emitter, create_constant, get_dtype, get_shape, set_type
from hal.formats.tflite.records import Operator, OperatorOptions, TensorInfo
from hal.formats.tflite.scope import Scope
from hal.formats.tflite.tensors import (
    Tensor,
    emit_dequantize,
    emit_quantize,
    get_nhwc_perm,
    get_quantization,
)
from hal.graph import metadata_keys

Converter = Callable[["OperatorContext"], None]

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
"""The supported values of the option `fused_activation_function`."""

CONVERTERS: dict[str, Converter] = {}
"""The converter of each operator type. Importing `hal.formats.tflite.ops` registers them."""

_MAX_LIST_LENGTH = 1 << 16


def register_converter(*op_types: str) -> Callable[[Converter], Converter]:
    """Return a decorator that registers a function as the converter of `op_types`."""

    def register_function(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register_function


@dataclass
class OperatorContext:
    """An operator with its tensors. `op[index]` is a required input.

    A converter reads the inputs and calls `set_output` for each output. It raises `DeclineError`
    for a valid operator that it does not support, and `ValueError` for a malformed one.
    """

    scope: Scope
    operator: Operator
    inputs: list[Tensor | None]
    outputs: list[TensorInfo]
    results: dict[int, Tensor] = field(default_factory=dict)
    """The outputs that have been set, by output index."""

    @property
    def emit(self) -> Emitter:
        """The emitter of the enclosing graph."""
        return self.scope.emit

    @property
    def type(self) -> str:
        """The operator type, such as `CONV_2D`."""
        return self.operator.type

    @property
    def options(self) -> OperatorOptions:
        """The operator's builtin options."""
        return self.operator.options

    def get_optional(self, index: int) -> Tensor | None:
        """Return an optional input, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.get_optional(index)
        if tensor is None:
            raise ValueError(f"input {index} is missing")
        return tensor

    def get_raw(self, index: int, nchw: bool = False) -> Value:
        """Return an input in its storage type. With `nchw`, a lower rank is first expanded to 4."""
        tensor = self[index]
        if nchw and tensor.rank < 4:
            value = tensor.get_value(self.emit)
            if set(tensor.shape) <= {1}:
                return value
            value = self.emit("Unsqueeze", value, list(range(4 - tensor.rank)), auxiliary=True)
            tensor = Tensor.from_value(tensor.info, value)
        return tensor.get_value(self.emit, nchw)

    def get_real(self, index: int, nchw: bool = False) -> Value:
        """Return an input's real values: dequantized, and with 16-bit floats cast to float32."""
        value, quant = self.get_raw(index, nchw), self[index].quant
        if quant is None:
            return widen_floats(self.emit, value)
        if quant.axis is not None and nchw:
            quant = replace(quant, axis=get_nhwc_perm(4)[quant.axis + 4 - self[index].rank])
        return emit_dequantize(self.emit, value, quant)

    def get_float32(self, index: int) -> Value:
        """Return an input in float32. A quantized constant is dequantized at import time."""
        tensor = self[index]
        array, quant = tensor.constant, tensor.info.quant
        if array is None or quant is None:
            return self.emit.cast(self.get_real(index), np.float32)
        if array.dtype == np.uint8 and is_float(get_dtype(self[0].native_value)):
            array = array.view(np.int8)  # Early hybrid models declare their int8 weights as uint8.
            quant = replace(quant, zero_points=np.zeros_like(quant.zero_points))
        self.emit.state.memory_budget.consume(4 * array.size)
        return create_constant(dequantize_array(array, quant), tensor.info.name)

    def get_int64(self, index: int) -> Value:
        """Return an input cast to int64."""
        return self.emit.cast(self.get_raw(index), np.int64)

    def get_constant(self, index: int, name: str) -> Array:
        """Return an input that must be constant. `name` identifies it in the decline reason."""
        array = self[index].constant
        if array is None:
            raise DeclineError(f"its {name} must be constant")
        return array

    def get_int_list(self, index: int, name: str) -> list[int]:
        """Return a constant integer input as a flat list. `name` identifies it in messages."""
        array = self.get_constant(index, name)
        if array.dtype.kind not in "iu" or array.size > _MAX_LIST_LENGTH:
            raise ValueError(f"its {name} must be at most {_MAX_LIST_LENGTH} integers")
        return list(array.reshape(-1).tolist())

    def should_use_nchw(self, *indices: int) -> bool:
        """Whether a layout-independent operator should read these inputs as NCHW."""
        tensors = [self[index] for index in indices]
        if any(get_shape(tensor.native_value) is None for tensor in tensors):
            return False
        return any(t.is_nchw for t in tensors) and max(t.rank for t in tensors) == 4

    def apply_fused_activation(self, value: Value) -> Value:
        """Apply the operator's `fused_activation_function` to `value`."""
        return apply_activation(self.emit, value, self.options["fused_activation_function"])

    def set_output(self, value: Value, nchw: bool = False, index: int = 0) -> None:
        """Set an output, after quantizing or casting `value` to the output's declared type."""
        info = self.outputs[index]
        if info.dtype is None:
            raise DeclineError(f"tensor {info.name!r} is a resource handle or a tensor list")
        if is_float(get_dtype(value)) and info.dtype.kind in "iu":
            value = self._quantize_output(self.emit.cast(value, np.float32), info)
        value = self.emit.cast(value, info.dtype)
        if value.producer() is not None:
            shape = self.scope.session.merge_declared_shape(get_shape(value), info, nchw)
            set_type(value, info.dtype, shape)
        self.results[index] = Tensor.from_value(info, value, nchw)

    def _quantize_output(self, value: Value, info: TensorInfo) -> Value:
        if get_quantization(info):
            return emit_quantize(self.emit, value, info, auxiliary=self.type != "QUANTIZE")
        if info.quant is None or info.quant.axis is not None:
            raise DeclineError(f"its {info.dtype} output has no per-tensor scale")
        # QuantizeLinear supports at most 16 bits.
        levels = self.emit("Round", self.emit("Div", value, float(info.quant.scales[0])))
        return self.emit("Add", levels, float(info.quant.zero_points[0]))


def normalize_axis(axis: int, rank: int, nchw: bool = False) -> int:
    """Return the non-negative index of a TFLite `axis`, in the NHWC or the NCHW layout."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return get_nhwc_perm(rank)[axis] if nchw else axis % rank


def add_plan_note(value: Value, text: str) -> None:
    """Attach a note, which the plan shows to the user, to the node that computes `value`."""
    if node := value.producer():
        node.metadata_props[metadata_keys.NOTE] = text


def widen_floats(emit: Emitter, value: Value) -> Value:
    """Cast a float that is narrower than 32 bits to float32. Return other types unchanged."""
    dtype = get_dtype(value)
    return emit.cast(value, np.float32) if is_float(dtype) and dtype.itemsize < 4 else value


def apply_activation(emit: Emitter, value: Value, activation: int) -> Value:
    """Apply the `fused_activation_function` value `activation` to `value`."""
    if activation == NONE:
        return value
    if activation == RELU:
        if is_float(get_dtype(value)):
            return emit("Relu", value, auxiliary=True)
        return emit("Max", value, 0, auxiliary=True)
    if activation in (RELU_N1_TO_1, RELU6):
        low, high = (0, 6) if activation == RELU6 else (-1, 1)
        return emit("Clip", value, low, high, auxiliary=True)
    if activation == TANH:
        return emit("Tanh", value, auxiliary=True)
    raise DeclineError(f"fused_activation_function {activation} is not supported")
